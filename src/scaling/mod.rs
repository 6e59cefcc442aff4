//! How many workers an app should have, as a pure decision, and its replay over a recorded trace.

mod peak;
mod policy;
mod reason;
mod replay;
#[cfg(test)]
mod tests;
pub mod trace;

pub use policy::{Advice, Limits, Load, Policy, is_host_busy, spare_memory};
pub use reason::Reason;
pub use replay::{Replay, Score, replay};
