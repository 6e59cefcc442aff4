//! Everything that the agent tells the outside: status, problems, history, metrics, `/ready` and the webhook.

mod history;
mod metrics;
mod port;
mod problems;
mod status;
mod webhook;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use problems::Problems;
use serde_json::{Value, json};
pub use webhook::Alert;

use super::Agent;
use crate::text::word;
use crate::time::Time;

pub type SendToDaemon = Box<dyn Fn(String) + Send>;

pub struct Outlets {
    send: SendToDaemon,
    /// What `pm2 describe` shows.
    described: RefCell<BTreeMap<String, Value>>,
    counters: RefCell<metrics::Counters>,
    pages: Arc<port::Pages>,
    posts: webhook::Queue,
}

impl Outlets {
    pub fn new(send: SendToDaemon) -> Self {
        Outlets {
            send,
            described: RefCell::default(),
            counters: RefCell::default(),
            pages: Arc::default(),
            posts: Default::default(),
        }
    }

    pub fn tell_daemon(&self, kind: &str, data: Value) {
        (self.send)(json!({ "type": kind, "data": data }).to_string());
    }
}

pub fn start(agent: &'static Agent) {
    let host = &agent.settings.host;
    if let Some(port) = host.http_port {
        let explain = |error| {
            format!(
                "could not listen on {}:{port} ({error}); check http_host and http_port",
                host.http_host
            )
        };
        agent.problems.unless_failed(
            "port",
            port::serve((host.http_host, port).into(), agent.outlets.pages.clone())
                .map_err(explain),
        );
    }
    if let Some(url) = &host.webhook_url {
        tokio::task::spawn_local(webhook::deliver(agent, url));
    }
}

/// Brings `pm2 describe`, `/ready` and `/metrics` up to date.
pub fn publish(agent: &Agent) {
    describe(agent);
    if agent.settings.host.http_port.is_none() {
        return;
    }
    let pages = &agent.outlets.pages;
    pages.is_ready.store(agent.is_ready(), Ordering::Relaxed);
    *pages.metrics.lock().unwrap() = metrics::render(agent).into();
    if pages.ready_was_polled.swap(false, Ordering::Relaxed) {
        agent
            .life
            .update(|life| life.ready_polled_at = Some(Time(Time::now().0 / 60_000 * 60_000)));
    }
}

fn describe(agent: &Agent) {
    let mut described = agent.outlets.described.borrow_mut();
    // PM2 cannot remove a key, so a deleted app stays, at zero.
    let mut values: BTreeMap<String, Value> = described
        .keys()
        .map(|key| (key.clone(), json!({ "value": 0 })))
        .collect();
    values.insert("Phase".into(), json!({ "value": word(agent.phase()) }));
    for managed in &agent.apps().all {
        values.insert(
            format!("Workers: {}", managed.app.name),
            json!({ "value": managed.app.active().count() }),
        );
    }
    if values != *described {
        agent.outlets.tell_daemon("axm:monitor", json!(values));
        *described = values;
    }
}
