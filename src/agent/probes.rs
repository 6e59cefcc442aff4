//! Finds out whether the apps are ready: after a start or a drain, and while a launch hook waits.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::header::CONNECTION;
use tokio::net::TcpStream;
use tokio::time::timeout;
use url::Url;

use super::{Agent, listing, report};
use crate::apps::Managed;
use crate::cloud::{Proxy, describe_failure, http_client};
use crate::lifecycle::{AppHealth, Health, Phase, unready_reason};
use crate::pm2::WorkerState;
use crate::time::{Time, millis, seconds};

const PERIOD: Duration = millis(500);
const TIMEOUT: Duration = seconds(2);

/// Answers in a row, counted for one set of pids so that a restart begins anew.
type Streaks = HashMap<String, (Vec<u32>, u32)>;

pub async fn run(agent: &'static Agent) {
    // After a reboot the instance may be on its way out, and must not look ready meanwhile.
    agent.sight.first_look().await;
    let mut streaks = Streaks::new();
    loop {
        if !is_wanted(agent) {
            // A later launch must prove itself again.
            streaks.clear();
            agent.sight.note(|facts| facts.apps_ready = false);
            agent.course.next_change(Duration::MAX).await;
            continue;
        }

        let apps = agent
            .fresh_apps(if agent.phase() == Phase::Launching {
                PERIOD
            } else {
                listing::AT_REST
            })
            .await;
        if let Some(apps) = apps {
            let healths = join_all(
                apps.all
                    .iter()
                    .map(|managed| examine(agent, managed, &streaks)),
            )
            .await;
            let answers = |app: &AppHealth| {
                if let Health::Probed { answers, .. } = app.health {
                    answers
                } else {
                    0
                }
            };
            streaks = apps
                .all
                .iter()
                .zip(&healths)
                .map(|(managed, app)| (app.name.clone(), (pids(managed), answers(app))))
                .collect();
            if is_wanted(agent) {
                conclude(
                    agent,
                    unready_reason(&healths, &agent.settings.host.required_apps),
                );
            }
        }
        agent.course.next_change(PERIOD).await;
    }
}

fn is_wanted(agent: &Agent) -> bool {
    let (phase, life) = (agent.phase(), agent.life.get());
    !phase.is_going() && (!life.proved_ready || life.machine.is_waiting())
}

fn conclude(agent: &'static Agent, unready: Option<String>) {
    let is_ready = unready.is_none();
    agent.course.unready.replace(unready);
    if is_ready != agent.sight.facts().apps_ready {
        agent.life.get_mut().proved_ready |= is_ready;
        agent.observe(|facts| facts.apps_ready = is_ready);
        report::publish(agent);
    }
}

fn pids(managed: &Managed) -> Vec<u32> {
    managed.app.active().map(|worker| worker.pid).collect()
}

async fn examine(agent: &Agent, managed: &Managed, streaks: &Streaks) -> AppHealth {
    let app = &managed.app;
    let health = if agent.drain.get().owes(&app.name) {
        Health::Down("is starting again after a drain")
    } else if app.is_stopped() {
        Health::Stopped
    } else if app.has(WorkerState::Errored) || app.has(WorkerState::Crashed) {
        Health::Down("has crashed")
    } else if app.has(WorkerState::Launching) || app.has(WorkerState::Stopping) {
        Health::Down("is starting")
    } else if let Some(url) = &managed.settings.lifecycle.ready_url {
        let so_far = streaks
            .get(&app.name)
            .filter(|(known, _)| *known == pids(managed))
            .map_or(0, |(_, answers)| *answers);
        match timeout(TIMEOUT, probe(url))
            .await
            .unwrap_or_else(|_| Err("no answer in time".into()))
        {
            Ok(()) => Health::Probed {
                answers: so_far + 1,
                failure: String::new(),
            },
            Err(failure) => Health::Probed {
                answers: 0,
                failure,
            },
        }
    } else {
        // The list shows no restart that came after it.
        let last_start = app
            .active()
            .map(|worker| worker.started_at)
            .max()
            .unwrap_or_else(Time::now);
        let youngest = Time::now()
            .since(last_start)
            .saturating_sub(agent.listing.age());
        Health::Unprobed {
            youngest,
            warmup: managed.settings.scaling.warmup_seconds,
        }
    };
    AppHealth {
        name: app.name.clone(),
        health,
    }
}

async fn probe(url: &Url) -> Result<(), String> {
    if url.scheme() == "tcp" {
        let address = format!(
            "{}:{}",
            url.host_str().unwrap_or_default(),
            url.port().unwrap_or_default()
        );
        return TcpStream::connect(address)
            .await
            .map(drop)
            .map_err(|error| error.to_string());
    }
    // An idle connection of ours would hold up a drain, which waits for the apps' connections to end.
    let request = http_client(Proxy::Never, url)?
        .get(url.clone())
        .header(CONNECTION, "close");
    let status = request.send().await.map_err(describe_failure)?.status();
    if status.is_success() || status.is_redirection() {
        Ok(())
    } else {
        Err(format!("HTTP {status}"))
    }
}
