//! Watches the leases that other hosts hold, so that a run whose host dies is noticed.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::sleep;

use super::Scheduler;
use crate::protocol::{Outcome, Run};
use crate::tasks::{Lease, Leases, Slot, StoreError, TaskId, Verdict, Vigil};
use crate::text::unique_token;
use crate::time::{Moment, Time, seconds};

/// How often a lease that nobody watches is looked at. Requests to a bucket cost money.
const DATABASE_ROUND: Duration = seconds(20);
const BUCKET_ROUND: Duration = seconds(120);

pub(super) enum Watching {
    Now(Box<Vigil>),
    Ended(Moment),
}

impl Scheduler {
    /// A lease may have died while this module was down, or belong to a manual run, of which no claim tells.
    pub(super) fn look_at_lease_if_due(self: &Rc<Self>, task: TaskId) {
        let period = match self.settings.host.claim_store.as_ref() {
            None => return,
            Some(store) if store.bucket().is_some() => BUCKET_ROUND,
            Some(_) => DATABASE_ROUND,
        };
        let is_due = match self.inner.vigils.borrow().get(&task) {
            None => true,
            Some(Watching::Now(_)) => false,
            Some(Watching::Ended(at)) => at.elapsed() >= period && !self.members.is_of_last_rank(),
        };
        if is_due {
            self.watch(task, Vigil::default());
        }
    }

    pub(super) fn keep_vigil(self: &Rc<Self>, slot: &Slot) {
        // In a large fleet the first few watchers are enough, unless the lease stands in this host's way.
        if slot.run.outcome == Outcome::Skipped
            && !slot.is_crowded_out()
            && self.members.is_of_last_rank()
        {
            return;
        }
        let vigil = match self.inner.vigils.borrow().get(&slot.fleet_task) {
            Some(Watching::Now(under_way)) => Vigil::clone(under_way),
            _ => Vigil::default(),
        };
        let vigil = vigil.extended(Moment::now());
        self.watch(slot.fleet_task.clone(), vigil);
    }

    fn watch(self: &Rc<Self>, task: TaskId, vigil: Vigil) {
        let before = self
            .inner
            .vigils
            .borrow_mut()
            .insert(task.clone(), Watching::Now(vigil.into()));
        if !matches!(before, Some(Watching::Now(_))) {
            spawn_local(self.clone().watch_until_over(task));
        }
    }

    async fn watch_until_over(self: Rc<Self>, task: TaskId) {
        let token = unique_token();
        let mut burial = None;
        while let Ok(Some(store)) = &self.store {
            let leases = Leases::new(&**store, &task);
            // A burial whose reply was lost is repeated, or nobody would announce the run.
            if let Some(dead) = burial.take() {
                burial = self
                    .bury(&leases, &dead, &token)
                    .await
                    .err()
                    .filter(|error| !error.is_denied)
                    .map(|_| dead);
            }
            let is_anothers = |lease: &Lease| self.ledger.get_mut().slot(&lease.token).is_none();
            let look = leases
                .current()
                .await
                .map(|lease| lease.filter(is_anothers));
            let verdict = match self.inner.vigils.borrow_mut().get_mut(&task) {
                Some(Watching::Now(vigil)) => Some(vigil.saw(look, Moment::now())),
                _ => None,
            };
            match verdict {
                Some(Verdict::Bury(dead)) if burial.is_none() => burial = Some(*dead),
                Some(Verdict::Over) if burial.is_none() => break,
                _ => sleep(Vigil::PERIOD).await,
            }
        }
        let mut vigils = self.inner.vigils.borrow_mut();
        // Callers choose their own names, so only a scheduled task is remembered as looked at.
        if task.app.is_some() {
            vigils.insert(task, Watching::Ended(Moment::now()))
        } else {
            vigils.remove(&task)
        };
    }

    /// The one host that buries a lease announces its run as lost.
    pub(super) async fn bury(
        &self,
        leases: &Leases<'_>,
        dead: &Lease,
        token: &str,
    ) -> Result<(), StoreError> {
        if let (true, Some(run)) = (leases.bury(dead, token).await?, dead.run.clone()) {
            let reason = format!(
                "{} stopped renewing its lease while it ran",
                run.host.as_deref().unwrap_or("its host")
            );
            let run = Run {
                outcome: Outcome::Lost,
                reason: Some(reason),
                ended_at: Some(Time::now()),
                ..run
            };
            self.announce(&run);
            self.show_fleet(run);
        }
        Ok(())
    }
}
