//! Each app's scaling, and whether it can stop in time.

use std::time::Duration;

use super::{Findings, Subject, set_command};
use crate::apps::Managed;
use crate::drain::stopping_needs;
use crate::host::{self, ProcessTable, Sockets};
use crate::pm2::App;
use crate::scaling::Reason;
use crate::settings::{DrainMode, ScalingRules};
use crate::time::{millis, spoken};

/// Above this share of the growth threshold, an ordinary ripple in load crosses both.
const FLAPPING_SHARE: f64 = 0.8;
const SHORT_KILL_TIMEOUT: Duration = millis(1600);

pub fn check(subject: &Subject, findings: &mut Findings) {
    check_thresholds(&subject.settings.scaling, None, findings);
    let cpus = host::cpus(&host::root());
    for managed in &subject.apps.all {
        check_scaling(subject, managed, cpus, findings);
        check_stopping(managed, findings);
        check_block_names(&managed.app, findings);
        check_release(subject, &managed.app, findings);
        if let Some((warning, fix)) = subject.apps.shrink_warning(managed, subject.settings, cpus) {
            findings.warning("will_shrink", warning, fix);
        }
        for clash in managed
            .settings
            .tasks
            .iter()
            .filter_map(|task| subject.apps.task_clash(&managed.app, task))
        {
            findings.error(
                "shared_name",
                clash,
                "give the apps, or the tasks, different names",
            );
        }
        for mistake in &managed.settings.mistakes {
            let fix = "correct it in the ecosystem file, then: pm2 reload FILE";
            match mistake.is_bad_value() {
                true => findings.error("bad_setting", &mistake.message, fix),
                false => findings.warning("unknown_setting", &mistake.message, fix),
            }
        }
    }
    check_time_to_stop(subject, findings);
}

fn check_block_names(app: &App, findings: &mut Findings) {
    const MOST_TYPOS: usize = 3;
    for name in app.launch().environment.keys() {
        let is_meant = |block: &&str| {
            name != block && strsim::damerau_levenshtein(&name.to_lowercase(), block) <= MOST_TYPOS
        };
        if let Some(block) = ["pm2_autoscale", "pm2_lifecycle"]
            .into_iter()
            .find(is_meant)
        {
            let message = format!("app {:?} has {name:?} in its env, which is ignored", app.id);
            findings.warning(
                "unknown_setting",
                message,
                format!("call it {block}, then: pm2 reload FILE"),
            );
        }
    }
}

fn check_release(subject: &Subject, app: &App, findings: &mut Findings) {
    if subject
        .running
        .get(&app.id)
        .is_some_and(|running| running.has_bad_release)
    {
        let message = format!(
            "a rollout refused the code of {:?} on disk, which any restart would run",
            app.id
        );
        findings.warning(
            "bad_release",
            message,
            "put a good release there, and roll it out",
        );
    }
}

fn check_thresholds(rules: &ScalingRules, app: Option<&str>, findings: &mut Findings) {
    let (grow_at, shrink_at) = (rules.scale_cpu_threshold, rules.release_cpu_threshold);
    if shrink_at < FLAPPING_SHARE * grow_at {
        return;
    }
    let (place, better) = (
        app.map(|app| format!("app {app:?}: ")).unwrap_or_default(),
        grow_at / 2.0,
    );
    let message = format!(
        "{place}release_cpu_threshold {shrink_at} is not well below scale_cpu_threshold {grow_at}, so workers would come and go"
    );
    let fix = app.map_or_else(
        || set_command("release_cpu_threshold", better),
        |_| format!("in its pm2_autoscale: release_cpu_threshold: {better}"),
    );
    findings.warning("thresholds_flap", message, fix);
}

