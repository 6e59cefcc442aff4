//! Finds what would fail, without changing anything, and says how to fix it.

mod apps;
mod cloud;
mod preload;
mod setup;
mod signals;
mod store;

use std::collections::HashMap;
use std::rc::Rc;

use crate::apps::Apps;
use crate::cloud::Clouds;
use crate::home::{Home, MODULE_NAME};
use crate::protocol::{Diagnosis, Finding, Severity};
use crate::scaling::Reason;
use crate::settings::Settings;
use crate::stores::Claims;

pub struct Subject<'a> {
    pub home: &'a Home,
    pub settings: &'a Settings,
    pub clouds: &'a Rc<Clouds>,
    pub store: &'a Claims,
    pub apps: &'a Apps,
    /// By app. Empty unless the module examines itself.
    pub running: HashMap<String, Running>,
    /// `None` when PM2 is not running.
    pub daemon_pid: Option<u32>,
    /// Why the module could not be reached.
    pub unreachable: Option<String>,
}

/// What only the module knows of an app.
pub struct Running {
    pub is_preloaded: bool,
    pub starts_children: bool,
    pub has_bad_release: bool,
    pub utilizations: Vec<f64>,
    pub code: Option<Reason>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn error(&mut self, code: &str, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Error, code, message.into(), fix.into());
    }

    fn warning(&mut self, code: &str, message: impl Into<String>, fix: impl Into<String>) {
        self.add(Severity::Warning, code, message.into(), fix.into());
    }

    fn add(&mut self, severity: Severity, code: &str, message: String, fix: String) {
        if self.0.iter().all(|known| known.message != message) {
            self.0.push(Finding {
                code: code.to_owned(),
                severity,
                message,
                fix,
            });
        }
    }
}

fn set_command(key: &str, value: impl std::fmt::Display) -> String {
    format!("pm2 set {MODULE_NAME}:{key} {value}")
}

pub async fn examine(subject: &Subject<'_>) -> Diagnosis {
    let mut findings = Findings::default();
    setup::check(subject, &mut findings);
    apps::check(subject, &mut findings);
    let unwatched = preload::check(subject, &mut findings);
    // Credentials come from the metadata service too, so without it a store would fail for the same reason.
    if cloud::check(subject, &mut findings).await {
        store::check(subject, &mut findings).await;
    }
    let readings = signals::check(subject, &mut findings).await;
    let Findings(mut findings) = findings;
    findings.sort_by_key(|finding| finding.severity);
    Diagnosis {
        ok: findings
            .iter()
            .all(|finding| finding.severity != Severity::Error),
        findings,
        readings,
        unwatched,
    }
}
