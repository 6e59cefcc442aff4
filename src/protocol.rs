//! What travels over the agent's socket, one JSON line each way. The replies are also the `--json` output.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::lifecycle::{Cause, Phase};
use crate::scaling::Reason;
use crate::settings::Provider;
use crate::tasks::{RunOn, Scope};
use crate::time::Time;

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case")]
pub enum Request {
    Status,
    Drain,
    Resume,
    /// Lasts until the connection closes.
    Drill {
        force: bool,
    },
    Leader,
    BeginRun(RunRequest),
    Tasks,
    History,
    Doctor,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    Result(T),
    Error(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RunRequest {
    pub name: String,
    pub slot: Time,
    pub pid: u32,
    /// The same when a call is sent again, so that it keeps its grant.
    pub request_id: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Grant {
    pub run: bool,
    pub reason: Option<String>,
    /// Where the caller writes how the run ended.
    pub result_file: Option<PathBuf>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub pid: u32,
    pub phase: Phase,
    pub phase_reason: Option<String>,
    pub ready: bool,
    pub cloud: CloudStatus,
    pub leader: Leader,
    pub apps: Vec<AppStatus>,
    pub tasks: Vec<TaskStatus>,
    pub drain: Option<DrainReport>,
    /// Stopped by a drain, and not yet seen running again.
    pub stopped_apps: Vec<String>,
    pub problems: Vec<Problem>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CloudStatus {
    pub provider: Provider,
    pub instance_id: Option<String>,
    pub region: Option<String>,
    pub group: Option<String>,
    pub state: Option<String>,
    pub notices: Notices,
    pub launch_hooks: Vec<String>,
    pub terminate_hooks: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notices {
    Off,
    Unknown,
    None,
    Notice,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Leader {
    /// `None` when this host could not tell.
    pub is_leader: Option<bool>,
    pub instance_id: Option<String>,
    pub scope: Scope,
    pub guarantee: Guarantee,
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Guarantee {
    AtMostOnce,
    BestEffort,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AppStatus {
    pub name: String,
    pub workers: usize,
    /// The mean of the warm workers.
    pub cpu: Option<f64>,
    pub scaled: bool,
    pub min_workers: usize,
    pub max_workers: usize,
    pub code: Reason,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskStatus {
    pub app: String,
    pub name: String,
    pub cron: String,
    pub timezone: String,
    pub run_on: RunOn,
    pub next_run: Option<Time>,
    pub running: bool,
    pub last: Option<Run>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct TaskReport {
    pub leader: Leader,
    pub tasks: Vec<TaskStatus>,
    pub runs: Vec<Run>,
}

/// What became of one slot on this host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    /// `None` for `run-on-leader` and `runOnLeader`.
    pub app: Option<String>,
    pub task: String,
    pub slot: Time,
    pub outcome: Outcome,
    pub reason: Option<String>,
    pub started_at: Option<Time>,
    pub ended_at: Option<Time>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub log: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Running,
    Succeeded,
    Failed,
    Skipped,
    Missed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DrainReport {
    pub cause: Cause,
    pub step: Step,
    pub started_at: Time,
    pub deadline: Time,
    pub finished_at: Option<Time>,
    pub apps: Vec<AppStop>,
    pub tasks_cut_short: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Step {
    TurnAway,
    Settle,
    FinishWork,
    BeforeCommand,
    StopApps,
    AfterCommand,
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AppStop {
    pub name: String,
    pub workers: usize,
    /// `None` while it is stopping.
    pub stop_seconds: Option<f64>,
    pub forced: Option<Forced>,
}

impl AppStop {
    pub fn outcome(&self) -> String {
        match (self.stop_seconds, self.forced) {
            (_, Some(Forced::Deadline)) => "was killed at the deadline".into(),
            (_, Some(Forced::KillTimeout)) => "was killed by PM2 at its kill_timeout".into(),
            (Some(seconds), None) => format!("stopped in {seconds} s"),
            (None, None) => "is stopping".into(),
        }
    }
}

/// What killed an app that did not exit by itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Forced {
    KillTimeout,
    Deadline,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub message: String,
    pub since: Time,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// Oldest first.
    pub events: Vec<Event>,
    pub samples: BTreeMap<String, VecDeque<Sample>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub kind: EventKind,
    pub text: String,
    /// Kept as text, which takes far less memory.
    pub details: Box<RawValue>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Scale,
    Task,
    Drain,
    Notice,
    Hook,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub at: Time,
    pub workers: usize,
    pub cpu: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Diagnosis {
    /// False when something would fail.
    pub ok: bool,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub code: String,
    pub severity: Severity,
    pub message: String,
    pub fix: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Error,
    Warning,
}
