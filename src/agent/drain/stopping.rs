//! Stops apps, and keeps them stopped. An app has stopped when its whole process tree is gone.

use std::cell::LazyCell;
use std::time::Duration;

use tracing::info;

use super::record::{Owed, Stop};
use crate::agent::Agent;
use crate::agent::changes::Change;
use crate::apps::Managed;
use crate::host::{ProcessId, ProcessTable};
use crate::pm2::{App, Worker, WorkerState};
use crate::protocol::Forced;
use crate::text::counted;
use crate::time::{Time, seconds};

/// PM2 turns a launching worker online at its `listen_timeout`, give or take this.
const LISTEN_SLACK: Duration = seconds(2);

/// Sends what stops are due, and kills what is left at `kill_at`. Says whether all these apps have gone.
pub fn hold_down(agent: &'static Agent, apps: &[&Managed], kill_at: Option<Time>) -> bool {
    let (now, table) = (Time::now(), LazyCell::new(ProcessTable::snapshot));
    let is_late = kill_at.is_some_and(|kill_at| now >= kill_at);
    let mut all_gone = true;
    for Managed { app, .. } in apps {
        let is_active = app.active().next().is_some();
        if !is_active
            && agent
                .drain
                .get()
                .stops
                .get(&app.name)
                .is_none_or(|stop| stop.took.is_some())
        {
            continue;
        }
        let is_due = |worker: &&Worker| {
            !agent.changes.concern(worker) && can_be_stopped(app, worker, kill_at, now)
        };
        let due: Vec<&Worker> = app.workers.iter().filter(is_due).collect();

        // Stored before the first signal, so that whatever is stopped can be started again.
        all_gone &= agent.drain.update(|record| {
            let stop = record
                .stops
                .entry(app.name.clone())
                .or_insert_with(|| Stop {
                    began_at: now,
                    ..Stop::default()
                });
            if !due.is_empty() {
                info!(
                    "stopping {} of {:?}",
                    counted(due.len(), "worker"),
                    app.name
                );
                let owed = record.owed.entry(app.name.clone()).or_insert_with(|| Owed {
                    since: now,
                    instances: [].into(),
                });
                owed.instances
                    .extend(due.iter().map(|worker| worker.instance));
                stop.workers = stop.workers.max(app.active().count());
                stop.grace_ends = Some(now + app.kill_timeout);
            }
            stop.follow(app.active().map(|worker| worker.pid), &table, is_late, now);
            let is_gone = stop.processes.is_empty() && !is_active;
            stop.took = is_gone.then(|| stop.took.unwrap_or(now.since(stop.began_at)));
            is_gone
        });
        for worker in due {
            agent.change(Change::Stop, app, worker);
        }
    }
    all_gone
}

/// The same for what is left of apps that PM2 no longer lists.
pub fn finish_off_unlisted(agent: &Agent, kill_at: Time) -> bool {
    let (now, apps, table) = (
        Time::now(),
        agent.apps(),
        LazyCell::new(ProcessTable::snapshot),
    );
    agent.drain.update(|record| {
        let mut all_gone = true;
        for (_, stop) in record
            .stops
            .iter_mut()
            .filter(|(name, stop)| stop.took.is_none() && apps.named(name).is_none())
        {
            stop.follow(std::iter::empty(), &table, now >= kill_at, now);
            stop.took = stop.processes.is_empty().then(|| now.since(stop.began_at));
            all_gone &= stop.took.is_some();
        }
        all_gone
    })
}

fn can_be_stopped(app: &App, worker: &Worker, kill_at: Option<Time>, now: Time) -> bool {
    match worker.state {
        WorkerState::Online | WorkerState::Crashed => true,
        // PM2 7.0.4 starts a launching worker again when it is stopped, so that is a last resort.
        WorkerState::Launching => {
            now.since(worker.started_at) > app.listen_timeout + LISTEN_SLACK
                || kill_at.is_some_and(|kill_at| now + LISTEN_SLACK >= kill_at)
        }
        WorkerState::Stopping | WorkerState::Stopped | WorkerState::Errored => false,
    }
}

impl Stop {
    fn follow(
        &mut self,
        workers: impl Iterator<Item = u32>,
        table: &ProcessTable,
        is_late: bool,
        now: Time,
    ) {
        let survivors: Vec<u32> = self
            .processes
            .iter()
            .filter(|process| table.contains(process))
            .map(|process| process.pid)
            .collect();
        // A listed pid is trusted once; from then on its start time has to match too.
        let newcomers = workers.filter(|pid| self.worker_pids.insert(*pid));
        self.processes = table.trees(newcomers.chain(survivors));

        if self.had_worker && self.grace_ends.is_some_and(|end| now >= end) {
            self.forced.get_or_insert(Forced::KillTimeout);
        }
        self.had_worker = self
            .processes
            .iter()
            .any(|process| self.worker_pids.contains(&process.pid));
        if is_late && !self.processes.is_empty() {
            self.processes.iter().for_each(ProcessId::kill);
            self.forced = Some(Forced::Deadline);
        }
    }
}
