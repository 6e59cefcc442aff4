//! Watches the cloud, and turns what it says into facts for the lifecycle machine.

mod group;
mod notices;

use std::cell::{Ref, RefCell};

use tokio::sync::{Notify, SetOnce};
use tokio::task::spawn_local;

use super::Agent;
use crate::cloud::{Identity, Membership};
use crate::lifecycle::{Facts, Stage};

#[derive(Default)]
pub struct Sight {
    facts: RefCell<Facts>,
    identity: RefCell<Option<Identity>>,
    membership: RefCell<Option<Membership>>,
    /// Set when the watcher's first attempt is over, whether or not it worked.
    spot_tried: SetOnce<()>,
    target_tried: SetOnce<()>,
    group_tried: SetOnce<()>,
    group_wanted: Notify,
}

impl Sight {
    pub fn facts(&self) -> Ref<'_, Facts> {
        self.facts.borrow()
    }

    pub fn note(&self, change: impl FnOnce(&mut Facts)) {
        change(&mut self.facts.borrow_mut());
    }

    pub fn identity(&self) -> Option<Identity> {
        self.identity.borrow().clone()
    }

    pub fn instance_id(&self) -> Option<String> {
        self.identity().map(|identity| identity.instance_id)
    }

    /// The last one read.
    pub fn membership(&self) -> Option<Membership> {
        self.membership.borrow().clone()
    }

    pub fn group(&self) -> Option<String> {
        self.membership()?.group
    }

    /// Whether a balancer sends requests here, or cannot be ruled out.
    pub fn may_be_balanced(&self) -> bool {
        let facts = self.facts();
        let in_group = facts
            .last_stage()
            .map_or(facts.target.is_some(), |stage| stage != Stage::Outside);
        in_group
            && facts
                .balancing
                .as_ref()
                .is_none_or(|balancing| balancing.exists())
    }

    pub fn read_group_now(&self) {
        self.group_wanted.notify_one();
    }

    fn first_tries(&self) -> [&SetOnce<()>; 3] {
        [&self.spot_tried, &self.target_tried, &self.group_tried]
    }

    /// Until then, an instance that is leaving looks like one in service.
    pub fn has_looked(&self) -> bool {
        self.first_tries().iter().all(|tried| tried.initialized())
    }

    pub async fn first_look(&self) {
        for tried in self.first_tries() {
            tried.wait().await;
        }
    }
}

/// Each watcher has a loop of its own, so that a call that hangs in one never delays another.
pub fn start(agent: &'static Agent) {
    let Some(cloud) = agent.clouds.cloud() else {
        return agent
            .sight
            .first_tries()
            .iter()
            .for_each(|tried| _ = tried.set(()));
    };
    spawn_local(notices::watch_spot(agent, cloud));
    spawn_local(notices::watch_target(agent, cloud));
    spawn_local(notices::watch_advice(agent, cloud));
    spawn_local(group::watch(agent, cloud));
}
