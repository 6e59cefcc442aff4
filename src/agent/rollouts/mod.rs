//! Drives the rollouts' machines, and admits every held worker that none of them has on trial.

mod request;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;
use tokio::task::spawn_local;
use tokio::time::sleep;
use tracing::info;

use super::changes::{Change, Changes, INTENT_PATIENCE};
use super::instance::Instance;
use super::journal::{Counter, Journal};
use super::listing::Listing;
use super::preloads::{Preloads, Probe};
use super::storage::{Stored, View};
use super::webhook::Alert;
use crate::apps::Managed;
use crate::drain::Record;
use crate::home::Home;
use crate::host::Sockets;
use crate::pm2::{App, Worker, follow_output};
use crate::protocol::{EventKind, RolloutOutcome, RolloutReport};
use crate::rollout::{Action, BadRelease, Pulse, RECONNECTION, Rollout, Snapshot};
use crate::settings::path_of;
use crate::text::{counted, excerpt, json_name};
use crate::time::{Moment, Time, millis, seconds};

const TICK: Duration = millis(100);
/// Reading the host's sockets is costly.
const TICKS_PER_SOCKET_CHECK: u8 = 5;
const LIST_AGE: Duration = millis(300);
const PROBE_TIMEOUT: Duration = seconds(5);
const LOG_LINES: usize = 20;

/// By app.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Releases {
    rollouts: BTreeMap<String, Rollout>,
    bad: BTreeMap<String, BadRelease>,
}

pub enum News {
    Progress(String),
    Report(RolloutReport),
}

pub struct Rollouts {
    pub home: Home,
    pub releases: Stored<Releases>,
    pub drain: View<Record>,
    pub instance: Rc<Instance>,
    pub listing: Rc<Listing>,
    pub changes: Rc<Changes>,
    pub preloads: Rc<Preloads>,
    pub journal: Rc<Journal>,
    /// The commands that wait, by app. One is here from before its rollout begins.
    pub commands: RefCell<HashMap<String, UnboundedSender<News>>>,
}

/// The latest lines that workers have written, each with the worker's id in PM2.
type Output = Rc<RefCell<HashMap<u64, VecDeque<String>>>>;

fn real_script(app: &App) -> Option<std::path::PathBuf> {
    std::fs::canonicalize(&app.workers.first()?.code.script).ok()
}

impl Rollouts {
    pub async fn run(self: Rc<Self>) {
        for app in self.releases.get().rollouts.keys() {
            spawn_local(self.clone().drive(app.clone()));
        }
        let mut lists = self.listing.lists();
        while lists.changed().await.is_ok() {
            let apps = self.listing.apps();
            let still_holds = |(id, bad): (&String, &BadRelease)| {
                apps.get(id)
                    .is_some_and(|managed| bad.still_holds(&managed.app, real_script(&managed.app)))
            };
            let ended: Vec<String> = self
                .releases
                .get()
                .bad
                .iter()
                .filter(|entry| !still_holds(*entry))
                .map(|(id, _)| id.clone())
                .collect();
            for id in ended {
                self.releases.update(|releases| releases.bad.remove(&id));
            }
            apps.all
                .iter()
                .for_each(|managed| self.admit_strays(&managed.app));
        }
    }

    /// A new worker that crashes just after its admission, for one, starts held again.
    fn admit_strays(&self, app: &App) {
        let releases = self.releases.get();
        let strays = app.workers.iter().filter(|worker| {
            releases
                .rollouts
                .values()
                .all(|rollout| !rollout.is_candidate(worker))
        });
        for process in strays.filter_map(|worker| worker.process.as_ref()) {
            if self
                .preloads
                .of(process)
                .is_some_and(|heard| heard.beat.held)
            {
                self.preloads.admit(process);
            }
        }
    }

    pub fn concerns(&self, app: &str) -> bool {
        self.releases.get().rollouts.contains_key(app) || self.is_awaited(app)
    }

    fn is_awaited(&self, app: &str) -> bool {
        let commands = self.commands.borrow();
        commands
            .get(app)
            .is_some_and(|command| !command.is_closed())
    }

    pub fn has_bad_release(&self, app: &str) -> bool {
        self.releases.get().bad.contains_key(app)
    }

    /// `None` when the app has no rollout.
    pub fn without_candidate(&self, app: &App) -> Option<App> {
        let (releases, mut app) = (self.releases.get(), std::borrow::Cow::Borrowed(app));
        let rollout = releases.rollouts.get(&app.id)?;
        app.to_mut()
            .workers
            .retain(|worker| !rollout.is_candidate(worker));
        Some(app.into_owned())
    }

