//! Drives the instance's machine: feeds it what the cloud says, stores it, and makes the hook calls that it asks for.

mod group;
mod hooks;
mod notices;

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::{Notify, SetOnce};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tracing::info;

use super::journal::Journal;
use super::listing::Listing;
use super::problems::Problems;
use super::storage::{Storage, Stored, View};
use super::webhook::Alert;
use crate::cloud::{Identity, Membership, Parts};
use crate::drain::stopping_needs;
use crate::host::ProcessId;
use crate::lifecycle::{Cause, Facts, Machine, Phase, Rules};
use crate::protocol::EventKind;
use crate::settings::Settings;
use crate::tasks::Ledger;
use crate::text::json_name;
use crate::time::{Moment, millis, seconds};

const TICK: Duration = millis(200);
/// AWS allows five minutes between health checks, and their time is kept to the minute.
const LONGEST_CHECK_INTERVAL: Duration = seconds(420);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub machine: Machine,
    /// Another daemon means a reboot, or as good as one.
    daemon: Option<ProcessId>,
    pub was_member: bool,
    /// Since when the API has said that the instance is in no group.
    pub outside_since: Option<Moment>,
    /// Whether the apps have been ready since this daemon began, or since the last drain.
    pub proved_ready: bool,
    /// When something last asked for `/ready`, to the minute.
    ready_polled_at: Option<Moment>,
    announced_cause: Option<Cause>,
    announced_advice: Option<String>,
    announced_maintenance: Vec<String>,
}

impl Memory {
    /// What is left of another instance's.
    pub fn inherited(self) -> Self {
        info!("the stored state was another instance's, and is dropped");
        let mut own = Memory {
            daemon: self.daemon,
            proved_ready: self.proved_ready,
            ..Memory::default()
        };
        if self.machine.cause() == Some(Cause::Command) {
            own.machine.ask_to_drain(Cause::Command);
        }
        own
    }

    /// Returns whether this is another daemon than the last module's, under which only what the cloud says now counts.
    pub fn meet_daemon(&mut self, daemon: Option<ProcessId>) -> bool {
        // The command that asked for it has lost its connection.
        self.machine.end_drill();
        let has_rebooted = std::mem::replace(&mut self.daemon, daemon) != self.daemon;
        if has_rebooted {
            self.machine.rebooted();
            (self.proved_ready, self.outside_since) = (false, None);
        }
        has_rebooted
    }
}

/// What the other loops are woken for.
#[derive(Clone, Copy, PartialEq)]
struct Headline {
    phase: Phase,
    cause: Option<Cause>,
    is_hook_waiting: bool,
}

/// What has been read from the cloud, besides the machine's facts.
#[derive(Default)]
pub struct Readings {
    pub identity: Option<Identity>,
    /// The last one read, and why the latest attempt failed, if it did.
    pub membership: Option<Membership>,
    pub membership_fault: Option<String>,
    /// Why the apps are not ready, as last probed.
    unready: Option<String>,
    /// What the completion of a shared action waits for.
    hook_waits_for: Option<String>,
}

#[derive(Default)]
pub struct Inner {
    facts: RefCell<Facts>,
    readings: RefCell<Readings>,
    headline: Cell<Option<Headline>>,
    changed: Notify,
    /// Set when the watcher's first attempt is over, whether or not it worked.
    spot_tried: SetOnce<()>,
    target_tried: SetOnce<()>,
    group_tried: SetOnce<()>,
    group_wanted: Notify,
}

pub struct Instance {
    pub settings: Rc<Settings>,
    pub cloud: Parts,
    pub memory: Stored<Memory>,
    pub ledger: View<Ledger>,
    pub listing: Rc<Listing>,
    pub journal: Rc<Journal>,
    pub problems: Problems,
    pub inner: Inner,
}

impl Instance {
    /// Each watcher has a loop of its own, so that a call that hangs in one never delays another.
    pub fn start(self: &Rc<Self>, storage: Rc<Storage>) {
        self.observe(|facts| facts.awaits_api = self.cloud.group.is_some());
        spawn_local(notices::watch_spot(self.clone()));
        spawn_local(notices::watch_identity_and_target(self.clone(), storage));
        spawn_local(notices::watch_advice(self.clone()));
        spawn_local(group::watch(self.clone()));
        spawn_local(self.clone().keep_time());
    }

    /// Steps the machine while time alone can change its mind.
    async fn keep_time(self: Rc<Self>) {
        loop {
            let headline = self.inner.headline.get();
            if headline.is_some_and(|now| now.phase.is_going() || now.is_hook_waiting) {
                sleep(TICK).await;
                self.step();
            } else {
                self.inner.changed.notified().await;
            }
        }
    }

    /// Ends at the next change of phase or cause, or after `longest`.
    pub async fn next_change(&self, longest: Duration) {
        timeout(longest, self.inner.changed.notified()).await.ok();
    }

    pub fn rules(&self) -> Rules {
        Rules::from(&self.settings.host)
    }

