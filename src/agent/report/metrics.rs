//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::agent::Agent;
use crate::lifecycle::Phase;
use crate::text::word;

/// Callers of `runOnLeader` choose their own names, so the number of series needs a bound.
const MOST_SERIES: usize = 1000;

/// By name, then by labels.
pub type Counters = BTreeMap<&'static str, BTreeMap<String, u64>>;

fn labels(pairs: &[(&str, &str)]) -> String {
    let escaped = |value: &str| {
        value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n")
    };
    format!(
        "{{{}}}",
        pairs
            .iter()
            .map(|(name, value)| format!("{name}=\"{}\"", escaped(value)))
            .collect::<Vec<_>>()
            .join(",")
    )
}

impl Agent {
    pub fn count(&self, name: &'static str, pairs: &[(&str, &str)]) {
        let mut counters = self.outlets.counters.borrow_mut();
        let (series, labels) = (counters.entry(name).or_default(), labels(pairs));
        if series.len() < MOST_SERIES || series.contains_key(&labels) {
            *series.entry(labels).or_default() += 1;
        }
    }
}

pub fn render(agent: &Agent) -> String {
    let mut page = String::new();
    let mut family = |name: &str, help: &str, series: Vec<(String, f64)>| {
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
        for (labels, value) in series {
            writeln!(page, "pm2_lifecycle_{name}{labels} {value}").ok();
        }
    };

    let (current, apps) = (agent.phase(), agent.app_statuses());
    let phases = Phase::ALL.map(|phase| {
        (
            labels(&[("phase", &word(phase))]),
            f64::from(phase == current),
        )
    });
    family(
        "phase",
        "1 for the instance's current phase.",
        phases.into(),
    );
    family(
        "ready",
        "1 while /ready answers 200.",
        vec![(String::new(), agent.is_ready().into())],
    );
    family(
        "problems",
        "Problems that status shows.",
        vec![(String::new(), agent.problems.list().len() as f64)],
    );
    family(
        "workers",
        "The app's workers.",
        apps.iter()
            .map(|app| (labels(&[("app", &app.name)]), app.workers as f64))
            .collect(),
    );
    let cpus = apps
        .iter()
        .filter_map(|app| Some((labels(&[("app", &app.name)]), app.cpu?)));
    family(
        "cpu_percent",
        "Mean CPU of the app's warm workers; 100 is one core.",
        cpus.collect(),
    );

    let counters = agent.outlets.counters.borrow();
    for (name, help) in [
        (
            "scaling_steps_total",
            "Scaling steps since the module started.",
        ),
        (
            "task_runs_total",
            "Task slots settled since the module started.",
        ),
        ("drains_total", "Drains finished since the module started."),
    ] {
        family(
            name,
            help,
            counters
                .get(name)
                .into_iter()
                .flatten()
                .map(|(labels, count)| (labels.clone(), *count as f64))
                .collect(),
        );
    }
    page
}
