//! Carries out the drain that the machine wants, step by step, and undoes it when the machine no longer does.
//!
//! Each tick looks at the stored step and does what is left of it, so a restart at any moment loses nothing.

mod command;
mod record;
mod restore;
mod stopping;
mod traffic;

use std::time::Duration;

use record::Progress;
pub use record::Record;
use tracing::{info, warn};

use super::Agent;
use super::report::Alert;
use crate::apps::{Apps, Managed, stopping_needs};
use crate::host::{ProcessTable, inbound_connections};
use crate::lifecycle::{Cause, Needs, Plan, TurnedAway};
use crate::protocol::{DrainReport, EventKind, Step};
use crate::settings::DrainMode;
use crate::text::{counted, word};
use crate::time::{Time, millis, seconds, spoken};

const TICK: Duration = millis(100);
/// For the steps that only wait, and for spotting revivals.
const SLOW_TICK: Duration = millis(500);
const LIST_AGE_WHILE_STOPPING: Duration = millis(300);

/// Opens, updates or closes the record of the machine's drain.
pub fn follow_machine(agent: &Agent) {
    let wanted = agent.life.get().machine.drain();
    let mut record = agent.drain.get_mut();
    let is_over = |progress: &mut Progress| {
        wanted.is_none_or(|drain| drain.started != progress.report.started_at)
    };
    let ended = record.progress.take_if(is_over);
    match (wanted, &mut record.progress) {
        (None, _) if ended.is_none() => return,
        (None, _) => {}
        (Some(drain), Some(Progress { report, .. })) if report.step != Step::Done => {
            (report.cause, report.deadline) = (drain.cause, drain.deadline());
        }
        (Some(_), Some(_)) => return,
        (Some(drain), progress) => {
            info!(
                "draining because of {}, to be done by {}",
                word(drain.cause),
                drain.deadline()
            );
            let report = DrainReport {
                cause: drain.cause,
                step: if drain.finished {
                    Step::Done
                } else {
                    Step::TurnAway
                },
                started_at: drain.started,
                deadline: drain.deadline(),
                finished_at: drain.finished.then(Time::now),
                apps: Vec::new(),
                tasks_cut_short: Vec::new(),
                notes: Vec::new(),
            };
            *progress = Some(Progress {
                report,
                turned_away: None,
                turned_away_at: drain.started,
                retry_at: None,
                command: None,
            });
        }
    }
    drop(record);
    agent.drain.save();
    if let Some(handle) = ended.and_then(|progress| progress.command) {
        command::forget(handle);
    }
}

pub async fn run(agent: &'static Agent) {
    let mut restoring = restore::Restoring::default();
    loop {
        let pause = if agent.phase().is_going() {
            restoring = Default::default();
            advance(agent).await
        } else {
            restoring.advance(agent).await
        };
        // The course may have changed during that tick, with nobody listening.
        let missed = agent.phase().is_going() && pause > SLOW_TICK;
        agent
            .course
            .next_change(if missed { Duration::ZERO } else { pause })
            .await;
    }
}

/// One tick of one drain.
struct Tick<'a> {
    agent: &'static Agent,
    /// As it was when the tick began.
    progress: Progress,
    tiers: Vec<Vec<&'a Managed>>,
    plan: Plan,
}

/// Returns the pause before the next tick.
async fn advance(agent: &'static Agent) -> Duration {
    let step = agent
        .drain
        .get()
        .progress
        .as_ref()
        .map(|progress| progress.report.step);
    let fresh = agent
        .fresh_apps(if step == Some(Step::StopApps) {
            LIST_AGE_WHILE_STOPPING
        } else {
            seconds(1)
        })
        .await;
    let apps = agent.apps();
    if !agent.phase().is_going() {
        return Duration::ZERO;
    }
    let progress = agent.drain.get().progress.clone();
    if progress
        .as_ref()
        .is_none_or(|progress| progress.report.step < Step::StopApps)
    {
        stop_early_apps(agent, &apps);
    }
    let Some(progress) = progress else {
        return SLOW_TICK;
    };

    let tiers = apps.tiers(|app| {
        app.active().next().is_some() || agent.drain.get().stops.contains_key(&app.name)
    });
    let DrainReport {
        step,
        started_at,
        deadline,
        ..
    } = progress.report;
    let tick = Tick {
        agent,
        plan: Plan::new(started_at, deadline, &needs(agent, &tiers)),
        progress,
        tiers,
    };
    let host = &agent.settings.host;
    let (is_done, next) = match step {
        Step::TurnAway => (tick.turn_traffic_away().await, Step::Settle),
        Step::Settle => (tick.settle().await, Step::FinishWork),
        Step::FinishWork => (tick.finish_work(), Step::BeforeCommand),
        Step::BeforeCommand => (
            tick.run_command(
                "before_drain_command",
                &host.before_drain_command,
                tick.plan.before_command_end,
            ),
            Step::StopApps,
        ),
        // An old list may lack an app, so it ends the step only when time is up.
        Step::StopApps => (
            tick.stop_tiers() && (fresh.is_some() || Time::now() >= tick.plan.kill_at),
            Step::AfterCommand,
        ),
        Step::AfterCommand => {
            tick.stop_revivals();
            (
                tick.run_command(
                    "after_drain_command",
                    &host.after_drain_command,
                    tick.plan.after_command_end,
                ),
                Step::Done,
            )
        }
        Step::Done => {
            tick.stop_revivals();
            agent.tell_machine(|machine, _| machine.drain_finished(started_at));
            return SLOW_TICK;
        }
    };
    let next = match next {
        Step::BeforeCommand if host.before_drain_command.is_empty() => Step::StopApps,
        Step::AfterCommand if host.after_drain_command.is_empty() => Step::Done,
        next => next,
    };
    match (is_done, next) {
        (false, _) => return TICK,
        (true, Step::Done) => tick.finish(),
        (true, _) => tick.update(|progress| progress.report.step = next),
    }
    // An app that has only just started must be on the list that decides what to stop.
    if next == Step::StopApps {
        agent.listing.outdate();
    }
    Duration::ZERO
}