fn check_scaling(subject: &Subject, managed: &Managed, cpus: usize, findings: &mut Findings) {
    let (name, rules) = (&managed.app.id, &managed.settings.scaling);
    match subject.apps.lasting_hold(managed, subject.settings, cpus) {
        Some(Reason::SharedName) => {
            let message = format!(
                "app {name:?} shares its name and namespace with another, so it is not scaled"
            );
            findings.warning(
                "shared_name",
                message,
                "give each its own: pm2 start SCRIPT --name NAME",
            );
        }
        Some(Reason::IncrementVar) => {
            let message = format!(
                "app {name:?} has increment_var, so its workers differ and it is not scaled"
            );
            findings.warning(
                "increment_var",
                message,
                "if workers may come and go, give it a pm2_autoscale block in its env",
            );
        }
        // A consumer has no port to share, so cluster mode would give it nothing.
        Some(Reason::ForkMode) | None if !managed.app.is_cluster && !listens(&managed.app) => {}
        Some(Reason::ForkMode) | None if !managed.app.is_cluster => {
            let fix = format!(
                "in its ecosystem entry: exec_mode: 'cluster'; or leave it out: {}",
                set_command("ignore_apps", "NAMES")
            );
            findings.warning(
                "fork_mode",
                format!("app {name:?} runs in fork mode, so it is not scaled"),
                fix,
            );
        }
        None | Some(Reason::DefaultCeiling) if managed.settings.ceiling(cpus) == rules.floor() => {
            let message = format!(
                "app {name:?} has both its ceiling and its floor at {} on this {cpus}-CPU host, so it cannot grow",
                rules.floor()
            );
            let fix = format!(
                "{}, or max_workers in its pm2_autoscale",
                set_command("max_workers", cpus.max(rules.floor() + 1))
            );
            findings.warning("ceiling_equals_floor", message, fix);
        }
        _ => {}
    }
    let thresholds =
        |rules: &ScalingRules| (rules.scale_cpu_threshold, rules.release_cpu_threshold);
    if thresholds(rules) != thresholds(&subject.settings.scaling) {
        check_thresholds(rules, Some(name), findings);
    }
}

fn listens(app: &App) -> bool {
    let processes = ProcessTable::snapshot().trees(app.processes());
    !processes.is_empty()
        && Sockets::snapshot()
            .listening_ports(&processes)
            .is_none_or(|ports| !ports.is_empty())
}

fn check_stopping(Managed { app, settings }: &Managed, findings: &mut Findings) {
    let name = &app.id;
    if let Some(wrapper) = app.wrapper {
        let message = format!(
            "app {name:?} is started through {wrapper}, so PM2 sees the wrapper and not the server: it cannot be scaled, and may miss the stop signal"
        );
        findings.warning(
            "npm_wrapper",
            message,
            "in its ecosystem entry, name the server's own file: script: 'server.js'",
        );
    }
    if settings.lifecycle.drain != DrainMode::Never && app.kill_timeout == SHORT_KILL_TIMEOUT {
        let message = format!(
            "app {name:?} has PM2's default kill_timeout of {}, so a longer request is cut when a worker stops",
            spoken(app.kill_timeout)
        );
        findings.warning(
            "default_kill_timeout",
            message,
            "in its ecosystem entry: kill_timeout: 30000",
        );
    }
}

fn check_time_to_stop(
    Subject {
        apps,
        settings,
        clouds,
        ..
    }: &Subject,
    findings: &mut Findings,
) {
    let tiers = apps.tiers(|_| true);
    let total = stopping_needs(&tiers, &settings.host).total();
    let slowest: Vec<_> = tiers
        .iter()
        .filter_map(|tier| {
            tier.iter()
                .map(|managed| &managed.app)
                .max_by_key(|app| app.kill_timeout)
        })
        .collect();
    let rest = total - slowest.iter().map(|app| app.kill_timeout).sum::<Duration>();
    let terms: String = slowest
        .iter()
        .map(|app| {
            format!(
                "{} (kill_timeout of {:?}) + ",
                spoken(app.kill_timeout),
                app.id
            )
        })
        .collect();

    let raise = format!(
        ", or: {}",
        set_command("drain_timeout_seconds", total.as_secs() + 30)
    );
    let limits = [
        (
            Some(settings.host.drain_timeout_seconds),
            "drain_timeout_seconds is",
            raise.as_str(),
        ),
        (
            clouds
                .parts
                .notices
                .as_ref()
                .map(|cloud| cloud.spot_warning()),
            "a spot notice gives",
            "",
        ),
    ];
    for (limit, source, other_fix) in limits {
        let Some(limit) = limit.filter(|limit| total > *limit && !slowest.is_empty()) else {
            continue;
        };
        let sum = format!(
            "{terms}{} (commands and margins) = {}",
            spoken(rest),
            spoken(total)
        );
        let fix = format!(
            "lower kill_timeout by {} in all{other_fix}",
            spoken(total - limit)
        );
        findings.warning(
            "kill_timeout_too_long",
            format!("stopping may take {sum}, but {source} {}", spoken(limit)),
            fix,
        );
    }
}
