//! The states of an app or of the host in which its CPU is not judged at all.

use std::collections::HashMap;
use std::time::Duration;

use crate::agent::Agent;
use crate::apps::{Apps, Managed};
use crate::home::Home;
use crate::lifecycle::Phase;
use crate::pm2::{App, WorkerState};
use crate::scaling::Reason;
use crate::time::{Time, seconds};

/// Two restarts of one worker within this time are a crash loop.
const CRASH_WINDOW: Duration = seconds(60);
/// PM2 itself ignores an older lock.
const RELOAD_LOCK_LIFE: Duration = seconds(30);

/// For each worker: its restart count, and when it last rose twice.
#[derive(Default)]
pub struct Restarts(HashMap<u64, (u64, [Time; 2])>);

impl Restarts {
    fn show_a_loop(&mut self, app: &App, now: Time) -> bool {
        self.0
            .retain(|id, _| app.workers.iter().any(|worker| worker.id == *id));
        for worker in &app.workers {
            let (count, times) = self
                .0
                .entry(worker.id)
                .or_insert((worker.restarts, Default::default()));
            for _ in 0..worker.restarts.saturating_sub(*count).min(2) {
                *times = [times[1], now];
            }
            *count = worker.restarts;
        }
        self.0
            .values()
            .any(|(_, [earlier, _])| now.since(*earlier) < CRASH_WINDOW)
    }
}

pub fn hold(agent: &Agent, apps: &Apps, managed: &Managed, now: Time) -> Option<Reason> {
    let app = &managed.app;
    let mut sizing = agent.sizing.borrow_mut();
    let sizing = sizing.entry(app.name.clone()).or_default();
    let loops = sizing.restarts.show_a_loop(app, now);
    let holds = [
        (
            Reason::Draining,
            matches!(agent.phase(), Phase::Draining | Phase::Drained),
        ),
        (Reason::Stopped, app.has(WorkerState::Stopped)),
        (
            Reason::CrashLooping,
            loops || app.has(WorkerState::Crashed) || app.has(WorkerState::Errored),
        ),
        (
            Reason::Changing,
            app.has(WorkerState::Launching) || app.has(WorkerState::Stopping),
        ),
        (
            Reason::Changing,
            sizing.heading_for.is_some() || agent.drain.get().owes(&app.name),
        ),
    ];
    let passing = holds
        .into_iter()
        .find_map(|(reason, applies)| applies.then_some(reason));
    apps.lasting_hold(managed, &agent.settings, agent.cpus)
        .or(passing)
}

pub fn is_reloading(home: &Home) -> bool {
    let locked_at = std::fs::read_to_string(home.reload_lock())
        .ok()
        .and_then(|text| text.trim().parse().ok());
    locked_at.is_some_and(|at| Time::now().since(Time(at)) < RELOAD_LOCK_LIFE)
}
