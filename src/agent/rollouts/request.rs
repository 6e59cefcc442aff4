//! Decides whether a rollout can be tried, and begins it.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};
use tokio::task::spawn_local;
use tokio::time::sleep;
use url::Url;

use super::{News, Rollouts, probe_for};
use crate::agent::listing::LONG_PATIENCE;
use crate::apps::Managed;
use crate::pm2::{App, Code, WorkerState};
use crate::protocol::RolloutRequest;
use crate::rollout::{Order, RECONNECTION, Rollout};
use crate::text::unique_token;
use crate::time::{Moment, millis, seconds};

/// For workers that are starting or stopping, and for preloads to connect after a restart of the module.
const SETTLING_PATIENCE: Duration = seconds(30);
const REPLACEMENT_TIMEOUT: Duration = seconds(120);

impl Rollouts {
    /// An error says why it cannot be tried. Dropping the receiver cancels the rollout.
    pub async fn begin(
        self: &Rc<Self>,
        request: RolloutRequest,
    ) -> Result<UnboundedReceiver<News>, String> {
        self.instance.first_look().await;
        let id = self.listed(&request.app).await?.app.id;
        let is_replacing = || {
            let releases = self.releases.get();
            releases
                .rollouts
                .get(&id)
                .is_some_and(|rollout| rollout.order.only.is_some())
        };
        if self.is_awaited(&id) || self.concerns(&id) && !is_replacing() {
            return Err(format!(
                "another rollout of {id:?} is under way; wait for it to end"
            ));
        }
        let (command, news) = unbounded_channel();
        self.commands.borrow_mut().insert(id.clone(), command);
        // The new release may be the cure for what fails.
        while is_replacing() {
            self.with_rollout(&id, |rollout| rollout.cancel("a rollout began"));
            self.listed(&id).await?;
            sleep(millis(200)).await;
        }

        let managed = self.once_settled(&id).await?;
        let present = managed.app.workers[0].code.clone();
        let code = request
            .directory
            .map_or(Ok(present.clone()), |directory| moved(&present, &directory))?;
        let real = |code: &Code| std::fs::canonicalize(&code.script).ok();
        let order = Order {
            previous: Some(present)
                .filter(|present| real(present).is_some_and(|script| Some(script) != real(&code))),
            code,
            only: None,
            ports: self.ports_of(&managed),
            is_probed: probe_for(&managed, false).is_some(),
            warmup: managed.settings.scaling.warmup_seconds,
            watch: request.watch,
            timeout: request.timeout,
            check_only: request.check_only,
        };
        self.start(&managed.app, order);
        Ok(news)
    }

    /// Replaces one worker that fails its `live_path`, with the code that it runs.
    pub fn replace(self: &Rc<Self>, Managed { app, settings }: &Managed, instance: u64) {
        if let Some(worker) = app
            .workers
            .iter()
            .find(|worker| worker.instance == instance)
        {
            let order = Order {
                code: worker.code.clone(),
                previous: None,
                only: Some(instance),
                ports: Vec::new(),
                is_probed: true,
                warmup: settings.scaling.warmup_seconds,
                watch: Duration::ZERO,
                timeout: REPLACEMENT_TIMEOUT,
                check_only: false,
            };
            self.commands.borrow_mut().remove(&app.id);
            self.start(app, order);
        }
    }

    /// Where clients find the app: the port of its `ready_url` if the old workers have that, else any of the two kinds.
    fn ports_of(&self, Managed { app, settings }: &Managed) -> Vec<u16> {
        let heard = app
            .processes()
            .filter_map(|process| self.preloads.of(process));
        let mut ports: Vec<u16> = heard.flat_map(|heard| heard.beat.ports).collect();
        let ready = settings
            .lifecycle
            .ready_url
            .as_ref()
            .and_then(Url::port_or_known_default);
        match ready {
            Some(port) if ports.contains(&port) => ports = vec![port],
            Some(port) if !ports.is_empty() => ports.push(port),
            _ => {}
        }
        ports
    }

    fn start(self: &Rc<Self>, app: &App, order: Order) {
        let rollout = Rollout::new(app, order, unique_token(), Moment::now());
        self.releases
            .update(|releases| releases.rollouts.insert(app.id.clone(), rollout));
        spawn_local(self.clone().drive(app.id.clone()));
    }

    async fn listed(&self, typed: &str) -> Result<Managed, String> {
        let apps = self.listing.since(Moment::now(), LONG_PATIENCE).await;
        apps.ok_or("PM2 does not list its processes; see pm2-lifecycle status")?
            .find(typed)
            .cloned()
    }

    async fn once_settled(&self, id: &str) -> Result<Managed, String> {
        let began = Moment::now();
        loop {
            let managed = self.listed(id).await?;
            let app = &managed.app;
            self.preloads.read();
            // An app that is down has no worker to ask, and may need a good release most.
            let names_preload = app
                .node_args
                .iter()
                .any(|argument| argument.contains("graceful"));
            let is_down = app.has(WorkerState::Errored) || app.has(WorkerState::Crashed);
            let is_preloaded = app
                .processes()
                .any(|process| self.preloads.of(process).is_some())
                || is_down && names_preload;
            let is_changing =
                app.has(WorkerState::Launching) && !is_down || app.has(WorkerState::Stopping);
            let obstacle = if self.is_draining(id) {
                "this host is drained or draining; wait until it is back, or run pm2-lifecycle resume".into()
            } else if !app.is_cluster {
                format!(
                    "{id:?} runs in fork mode, where two workers cannot share a port; set exec_mode: 'cluster'"
                )
            } else if app.has(WorkerState::Stopped) {
                format!("{id:?} or one of its workers is stopped; start it with pm2 start")
            } else if is_preloaded && !is_changing {
                return Ok(managed);
            } else if began.elapsed()
                < if is_changing {
                    SETTLING_PATIENCE
                } else {
                    RECONNECTION
                }
            {
                sleep(millis(200)).await;
                continue;
            } else if is_changing {
                format!(
                    "workers of {id:?} keep starting or stopping; try again when they have settled"
                )
            } else {
                format!(
                    "{id:?} does not load this release's preload, which keeps traffic from a new worker; add pm2-lifecycle-rs/graceful to its node_args, and reload it once"
                )
            };
            return Err(obstacle);
        }
    }
}

/// The same script in another release's folder. Links are left unresolved, as PM2 leaves them.
fn moved(present: &Code, directory: &Path) -> Result<Code, String> {
    let inside = |script: &Path, folder: &Path| script.strip_prefix(folder).ok().map(PathBuf::from);
    let real = |path: &str| std::fs::canonicalize(path).ok();
    let relative = inside(present.script.as_ref(), present.directory.as_ref())
        .or_else(|| inside(&real(&present.script)?, &real(&present.directory)?))
        .ok_or_else(|| format!("the app's script {} is not inside its cwd {}, so --cwd cannot tell where it is now; start the app with the release's folder as its cwd", present.script, present.directory))?;
    let script = directory.join(&relative);
    if !script.exists() {
        return Err(format!(
            "{} has no {}; give --cwd the release's own folder",
            directory.display(),
            relative.display()
        ));
    }
    Ok(Code {
        directory: directory.to_string_lossy().into(),
        script: script.to_string_lossy().into(),
    })
}
