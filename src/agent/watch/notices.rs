//! Polls the metadata service.

use serde_json::json;
use tokio::time::sleep;

use crate::agent::Agent;
use crate::agent::report::Alert;
use crate::cloud::Cloud;
use crate::lifecycle::{Reading, Seen, is_stale};
use crate::protocol::EventKind;
use crate::time::Time;

/// Maintenance is announced days ahead.
const POLLS_PER_MAINTENANCE_READ: u64 = 10;

pub async fn watch_spot(agent: &'static Agent, cloud: &dyn Cloud) {
    loop {
        let answer = agent
            .problems
            .unless_failed("spot", cloud.interruption().await);
        let seen = answer.map_or(Seen::Unknown, |notice| {
            notice
                .filter(|notice| !is_stale(notice, Time::now()))
                .into()
        });
        if agent.sight.facts().interruption != seen {
            agent.observe(|facts| facts.interruption = seen);
        }
        agent.sight.spot_tried.set(()).ok();
        sleep(agent.settings.host.poll_seconds).await;
    }
}

pub async fn watch_target(agent: &'static Agent, cloud: &dyn Cloud) {
    loop {
        if agent.sight.identity().is_none()
            && let Some(identity) = agent
                .problems
                .unless_failed("identity", cloud.identity().await)
        {
            agent.adopt_state(&identity.instance_id);
            agent.sight.identity.replace(Some(identity));
            agent.sight.read_group_now();
        }
        if let Some(Some(target)) = agent.problems.unless_failed("target", cloud.target().await) {
            let previous = agent.sight.facts().target;
            agent
                .sight
                .note(|facts| facts.target = Some(Reading::after(previous, target, Time::now())));
            if previous.is_none_or(|previous| previous.value != target) {
                agent.step_life();
                agent.sight.read_group_now();
            }
        }
        agent.sight.target_tried.set(()).ok();
        sleep(agent.settings.host.poll_seconds).await;
    }
}

/// Rebalance advice and maintenance events. Each is announced once, also across restarts.
pub async fn watch_advice(agent: &'static Agent, cloud: &dyn Cloud) {
    agent.sight.target_tried.wait().await;
    for poll in 0.. {
        let seen = agent
            .problems
            .unless_failed("rebalance", cloud.rebalance().await)
            .map_or(Seen::Unknown, Seen::from);
        if agent.sight.facts().rebalance != seen {
            if let Some(at) = seen.present()
                && agent
                    .life
                    .update(|life| life.announced_advice.replace(at.clone()))
                    .as_ref()
                    != Some(at)
            {
                let text = format!(
                    "rebalance advice from {at}: this spot instance is at a raised risk of interruption"
                );
                agent.announce(
                    Alert::Rebalance,
                    EventKind::Notice,
                    text,
                    json!({ "notice_time": at }),
                );
            }
            agent.observe(|facts| facts.rebalance = seen);
        }

        if poll % POLLS_PER_MAINTENANCE_READ == 0
            && let Some(events) = agent
                .problems
                .unless_failed("maintenance", cloud.maintenance().await)
        {
            let known = agent
                .life
                .update(|life| std::mem::replace(&mut life.announced_maintenance, events.clone()));
            for event in events.iter().filter(|event| !known.contains(event)) {
                agent.announce(
                    Alert::Maintenance,
                    EventKind::Notice,
                    format!("scheduled maintenance: {event}"),
                    json!({ "event": event }),
                );
            }
        }
        sleep(agent.settings.host.poll_seconds).await;
    }
}
