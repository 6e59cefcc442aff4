//! The running module: independent loops on one thread, around the state that they share.
//!
//! No borrow of that state is held across an `await`, and every call that a loop makes has a deadline.

mod changes;
mod control;
mod drain;
mod life;
mod listing;
mod probes;
mod report;
mod runner;
mod scaler;
mod start;
mod store;
mod tasks;
mod watch;

use std::cell::RefCell;

pub use runner::Runner;
pub use start::{start, trigger};
use store::Stored;

use crate::cloud::Clouds;
use crate::home::Home;
use crate::pm2::Pm2;
use crate::protocol::History;
use crate::settings::Settings;

/// Lives as long as the process, so loops hold it as `&'static Agent`.
struct Agent {
    home: Home,
    settings: Settings,
    clouds: Clouds,
    pm2: Pm2,
    runner: Runner,
    cpus: usize,

    listing: listing::Listing,
    changes: changes::Changes,
    sight: watch::Sight,
    course: life::Course,
    sizing: RefCell<scaler::Sizing>,
    scheduler: tasks::Scheduler,
    problems: report::Problems,
    outlets: report::Outlets,

    life: Stored<life::Life>,
    drain: Stored<drain::Record>,
    policies: Stored<scaler::Policies>,
    ledger: Stored<tasks::Ledger>,
    history: Stored<History>,
}
