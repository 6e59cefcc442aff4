//! What the preload can do for each app, and whether its path will survive the next deploy.

use std::path::{Path, PathBuf};

use super::{Findings, Running, Subject};
use crate::apps::Managed;
use crate::pm2::{App, WorkerState};
use crate::protocol::Unwatched;
use crate::scaling::Reason;
use crate::settings::OnUnhealthy;

const ADD_PRELOAD: &str = "in its ecosystem entry: node_args: ['-r', '/full/path/to/node_modules/pm2-lifecycle-rs/graceful.js']";

pub fn check(subject: &Subject, findings: &mut Findings) -> Vec<Unwatched> {
    let mut unwatched = Vec::new();
    for managed in &subject.apps.all {
        preload_paths(&managed.app).for_each(|path| check_path(&managed.app, &path, findings));
        // Only the module hears the workers.
        if let Some(running) = subject
            .running
            .get(&managed.app.id)
            .filter(|_| managed.app.has(WorkerState::Online))
        {
            unwatched.extend(check_running(managed, running, findings));
        }
    }
    unwatched
}

fn check_running(
    Managed { app, settings }: &Managed,
    running: &Running,
    findings: &mut Findings,
) -> Option<Unwatched> {
    let id = &app.id;
    if running.starts_children && app.treekill {
        let message = format!(
            "app {id:?} starts child processes, which PM2 signals together with the worker, so a request that waits on one fails at every stop"
        );
        findings.warning("treekill", message, "in its ecosystem entry: treekill: false; then end long-lived children in the app's own stop handler");
    }
    if running.is_preloaded {
        return None;
    }
    if running.code == Some(Reason::Imbalance) {
        let message = format!(
            "app {id:?} is unbalanced: clients keep their connections to one worker, and without the preload nothing moves them"
        );
        findings.warning("no_preload", message, ADD_PRELOAD);
    }
    if settings.health.on_unhealthy == OnUnhealthy::Off {
        return None;
    }
    let (why, fix) = match app.wrapper {
        Some(wrapper) => (
            format!("PM2 runs {wrapper} and not the app itself"),
            "name the server's own file as its script, and add the graceful preload",
        ),
        None if !app.is_node => (
            "it is not a Node program".into(),
            "give it a ready_url, or in its pm2_lifecycle: on_unhealthy: 'off'",
        ),
        None if preload_paths(app).next().is_some() => (
            "its preload does not report, and may be an older release's".into(),
            "update pm2-lifecycle-rs where the app loads graceful.js from, and reload the app",
        ),
        None => ("it does not load the preload".into(), ADD_PRELOAD),
    };
    let message = format!("app {id:?} cannot be watched for hangs or by live_path, since {why}");
    if settings.health.on_unhealthy == OnUnhealthy::Restart
        || settings.lifecycle.live_path.is_some()
    {
        findings.warning("not_watched", message, fix);
        return None;
    }
    Some(Unwatched {
        app: id.clone(),
        message,
        fix: fix.into(),
    })
}

fn preload_paths(app: &App) -> impl Iterator<Item = PathBuf> {
    let options = app
        .launch()
        .environment
        .remove("NODE_OPTIONS")
        .and_then(|line| shlex::split(&line));
    let arguments = app
        .node_args
        .clone()
        .into_iter()
        .chain(options.unwrap_or_default());
    let paths = arguments.map(|argument| {
        PathBuf::from(
            argument
                .strip_prefix("--require=")
                .or(argument.strip_prefix("--import="))
                .unwrap_or(&argument),
        )
    });
    paths.filter(|path| {
        path.is_absolute() && path.file_stem().is_some_and(|name| name == "graceful")
    })
}

fn check_path(app: &App, path: &Path, findings: &mut Findings) {
    // A release is a folder inside `releases`, beside which lies the link `current`.
    let release = path.ancestors().find_map(|folder| {
        let link = folder.parent()?.parent()?.join("current");
        (link.is_symlink() && !path.starts_with(&link)).then_some((folder, link))
    });
    let release = release.filter(|(folder, link)| {
        let real = |path: &Path| path.canonicalize().ok();
        real(link).is_some_and(|current| {
            current.parent().map(PathBuf::from) == folder.parent().and_then(real)
        })
    });
    let lasting = release
        .as_ref()
        .and_then(|(folder, link)| Some(link.join(path.strip_prefix(folder).ok()?)));
    let lasting = lasting.map_or(
        "a path that outlives a release, such as one through its current link".into(),
        |path| path.display().to_string(),
    );
    let fix = format!("in its node_args, give {lasting}; then pm2 delete, pm2 start and pm2 save");
    let (id, shown) = (&app.id, path.display());
    if !path.with_extension("js").exists() {
        findings.error("preload_path", format!("app {id:?} loads its preload from {shown}, which is gone, so its next worker will not start"), fix);
    } else if release
        .is_some_and(|(folder, link)| folder.canonicalize().ok() != link.canonicalize().ok())
    {
        let message = format!(
            "app {id:?} loads its preload from {shown}, in a release that is no longer current, and will not start once that is pruned"
        );
        findings.warning("preload_path", message, fix);
    }
}
