//! Code that was refused, and is still what a new worker of the app would run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::pm2::App;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BadRelease {
    /// With links resolved.
    script: Option<PathBuf>,
    /// Each worker's id in PM2, and its generation.
    workers: Vec<(u64, u64)>,
}

impl BadRelease {
    pub fn of(app: &App, script: Option<PathBuf>) -> Self {
        let workers = app
            .workers
            .iter()
            .map(|worker| (worker.id, worker.generation));
        BadRelease {
            script,
            workers: workers.collect(),
        }
    }

    /// Not once the user has restarted the app, or a link leads to other code.
    pub fn still_holds(&self, app: &App, script: Option<PathBuf>) -> bool {
        let mut known = self
            .workers
            .iter()
            .filter_map(|(id, generation)| Some((app.worker(*id)?, *generation)))
            .peekable();
        script == self.script
            && known.peek().is_some()
            && known.all(|(worker, generation)| [generation, 0].contains(&worker.generation))
    }
}
