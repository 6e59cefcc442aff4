//! Runs `before_drain_command` and `after_drain_command`.

use tokio::time::sleep;

use super::Tick;
use crate::agent::runner::own_environment;
use crate::tasks::runner::{Handle, Job};
use crate::text::word;
use crate::time::{Time, seconds};

impl Tick<'_> {
    /// Whether the step is over. A command that fails is noted, and the drain goes on.
    pub(super) fn run_command(&self, key: &str, command: &str, end: Time) -> bool {
        let log = self.agent.home.logs().join(format!("{key}.log"));
        let now = Time::now();
        let failure = match &self.progress.command {
            Some(handle) => {
                let ending = handle.ending();
                if ending.is_none() && now < end {
                    return false;
                }
                if ending.is_none() {
                    handle.ask_to_stop();
                }
                forget(handle.clone());
                let failure = ending.map_or_else(
                    || Some("cut short, to keep the deadline".into()),
                    |ending| ending.failure(),
                );
                failure.map(|failure| format!("{failure}; its output is in {}", log.display()))
            }
            None if command.is_empty() => None,
            None if now >= end => Some("no time was left to run it".into()),
            None => match self.agent.start_job(&self.job(command, end, log)) {
                Ok(handle) => {
                    self.update(|progress| progress.command = Some(handle));
                    return false;
                }
                Err(error) => Some(format!("could not start: {error}")),
            },
        };
        if let Some(failure) = failure {
            self.note(format!("{key} failed: {failure}"));
        }
        // Saved together with the next step, or a restart in between would run the command again.
        if let Some(progress) = &mut self.agent.drain.get_mut().progress {
            progress.command = None;
        }
        true
    }

    fn job(&self, command: &str, end: Time, log: std::path::PathBuf) -> Job {
        let report = &self.progress.report;
        let mut environment = own_environment();
        for (name, value) in [
            ("CAUSE", word(report.cause)),
            ("DEADLINE", report.deadline.to_string()),
            (
                "INSTANCE_ID",
                self.agent.sight.instance_id().unwrap_or_default(),
            ),
        ] {
            environment.insert(format!("PM2_LIFECYCLE_{name}"), value);
        }
        Job {
            command: command.to_owned(),
            directory: std::env::home_dir()
                .filter(|home| home.is_dir())
                .unwrap_or_else(|| "/".into()),
            environment,
            uid: None,
            gid: None,
            timeout: end.since(Time::now()),
            log,
            result_file: self.agent.new_result_file(),
        }
    }
}

/// Removes the command's files once it has ended.
pub fn forget(handle: Handle) {
    tokio::task::spawn_local(async move {
        while handle.ending().is_none() {
            sleep(seconds(1)).await;
        }
        handle.clean_up();
    });
}
