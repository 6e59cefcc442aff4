//! Runs one shell command in a detached process of its own, which enforces the timeout and writes the result.
//! The command so outlives a restart of the module, and its true exit status is kept.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::files::{create_private_directory, write_atomically};
use crate::host::ProcessId;
use crate::time::{Time, millis, seconds};

/// The hidden command of `pm2-lifecycle` that runs [`serve`].
pub const COMMAND: &str = "run-job";
const FORMAT_VERSION: u32 = 1;
/// Between SIGTERM and SIGKILL.
const KILL_GRACE: Duration = seconds(2);
const POLL: Duration = millis(50);
/// A longer log is moved to `.log.1` before the next run.
const LARGEST_LOG: u64 = 5 << 20;

/// Reaches the runner through a pipe, never a file, since the environment holds secrets.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: String,
    pub directory: PathBuf,
    pub environment: BTreeMap<String, String>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub timeout: Duration,
    pub log: PathBuf,
    pub result_file: PathBuf,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    version: u32,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    /// Why it did not run, or was not left to finish.
    pub fault: Option<String>,
    pub ended_at: Time,
}

impl Ending {
    pub fn new(exit_code: Option<i32>, signal: Option<i32>, fault: Option<String>) -> Self {
        Ending {
            version: FORMAT_VERSION,
            exit_code,
            signal,
            fault,
            ended_at: Time::now(),
        }
    }

    /// `None` for a success.
    pub fn failure(&self) -> Option<String> {
        let name = |number| {
            Signal::try_from(number)
                .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string())
        };
        (self.fault.clone())
            .or(self
                .signal
                .map(|number| format!("killed by {}", name(number))))
            .or(self
                .exit_code
                .filter(|code| *code != 0)
                .map(|code| format!("exit code {code}")))
    }

    pub fn write(&self, result_file: &Path) -> io::Result<()> {
        write_atomically(result_file, &serde_json::to_vec(self)?)
    }
}

/// How the agent follows a run, across its own restarts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Handle {
    pub process: ProcessId,
    pub result_file: PathBuf,
}

impl Handle {
    /// `None` while it runs.
    pub fn ending(&self) -> Option<Ending> {
        // In this order, since the result is written just before the process ends.
        let alive = self.process.is_alive();
        let written = fs::read(&self.result_file)
            .ok()
            .and_then(|bytes| serde_json::from_slice(&bytes).ok());
        written.or_else(|| {
            (!alive).then(|| {
                Ending::new(
                    None,
                    None,
                    Some("its process ended and left no result".into()),
                )
            })
        })
    }

    pub fn ask_to_stop(&self) {
        write_atomically(&stop_file(&self.result_file), b"").ok();
    }

    pub fn clean_up(&self) {
        fs::remove_file(&self.result_file).ok();
        fs::remove_file(stop_file(&self.result_file)).ok();
    }
}

fn stop_file(result_file: &Path) -> PathBuf {
    result_file.with_extension("stop")
}

/// The runner's whole life: reads a job from standard input, runs it and writes its ending.
pub fn serve() -> io::Result<()> {
    nix::unistd::setsid().ok();
    let job: Job = serde_json::from_reader(io::stdin().lock())?;
    let ending = run(&job).unwrap_or_else(|error| {
        Ending::new(
            None,
            None,
            Some(format!(
                "could not start in {}: {error}",
                job.directory.display()
            )),
        )
    });
    ending.write(&job.result_file)
}

fn run(job: &Job) -> io::Result<Ending> {
    // A full disk costs the output, not the run.
    let log = open_log(&job.log).ok();
    let output = || {
        log.as_ref()
            .and_then(|file| file.try_clone().ok())
            .map_or_else(Stdio::null, Stdio::from)
    };
    let mut command = Command::new("/bin/sh");
    command
        .arg("-c")
        .arg(&job.command)
        .current_dir(&job.directory)
        .env_clear()
        .envs(&job.environment);
    command
        .stdin(Stdio::null())
        .stdout(output())
        .stderr(output())
        .process_group(0);
    if let Some(gid) = job.gid {
        command.gid(gid);
    }
    if let Some(uid) = job.uid {
        command.uid(uid);
    }

    let mut child = command.spawn()?;
    let started = Instant::now();
    let fault = loop {
        if let Some(status) = child.try_wait()? {
            return Ok(Ending::new(status.code(), status.signal(), None));
        } else if started.elapsed() >= job.timeout {
            break format!("timed out after {}", crate::time::spoken(job.timeout));
        } else if stop_file(&job.result_file).exists() {
            break "cut short by a drain".into();
        }
        std::thread::sleep(POLL);
    };

    let group = Pid::from_raw(child.id() as i32);
    killpg(group, Signal::SIGTERM).ok();
    let signalled = Instant::now();
    while child.try_wait().is_ok()
        && killpg(group, None).is_ok()
        && signalled.elapsed() < KILL_GRACE
    {
        std::thread::sleep(POLL);
    }
    killpg(group, Signal::SIGKILL).ok();
    let status = child.wait()?;
    Ok(Ending::new(status.code(), status.signal(), Some(fault)))
}

fn open_log(path: &Path) -> io::Result<File> {
    create_private_directory(path.parent().unwrap_or(path))?;
    if fs::metadata(path).is_ok_and(|log| log.len() > LARGEST_LOG) {
        fs::rename(path, path.with_extension("log.1"))?;
    }
    let mut log = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(path)?;
    writeln!(log, "--- started {}", Time::now())?;
    Ok(log)
}
