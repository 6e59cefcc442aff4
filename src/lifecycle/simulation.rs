//! Runs the machine through many seeded lives against a model cloud, with API faults and restarts.

use fastrand::Rng;

use super::tests::{notice, rules};
use super::*;
use crate::time::{Moment, seconds};

const LIVES: u64 = 10_000;
const TICK: std::time::Duration = seconds(5);

struct Life {
    random: Rng,
    now: Moment,
    stage: Stage,
    target: Target,
    notice: Option<Interruption>,
    /// Until when the last notice may keep the instance drained.
    notice_counts_until: Moment,
    asked: bool,
    /// Whether its time in service has outlasted the faults. Only then can it go back to the warm pool.
    served: bool,
    ready: bool,
    /// Whether the cloud has begun a departure since the machine was last seen not to be going.
    departed: bool,
    /// The drain that the model driver works on, and the ticks that it still needs.
    work: Option<(Moment, u32)>,
    completions: u32,
    machine: Machine,
    facts: Facts,
}

fn hooks() -> Vec<Hook> {
    vec![
        Hook::named("pm2-in", Transition::Launch),
        Hook::named(
            "CodeDeploy-managed-automatic-launch-deployment-hook-a",
            Transition::Launch,
        ),
        Hook::named("ours", Transition::Terminate),
        Hook::named(
            "ecs-managed-draining-termination-hook",
            Transition::Terminate,
        ),
    ]
}

