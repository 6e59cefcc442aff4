//! The instance's life, as pure decisions: they take observations and a time, and open no socket.

mod barrier;
mod departure;
mod facts;
mod hooks;
mod machine;
mod notice;

mod readiness;

#[cfg(test)]
pub mod tests;
mod wait;

pub use barrier::{Barrier, Peer, batch_barrier};
pub use facts::{Balancing, Facts, Interruption, Reading, Seen, Stage, Target};
pub use hooks::{FailureResult, Hook, HookSetting, Transition, Verdict, choose_hooks};
pub use machine::{Cause, Drain, Machine, Phase, Rules};
pub use notice::is_stale;

pub use readiness::{AppHealth, Health, unready_reason};
pub use wait::{Answer, Hold, HookCall, Request};
