//! Adds and removes workers.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use serde_json::json;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::{info, warn};

use super::Scaler;
use crate::agent::changes::{Change, INTENT_PATIENCE};
use crate::agent::journal::Counter;
use crate::agent::listing::LONG_PATIENCE;
use crate::apps::Managed;
use crate::pm2::{App, Worker};
use crate::protocol::EventKind;
use crate::scaling::growth::{Finding, Guard, new_workers};
use crate::scaling::{Proposal, Reason};
use crate::settings::ScalingMode;
use crate::text::{counted, unique_token};
use crate::time::{Moment, millis, seconds, spoken};

const PAUSE_BETWEEN_OBSERVATIONS: Duration = seconds(60);
const GUARD_PERIOD: Duration = millis(400);

impl Scaler {
    /// Begins the step unless something stands in its way. Returns the reason for status.
    pub(super) fn begin_step(
        self: &Rc<Self>,
        managed @ Managed { app, .. }: &Managed,
        advice: Proposal,
        why: String,
    ) -> Reason {
        let from = app.workers.len();
        if let Some(reason) = self.hold_before_step(managed) {
            return reason;
        } else if self.settings.host.scaling == ScalingMode::Observe {
            if self
                .with_sizing(app, |sizing| sizing.last_observed)
                .is_none_or(|last| last.elapsed() >= PAUSE_BETWEEN_OBSERVATIONS)
            {
                self.with_sizing(app, |sizing| sizing.last_observed = Some(Moment::now()));
                info!(
                    "would scale {:?} from {from} to {}: {why}",
                    app.id, advice.workers
                );
            }
            return Reason::Observing;
        } else if self.is_reloading() {
            return Reason::Changing;
        } else if self.size_sparing_tasks(app, advice.workers) == from {
            return Reason::RunningTask;
        }
        self.with_sizing(app, |sizing| sizing.heading_for = Some(advice.workers));
        let (scaler, app) = (self.clone(), app.clone());
        spawn_local(async move {
            scaler.take_step(&app, advice, why).await;
            scaler.listing.since(Moment::now(), LONG_PATIENCE).await;
            scaler.with_sizing(&app, |sizing| sizing.heading_for = None);
        });
        advice.reason
    }

    fn size_sparing_tasks(&self, app: &App, size: usize) -> usize {
        let is_busy = |worker: &Worker| {
            worker
                .process
                .as_ref()
                .is_some_and(|process| self.ledger.get().occupies(process))
        };
        size.max(
            app.workers
                .iter()
                .rposition(is_busy)
                .map_or(0, |index| index + 1),
        )
    }

    async fn take_step(self: &Rc<Self>, judged: &App, advice: Proposal, why: String) -> Option<()> {
        // The advice rests on a list that may be seconds old.
        let apps = self.listing.since(Moment::now(), LONG_PATIENCE).await?;
        let managed = apps
            .get(&judged.id)
            .filter(|now| now.app.processes().eq(judged.processes()))?;
        let app = &managed.app;
        if !app.is_cluster {
            self.check_ports(app);
        }
        let (from, to) = (
            app.workers.len(),
            self.size_sparing_tasks(app, advice.workers),
        );
        if from == to || self.hold(&apps, managed).is_some() || self.is_reloading() {
            return None;
        }

        let token = unique_token();
        self.policies.update(|policies| {
            policies.retain(|id, scaling| apps.get(id).is_some() || scaling.guard.is_some());
            let scaling = policies.entry(app.id.clone()).or_default();
            scaling.policy.stepped(to > from, Moment::now());
            scaling.guard = (to > from).then(|| Guard::new(app, &token, Moment::now()));
        });
        self.journal.count(
            Counter::ScalingSteps,
            &[&app.id, if to > from { "up" } else { "down" }],
        );
        let details = json!({ "app": app.id, "from": from, "to": to, "code": advice.reason });
        self.journal.record(
            EventKind::Scale,
            format!("scaling {:?} from {from} to {to}: {why}", app.id),
            details,
        );
        self.policies.saved_within(INTENT_PATIENCE).await;
        if to > from {
            self.grow(app, to - from, &token).await;
        } else {
            self.shrink(app, to).await;
        }
        Some(())
    }

    async fn grow(self: &Rc<Self>, app: &App, count: usize, token: &str) {
        let (new, is_adding) = (
            new_workers(app, count, token),
            Rc::new(std::cell::Cell::new(true)),
        );
        spawn_local(self.clone().guard_growth(app.id.clone(), is_adding.clone()));
        join_all(new.iter().map(|worker| self.changes.add(app, worker))).await;
        self.listing.since(Moment::now(), LONG_PATIENCE).await;
        is_adding.set(false);
    }

    /// The module may have died in the middle of a step.
    pub(super) fn resume_guards(self: &Rc<Self>) {
        for (app, _) in self
            .policies
            .get()
            .iter()
            .filter(|(_, scaling)| scaling.guard.is_some())
        {
            spawn_local(self.clone().guard_growth(app.clone(), Rc::default()));
        }
    }

    async fn guard_growth(self: Rc<Self>, app: String, is_adding: Rc<std::cell::Cell<bool>>) {
        let token = |scaler: &Scaler| {
            Some(
                scaler
                    .policies
                    .get()
                    .get(&app)?
                    .guard
                    .as_ref()?
                    .token
                    .clone(),
            )
        };
        let own = token(&self);
        // A drain stops the new workers with the others, and owes them.
        while token(&self) == own && !self.instance.phase().is_going() {
            sleep(GUARD_PERIOD).await;
            let apps = self.listing.recent(Duration::ZERO).await;
            let judge = |guard: &mut Guard| {
                (Some(&guard.token) == own.as_ref()).then(|| guard.judge(&apps, is_adding.get()))
            };
            let finding = self
                .policies
                .get_mut()
                .get_mut(&app)
                .and_then(|scaling| judge(scaling.guard.as_mut()?));
            match finding {
                Some(Finding::TooEarly) => continue,
                Some(Finding::Overruled(ours))
                    if !ours.is_empty() && !self.instance.phase().is_going() =>
                {
                    info!(
                        "{app:?} was stopped or deleted while it grew, so the {} added go too",
                        counted(ours.len(), "worker")
                    );
                    join_all(
                        ours.into_iter()
                            .map(|id| self.changes.make(Change::Discard(None), id)),
                    )
                    .await;
                }
                _ => {}
            }
            break;
        }
        if token(&self) == own {
            self.policies
                .update(|policies| policies.get_mut(&app).map(|scaling| scaling.guard = None));
        }
    }

    /// Removes the highest instance numbers, so instance 0 always stays.
    async fn shrink(&self, app: &App, to: usize) {
        if !app.has_own_kill_timeout {
            let time = spoken(app.kill_timeout);
            warn!(
                "{:?} has the default kill_timeout, so a removed worker has only {time} to finish its requests",
                app.id
            );
        }
        join_all(
            app.workers[to..]
                .iter()
                .rev()
                .map(|worker| self.changes.make(Change::Delete, worker.id)),
        )
        .await;
    }
}
