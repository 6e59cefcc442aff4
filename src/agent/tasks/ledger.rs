//! The stored record of tasks: each one's place in its schedule, what runs, and what became of past slots.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::protocol::{Outcome, Run};
use crate::tasks::Agenda;
use crate::tasks::runner::Handle;
use crate::time::Time;

const MOST_RUNS_OF_A_TASK: usize = 50;
const MOST_RUNS: usize = 500;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskId {
    /// `None` for `run-on-leader` and `runOnLeader`.
    pub app: Option<String>,
    pub name: String,
}

impl TaskId {
    pub fn scheduled(app: &str, name: &str) -> Self {
        TaskId {
            app: Some(app.to_owned()),
            name: name.to_owned(),
        }
    }

    pub fn owns(&self, run: &Run) -> bool {
        run.app == self.app && run.task == self.name
    }

    pub fn label(&self) -> String {
        self.app
            .as_ref()
            .map_or_else(|| self.name.clone(), |app| format!("{app}/{}", self.name))
    }

    pub fn run(&self, slot: Time, outcome: Outcome, reason: Option<String>) -> Run {
        let (app, task) = (self.app.clone(), self.name.clone());
        Run {
            app,
            task,
            slot,
            outcome,
            reason,
            started_at: None,
            ended_at: None,
            exit_code: None,
            signal: None,
            log: None,
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Running {
    pub task: TaskId,
    pub slot: Time,
    pub started_at: Time,
    pub times_out_at: Time,
    pub handle: Handle,
    /// Set when the process is the caller's own, and not a runner.
    pub request_id: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// By app, then by task.
    pub agendas: BTreeMap<String, BTreeMap<String, Agenda>>,
    pub running: Vec<Running>,
    /// In the order in which they were first written.
    pub runs: Vec<Run>,
}

impl Ledger {
    pub fn agenda(&mut self, task: &TaskId) -> Option<&mut Agenda> {
        self.agendas
            .get_mut(task.app.as_ref()?)?
            .get_mut(&task.name)
    }

    pub fn running(&self, task: &TaskId) -> Option<&Running> {
        self.running.iter().find(|running| running.task == *task)
    }

    pub fn last_timeout(&self) -> Option<Time> {
        self.running
            .iter()
            .map(|running| running.times_out_at)
            .max()
    }

    /// Whether that process is in the middle of a `runOnLeader`.
    pub fn occupies(&self, pid: u32) -> bool {
        self.running
            .iter()
            .any(|running| running.handle.process.pid == pid)
    }

    pub fn run_at(&self, task: &TaskId, slot: Time) -> Option<&Run> {
        self.runs
            .iter()
            .find(|run| task.owns(run) && run.slot == slot)
    }

    pub fn has_started(&self, task: &TaskId, slot: Time) -> bool {
        self.run_at(task, slot)
            .is_some_and(|run| run.started_at.is_some())
    }

    /// Replaces the slot's record, but never that of a run by one of no run.
    pub fn write(&mut self, task: &TaskId, run: Run) {
        match self
            .runs
            .iter_mut()
            .find(|known| task.owns(known) && known.slot == run.slot)
        {
            Some(known) if known.started_at.is_some() && run.started_at.is_none() => {}
            Some(known) => *known = run,
            None => self.runs.push(run),
        }
        let is_over = |run: &Run| run.outcome != Outcome::Running;
        let oldest = if self.runs.iter().filter(|run| task.owns(run)).count() > MOST_RUNS_OF_A_TASK
        {
            self.runs
                .iter()
                .position(|run| task.owns(run) && is_over(run))
        } else {
            self.runs
                .iter()
                .position(is_over)
                .filter(|_| self.runs.len() > MOST_RUNS)
        };
        oldest.map(|index| self.runs.remove(index));
    }
}

#[test]
fn the_record_is_bounded_and_keeps_what_still_runs() {
    let (mut ledger, task) = (Ledger::default(), TaskId::scheduled("web", "tick"));
    ledger.write(
        &task,
        Run {
            started_at: Some(Time(0)),
            ..task.run(Time(0), Outcome::Running, None)
        },
    );
    for slot in 0..200 {
        ledger.write(&task, task.run(Time(slot), Outcome::Skipped, None));
    }
    assert_eq!(ledger.runs.len(), MOST_RUNS_OF_A_TASK);
    assert_eq!(
        (ledger.runs[0].outcome, ledger.runs[1].slot),
        (Outcome::Running, Time(151))
    );
}
