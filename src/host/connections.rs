//! Counts the TCP connections that clients hold to some processes.

use super::ProcessId;

/// A connection is inbound when something listens on its local port. In cluster mode that is the daemon, not the worker.
#[cfg(target_os = "linux")]
pub fn inbound_connections(processes: &[ProcessId]) -> usize {
    use std::collections::HashSet;

    use procfs::net::{TcpState, tcp, tcp6};
    use procfs::process::{FDTarget, Process};

    let sockets: Vec<_> = [tcp(), tcp6()].into_iter().flatten().flatten().collect();
    let in_state = |state: TcpState| sockets.iter().filter(move |socket| socket.state == state);
    let listening: HashSet<u16> = in_state(TcpState::Listen)
        .map(|socket| socket.local_address.port())
        .collect();
    let inbound: HashSet<u64> = in_state(TcpState::Established)
        .filter(|socket| listening.contains(&socket.local_address.port()))
        .map(|socket| socket.inode)
        .collect();
    let descriptors = processes
        .iter()
        .filter_map(|process| Process::new(process.pid as i32).ok()?.fd().ok());
    descriptors
        .flatten()
        .flatten()
        .filter(|open| matches!(open.target, FDTarget::Socket(inode) if inbound.contains(&inode)))
        .count()
}

/// Only Linux tells, so elsewhere a drain does not wait for connections.
#[cfg(not(target_os = "linux"))]
pub fn inbound_connections(_: &[ProcessId]) -> usize {
    0
}