    fn is_draining(&self, app: &str) -> bool {
        self.instance.phase().is_going() || self.drain.get().owed.contains_key(app)
    }

    async fn drive(self: Rc<Self>, id: String) {
        let output = Output::default();
        let listening = spawn_local(follow_output(&self.home, keep_lines(output.clone())).await);
        let (mut newest, mut ticks) = (None, (0..TICKS_PER_SOCKET_CHECK).cycle());
        while self.tick(&id, &output, &mut newest, ticks.next() == Some(0)) {
            sleep(TICK).await;
        }
        listening.abort();
    }

    /// `newest` is the worker last on trial, whose output a refusal shows. False once the rollout is over.
    fn tick(
        self: &Rc<Self>,
        id: &str,
        output: &Output,
        newest: &mut Option<u64>,
        checks_sockets: bool,
    ) -> bool {
        self.preloads.read();
        self.listing.renew(if self.is_draining(id) {
            seconds(1)
        } else {
            LIST_AGE
        });
        let apps = self.listing.apps();
        let mut releases = self.releases.get_mut();
        let Some(rollout) = releases.rollouts.get_mut(id) else {
            return false;
        };
        let managed = apps
            .all
            .iter()
            .find(|managed| managed.app.key == rollout.app);
        let workers = || managed.iter().flat_map(|managed| &managed.app.workers);
        if self
            .commands
            .borrow()
            .get(id)
            .is_some_and(UnboundedSender::is_closed)
        {
            rollout.cancel("its command was interrupted");
        }
        if rollout.outcome.is_none() {
            *newest = workers()
                .find(|worker| rollout.is_candidate(worker))
                .map(|worker| worker.id)
                .or(*newest);
        }
        let pulses: BTreeMap<_, _> = workers()
            .filter_map(|worker| Some((worker.id, self.pulse(worker, &rollout.order.ports)?)))
            .collect();
        let is_unheard = |worker: &&Worker| {
            rollout.is_candidate(worker)
                && !pulses.contains_key(&worker.id)
                && worker.started_at.elapsed() >= RECONNECTION
        };
        let unheard = Vec::from_iter(
            workers()
                .find(is_unheard)
                .and_then(|worker| worker.process.clone()),
        );
        let app = managed.map(|managed| &managed.app);
        let seen = Snapshot {
            app,
            listed_at: apps.asked_at,
            pulses: &pulses,
            is_draining: self.is_draining(id),
            is_candidate_unheld: checks_sockets
                && !unheard.is_empty()
                && Sockets::snapshot().inbound_connections(&unheard) > 0,
        };
        let actions = rollout.step(&seen, Moment::now());
        drop(releases);
        self.releases.save();
        for action in actions {
            let log = newest
                .and_then(|id| output.borrow().get(&id).cloned())
                .unwrap_or_default();
            self.perform(id, managed, action, log.into());
        }
        self.releases.get().rollouts.contains_key(id)
    }

    fn pulse(&self, worker: &Worker, ports: &[u16]) -> Option<Pulse> {
        let heard = self.preloads.of(worker.process.as_ref()?)?;
        let (silent_for, beat) = (heard.silent_for, heard.beat);
        Some(Pulse {
            silent_for,
            is_listening: beat.listening
                && (ports.is_empty() || ports.iter().any(|port| beat.ports.contains(port))),
            is_held: beat.held,
            answered: beat.answered,
            failed: beat.failed,
        })
    }

    fn with_rollout(&self, id: &str, change: impl FnOnce(&mut Rollout)) {
        self.releases.get_mut().rollouts.get_mut(id).map(change);
    }

    fn perform(
        self: &Rc<Self>,
        id: &str,
        managed: Option<&Managed>,
        action: Action,
        log: Vec<String>,
    ) {
        match (action, managed) {
            (Action::Tell(line), _) => {
                info!("app {id:?}: {line}");
                if let Some(command) = self.commands.borrow().get(id) {
                    command.send(News::Progress(line)).ok();
                }
            }
            (Action::Admit(process), _) => self.preloads.admit(&process),
            (Action::Report, _) => self.report(id, managed, log),
            (Action::Finish, _) => self
                .releases
                .update(|releases| _ = releases.rollouts.remove(id)),
            (call, Some(managed)) => {
                _ = spawn_local(self.clone().call(id.to_owned(), managed.clone(), call))
            }
            (_, None) => {}
        }
    }

