//! Samples every app's workers once a second, asks the policy, and takes its steps.

mod holds;
mod steps;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval};

use super::{Agent, listing, report};
use crate::apps::{Apps, Managed};
use crate::host::{self, Sampler, Usage};
use crate::lifecycle::Phase;
use crate::pm2::{App, Worker, WorkerState};
use crate::protocol::AppStatus;
use crate::scaling::{Advice, Limits, Load, Policy, Reason, is_host_busy, spare_memory};
use crate::time::{Time, seconds, tenths};

/// A worker is taken to reach its full size no sooner than this.
const SHORTEST_GROWING_TIME: Duration = seconds(10);

pub type Policies = BTreeMap<String, Policy>;
type Usages = HashMap<u32, Usage>;

/// What the scaler knows of each app.
pub type Sizing = HashMap<String, AppSizing>;

#[derive(Default)]
pub struct AppSizing {
    load: Load,
    reason: Option<Reason>,
    /// The size that a step under way is heading for.
    heading_for: Option<usize>,
    restarts: holds::Restarts,
    last_observed: Option<Time>,
}

pub async fn run(agent: &'static Agent) {
    let mut sampler = Sampler::default();
    let mut ticks = interval(seconds(1));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        // Sampled before the list is renewed, so that a slow daemon cannot stretch one second and squeeze the next.
        let apps = agent.apps();
        let workers = apps
            .all
            .iter()
            .flat_map(|managed| managed.app.workers_in(WorkerState::Online));
        let pids: Vec<u32> = workers.map(|worker| worker.pid).collect();
        let usages = sampler.sample(&pids);
        if usages.len() < pids.len() {
            agent.listing.outdate();
        }

        let apps = agent.recent_apps(listing::AT_REST).await;
        agent
            .sizing
            .borrow_mut()
            .retain(|name, sizing| apps.named(name).is_some() || sizing.heading_for.is_some());
        for managed in &apps.all {
            judge(agent, &apps, managed, &usages).await;
        }
        agent.sample_history();
        report::publish(agent);
    }
}

fn age(worker: &Worker, now: Time) -> Duration {
    now.since(worker.started_at)
}

async fn judge(agent: &'static Agent, apps: &Apps, managed: &Managed, usages: &Usages) {
    let (app, rules, now) = (&managed.app, &managed.settings.scaling, Time::now());
    let load = Load::of(
        app.active().map(|worker| {
            (
                age(worker, now),
                usages.get(&worker.pid).and_then(|usage| usage.cpu),
            )
        }),
        rules,
    );
    let hold = holds::hold(agent, apps, managed, now);

    let advice = if let Some(reason) = hold {
        agent
            .policies
            .get_mut()
            .get_mut(&app.name)
            .map(Policy::forget_streaks);
        Advice {
            workers: load.workers,
            reason,
        }
    } else {
        let may_grow =
            load.workers < rules.floor() || load.mean() >= Some(rules.scale_cpu_threshold);
        let limits = Limits {
            ceiling: rules.ceiling(agent.cpus),
            room: if may_grow {
                room(agent, apps, app, usages, now)
            } else {
                0
            },
            is_host_busy: is_host_busy(
                usages.values().filter_map(|usage| usage.cpu).sum(),
                agent.cpus,
            ),
        };
        agent
            .policies
            .get_mut()
            .entry(app.name.clone())
            .or_default()
            .advise(&load, rules, &limits, now)
    };
    let reason = match advice.workers {
        workers if workers == load.workers => advice.reason,
        workers if workers < load.workers && agent.phase() == Phase::Leaving => Reason::Leaving,
        _ => steps::take(agent, managed, &load, advice).await,
    };
    let mut sizing = agent.sizing.borrow_mut();
    let sizing = sizing.entry(app.name.clone()).or_default();
    (sizing.load, sizing.reason) = (load, Some(reason));
}

/// How many more workers of `app` fit. Those of any app that are young, or not yet started, count at their full size.
fn room(agent: &Agent, apps: &Apps, app: &App, usages: &Usages, now: Time) -> usize {
    let full_size = |app: &App| {
        app.active()
            .filter_map(|worker| usages.get(&worker.pid))
            .map(|usage| usage.resident_bytes)
            .max()
    };
    let promised = |Managed { app, settings }: &Managed| {
        let growing_time = settings.scaling.warmup_seconds.max(SHORTEST_GROWING_TIME);
        let grown = app
            .active()
            .filter(|worker| age(worker, now) >= growing_time)
            .count();
        let heading_for = agent
            .sizing
            .borrow()
            .get(&app.name)
            .and_then(|sizing| sizing.heading_for);
        let coming = heading_for.unwrap_or_default().max(app.active().count()) - grown;
        coming as u64 * full_size(app).unwrap_or_default()
    };
    let memory = host::memory(&host::root());
    let spare = spare_memory(
        memory.total,
        memory.available,
        apps.all.iter().map(promised).sum(),
    );
    spare
        .checked_div(full_size(app).unwrap_or_default())
        .unwrap_or_default() as usize
}

impl Agent {
    pub fn app_statuses(&self) -> Vec<AppStatus> {
        let (apps, sizing) = (self.apps(), self.sizing.borrow());
        let status = |managed: &Managed| {
            let (app, rules) = (&managed.app, &managed.settings.scaling);
            let (load, latest) = sizing
                .get(&app.name)
                .map(|sizing| (sizing.load, sizing.reason))
                .unwrap_or_default();
            let lasting = apps.lasting_hold(managed, &self.settings, self.cpus);
            let code = lasting
                .or(latest.filter(|reason| !reason.is_lasting()))
                .unwrap_or(Reason::WarmingUp);
            let detail = match code {
                Reason::BadSetting => managed.settings.scaling_fault.as_ref(),
                Reason::OtherScaler => apps.other_scaler.as_ref(),
                _ => None,
            };
            AppStatus {
                name: app.name.clone(),
                workers: app.active().count(),
                cpu: load.mean().map(tenths),
                scaled: lasting.is_none(),
                min_workers: rules.floor(),
                max_workers: rules.ceiling(self.cpus),
                code,
                reason: code.explained(&load, rules, self.cpus)
                    + &detail
                        .map(|detail| format!(": {detail}"))
                        .unwrap_or_default(),
            }
        };
        apps.all.iter().map(status).collect()
    }
}
