//! The states of an app or of the host in which its load is not judged at all.

use std::time::Duration;

use super::Scaler;
use crate::apps::{Apps, Managed};
use crate::health::Condition;
use crate::host::{ProcessTable, Sockets, serves_without_tcp};
use crate::lifecycle::Phase;
use crate::pm2::{App, WorkerState};
use crate::scaling::Reason;
use crate::time::{Moment, Time, seconds};

/// PM2 itself ignores an older lock.
const RELOAD_LOCK_LIFE: Duration = seconds(30);
/// Reading the host's sockets is costly, and is done again before every step.
const PORT_CHECK_PERIOD: Duration = seconds(10);

impl Scaler {
    pub(super) fn lasting_hold(&self, apps: &Apps, managed: &Managed) -> Option<Reason> {
        let listens = || {
            self.with_sizing(&managed.app, |sizing| sizing.listens)
                .is_some_and(|(listens, _)| listens)
        };
        let hold = apps.lasting_hold(managed, &self.settings, self.cpus);
        hold.or_else(|| (!managed.app.is_cluster && listens()).then_some(Reason::ForkMode))
    }

    pub(super) fn hold(&self, apps: &Apps, managed: &Managed) -> Option<Reason> {
        let app = &managed.app;
        let is_consumer = !app.is_cluster
            && apps
                .lasting_hold(managed, &self.settings, self.cpus)
                .is_none();
        // An app that has only just started may yet listen.
        let is_warm = app
            .active()
            .any(|worker| worker.started_at.elapsed() >= managed.settings.scaling.warmup_seconds);
        let checked = self.with_sizing(app, |sizing| sizing.listens);
        if is_consumer && is_warm && checked.is_none_or(|(_, at)| at.elapsed() >= PORT_CHECK_PERIOD)
        {
            self.check_ports(app);
        }
        let crashes = self.monitor.condition(&app.id).0 == Condition::CrashLooping;
        let holds = [
            (
                Reason::Draining,
                matches!(self.instance.phase(), Phase::Draining | Phase::Drained),
            ),
            (Reason::RollingOut, self.rollouts.concerns(&app.id)),
            (Reason::BadRelease, self.rollouts.has_bad_release(&app.id)),
            (Reason::Stopped, app.has(WorkerState::Stopped)),
            (
                Reason::CrashLooping,
                crashes || app.has(WorkerState::Crashed) || app.has(WorkerState::Errored),
            ),
            (
                Reason::Changing,
                app.has(WorkerState::Launching) || app.has(WorkerState::Stopping),
            ),
            (
                Reason::Changing,
                self.drain.get().owed.contains_key(&app.id),
            ),
            (Reason::WarmingUp, is_consumer && !is_warm),
        ];
        let passing = holds
            .into_iter()
            .find_map(|(reason, applies)| applies.then_some(reason));
        self.lasting_hold(apps, managed).or(passing)
    }

    /// Those that are too costly to look for every second.
    pub(super) fn hold_before_step(&self, Managed { app, settings }: &Managed) -> Option<Reason> {
        let heard = app
            .processes()
            .filter_map(|process| self.preloads.of(process));
        let ports: Vec<Vec<u16>> = heard
            .map(|heard| heard.beat.ports)
            .filter(|ports| !ports.is_empty())
            .collect();
        let has_own_ports = ports.split_first().is_some_and(|(first, others)| {
            others
                .iter()
                .any(|other| other.iter().all(|port| !first.contains(port)))
        });
        if app.missing_file().is_some() {
            Some(Reason::CannotStart)
        } else {
            (has_own_ports && !settings.has_autoscale_block).then_some(Reason::OwnPorts)
        }
    }

    /// A second copy of a fork-mode app could not listen on its port. Where that cannot be told, it counts as listening.
    pub(super) fn check_ports(&self, app: &App) {
        let processes = ProcessTable::snapshot().trees(app.processes());
        if !processes.is_empty() {
            let listens = Sockets::snapshot()
                .listening_ports(&processes)
                .is_none_or(|ports| !ports.is_empty())
                || serves_without_tcp(&processes);
            self.with_sizing(app, |sizing| {
                sizing.listens = Some((listens, Moment::now()))
            });
        }
    }

    pub(super) fn is_reloading(&self) -> bool {
        let lock = std::fs::read_to_string(self.home.reload_lock()).ok();
        let locked_at = lock.and_then(|text| text.trim().parse::<i64>().ok());
        locked_at
            .is_some_and(|at| u128::from(Time::now().0.abs_diff(at)) < RELOAD_LOCK_LIFE.as_millis())
    }
}