    async fn call(self: Rc<Self>, id: String, managed: Managed, action: Action) {
        if let Action::Probe(process) = action {
            let is_replacement = self
                .releases
                .get()
                .rollouts
                .get(&id)
                .is_some_and(|rollout| rollout.order.only.is_some());
            let answer = match probe_for(&managed, is_replacement) {
                Some(probe) => self.preloads.probe(&process, &probe).await,
                None => Some(Ok(())),
            };
            let result = answer.unwrap_or_else(|| Err("no answer in time".into()));
            return self.with_rollout(&id, |rollout| {
                rollout.probed(&process, result, Moment::now())
            });
        }
        self.releases.saved_within(INTENT_PATIENCE).await;
        match action {
            Action::Add(new) => {
                // With `wait_ready`, PM2 answers only once the worker is ready, and the trial needs no answer to begin.
                self.listing.want(Moment::now());
                self.changes.add(&managed.app, &new).await
            }
            Action::Retire(worker) => self.changes.make(Change::Delete, worker).await,
            Action::Discard(worker, hung) => self.changes.make(Change::Discard(hung), worker).await,
            other => unreachable!("{other:?} is done at once"),
        };
        self.with_rollout(&id, |rollout| rollout.changed(Moment::now()));
    }

    fn report(&self, id: &str, managed: Option<&Managed>, log: Vec<String>) {
        let Some(Rollout {
            order,
            outcome: Some((outcome, mut reason)),
            replaced,
            started_at,
            ..
        }) = self.releases.get().rollouts.get(id).cloned()
        else {
            return;
        };
        if order.only.is_some() {
            let text = reason.map_or(format!("replaced the failing worker of {id:?}"), |reason| {
                format!("could not replace the failing worker of {id:?}: {reason}")
            });
            return self.journal.record(
                EventKind::Health,
                text,
                serde_json::json!({ "app": id, "outcome": outcome }),
            );
        }
        let is_in_place = order.previous.is_none()
            && managed.is_some_and(|managed| {
                real_script(&managed.app) == std::fs::canonicalize(&order.code.script).ok()
            });
        match (outcome, managed) {
            (RolloutOutcome::Refused, Some(Managed { app, .. })) if is_in_place => {
                self.releases.update(|releases| {
                    releases
                        .bad
                        .insert(id.to_owned(), BadRelease::of(app, real_script(app)))
                });
                let mixed = if replaced > 0 {
                    format!(" and {} already run them,", counted(replaced, "worker"))
                } else {
                    String::new()
                };
                reason = reason.map(|reason| format!("{reason}. The files on disk are still bad,{mixed} so any restart would run them: put a good release there and roll it out"));
            }
            (RolloutOutcome::Checked, _) if !is_in_place => {}
            (RolloutOutcome::RolledOut | RolloutOutcome::Checked, _) => {
                self.releases.update(|releases| _ = releases.bad.remove(id))
            }
            _ => {}
        }
        let report = RolloutReport {
            app: id.to_owned(),
            outcome,
            reason,
            replaced,
            workers: managed.map_or(0, |managed| managed.app.workers.len()),
            directory: order.code.directory,
            log: Vec::new(),
            started_at: started_at.wall(),
            finished_at: Time::now(),
        };
        self.journal
            .count(Counter::Rollouts, &[id, &json_name(outcome)]);
        self.journal.announce(
            Alert::Rollout,
            EventKind::Rollout,
            report.summary(),
            &report,
        );
        let log = if outcome == RolloutOutcome::Refused {
            log
        } else {
            Vec::new()
        };
        if let Some(command) = self.commands.borrow_mut().remove(id) {
            command
                .send(News::Report(RolloutReport { log, ..report }))
                .ok();
        }
    }
}

fn keep_lines(output: Output) -> impl FnMut(u64, &str) {
    move |worker, text| {
        let mut output = output.borrow_mut();
        let lines = output.entry(worker).or_default();
        lines.extend(
            text.lines()
                .filter(|line| !line.trim().is_empty())
                .map(|line| excerpt(line, 500)),
        );
        lines.drain(..lines.len().saturating_sub(LOG_LINES));
    }
}

/// The path of `ready_url`, else `live_path`. A worker that replaces one which failed its `live_path` must pass that.
fn probe_for(managed: &Managed, is_replacement: bool) -> Option<Probe> {
    let lifecycle = &managed.settings.lifecycle;
    let ready_path = lifecycle
        .ready_url
        .as_ref()
        .filter(|url| url.scheme() != "tcp" && !is_replacement)
        .map(path_of);
    let path = ready_path.or(lifecycle.live_path.clone())?;
    Some(Probe {
        path,
        like: lifecycle.ready_url.clone(),
        timeout: PROBE_TIMEOUT,
    })
}
