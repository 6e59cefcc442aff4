//! Tasks: who leads, who may run a slot, how the fleet agrees on that, and running it.

mod claim;
mod decision;
pub mod journal;
mod leader;
mod lease;
mod ledger;
pub mod runner;
#[cfg(test)]
mod simulation;
mod slot;
mod store;
mod vigil;

pub use claim::{Claim, Claimed};
pub use decision::Rules;
pub use leader::{Fleet, LAST_RANK, Scope, Standing, View, standing};
pub use lease::{Lease, Leased, Leases};
pub use ledger::{Ledger, TaskId};
pub use slot::{Action, Answer, Now, Observed, Origin, Situation, Slot};
pub use store::{Caution, ClaimStore, StoreError, check_fleet_records};
pub use vigil::{Verdict, Vigil};
