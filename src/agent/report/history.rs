//! Keeps recent events, and samples of each app's workers and CPU.

use std::time::Duration;

use serde::Serialize;
use serde_json::value::to_raw_value;

use crate::agent::Agent;
use crate::protocol::{Event, EventKind, Sample};
use crate::time::{Time, seconds};

/// For each kind, so that a frequent task does not push the drains out.
const MOST_EVENTS: usize = 100;
const SAMPLE_PERIOD: Duration = seconds(30);
const SAMPLES_KEPT_FOR: Duration = seconds(2 * 3600);
/// Samples are also written with every event.
const SAMPLES_PER_WRITE: i64 = 10;

impl Agent {
    /// Logs the event and adds it to the history.
    pub fn record(&self, kind: EventKind, text: String, details: impl Serialize) {
        tracing::info!("{text}");
        self.add_event(kind, text, details);
    }

    pub(super) fn add_event(&self, kind: EventKind, text: String, details: impl Serialize) {
        self.history.update(|history| {
            history.events.push(Event {
                at: Time::now(),
                kind,
                text,
                details: to_raw_value(&details).unwrap_or_default(),
            });
            let is_alike = |event: &Event| event.kind == kind;
            if history
                .events
                .iter()
                .filter(|event| is_alike(event))
                .count()
                > MOST_EVENTS
            {
                history
                    .events
                    .iter()
                    .position(is_alike)
                    .map(|oldest| history.events.remove(oldest));
            }
        });
    }

    /// Takes a sample when a new period has begun.
    pub fn sample_history(&self) {
        let (now, period) = (Time::now(), |time: Time| {
            time.0 / SAMPLE_PERIOD.as_millis() as i64
        });
        let newest = self
            .history
            .get()
            .samples
            .values()
            .filter_map(|samples| samples.back())
            .map(|sample| sample.at)
            .max();
        if newest.map(period) == Some(period(now)) || self.apps().all.is_empty() {
            return;
        }
        let mut history = self.history.get_mut();
        for app in self.app_statuses() {
            history
                .samples
                .entry(app.name)
                .or_default()
                .push_back(Sample {
                    at: now,
                    workers: app.workers,
                    cpu: app.cpu,
                });
        }
        history.samples.retain(|_, samples| {
            samples.retain(|sample| sample.at <= now && now.since(sample.at) < SAMPLES_KEPT_FOR);
            !samples.is_empty()
        });
        drop(history);
        if period(now) % SAMPLES_PER_WRITE == 0 {
            self.history.save();
        }
    }
}
