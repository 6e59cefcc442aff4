//! Drives the lifecycle machine: feeds it facts, stores it, and makes the hook calls that it asks for.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::{debug, info};

use super::report::{self, Alert};
use super::{Agent, drain};
use crate::apps::stopping_needs;
use crate::cloud::{Completion, Fault};
use crate::host::ProcessId;
use crate::lifecycle::{
    Answer, Cause, Facts, HookCall, Machine, Phase, Request, Rules, Transition, Verdict,
};
use crate::protocol::EventKind;
use crate::text::word;
use crate::time::{Time, millis};

const TICK: Duration = millis(200);
const HOOK_PROBLEMS: &str = "hook call ";

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Life {
    pub machine: Machine,
    /// Another daemon means a reboot, or as good as one.
    daemon: Option<ProcessId>,
    pub was_member: bool,
    /// Since when the API has said that the instance is in no group.
    pub outside_since: Option<Time>,
    /// Whether the apps have been ready since this daemon began, or since the last drain.
    pub proved_ready: bool,
    /// When something last asked for `/ready`, to the minute.
    pub ready_polled_at: Option<Time>,
    announced_cause: Option<Cause>,
    pub announced_advice: Option<String>,
    pub announced_maintenance: Vec<String>,
}

/// What is known of the instance's course besides the stored [`Life`].
#[derive(Default)]
pub struct Course {
    /// The phase, the cause and whether a hook waits, as the other loops last heard.
    told: Cell<Option<(Phase, Option<Cause>, bool)>>,
    changed: Notify,
    /// Why the apps are not ready, as last probed.
    pub unready: RefCell<Option<String>>,
    /// What the completion of a shared action waits for.
    waits_for: RefCell<Option<String>>,
}

impl Course {
    /// Ends at the next change of course, or after `longest`.
    pub async fn next_change(&self, longest: Duration) {
        timeout(longest, self.changed.notified()).await.ok();
    }
}

/// Carries on from the stored state.
pub fn pick_up(agent: &'static Agent) {
    let daemon = ProcessId::of(agent.pm2.daemon_pid);
    let has_rebooted = agent.life.get().daemon != daemon;
    if has_rebooted {
        agent.drain.update(|record| record.rebooted(&agent.home));
        let mut life = agent.life.get_mut();
        life.machine.rebooted();
        (life.daemon, life.proved_ready, life.outside_since) = (daemon, false, None);
    }
    agent
        .sight
        .note(|facts| facts.awaits_api = agent.clouds.cloud().is_some());
    // The command that asked for it has lost its connection.
    agent.life.get_mut().machine.end_drill();
    agent.step_life();
}

/// Steps the machine while time alone can change its mind.
pub async fn keep_time(agent: &'static Agent) {
    loop {
        if agent
            .course
            .told
            .get()
            .is_some_and(|(phase, _, is_waiting)| phase.is_going() || is_waiting)
        {
            sleep(TICK).await;
            agent.step_life();
        } else {
            agent.course.changed.notified().await;
        }
    }
}

impl Agent {
    pub fn rules(&self) -> Rules {
        Rules::from(&self.settings.host)
    }

    pub fn phase(&self) -> Phase {
        self.life.get().machine.phase(&self.sight.facts())
    }

    pub fn phase_reason(&self) -> Option<String> {
        let cause = self
            .life
            .get()
            .machine
            .cause()
            .map(|cause| cause.explained().to_owned());
        let unready = self
            .course
            .unready
            .borrow()
            .clone()
            .filter(|_| !self.phase().is_going());
        let parts: Vec<String> = [cause, unready, self.course.waits_for.borrow().clone()]
            .into_iter()
            .flatten()
            .collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }

    pub fn observe(&'static self, change: impl FnOnce(&mut Facts)) {
        self.sight.note(change);
        self.step_life();
    }

    pub fn tell_machine(&'static self, tell: impl FnOnce(&mut Machine, &Facts)) {
        tell(&mut self.life.get_mut().machine, &self.sight.facts());
        self.step_life();
    }

    /// Drops whatever a machine image brought from another instance.
    pub fn adopt_state(&'static self, instance_id: &str) {
        self.life.adopt(instance_id, |foreign| {
            info!("the stored state was another instance's, and is dropped");
            let mut life = Life {
                daemon: foreign.daemon,
                proved_ready: foreign.proved_ready,
                ..Life::default()
            };
            if foreign.machine.cause() == Some(Cause::Command) {
                life.machine.ask_to_drain(Cause::Command);
            }
            life
        });
        self.drain
            .adopt(instance_id, drain::Record::only_stopped_apps);
        self.policies.adopt(instance_id, |_| Default::default());
        self.ledger.adopt(instance_id, |_| Default::default());
        self.history.adopt(instance_id, |_| Default::default());
        self.step_life();
    }

