//! This host's standing in its fleet, and its claims. All tasks share one reading of the member list.

use std::cell::RefCell;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::{Scheduler, TaskId};
use crate::agent::Agent;
use crate::lifecycle::Stage;
use crate::protocol::{Guarantee, Leader};
use crate::tasks::{Claim, ClaimStore, Claimed, Fleet, LAST_RANK, Standing, View, standing};
use crate::time::{Time, seconds};

/// Without claims, the list alone keeps two hosts from running one slot.
pub const AGE_FOR_DECIDING: Duration = seconds(2);
/// With claims it only orders the hosts.
const AGE_FOR_RANKING: Duration = seconds(30);
const LONGEST_AGE_OF_A_FAILURE: Duration = seconds(5);

#[derive(Default)]
pub struct Cache {
    latest: RefCell<Option<Listed>>,
    reading: Mutex<()>,
}

#[derive(Clone)]
struct Listed {
    asked_at: Time,
    answered_at: Time,
    fleet: Result<Fleet, String>,
}

impl Scheduler {
    /// For when this instance's own place in the list has changed.
    pub fn forget_fleet(&self) {
        self.fleet.latest.take();
    }
}

impl Agent {
    /// `Err` when a bad setting holds the tasks that run once per fleet.
    pub(super) fn claim_store(&self) -> Result<Option<&dyn ClaimStore>, String> {
        self.settings.damage.clone().map_or(Ok(()), Err)?;
        self.clouds
            .claims
            .as_ref()
            .map(Option::as_deref)
            .map_err(Clone::clone)
    }

    /// The instance id; off the cloud, the name of the machine.
    pub fn host_name(&self) -> String {
        let machine = || {
            nix::unistd::gethostname()
                .unwrap_or_default()
                .to_string_lossy()
                .into_owned()
        };
        self.sight.instance_id().unwrap_or_else(machine)
    }

    pub(super) async fn claim(
        &self,
        store: &dyn ClaimStore,
        token: &str,
        task: &TaskId,
        slot: Time,
    ) -> Claimed {
        let key = Claim::key(task.app.as_deref().unwrap_or_default(), &task.name, slot);
        let _under_way = Claiming::begin(self);
        let claimed = Claim::new(token, &self.host_name(), Time::now())
            .attempt(store, &key)
            .await;
        self.problems.set(
            "claims",
            if let Claimed::Undecided(cause) = &claimed {
                Some(cause.clone())
            } else {
                None
            },
        );
        claimed
    }

    /// The standing by which to decide on a slot that came due at `due`.
    pub(super) async fn standing_for(&self, due: Time, has_store: bool) -> Standing {
        // Most of a large fleet tries last and is in no hurry, so it does not all ask in the same instant.
        if has_store
            && matches!(
                self.standing(),
                Standing {
                    is_leader: Some(false),
                    rank: Some(LAST_RANK),
                    ..
                }
            )
        {
            sleep(
                (due + self.settings.host.takeover_seconds.mul_f64(fastrand::f64()))
                    .since(Time::now()),
            )
            .await;
        }
        let now = Time::now();
        self.read_fleet(if has_store {
            now - AGE_FOR_RANKING
        } else {
            due.max(now - AGE_FOR_DECIDING)
        })
        .await;
        self.standing()
    }

    /// Waits no longer than `patience` for a list that is no older than `max_age`.
    pub async fn refresh_fleet(&'static self, max_age: Duration, patience: Duration) {
        let read = spawn_local(async move {
            self.sight.first_look().await;
            self.read_fleet(Time::now() - max_age).await;
        });
        timeout(patience, read).await.ok();
    }

    pub fn leader(&self) -> Leader {
        let Standing {
            is_leader,
            leader,
            scope,
            reason,
            ..
        } = self.standing();
        let guarantee = if matches!(self.claim_store(), Ok(None)) {
            Guarantee::BestEffort
        } else {
            Guarantee::AtMostOnce
        };
        Leader {
            is_leader,
            instance_id: leader,
            scope,
            guarantee,
            reason,
        }
    }

    async fn read_fleet(&self, oldest: Time) {
        let (Some(cloud), Some(group)) = (self.clouds.cloud(), self.sight.group()) else {
            return;
        };
        let (cache, wanted_at) = (&self.scheduler.fleet, Time::now());
        let _only_reader = cache.reading.lock().await;
        let is_usable = cache.latest.borrow().as_ref().is_some_and(
            |Listed {
                 asked_at,
                 answered_at,
                 fleet,
             }| match fleet {
                Ok(_) => (oldest..=Time::now()).contains(asked_at),
                // Those who queued behind a call that hung do not each try again.
                Err(_) => (oldest.max(wanted_at - LONGEST_AGE_OF_A_FAILURE)..=Time::now())
                    .contains(answered_at),
            },
        );
        if !is_usable {
            let asked_at = Time::now();
            let fleet = cloud.fleet(&group).await.map_err(|error| error.message);
            cache.latest.replace(Some(Listed {
                asked_at,
                answered_at: Time::now(),
                fleet,
            }));
        }
    }

    pub(super) fn standing(&self) -> Standing {
        standing(&self.view(), &self.host_name(), self.phase())
    }

    fn view(&self) -> View {
        let not_yet = || "the cloud has not answered yet".to_owned();
        match (&self.clouds.cloud, self.sight.facts().stage) {
            (Err(fault), _) => View::Unreadable(fault.clone()),
            (Ok(None), _) => View::OffCloud,
            (_, None) => View::Unreadable(self.problems.get("membership").unwrap_or_else(not_yet)),
            (_, Some(reading)) if reading.value == Stage::Outside => {
                let life = self.life.get();
                View::Outside {
                    confirmed_for: reading.at.since(life.outside_since.unwrap_or(reading.at)),
                    was_member: life.was_member,
                }
            }
            _ => match self.scheduler.fleet.latest.borrow().clone() {
                Some(Listed { fleet, .. }) => fleet.map_or_else(View::Unreadable, View::Member),
                None => View::Unreadable(not_yet()),
            },
        }
    }
}

/// Counts a claim as under way until it is dropped, which also covers a caller that hangs up.
struct Claiming<'a>(&'a Agent);

impl<'a> Claiming<'a> {
    fn begin(agent: &'a Agent) -> Self {
        agent.scheduler.claiming.update(|count| count + 1);
        Claiming(agent)
    }
}

impl Drop for Claiming<'_> {
    fn drop(&mut self) {
        self.0.scheduler.claiming.update(|count| count - 1);
    }
}
