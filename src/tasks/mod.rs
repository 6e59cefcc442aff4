//! Scheduled tasks: when a slot is due, who leads, who may run it, and running it.

mod claim;
mod leader;
pub mod runner;
mod schedule;
#[cfg(test)]
mod simulation;
mod slot;

pub use claim::{Claim, ClaimStore, Claimed};
pub use leader::{Fleet, LAST_RANK, Scope, Standing, View, standing};
pub use schedule::{Agenda, Schedule};
pub use slot::{Decision, RunOn, STILL_RUNNING, Situation, decide};