    pub fn facts(&self) -> Ref<'_, Facts> {
        self.inner.facts.borrow()
    }

    pub fn readings(&self) -> Ref<'_, Readings> {
        self.inner.readings.borrow()
    }

    pub fn instance_id(&self) -> Option<String> {
        Some(self.readings().identity.as_ref()?.instance_id.clone())
    }

    pub fn group(&self) -> Option<String> {
        self.readings().membership.as_ref()?.group.clone()
    }

    pub fn phase(&self) -> Phase {
        self.memory.get().machine.phase(&self.facts())
    }

    pub fn phase_reason(&self) -> Option<String> {
        let readings = self.readings();
        let parts = [
            self.memory.get().machine.cause().map(Cause::explained),
            readings
                .unready
                .as_deref()
                .filter(|_| !self.phase().is_going()),
            readings.hook_waits_for.as_deref(),
        ];
        let parts: Vec<&str> = parts.into_iter().flatten().collect();
        (!parts.is_empty()).then(|| parts.join("; "))
    }

    fn first_tries(&self) -> [&SetOnce<()>; 3] {
        [
            &self.inner.spot_tried,
            &self.inner.target_tried,
            &self.inner.group_tried,
        ]
    }

    /// Until then, an instance that is leaving looks like one in service.
    pub fn has_looked(&self) -> bool {
        self.first_tries().iter().all(|tried| tried.initialized())
    }

    pub async fn first_look(&self) {
        for tried in self.first_tries() {
            tried.wait().await;
        }
    }

    /// Health checks tell of a balancer that the cloud does not list.
    pub fn is_ready_polled(&self) -> bool {
        let polled_at = self.memory.get().ready_polled_at;
        self.settings.host.http_port.is_some()
            && polled_at.is_some_and(|at| at.elapsed() < LONGEST_CHECK_INTERVAL)
    }

    pub fn note_ready_poll(&self) {
        let minute = Some(Moment(Moment::now().0 / 60_000 * 60_000));
        if std::mem::replace(&mut self.memory.get_mut().ready_polled_at, minute) != minute {
            self.memory.save();
        }
    }

    pub fn note_readiness(self: &Rc<Self>, unready: Option<String>) {
        let is_ready = unready.is_none();
        self.inner.readings.borrow_mut().unready = unready;
        if is_ready != self.facts().apps_ready {
            self.memory.get_mut().proved_ready |= is_ready;
            self.observe(|facts| facts.apps_ready = is_ready);
            self.inner.changed.notify_waiters();
        }
    }

    /// Changes the facts without acting on them yet.
    pub fn note(&self, change: impl FnOnce(&mut Facts)) {
        change(&mut self.inner.facts.borrow_mut());
    }

    fn observe(self: &Rc<Self>, change: impl FnOnce(&mut Facts)) {
        self.note(change);
        self.step();
    }

    pub fn tell_machine(self: &Rc<Self>, tell: impl FnOnce(&mut Machine, &Facts)) {
        tell(&mut self.memory.get_mut().machine, &self.facts());
        self.step();
    }

    fn step(self: &Rc<Self>) {
        let apps = self.listing.apps();
        let tiers = apps.tiers(|app| app.active().next().is_some());
        self.note(|facts| {
            facts.stop_budget = stopping_needs(&tiers, &self.settings.host).total();
            facts.tasks_end = self.ledger.get().last_timeout();
        });
        let (calls, headline) = self.memory.update(
            |Memory {
                 machine,
                 proved_ready,
                 ..
             }| {
                let facts = self.facts();
                let calls = machine.step(&facts, &self.rules(), Moment::now());
                *proved_ready &= machine.drain().is_none();
                (
                    calls,
                    Headline {
                        phase: machine.phase(&facts),
                        cause: machine.cause(),
                        is_hook_waiting: machine.is_waiting(),
                    },
                )
            },
        );
        let before = self.inner.headline.replace(Some(headline));
        if before != Some(headline) {
            self.spread(
                headline,
                before.map_or(Phase::InService, |before| before.phase),
            );
        }
        for call in calls {
            spawn_local(hooks::make_call(self.clone(), call));
        }
    }

    fn spread(
        &self,
        Headline {
            phase,
            cause,
            is_hook_waiting,
        }: Headline,
        earlier_phase: Phase,
    ) {
        if !is_hook_waiting {
            self.problems.set_all(hooks::PROBLEMS, []);
            self.inner.readings.borrow_mut().hook_waits_for = None;
        }
        let is_news = self
            .memory
            .update(|memory| std::mem::replace(&mut memory.announced_cause, cause))
            != cause;
        if let Some(cause @ (Cause::Spot | Cause::ScaleIn | Cause::WarmPool)) =
            cause.filter(|_| is_news)
        {
            let deadline = self
                .memory
                .get()
                .machine
                .drain()
                .map(|drain| drain.deadline().wall());
            let (text, details) = (
                format!("leaving: {}", cause.explained()),
                json!({ "cause": cause, "deadline": deadline }),
            );
            self.journal
                .announce(Alert::Notice, EventKind::Notice, text, details);
        }
        if earlier_phase != phase {
            info!("phase: {}", json_name(phase));
        }
        self.inner.changed.notify_waiters();
    }
}
