//! Samples each worker's CPU and memory. PM2's own figure covers the time since anybody last listed its processes.

use std::collections::HashMap;
use std::time::Instant;

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Since the previous sample, with 100 for one core. `None` on a process's first sample.
    pub cpu: Option<f64>,
    pub resident_bytes: u64,
}

#[derive(Default)]
pub struct Sampler {
    cpu_millis: HashMap<u32, u64>,
    sampled_at: Option<Instant>,
}

impl Sampler {
    /// A pid that has gone is left out.
    pub fn sample(&mut self, pids: &[u32]) -> HashMap<u32, Usage> {
        let now = Instant::now();
        let elapsed = self
            .sampled_at
            .replace(now)
            .map(|before| (now - before).as_secs_f64());
        let before = std::mem::take(&mut self.cpu_millis);
        let mut usages = HashMap::new();
        for &pid in pids {
            let Some((total, resident_bytes)) = cpu_millis_and_bytes(pid) else {
                continue;
            };
            let spent = before
                .get(&pid)
                .and_then(|earlier| total.checked_sub(*earlier));
            let cpu = spent
                .zip(elapsed)
                .map(|(millis, seconds)| millis as f64 / seconds / 10.0);
            self.cpu_millis.insert(pid, total);
            usages.insert(
                pid,
                Usage {
                    cpu,
                    resident_bytes,
                },
            );
        }
        usages
    }
}

/// One file a worker, where sysinfo reads three: this is most of what an idle module does.
#[cfg(target_os = "linux")]
fn cpu_millis_and_bytes(pid: u32) -> Option<(u64, u64)> {
    use procfs::FromRead;
    let stat = procfs::process::Stat::from_file(format!("/proc/{pid}/stat"))
        .ok()
        .filter(|stat| stat.state != 'Z')?;
    Some((
        (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second(),
        stat.rss * procfs::page_size(),
    ))
}

#[cfg(not(target_os = "linux"))]
fn cpu_millis_and_bytes(pid: u32) -> Option<(u64, u64)> {
    use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate};
    let (mut system, pid) = (super::system(), Pid::from_u32(pid));
    let details = ProcessRefreshKind::nothing().with_cpu().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), true, details);
    system
        .process(pid)
        .map(|process| (process.accumulated_cpu_time(), process.memory()))
}