    pub fn step_life(&'static self) {
        let stop_budget =
            stopping_needs(&self.apps().tiers(|app| !app.is_stopped()), &self.settings).total();
        self.sight.note(|facts| {
            (facts.stop_budget, facts.tasks_end) = (stop_budget, self.ledger.get().last_timeout())
        });
        let (calls, course) = self.life.update(|life| {
            let facts = self.sight.facts();
            let calls = life.machine.step(&facts, &self.rules(), Time::now());
            life.proved_ready &= life.machine.drain().is_none();
            (
                calls,
                (
                    life.machine.phase(&facts),
                    life.machine.cause(),
                    life.machine.is_waiting(),
                ),
            )
        });
        let before = self.course.told.replace(Some(course));
        if before != Some(course) {
            self.follow_course(before.map(|(phase, ..)| phase), course);
        }
        drain::follow_machine(self);
        for call in calls {
            spawn_local(self.call_hook(call));
        }
    }

    fn follow_course(
        &'static self,
        before: Option<Phase>,
        (phase, cause, is_waiting): (Phase, Option<Cause>, bool),
    ) {
        if !is_waiting {
            self.problems.set_all(HOOK_PROBLEMS, []);
            self.course.waits_for.take();
        }
        let is_news = self
            .life
            .update(|life| std::mem::replace(&mut life.announced_cause, cause))
            != cause;
        if let Some(cause @ (Cause::Spot | Cause::ScaleIn | Cause::WarmPool)) =
            cause.filter(|_| is_news)
        {
            let deadline = self
                .life
                .get()
                .machine
                .drain()
                .map(|drain| drain.deadline());
            let text = format!("leaving: {}", cause.explained());
            self.announce(
                Alert::Notice,
                EventKind::Notice,
                text,
                json!({ "cause": cause, "deadline": deadline }),
            );
        }
        if before.unwrap_or(Phase::InService) != phase {
            info!("phase: {}", word(phase));
        }
        self.course.changed.notify_waiters();
        report::publish(self);
    }

    async fn call_hook(&'static self, call: HookCall) {
        let (Some(cloud), Some(group)) = (self.clouds.cloud(), self.sight.group()) else {
            return self
                .life
                .get_mut()
                .machine
                .answered(&call, Answer::Failed, Time::now());
        };
        let (kind, result) = match call.request {
            Request::Heartbeat(until) => (
                "heartbeat",
                cloud
                    .heartbeat(&group, &call.hook, until)
                    .await
                    .map(Answer::Held),
            ),
            Request::Complete(verdict) => {
                let completion = cloud.complete(&group, &call.hook, verdict).await;
                (
                    "completion",
                    completion.map(|completion| {
                        self.note_completion(&call, completion, cloud.poll_period(true))
                    }),
                )
            }
        };
        debug!("{kind} of hook {:?}: {result:?}", call.hook.name);

        // Too early or too late is no fault, and neither is a failure once the wait is over.
        let is_waiting = self.life.get().machine.is_waiting();
        let failure = result
            .as_ref()
            .err()
            .filter(|error| error.fault != Fault::NoAction && is_waiting);
        let key = format!("{HOOK_PROBLEMS}{kind} {}", call.hook.name);
        self.problems.set(
            &key,
            failure.map(|error| format!("hook {:?}: {error}", call.hook.name)),
        );
        let answer = result.unwrap_or_else(|error| match error.fault {
            Fault::NoAction => Answer::NoAction,
            Fault::Denied => Answer::Denied,
            _ => Answer::Failed,
        });
        self.tell_machine(|machine, _| machine.answered(&call, answer, Time::now()));
    }

    fn note_completion(
        &self,
        call: &HookCall,
        completion: Completion,
        poll_period: Duration,
    ) -> Answer {
        let verdict = match completion {
            Completion::Done(verdict) => verdict,
            Completion::Later(awaited) => {
                if self
                    .course
                    .waits_for
                    .replace(Some(awaited.clone()))
                    .is_none()
                {
                    info!("hook {:?}: {awaited}", call.hook.name);
                }
                return Answer::Later(poll_period);
            }
        };
        self.course.waits_for.take();
        self.sight.read_group_now();

        let unready = self
            .course
            .unready
            .borrow()
            .clone()
            .filter(|_| call.hook.transition == Transition::Launch);
        let why = unready
            .as_ref()
            .map(|reason| format!(", after ready_timeout_seconds: {reason}"))
            .unwrap_or_default();
        let text = format!(
            "completed hook {:?} with {}{why}",
            call.hook.name,
            word(verdict)
        );
        let details = json!({ "hook": call.hook.name, "result": verdict, "reason": unready });
        match verdict {
            Verdict::Abandon => {
                self.announce(Alert::LaunchAbandoned, EventKind::Hook, text, details)
            }
            Verdict::Continue => self.record(EventKind::Hook, text, details),
        }
        Answer::Completed
    }
}
