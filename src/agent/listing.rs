//! The latest list of PM2's apps. Listing costs the daemon CPU, so the loops share one.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Agent;
use crate::apps::{Apps, Managed};
use crate::time::seconds;

/// How old a list may be while nothing happens.
pub const AT_REST: Duration = seconds(3);
/// A slow daemon holds no loop up for longer.
const PATIENCE: Duration = seconds(1);

#[derive(Default)]
pub struct Listing {
    apps: RefCell<Rc<Apps>>,
    /// When the list in hand was asked for.
    asked_at: Cell<Option<Instant>>,
    outdated_at: Cell<Option<Instant>>,
    is_asking: Cell<bool>,
    answered: Notify,
}

impl Listing {
    pub fn age(&self) -> Duration {
        self.asked_at
            .get()
            .map_or(Duration::MAX, |asked_at| asked_at.elapsed())
    }

    /// Makes every list that was asked for until now too old.
    pub fn outdate(&self) {
        self.outdated_at.set(Some(Instant::now()));
    }
}

impl Agent {
    /// The list in hand, however old.
    pub fn apps(&self) -> Rc<Apps> {
        self.listing.apps.borrow().clone()
    }

    /// A list no older than `max_age`, if PM2 gives one in time; else the one in hand.
    pub async fn recent_apps(&'static self, max_age: Duration) -> Rc<Apps> {
        self.fresh_apps(max_age)
            .await
            .unwrap_or_else(|| self.apps())
    }

    pub async fn fresh_apps(&'static self, max_age: Duration) -> Option<Rc<Apps>> {
        let listing = &self.listing;
        let oldest = Instant::now()
            .checked_sub(max_age)
            .max(listing.outdated_at.get());
        let is_fresh = || {
            listing
                .asked_at
                .get()
                .is_some_and(|asked_at| Some(asked_at) >= oldest)
        };
        let wait = async {
            while !is_fresh() {
                if !listing.is_asking.replace(true) {
                    spawn_local(self.list_apps());
                }
                listing.answered.notified().await;
            }
        };
        timeout(PATIENCE, wait).await.ok().map(|()| self.apps())
    }

    async fn list_apps(&'static self) {
        let asked_at = Instant::now();
        let listed = self.pm2.list().await;
        self.problems
            .set("pm2", listed.as_ref().err().map(ToString::to_string));
        match listed {
            Ok(listed) => {
                self.take_list(Apps::new(listed, &self.settings, &self.apps()));
                self.listing.asked_at.set(Some(asked_at));
            }
            Err(_) => tokio::time::sleep(PATIENCE).await,
        }
        self.listing.is_asking.set(false);
        self.listing.answered.notify_waiters();
    }

    fn take_list(&self, apps: Apps) {
        let previous = self.listing.apps.replace(Rc::new(apps));
        let apps = self.apps();
        let is_same = |(old, new): (&Managed, &Managed)| Rc::ptr_eq(&old.settings, &new.settings);
        if previous.all.len() != apps.all.len() || !previous.all.iter().zip(&apps.all).all(is_same)
        {
            let mistakes = apps
                .all
                .iter()
                .flat_map(|managed| &managed.settings.mistakes);
            self.problems
                .set_all("apps", mistakes.map(|mistake| mistake.message.clone()));
            self.scheduler.wake();
        }
    }
}
