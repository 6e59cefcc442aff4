//! Records what became of a slot, and tells those who should know.

use std::path::PathBuf;
use std::time::Duration;

use tracing::{debug, info, warn};

use super::TaskId;
use super::ledger::Running;
use crate::agent::Agent;
use crate::agent::report::Alert;
use crate::protocol::{EventKind, Outcome, Run};
use crate::tasks::STILL_RUNNING;
use crate::tasks::runner::Ending;
use crate::text::{counted, word};
use crate::time::{Time, seconds};

/// A function that hangs in a worker would otherwise block its later slots, on every host, for good.
const LONGEST_EXTERNAL_RUN: Duration = seconds(86_400);

impl Agent {
    /// Closes the slot and stores the run in one write, so that a restart neither repeats nor forgets it.
    pub(super) fn begin(&self, running: Running, log: Option<PathBuf>) {
        let Running {
            task,
            slot,
            started_at,
            ..
        } = running.clone();
        info!("task {:?} starts, for {slot}", task.label());
        self.ledger.get_mut().running.push(running);
        self.close_slot(
            &task,
            Run {
                started_at: Some(started_at),
                log,
                ..task.run(slot, Outcome::Running, None)
            },
        );
        self.scheduler.wake();
    }

    pub(super) fn collect_endings(&self) {
        let running = self.ledger.get().running.clone();
        for Running {
            task,
            slot,
            handle,
            started_at,
            request_id,
            ..
        } in running
        {
            let is_given_up =
                request_id.is_some() && Time::now().since(started_at) > LONGEST_EXTERNAL_RUN;
            let silence =
                || Ending::new(None, None, Some("it reported no end within a day".into()));
            let Some(ending) = handle.ending().or_else(|| is_given_up.then(silence)) else {
                continue;
            };
            let reason = ending.failure();
            let begun = self
                .ledger
                .get()
                .run_at(&task, slot)
                .cloned()
                .unwrap_or_else(|| task.run(slot, Outcome::Running, None));
            let outcome = if reason.is_some() {
                Outcome::Failed
            } else {
                Outcome::Succeeded
            };
            self.ledger
                .get_mut()
                .running
                .retain(|running| running.handle != handle);
            self.conclude(
                &task,
                Run {
                    outcome,
                    reason,
                    ended_at: Some(ending.ended_at),
                    exit_code: ending.exit_code,
                    signal: ending.signal,
                    ..begun
                },
            );
            handle.clean_up();
            self.scheduler.reconsider(&task);
        }
    }

    pub(super) fn skip(&self, task: &TaskId, slot: Time, reason: String) {
        self.conclude(task, task.run(slot, Outcome::Skipped, Some(reason)));
    }

    /// For slots that are now too late. One alert covers them all.
    pub(super) fn give_up(&self, task: &TaskId, slots: &[Time]) {
        let missed = |slot: &Time| {
            let cause = self
                .ledger
                .get()
                .run_at(task, *slot)
                .and_then(|run| run.reason.clone());
            task.run(
                *slot,
                Outcome::Missed,
                Some(cause.unwrap_or_else(|| "it is older than catch_up_seconds allows".into())),
            )
        };
        let Some((last, earlier)) = slots.split_last() else {
            return;
        };
        for run in earlier.iter().map(missed) {
            self.count_run(&run);
            self.ledger.get_mut().write(task, run);
        }
        if !earlier.is_empty() {
            info!(
                "task {:?} missed {} on this host before {last}",
                task.label(),
                counted(earlier.len(), "slot")
            );
        }
        self.conclude(task, missed(last));
    }

    pub(super) fn conclude(&self, task: &TaskId, run: Run) {
        self.close_slot(task, run.clone());
        self.count_run(&run);
        let why = run
            .reason
            .as_ref()
            .map(|reason| format!(": {reason}"))
            .unwrap_or_default();
        let text = format!(
            "task {:?} {}, for {}{why}",
            task.label(),
            word(run.outcome),
            run.slot
        );
        match run.outcome {
            Outcome::Failed => self.announce(Alert::TaskFailed, EventKind::Task, text, run),
            Outcome::Missed => self.announce(Alert::TaskMissed, EventKind::Task, text, run),
            Outcome::Succeeded => self.record(EventKind::Task, text, run),
            Outcome::Skipped if run.reason.as_deref() == Some(STILL_RUNNING) => warn!("{text}"),
            // Every follower skips every slot.
            Outcome::Skipped | Outcome::Running => debug!("{text}"),
        }
    }

    fn close_slot(&self, task: &TaskId, run: Run) {
        self.ledger.update(|ledger| {
            if let Some(agenda) = ledger.agenda(task) {
                agenda.settle(run.slot);
            }
            ledger.write(task, run);
        });
    }

    fn count_run(&self, run: &Run) {
        let app = run.app.as_deref().unwrap_or_default();
        self.count(
            "task_runs_total",
            &[
                ("app", app),
                ("task", &run.task),
                ("outcome", &word(run.outcome)),
            ],
        );
    }
}
