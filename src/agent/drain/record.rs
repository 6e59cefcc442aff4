//! What a drain has done so far, and what it owes when it is undone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::home::Home;
use crate::host::ProcessId;
use crate::lifecycle::TurnedAway;
use crate::protocol::{AppStop, DrainReport, Forced};
use crate::tasks::runner::Handle;
use crate::time::{Time, tenths};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub progress: Option<Progress>,
    /// The apps that are being stopped, or have been since the instance began to leave.
    pub stops: BTreeMap<String, Stop>,
    /// The apps to start again. They go by name, since ids change at boot.
    pub owed: BTreeMap<String, Owed>,
    /// The target groups to register with again.
    pub deregistered: BTreeSet<String>,
    /// Apps that run again, but that PM2's saved list still has as stopped.
    saved_as_stopped: BTreeMap<String, Owed>,
    /// When that list was written.
    saved_at: Option<Time>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Progress {
    pub report: DrainReport,
    pub turned_away: Option<TurnedAway>,
    /// When the settle time began.
    pub turned_away_at: Time,
    /// When to try a failed deregistration again.
    pub retry_at: Option<Time>,
    /// The drain command that is running.
    pub command: Option<Handle>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Stop {
    pub began_at: Time,
    /// When PM2's `kill_timeout` ends for the workers last asked to stop.
    pub grace_ends: Option<Time>,
    pub workers: usize,
    /// The workers and all that they have started, as long as they live.
    pub processes: Vec<ProcessId>,
    pub worker_pids: BTreeSet<u32>,
    pub took: Option<Duration>,
    pub forced: Option<Forced>,
    /// Whether this module saw a worker alive at its last look. One that died while the module was down tells nothing.
    #[serde(skip)]
    pub had_worker: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Owed {
    pub since: Time,
    /// The instance numbers of the workers that we stopped.
    pub instances: BTreeSet<u64>,
}

fn saved_list_time(home: &Home) -> Option<Time> {
    let modified = std::fs::metadata(home.saved_apps()).ok()?.modified().ok()?;
    jiff::Timestamp::try_from(modified).ok().map(Time::from)
}

impl Record {
    pub fn owes(&self, app: &str) -> bool {
        self.owed.contains_key(app)
    }

    pub fn report(&self) -> Option<DrainReport> {
        let report = self.progress.as_ref()?.report.clone();
        let stop = |(name, stop): (&String, &Stop)| AppStop {
            name: name.clone(),
            workers: stop.workers,
            stop_seconds: stop.took.map(|took| tenths(took.as_secs_f64())),
            forced: stop.forced,
        };
        Some(if report.finished_at.is_some() {
            report
        } else {
            DrainReport {
                apps: self.stops.iter().map(stop).collect(),
                ..report
            }
        })
    }

    /// The app runs again. If PM2 saved its list meanwhile, the next boot would leave it stopped all the same.
    pub fn repaid(&mut self, app: &str, home: &Home) {
        let saved_at = saved_list_time(home);
        if std::mem::replace(&mut self.saved_at, saved_at) != saved_at {
            self.saved_as_stopped.clear();
        }
        if let Some(owed) = self
            .owed
            .remove(app)
            .filter(|owed| saved_at >= Some(owed.since))
        {
            self.saved_as_stopped.insert(app.to_owned(), owed);
        }
    }

    pub fn rebooted(&mut self, home: &Home) {
        let saved_as_stopped = std::mem::take(&mut self.saved_as_stopped);
        if self.saved_at == saved_list_time(home) {
            for (app, owed) in saved_as_stopped {
                self.owed.entry(app).or_insert(owed);
            }
        }
        self.progress = None;
        self.stops.clear();
    }

    pub fn only_stopped_apps(self) -> Self {
        Record {
            owed: self.owed,
            ..Record::default()
        }
    }
}
