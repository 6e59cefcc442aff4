//! Polls the metadata service.

use std::rc::Rc;

use serde_json::json;
use tokio::time::sleep;

use super::Instance;
use crate::agent::storage::Storage;
use crate::agent::webhook::Alert;
use crate::lifecycle::{Reading, Seen, is_stale};
use crate::protocol::EventKind;
use crate::time::Moment;

/// Maintenance is announced days ahead.
const POLLS_PER_MAINTENANCE_READ: u64 = 10;

pub async fn watch_spot(instance: Rc<Instance>) {
    while let Some(cloud) = &instance.cloud.notices {
        let answer = instance
            .problems
            .unless_failed("spot", cloud.interruption().await);
        let seen = answer.map_or(Seen::Unknown, |notice| {
            notice
                .filter(|notice| !is_stale(notice, Moment::now()))
                .into()
        });
        if instance.facts().interruption != seen {
            instance.observe(|facts| facts.interruption = seen);
        }
        instance.inner.spot_tried.set(()).ok();
        sleep(instance.settings.host.poll_seconds).await;
    }
    instance.inner.spot_tried.set(()).ok();
}

pub async fn watch_identity_and_target(instance: Rc<Instance>, storage: Rc<Storage>) {
    let Instance {
        cloud,
        problems,
        inner,
        ..
    } = &*instance;
    while let Some(notices) = &cloud.notices {
        if instance.instance_id().is_none()
            && let Some(identity) = problems.unless_failed("identity", notices.identity().await)
        {
            storage.adopt(&identity.instance_id);
            instance.journal.sign_as(&identity.instance_id);
            inner.readings.borrow_mut().identity = Some(identity);
            instance.step();
            inner.group_wanted.notify_one();
        }
        if let Some(advisories) = &cloud.advisories
            && let Some(Some(target)) = problems.unless_failed("target", advisories.target().await)
        {
            let previous = instance.facts().target;
            instance
                .note(|facts| facts.target = Some(Reading::after(previous, target, Moment::now())));
            if previous.is_none_or(|previous| previous.value != target) {
                instance.step();
                inner.group_wanted.notify_one();
            }
        }
        inner.target_tried.set(()).ok();
        sleep(instance.settings.host.poll_seconds).await;
    }
    inner.target_tried.set(()).ok();
}

/// Rebalance advice and maintenance events. Each is announced once, also across restarts.
pub async fn watch_advice(instance: Rc<Instance>) {
    let Some(cloud) = &instance.cloud.advisories else {
        return;
    };
    instance.inner.target_tried.wait().await;
    for poll in 0.. {
        let advice = instance
            .problems
            .unless_failed("rebalance", cloud.rebalance().await);
        let seen = advice.map_or(Seen::Unknown, |advice| {
            follow_episode(&instance, advice).into()
        });
        if instance.facts().rebalance != seen {
            instance.observe(|facts| facts.rebalance = seen);
        }

        if poll % POLLS_PER_MAINTENANCE_READ == 0
            && let Some(events) = instance
                .problems
                .unless_failed("maintenance", cloud.maintenance().await)
            && events != instance.memory.get().announced_maintenance
        {
            let known = instance.memory.update(|memory| {
                std::mem::replace(&mut memory.announced_maintenance, events.clone())
            });
            for event in events.iter().filter(|event| !known.contains(event)) {
                let (text, details) = (
                    format!("scheduled maintenance: {event}"),
                    json!({ "event": event }),
                );
                instance
                    .journal
                    .announce(Alert::Maintenance, EventKind::Notice, text, details);
            }
        }
        sleep(instance.settings.host.poll_seconds).await;
    }
}

/// An episode lasts until the advice is seen to be gone, and goes by its first time, since that may move with every read.
fn follow_episode(instance: &Instance, advice: Option<String>) -> Option<String> {
    let episode = instance.memory.get().announced_advice.clone();
    if episode.is_some() == advice.is_some() {
        return episode;
    }
    instance
        .memory
        .update(|memory| memory.announced_advice.clone_from(&advice));
    if let Some(at) = &advice {
        let text = format!(
            "rebalance advice from {at}: this spot instance is at a raised risk of interruption"
        );
        instance.journal.announce(
            Alert::Rebalance,
            EventKind::Notice,
            text,
            json!({ "notice_time": at }),
        );
    }
    advice
}