impl Life {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let (stage, target) = if random.u8(..4) == 0 {
            (Stage::WarmWait, Target::WarmPool)
        } else {
            (Stage::LaunchWait, Target::InService)
        };
        Life {
            random,
            now: Moment(1_000_000_000),
            stage,
            target,
            notice: None,
            notice_counts_until: Moment(0),
            asked: false,
            served: false,
            ready: false,
            departed: target == Target::WarmPool,
            work: None,
            completions: 0,
            machine: Machine::default(),
            facts: Facts::default(),
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    fn disturb(&mut self) {
        match (self.stage, self.random.u8(..40)) {
            (Stage::InService, 0..=2) => {
                (self.stage, self.target, self.departed) =
                    (Stage::Leaving, Target::Terminated, true)
            }
            (Stage::InService, 3..=4) if self.served => {
                (self.stage, self.target, self.departed) = (Stage::Warming, Target::WarmPool, true)
            }
            (Stage::InService, 5) => (self.stage, self.target) = (Stage::Standby, Target::Standby),
            (Stage::Leaving, 0..=12) => self.stage = Stage::LeaveWait,
            (Stage::Warming, 0..=12) => self.stage = Stage::WarmWait,
            (Stage::Warm, 0..=12) => {
                (self.stage, self.target) = (Stage::LaunchWait, Target::InService)
            }
            (Stage::Leaving | Stage::LeaveWait | Stage::Left | Stage::Standby, 13..=14) => {
                self.return_to_service()
            }
            (_, 15) if self.notice.is_none() && self.now > self.notice_counts_until => {
                self.notice = Some(notice(self.now + seconds(30)));
            }
            (_, 16..=20) => self.notice = None,
            (_, 21) => {
                self.asked = true;
                self.machine.ask_to_drain(Cause::Command);
            }
            (_, 22..=26) if self.asked => self.resume(),
            (_, 27..=29) => self.restart(),
            (_, 30) => {
                self.restart();
                self.machine.rebooted();
                (self.asked, self.work) = (false, None);
            }
            _ => {}
        }
        self.ready = self.ready || self.chance(30);
    }

    fn return_to_service(&mut self) {
        (self.stage, self.target) = (Stage::InService, Target::InService);
    }

    fn resume(&mut self) {
        self.asked = false;
        self.machine.resume(&self.facts);
    }

    fn restart(&mut self) {
        self.machine =
            serde_json::from_str(&serde_json::to_string(&self.machine).unwrap()).unwrap();
        self.facts = Facts::default();
    }

    fn observe(&mut self, fault_percent: u8) {
        if self.chance(fault_percent) {
            self.facts.interruption = Seen::Unknown;
        } else {
            self.facts.interruption = self.notice.clone().into();
            self.facts.target = Some(Reading::after(self.facts.target, self.target, self.now));
        }
        self.facts.api_answers = !self.chance(fault_percent);
        if self.facts.api_answers {
            self.facts.stage = Some(Reading::after(self.facts.stage, self.stage, self.now));
            self.facts.hooks.get_or_insert_with(hooks);
            self.served |= matches!(
                self.stage,
                Stage::LaunchWait | Stage::InService | Stage::Standby
            );
        }
        self.served |= self.facts.target() == Some(Target::InService);
        self.facts.apps_ready = self.ready && self.work.is_none();
        self.facts.stop_budget = seconds(10);
        if self.facts.interruption.present().is_some() {
            self.notice_counts_until = self.now + seconds(155);
        }
    }

    fn tick(&mut self, fault_percent: u8) {
        self.now = self.now + TICK;
        self.observe(fault_percent);
        let was_draining = self.machine.drain().is_some();
        let calls = self.machine.step(&self.facts, &rules(), self.now);

        if let Some(drain) = self.machine.drain() {
            assert!(
                self.asked || self.departed || self.now <= self.notice_counts_until,
                "drains without a cause"
            );
            let balancer_still_sends = self.facts.current_stage() == Some(Stage::Leaving);
            assert!(
                was_draining || drain.cause != Cause::ScaleIn || !balancer_still_sends,
                "drains too early"
            );
        }
        if self.facts.api_answers
            && self.target == Target::InService
            && self.facts.target() == Some(Target::InService)
        {
            self.departed = false;
        }
        for call in calls {
            let answer = self.answer(&call, fault_percent);
            self.machine.answered(&call, answer, self.now);
        }
        self.drive_drain();
    }

    fn drive_drain(&mut self) {
        self.work = self.machine.drain().map(|drain| match self.work {
            Some((started, ticks)) if started == drain.started => {
                (started, ticks.saturating_sub(1))
            }
            _ => (drain.started, self.random.u32(..4)),
        });
        if let Some((started, 0)) = self.work {
            self.machine.drain_finished(started);
        }
    }

    fn answer(&mut self, call: &HookCall, fault_percent: u8) -> Answer {
        assert!(
            ["pm2-in", "ours"].contains(&call.hook.name.as_str()),
            "touches a foreign hook"
        );
        let Request::Complete(verdict) = call.request else {
            return Answer::Held(Hold::Extendable);
        };
        assert_eq!(verdict, Verdict::Continue);
        match call.hook.transition {
            Transition::Terminate => assert!(
                matches!(self.work, Some((_, 0))),
                "completes before the drain ends"
            ),
            Transition::Launch => assert!(self.ready, "completes before the apps are ready"),
        }
        if self.chance(fault_percent) {
            return if self.random.bool() {
                Answer::NoAction
            } else {
                Answer::Failed
            };
        }
        self.stage = match (self.stage, call.hook.transition) {
            (Stage::LaunchWait, Transition::Launch) => Stage::InService,
            (Stage::LeaveWait, Transition::Terminate) => Stage::Left,
            (Stage::WarmWait, transition)
                if self.served == (transition == Transition::Terminate) =>
            {
                Stage::Warm
            }
            _ => return Answer::NoAction,
        };
        self.completions += 1;
        // The reply itself may be lost.
        if self.chance(fault_percent) {
            Answer::Failed
        } else {
            Answer::Completed
        }
    }

    fn calm(&mut self, ticks: u32) {
        (self.notice, self.ready) = (None, true);
        self.resume();
        (0..ticks).for_each(|_| self.tick(0));
    }
}

#[test]
fn no_life_drains_without_cause_completes_wrongly_or_stays_drained() {
    let mut completions = 0;
    for seed in 0..LIVES {
        let mut life = Life::new(seed);
        for _ in 0..40 {
            life.disturb();
            life.tick(20);
        }
        life.calm(18);
        assert!(
            !matches!(
                life.stage,
                Stage::LaunchWait | Stage::LeaveWait | Stage::WarmWait
            ),
            "seed {seed} hangs in {:?}: {:?}",
            life.stage,
            life.machine
        );
        life.return_to_service();
        life.calm(2);
        assert_eq!(
            life.machine.phase(&life.facts),
            Phase::InService,
            "seed {seed}"
        );
        completions += life.completions;
    }
    assert!(
        completions as u64 > LIVES * 3 / 2,
        "the lives are too tame: {completions} completions"
    );
}
