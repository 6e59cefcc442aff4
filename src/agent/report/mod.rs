//! What the module shows of itself: status, `pm2 describe`, `/ready` and `/metrics`. It only reads the other parts.

mod metrics;
mod port;
mod status;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use port::Pages;
use serde_json::{Value, json};

use super::drainer::Drainer;
use super::fleet::Members;
use super::instance::Instance;
use super::journal::Journal;
use super::listing::Listing;
use super::monitor::Monitor;
use super::problems::Problems;
use super::scaler::Scaler;
use super::storage::View;
use crate::drain::Record;
use crate::protocol::Guarantee;
use crate::settings::{Provider, Settings};
use crate::tasks::Ledger;
use crate::text::json_name;
use crate::time::seconds;

/// Sends a message to the daemon over the module's own IPC channel.
#[derive(Clone)]
pub struct DaemonChannel(pub Rc<dyn Fn(String)>);

impl DaemonChannel {
    pub fn tell(&self, kind: &str, data: Value) {
        (self.0)(json!({ "type": kind, "data": data }).to_string());
    }
}

pub struct Reporter {
    pub settings: Rc<Settings>,
    pub provider: Provider,
    pub guarantee: Guarantee,
    pub drain: View<Record>,
    pub ledger: View<Ledger>,
    pub instance: Rc<Instance>,
    pub members: Rc<Members>,
    pub listing: Rc<Listing>,
    pub drainer: Rc<Drainer>,
    pub monitor: Rc<Monitor>,
    pub scaler: Rc<Scaler>,
    pub journal: Rc<Journal>,
    pub problems: Problems,
    pub pages: Arc<Pages>,
}

impl Reporter {
    pub async fn run(self: Rc<Self>, daemon: DaemonChannel) {
        let host = &self.settings.host;
        self.publish();
        if let Some(port) = host.http_port {
            let explain = |error| {
                format!(
                    "could not listen on {}:{port} ({error}); check http_host and http_port",
                    host.http_host
                )
            };
            self.problems.unless_failed(
                "port",
                port::serve((host.http_host, port).into(), self.pages.clone()).map_err(explain),
            );
        }
        let (mut described, mut lists) = (BTreeMap::new(), self.listing.lists());
        loop {
            self.describe(&mut described, &daemon);
            self.publish();
            tokio::select! {
                () = self.instance.next_change(seconds(if host.http_port.is_some() { 1 } else { 3600 })) => {}
                _ = lists.changed() => {}
            }
        }
    }

    /// Brings `/ready` and `/metrics` up to date.
    fn publish(&self) {
        if self.settings.host.http_port.is_some() {
            self.pages
                .is_ready
                .store(self.is_ready(), Ordering::Relaxed);
            *self.pages.metrics.lock().unwrap() = self.metrics().into();
            if self.pages.ready_was_polled.swap(false, Ordering::Relaxed) {
                self.instance.note_ready_poll();
            }
        }
    }

    fn describe(&self, described: &mut BTreeMap<String, Value>, daemon: &DaemonChannel) {
        // PM2 cannot remove a key, so a deleted app stays, at zero.
        let mut values: BTreeMap<String, Value> = described
            .keys()
            .map(|key| (key.clone(), json!({ "value": 0 })))
            .collect();
        values.insert(
            "Phase".into(),
            json!({ "value": json_name(self.instance.phase()) }),
        );
        for managed in &self.listing.apps().all {
            values.insert(
                format!("Workers: {}", managed.app.id),
                json!({ "value": managed.app.active().count() }),
            );
        }
        if values != *described {
            daemon.tell("axm:monitor", json!(values));
            *described = values;
        }
    }
}
