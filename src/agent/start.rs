//! Brings the agent up, and ends the process with its daemon.

use std::fs::{File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::OnceLock;

use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::sleep;
use tracing::{Level, error, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::report::{self, Outlets, Problems, SendToDaemon};
use super::store::Stored;
use super::{Agent, Runner, control, drain, life, probes, scaler, tasks, watch};
use crate::cloud::Clouds;
use crate::files::create_private_directory;
use crate::home::{Home, MODULE_NAME, VERSION};
use crate::host;
use crate::pm2::Pm2;
use crate::settings::{Entries, Settings};
use crate::text::word;
use crate::time::{millis, seconds};

static ACTIONS: OnceLock<mpsc::UnboundedSender<String>> = OnceLock::new();

pub fn trigger(action: String) {
    if let Some(actions) = ACTIONS.get() {
        actions.send(action).ok();
    }
}

pub fn start(
    handed_settings: Option<String>,
    runner: Runner,
    send: SendToDaemon,
) -> io::Result<()> {
    let (sender, actions) = mpsc::unbounded_channel();
    ACTIONS
        .set(sender)
        .map_err(|_| io::Error::other("the agent has already started"))?;
    let home = Home::from_environment();
    let settings = Settings::load(&home, handed_settings.as_deref(), &Entries::new());
    start_logging(settings.host.debug);

    // A loop that has died must not leave a module that looks online.
    std::panic::set_hook(Box::new(|panic| {
        error!("{panic}");
        std::process::abort();
    }));
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let run =
        move || LocalSet::new().block_on(&runtime, run(home, settings, runner, send, actions));
    std::thread::Builder::new()
        .name("agent".into())
        .spawn(run)
        .map(drop)
}

/// Only our own lines: a library's could hold credentials.
fn start_logging(debug: bool) {
    let ours = Targets::new().with_target(
        env!("CARGO_CRATE_NAME"),
        if debug { Level::DEBUG } else { Level::INFO },
    );
    let lines = tracing_subscriber::fmt::layer()
        .with_target(false)
        .log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

async fn run(
    home: Home,
    settings: Settings,
    runner: Runner,
    send: SendToDaemon,
    actions: mpsc::UnboundedReceiver<String>,
) {
    let problems = Problems::default();
    let lock = become_only_agent(&home).await;
    let lock_fault = lock
        .as_ref()
        .err()
        .map(|error| format!("could not lock {}: {error}", home.state().display()));
    problems.set("lock", lock_fault);
    let pm2 = Pm2::connect(&home).await.unwrap_or_else(|error| {
        error!("{error}");
        std::process::exit(1)
    });

    let agent: &'static Agent = Box::leak(Box::new(Agent {
        life: Stored::open(&home, "lifecycle", &problems),
        drain: Stored::open(&home, "drain", &problems),
        policies: Stored::open(&home, "scaling", &problems),
        ledger: Stored::open(&home, "tasks", &problems),
        history: Stored::open(&home, "history", &problems),
        clouds: Clouds::new(&settings),
        cpus: host::cpus(&host::root()),
        outlets: Outlets::new(send),
        listing: Default::default(),
        changes: Default::default(),
        sight: Default::default(),
        course: Default::default(),
        sizing: Default::default(),
        scheduler: Default::default(),
        home,
        settings,
        pm2,
        runner,
        problems,
    }));
    spawn_local(start_loops(agent, actions));

    agent.pm2.closed().await;
    info!("the PM2 daemon has gone, so the module exits");
    std::process::exit(0);
}

/// The module that this one replaces may still be on its way out.
async fn become_only_agent(home: &Home) -> io::Result<File> {
    const WARN_AT_ATTEMPT: u32 = 100;
    create_private_directory(&home.state())?;
    let lock = OpenOptions::new()
        .create(true)
        .append(true)
        .mode(0o600)
        .open(home.state().join("agent.lock"))?;
    let mut attempts = 0;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => attempts += 1,
        }
        if attempts == WARN_AT_ATTEMPT {
            warn!(
                "another {MODULE_NAME} runs in {}; waiting for it to end",
                home.0.display()
            );
        }
        sleep(millis(50)).await;
    }
}

async fn start_loops(agent: &'static Agent, actions: mpsc::UnboundedReceiver<String>) {
    info!(
        "{MODULE_NAME} {VERSION} started; cloud: {}",
        word(agent.clouds.provider)
    );
    let mistakes = agent
        .settings
        .mistakes
        .iter()
        .map(|mistake| mistake.message.clone());
    agent.problems.set_all(
        "settings",
        agent.settings.damage.clone().into_iter().chain(mistakes),
    );

    // Without a first list, a stored drain would find nothing left to stop.
    while agent.fresh_apps(seconds(1)).await.is_none() {
        sleep(seconds(1)).await;
    }
    life::pick_up(agent);
    report::start(agent);
    watch::start(agent);
    spawn_local(life::keep_time(agent));
    spawn_local(probes::run(agent));
    spawn_local(drain::run(agent));
    spawn_local(scaler::run(agent));
    spawn_local(tasks::run(agent));
    spawn_local(control::serve_socket(agent));
    spawn_local(control::serve_triggers(agent, actions));
}
