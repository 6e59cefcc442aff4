//! Processes: who they are and what they have started.

use std::collections::HashMap;
use std::path::Path;
use std::sync::LazyLock;

use nix::sys::signal::{Signal, kill};
use serde::{Deserialize, Serialize};
use sysinfo::{
    Pid, Process, ProcessRefreshKind, ProcessStatus, ProcessesToUpdate, System, UpdateKind,
};

use super::read_trimmed;

static BOOT: LazyLock<String> = LazyLock::new(|| {
    read_trimmed(Path::new("/proc/sys/kernel/random/boot_id")).unwrap_or_default()
});

/// Names one process for good: a pid alone is reused.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    /// Seconds from boot, which a step of the clock does not change.
    started: u64,
    boot: String,
}

impl ProcessId {
    pub fn of(pid: u32) -> Option<Self> {
        ProcessTable::read(ProcessesToUpdate::Some(&[Pid::from_u32(pid)]), bare()).id_of(pid)
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }

    pub fn kill(&self) {
        if self.is_alive() {
            kill(nix::unistd::Pid::from_raw(self.pid as i32), Signal::SIGKILL).ok();
        }
    }

    pub fn command_line(&self) -> String {
        let pid = Pid::from_u32(self.pid);
        let table = ProcessTable::read(
            ProcessesToUpdate::Some(&[pid]),
            bare().with_cmd(UpdateKind::Always),
        );
        table
            .system
            .process(pid)
            .map(|process| process.cmd().join(" ".as_ref()))
            .unwrap_or_default()
            .to_string_lossy()
            .into()
    }
}

fn bare() -> ProcessRefreshKind {
    ProcessRefreshKind::nothing().without_tasks()
}

fn is_running(process: &Process) -> bool {
    !matches!(
        process.status(),
        ProcessStatus::Zombie | ProcessStatus::Dead
    )
}

/// The processes that ran at one moment.
pub struct ProcessTable {
    system: System,
    boot_time: u64,
}

impl ProcessTable {
    pub fn snapshot() -> Self {
        Self::read(ProcessesToUpdate::All, bare())
    }

    fn read(which: ProcessesToUpdate, details: ProcessRefreshKind) -> Self {
        let mut system = super::system();
        system.refresh_processes_specifics(which, true, details);
        ProcessTable {
            system,
            boot_time: System::boot_time().unwrap_or_default(),
        }
    }

    fn id_of(&self, pid: u32) -> Option<ProcessId> {
        let process = self
            .system
            .process(Pid::from_u32(pid))
            .filter(|process| pid != 0 && is_running(process))?;
        Some(ProcessId {
            pid,
            started: process.start_time().saturating_sub(self.boot_time),
            boot: BOOT.clone(),
        })
    }

    pub fn contains(&self, process: &ProcessId) -> bool {
        self.id_of(process.pid).as_ref() == Some(process)
    }

    /// The roots and all they have started. A session counts too, since a child whose parent died stays in it.
    pub fn trees(&self, roots: impl IntoIterator<Item = u32>) -> Vec<ProcessId> {
        let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
        for (pid, process) in self.system.processes() {
            for owner in [process.parent(), process.session_id()]
                .into_iter()
                .flatten()
            {
                children
                    .entry(owner.as_u32())
                    .or_default()
                    .push(pid.as_u32());
            }
        }
        let mut unvisited: Vec<u32> = roots.into_iter().collect();
        let mut found = Vec::new();
        while let Some(pid) = unvisited.pop() {
            if let Some(process) = self.id_of(pid).filter(|process| !found.contains(process)) {
                found.push(process);
                unvisited.extend(children.remove(&pid).unwrap_or_default());
            }
        }
        found
    }
}
