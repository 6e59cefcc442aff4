//! Starts the detached process under which a task or a drain command runs.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::process::Stdio;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::task::spawn_local;

use super::Agent;
use crate::host::ProcessId;
use crate::pm2::is_pm2s_own;
use crate::tasks::runner::{COMMAND, Handle, Job};
use crate::text::unique_token;

/// How to run the `pm2-lifecycle` command, which is also the runner.
pub struct Runner {
    pub node: PathBuf,
    pub script: PathBuf,
}

/// The module's environment without what PM2 put there, which would make a `pm2 start` in a command take it for the module.
pub fn own_environment() -> BTreeMap<String, String> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    variables.filter(|(name, _)| !is_pm2s_own(name)).collect()
}

impl Agent {
    pub fn new_result_file(&self) -> PathBuf {
        self.home.runs().join(format!("{}.json", unique_token()))
    }

    /// The job reaches the runner only after the caller has next yielded. A caller that stores the handle before
    /// that can never lose sight of a command that runs.
    pub fn start_job(&'static self, job: &Job) -> io::Result<Handle> {
        let mut command = Command::new(&self.runner.node);
        command
            .arg(&self.runner.script)
            .arg(COMMAND)
            .current_dir("/");
        command
            .env_clear()
            .envs(own_environment())
            .env_remove("NODE_OPTIONS");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let process = child
            .id()
            .and_then(ProcessId::of)
            .ok_or_else(|| io::Error::other("the runner ended at once"))?;
        let bytes = serde_json::to_vec(job)?;
        spawn_local(async move {
            if let Some(mut input) = child.stdin.take() {
                input.write_all(&bytes).await.ok();
            }
            child.wait().await.ok();
            self.scheduler.wake();
        });
        Ok(Handle {
            process,
            result_file: job.result_file.clone(),
        })
    }
}
