//! Undoes a drain: starts exactly the workers that it stopped, then registers with the target groups that it left.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tracing::warn;

use crate::agent::changes::Change;
use crate::agent::{Agent, listing};
use crate::lifecycle::Stage;
use crate::pm2::{App, WorkerState};
use crate::protocol::EventKind;
use crate::time::{millis, seconds};

const TICK: Duration = millis(250);
/// At boot PM2 lists an app's workers one by one.
const STEADY_FOR: Duration = seconds(2);
/// At boot modules start before apps; after this long, an app that is missing was deleted.
const LONGEST_ABSENCE: Duration = seconds(600);
/// The balancer has health checks of its own, so registering waits no longer for readiness.
const READINESS_PATIENCE: Duration = seconds(60);
const RETRY_PAUSE: Duration = seconds(5);
const REGISTRATION_PATIENCE: Duration = seconds(3);

#[derive(Default)]
pub struct Restoring {
    began: Option<Instant>,
    /// By PM2's id. A start that worked is not repeated, or a job that ends would run in a loop.
    starts: HashMap<u64, Start>,
    back_since: HashMap<String, Instant>,
    registration_tried: Option<Instant>,
}

enum Start {
    Sent(JoinHandle<bool>),
    Worked,
    Failed(Instant),
}

impl Restoring {
    /// Returns the pause before the next tick.
    pub async fn advance(&mut self, agent: &'static Agent) -> Duration {
        if !agent.drain.get().stops.is_empty() {
            agent.drain.update(|record| record.stops.clear());
        }
        let owed = agent.drain.get().owed.clone();
        if owed.is_empty() && agent.drain.get().deregistered.is_empty() {
            return Duration::MAX;
        }
        // After a reboot the instance may still be on its way out.
        if !agent.sight.has_looked() {
            return TICK;
        }
        let elapsed = self.began.get_or_insert_with(Instant::now).elapsed();

        let is_urgent = !owed.is_empty() && elapsed < READINESS_PATIENCE;
        let apps = agent
            .fresh_apps(if is_urgent { TICK } else { listing::AT_REST })
            .await;
        let Some(apps) = apps.filter(|_| !agent.phase().is_going()) else {
            return TICK;
        };
        for (name, owed) in owed {
            match apps.named(&name) {
                Some(managed) if self.bring_back(agent, &managed.app, &owed.instances) => {
                    agent
                        .drain
                        .update(|record| record.repaid(&name, &agent.home));
                    agent.record(
                        EventKind::Drain,
                        format!("started {name:?} again"),
                        serde_json::json!({ "app": name }),
                    );
                }
                None if elapsed > LONGEST_ABSENCE => {
                    warn!("a drain stopped {name:?}, which PM2 no longer lists; it is forgotten");
                    agent.drain.update(|record| record.owed.remove(&name));
                }
                _ => {}
            }
        }

        let is_ready = agent.life.get().proved_ready || elapsed > READINESS_PATIENCE;
        if is_ready
            && self
                .registration_tried
                .is_none_or(|tried| tried.elapsed() > RETRY_PAUSE)
        {
            self.registration_tried = Some(Instant::now());
            register(agent).await;
        }
        TICK
    }

    /// Whether the app is back for good.
    fn bring_back(&mut self, agent: &'static Agent, app: &App, instances: &BTreeSet<u64>) -> bool {
        let mut is_back = true;
        for worker in app
            .workers
            .iter()
            .filter(|worker| instances.contains(&worker.instance))
        {
            if let Some(Start::Sent(call)) = self.starts.get_mut(&worker.id)
                && let Some(result) = futures_util::FutureExt::now_or_never(call)
            {
                self.starts.insert(
                    worker.id,
                    if result.unwrap_or(false) {
                        Start::Worked
                    } else {
                        Start::Failed(Instant::now())
                    },
                );
            }
            let start = self.starts.get(&worker.id);
            let is_changing =
                agent.changes.concern(worker) || worker.state == WorkerState::Stopping;
            let is_down =
                worker.state == WorkerState::Stopped && !matches!(start, Some(Start::Worked));
            let is_due = start.is_none_or(
                |start| matches!(start, Start::Failed(at) if at.elapsed() > RETRY_PAUSE),
            );
            if is_down && is_due && !is_changing {
                self.starts.insert(
                    worker.id,
                    Start::Sent(agent.change(Change::Start, app, worker)),
                );
            }
            is_back &= !is_down && !is_changing;
        }
        if !is_back {
            self.back_since.remove(&app.name);
        }
        is_back
            && self
                .back_since
                .entry(app.name.clone())
                .or_insert_with(Instant::now)
                .elapsed()
                >= STEADY_FOR
    }
}

async fn register(agent: &Agent) {
    let stage = agent.sight.facts().last_stage();
    let Some(cloud) = agent
        .clouds
        .cloud()
        .filter(|_| stage != Some(Stage::Outside))
    else {
        return agent.drain.update(|record| record.deregistered.clear());
    };
    if stage != Some(Stage::InService) {
        return;
    }
    let register = async |target_group: String| {
        let result = timeout(
            REGISTRATION_PATIENCE,
            cloud.set_registered(&target_group, true),
        )
        .await;
        let failure = result.map_or_else(
            |_| Some("no answer in time".into()),
            |result| result.err().map(|error| error.message),
        );
        if failure.is_none() {
            agent
                .drain
                .update(|record| record.deregistered.remove(&target_group));
            tracing::info!("registered with {target_group} again");
        }
        let problem =
            failure.map(|cause| format!("could not register with {target_group} again: {cause}"));
        agent
            .problems
            .set(&format!("register {target_group}"), problem);
    };
    let target_groups = agent.drain.get().deregistered.clone();
    join_all(target_groups.into_iter().map(register)).await;
}
