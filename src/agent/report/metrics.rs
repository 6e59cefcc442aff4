//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use super::Reporter;
use crate::agent::journal::Counter;
use crate::health::Condition;
use crate::lifecycle::Phase;
use crate::protocol::{AppStatus, Outcome, RolloutOutcome};
use crate::text::json_name;

/// By the values of the family's labels, in order.
type Series = BTreeMap<Vec<String>, f64>;

fn write_family(page: &mut String, name: &str, help: &str, labels: &[&str], series: Series) {
    let kind = if name.ends_with("_total") {
        "counter"
    } else {
        "gauge"
    };
    writeln!(
        page,
        "# HELP pm2_lifecycle_{name} {help}\n# TYPE pm2_lifecycle_{name} {kind}"
    )
    .ok();
    let escaped = |value: &String| {
        value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
    };
    for (values, value) in series {
        let pairs: Vec<String> = labels
            .iter()
            .zip(&values)
            .map(|(label, value)| format!("{label}=\"{}\"", escaped(value)))
            .collect();
        let labels = if pairs.is_empty() {
            String::new()
        } else {
            format!("{{{}}}", pairs.join(","))
        };
        writeln!(page, "pm2_lifecycle_{name}{labels} {value}").ok();
    }
}

impl Reporter {
    pub(super) fn metrics(&self) -> String {
        let mut page = String::new();
        let mut family = |name, help, labels: &[&str], series| {
            write_family(&mut page, name, help, labels, series)
        };
        let (current, apps) = (self.instance.phase(), self.scaler.app_statuses());
        let single = |value: f64| Series::from([(Vec::new(), value)]);
        let by_app = |value: fn(&AppStatus) -> Option<f64>| -> Series {
            apps.iter()
                .filter_map(|app| Some((vec![app.id.clone()], value(app)?)))
                .collect()
        };

        let phases = Phase::ALL.map(|phase| (vec![json_name(phase)], f64::from(phase == current)));
        family(
            "phase",
            "1 for the instance's current phase.",
            &["phase"],
            phases.into(),
        );
        family(
            "ready",
            "1 while /ready answers 200.",
            &[],
            single(self.is_ready().into()),
        );
        family(
            "problems",
            "Problems that status shows.",
            &[],
            single(self.problems.list().len() as f64),
        );
        family(
            "workers",
            "The app's workers.",
            &["app"],
            by_app(|app| Some(app.workers as f64)),
        );
        family(
            "cpu_percent",
            "Mean CPU of the app's warm workers; 100 is one core.",
            &["app"],
            by_app(|app| app.cpu),
        );
        let healthy = by_app(|app| {
            (app.health != Condition::Stopped).then(|| (!app.health.is_unhealthy()).into())
        });
        family(
            "app_healthy",
            "0 while the app is down, crash-looping, hung or failing a probe.",
            &["app"],
            healthy,
        );
        let delays = by_app(|app| Some((app.event_loop_delay_ms? * 10.0).round() / 1e4));
        family(
            "event_loop_delay_seconds",
            "The longest among the app's preloaded workers.",
            &["app"],
            delays,
        );
        let signals = apps.iter().flat_map(|app| {
            app.signals.iter().filter_map(|signal| {
                Some((
                    vec![app.id.clone(), json_name(signal.kind), signal.name.clone()],
                    signal.reading?,
                ))
            })
        });
        family(
            "signal",
            "The latest reading of a signal that the app is scaled on.",
            &["app", "kind", "name"],
            signals.collect(),
        );

        let ledger = self.ledger.get();
        let listed = self.listing.apps();
        let is_current = |app: &String, task: &String| {
            app.is_empty()
                || listed
                    .get(app)
                    .is_some_and(|managed| managed.settings.task(task).is_some())
        };
        let successes = ledger.successes.iter().flat_map(|(app, tasks)| {
            let tasks = tasks.iter().filter(move |(task, _)| is_current(app, task));
            tasks.map(move |(task, at)| (vec![app.clone(), task.clone()], at.0 as f64 / 1000.0))
        });
        let tasks = || {
            listed.all.iter().flat_map(|managed| {
                managed
                    .settings
                    .tasks
                    .iter()
                    .map(|task| (&managed.app.id, &task.keys.name))
            })
        };
        let successes = tasks()
            .map(|(app, task)| (vec![app.clone(), task.clone()], 0.0))
            .chain(successes);
        let help = "When the task last succeeded on this host; 0 if it never has.";
        family(
            "task_last_success_timestamp_seconds",
            help,
            &["app", "task"],
            successes.collect(),
        );

        // An alert on a rise misses the first one unless the counter is there at 0 before it.
        let counted = |counter, at_zero: Vec<Vec<String>>| -> Series {
            let counts = self
                .journal
                .series(counter)
                .into_iter()
                .map(|(labels, count)| (labels, count as f64));
            at_zero
                .into_iter()
                .map(|labels| (labels, 0.0))
                .chain(counts)
                .collect()
        };
        let outcomes = [
            Outcome::Succeeded,
            Outcome::Failed,
            Outcome::Missed,
            Outcome::Lost,
        ];
        let runs = tasks().flat_map(|(app, task)| {
            outcomes.map(|outcome| vec![app.clone(), task.clone(), json_name(outcome)])
        });
        let preloaded = || {
            apps.iter()
                .filter(|app| app.preloaded)
                .map(|app| app.id.clone())
        };
        let refusals = preloaded().map(|app| vec![app, json_name(RolloutOutcome::Refused)]);
        for (name, help, labels, series) in [
            (
                "scaling_steps_total",
                "Scaling steps since the module started.",
                &["app", "direction"][..],
                counted(Counter::ScalingSteps, Vec::new()),
            ),
            (
                "task_runs_total",
                "Task slots settled since the module started.",
                &["app", "task", "outcome"],
                counted(Counter::TaskRuns, runs.collect()),
            ),
            (
                "drains_total",
                "Drains finished since the module started.",
                &["cause"],
                counted(Counter::Drains, Vec::new()),
            ),
            (
                "health_restarts_total",
                "Unhealthy workers restarted since the module started.",
                &["app"],
                counted(
                    Counter::HealthRestarts,
                    preloaded().map(|app| vec![app]).collect(),
                ),
            ),
            (
                "rollouts_total",
                "Rollouts ended since the module started.",
                &["app", "outcome"],
                counted(Counter::Rollouts, refusals.collect()),
            ),
        ] {
            family(name, help, labels, series);
        }
        page
    }
}
