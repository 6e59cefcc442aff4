//! Adds and removes workers.

use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::{info, warn};

use super::holds;
use crate::agent::Agent;
use crate::agent::changes::Change;
use crate::apps::Managed;
use crate::lifecycle::Phase;
use crate::pm2::App;
use crate::protocol::EventKind;
use crate::scaling::{Advice, Load, Reason};
use crate::settings::ScalingMode;
use crate::time::{Time, millis, seconds, spoken};

const PAUSE_BETWEEN_OBSERVATIONS: Duration = seconds(60);

/// Begins the step unless something stands in its way. Returns the reason for status.
pub async fn take(agent: &'static Agent, managed: &Managed, load: &Load, advice: Advice) -> Reason {
    let (name, from) = (&managed.app.name, load.workers);
    let why = advice
        .reason
        .explained(load, &managed.settings.scaling, agent.cpus);
    if agent.settings.host.scaling == ScalingMode::Observe {
        let mut sizing = agent.sizing.borrow_mut();
        let last = &mut sizing.entry(name.clone()).or_default().last_observed;
        if last.is_none_or(|last| Time::now().since(last) >= PAUSE_BETWEEN_OBSERVATIONS) {
            *last = Some(Time::now());
            info!(
                "would scale {name:?} from {from} to {}: {why}",
                advice.workers
            );
        }
        return Reason::Observing;
    }

    // The advice rests on a list that may be seconds old.
    let Some(apps) = agent.fresh_apps(Duration::ZERO).await else {
        return Reason::Changing;
    };
    let pids = |app: &App| {
        app.workers
            .iter()
            .map(|worker| worker.pid)
            .collect::<Vec<_>>()
    };
    let Some(current) = apps
        .named(name)
        .filter(|current| pids(&current.app) == pids(&managed.app))
    else {
        return Reason::Changing;
    };
    if let Some(reason) = holds::hold(agent, &apps, current, Time::now())
        .or(holds::is_reloading(&agent.home).then_some(Reason::Changing))
    {
        return reason;
    }

    let app = current.app.clone();
    let last_busy = app
        .workers
        .iter()
        .rposition(|worker| agent.ledger.get().occupies(worker.pid));
    let to = advice.workers.max(last_busy.map_or(0, |index| index + 1));
    if to == from {
        return Reason::RunningTask;
    }
    agent.policies.update(|policies| {
        policies.retain(|name, _| apps.named(name).is_some());
        policies
            .entry(name.clone())
            .or_default()
            .stepped(to > from, Time::now());
    });
    agent.count(
        "scaling_steps_total",
        &[
            ("app", name),
            ("direction", if to > from { "up" } else { "down" }),
        ],
    );
    let details = json!({ "app": name, "from": from, "to": to, "code": advice.reason });
    agent.record(
        EventKind::Scale,
        format!("scaling {name:?} from {from} to {to}: {why}"),
        details,
    );

    let head_for = move |name: &str, size| {
        agent
            .sizing
            .borrow_mut()
            .entry(name.to_owned())
            .or_default()
            .heading_for = size
    };
    head_for(name, Some(to));
    spawn_local(async move {
        if to > from {
            grow(agent, &app, to).await
        } else {
            shrink(agent, &app, to).await
        }
        head_for(&app.name, None);
    });
    advice.reason
}

/// PM2 gives a copy the lowest free instance number, so the next is asked for only once the last is listed.
async fn grow(agent: &'static Agent, app: &App, to: usize) {
    let is_wanted = || !matches!(agent.phase(), Phase::Draining | Phase::Drained);
    let listed = async || {
        agent
            .recent_apps(Duration::ZERO)
            .await
            .named(&app.name)
            .map_or(0, |managed| managed.app.workers.len())
    };
    let mut calls = Vec::new();
    for size in app.workers.len()..to {
        if !is_wanted() {
            break;
        }
        let call = agent.change(Change::Duplicate, app, &app.workers[0]);
        while !call.is_finished() && listed().await <= size {
            sleep(millis(20)).await;
        }
        calls.push(call);
        if listed().await != size + 1 {
            break;
        }
    }
    join_all(calls).await;
}

/// Removes the highest instance numbers, so instance 0 always stays.
async fn shrink(agent: &'static Agent, app: &App, to: usize) {
    if !app.has_own_kill_timeout {
        warn!(
            "{:?} has the default kill_timeout, so a removed worker has only {} to finish its requests",
            app.name,
            spoken(app.kill_timeout)
        );
    }
    join_all(
        app.workers[to..]
            .iter()
            .rev()
            .map(|worker| agent.change(Change::Delete, app, worker)),
    )
    .await;
}
