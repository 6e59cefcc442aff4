//! Every change to PM2 goes through here, so that no worker is ever under two at once.

use std::cell::RefCell;
use std::collections::HashSet;

use tokio::task::{JoinHandle, spawn_local};

use super::Agent;
use crate::pm2::{App, Worker};

#[derive(Clone, Copy)]
pub enum Change {
    Start,
    Stop,
    Delete,
    /// Adds a worker like this one, which is itself left alone.
    Duplicate,
}

#[derive(Default)]
pub struct Changes {
    under_way: RefCell<HashSet<u64>>,
}

impl Changes {
    pub fn concern(&self, worker: &Worker) -> bool {
        self.under_way.borrow().contains(&worker.id)
    }
}

impl Agent {
    /// Goes on without the caller. The handle gives whether PM2 made the change; a failure is logged here.
    pub fn change(&'static self, change: Change, app: &App, worker: &Worker) -> JoinHandle<bool> {
        let (id, name, to_stop, to_start) = (
            worker.id,
            app.name.clone(),
            app.kill_timeout,
            app.listen_timeout,
        );
        let occupies = !matches!(change, Change::Duplicate);
        let is_free = !occupies || self.changes.under_way.borrow_mut().insert(id);
        self.listing.outdate();
        spawn_local(async move {
            if !is_free {
                return false;
            }
            let result = match change {
                Change::Start => self.pm2.start(id, to_start).await,
                Change::Stop => self.pm2.stop(id, to_stop).await,
                Change::Delete => self.pm2.delete(id, to_stop).await,
                Change::Duplicate => self.pm2.duplicate(id, to_start).await,
            };
            // Until a newer list is in hand, the worker would seem to need the same change again.
            self.listing.outdate();
            self.fresh_apps(std::time::Duration::MAX).await;
            if occupies {
                self.changes.under_way.borrow_mut().remove(&id);
            }
            result
                .inspect_err(|error| tracing::warn!("app {name:?}: {error}"))
                .is_ok()
        })
    }
}