fn is_early(managed: &Managed) -> bool {
    managed.settings.lifecycle.drain == DrainMode::Early
}

/// An early app that is already stopping needs no time kept for it.
fn needs(agent: &Agent, tiers: &[Vec<&Managed>]) -> Needs {
    let counts = |managed: &&Managed| {
        !is_early(managed) || !agent.drain.get().stops.contains_key(&managed.app.name)
    };
    let tiers: Vec<Vec<&Managed>> = tiers
        .iter()
        .map(|tier| tier.iter().copied().filter(counts).collect())
        .collect();
    stopping_needs(&tiers, &agent.settings)
}

fn stop_early_apps(agent: &'static Agent, apps: &Apps) {
    let is_free = |managed: &&Managed| {
        !managed
            .app
            .workers
            .iter()
            .any(|worker| agent.ledger.get().occupies(worker.pid))
    };
    stopping::hold_down(
        agent,
        &apps
            .all
            .iter()
            .filter(|managed| is_early(managed))
            .filter(is_free)
            .collect::<Vec<_>>(),
        None,
    );
}

impl Tick<'_> {
    /// Does nothing if the drain was undone while the tick waited for a call.
    fn update(&self, change: impl FnOnce(&mut Progress)) {
        let is_ours = |progress: &&mut Progress| {
            progress.report.started_at == self.progress.report.started_at
        };
        self.agent
            .drain
            .update(|record| record.progress.as_mut().filter(is_ours).map(change));
    }

    /// Adds a line to the report, once.
    fn note(&self, note: String) {
        self.update(|progress| {
            if !progress.report.notes.contains(&note) {
                warn!("{note}");
                progress.report.notes.push(note);
            }
        });
    }

    fn finish_work(&self) -> bool {
        let workers = self
            .tiers
            .iter()
            .flatten()
            .flat_map(|managed| managed.app.active())
            .map(|worker| worker.pid);
        let connections = match self
            .progress
            .turned_away
            .is_some_and(TurnedAway::ends_connections)
        {
            true => inbound_connections(&ProcessTable::snapshot().trees(workers)),
            false => 0,
        };
        if Time::now() < self.plan.work_end {
            return connections == 0 && !self.agent.has_task_under_way();
        }

        if connections > 0 {
            self.note(format!(
                "no time was left to wait for {}",
                counted(connections, "open connection")
            ));
        }
        // A drill shows what would be cut short, and cuts nothing.
        let cut_short = self
            .agent
            .cut_tasks_short(self.progress.report.cause != Cause::Drill);
        self.update(|progress| progress.report.tasks_cut_short = cut_short);
        true
    }

    /// A tier begins when the one before it has gone, or has used up its share of the time.
    fn stop_tiers(&self) -> bool {
        let (now, kill_at) = (Time::now(), self.plan.kill_at);
        stopping::hold_down(
            self.agent,
            &self
                .tiers
                .iter()
                .flatten()
                .filter(|managed| is_early(managed))
                .copied()
                .collect::<Vec<_>>(),
            Some(kill_at),
        );

        let mut all_gone = true;
        for (tier, end) in self.tiers.iter().zip(&self.plan.tier_ends) {
            let is_gone = stopping::hold_down(self.agent, tier, Some(kill_at));
            all_gone &= is_gone;
            if !all_gone && now < *end {
                return false;
            }
        }
        // An app that was deleted from PM2 may have left processes behind.
        all_gone &= stopping::finish_off_unlisted(self.agent, kill_at);
        let gives_up = !all_gone && now >= kill_at + seconds(1);
        if gives_up {
            self.note("some processes were still there at the deadline".into());
        }
        all_gone || gives_up
    }

    /// `watch` is left on: once it is off, PM2 has no call that brings back the same paths.
    fn stop_revivals(&self) {
        stopping::hold_down(self.agent, &self.tiers.concat(), None);
    }

    fn finish(&self) {
        let Some(report) = self.agent.drain.get().report() else {
            return;
        };
        let report = DrainReport {
            step: Step::Done,
            finished_at: Some(Time::now()),
            ..report
        };
        self.update(|progress| progress.report = report.clone());
        self.agent
            .count("drains_total", &[("cause", &word(report.cause))]);
        let took = spoken(Time::now().since(report.started_at));
        let text = format!(
            "drained in {took} because of {}: {}",
            word(report.cause),
            summary(&report)
        );
        self.agent
            .announce(Alert::DrainReport, EventKind::Drain, text, &report);
        self.agent
            .tell_machine(|machine, _| machine.drain_finished(report.started_at));
    }
}

fn summary(report: &DrainReport) -> String {
    let apps = report
        .apps
        .iter()
        .map(|app| format!("{:?} {}", app.name, app.outcome()));
    let tasks = report
        .tasks_cut_short
        .iter()
        .map(|task| format!("task {task:?} was cut short"));
    let parts: Vec<String> = apps.chain(tasks).collect();
    if parts.is_empty() {
        "no app was running".into()
    } else {
        parts.join(", ")
    }
}
