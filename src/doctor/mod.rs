//! Finds what would fail, without changing anything, and says how to fix it.

mod apps;
mod cloud;
mod setup;

use crate::apps::Apps;
use crate::cloud::Clouds;
use crate::home::{Home, MODULE_NAME};
use crate::protocol::{Diagnosis, Finding, Severity};
use crate::settings::Settings;

pub struct Subject<'a> {
    pub home: &'a Home,
    pub settings: &'a Settings,
    pub clouds: &'a Clouds,
    pub apps: &'a Apps,
    /// `None` when PM2 is not running.
    pub daemon_pid: Option<u32>,
    /// Why the module could not be reached.
    pub unreachable: Option<String>,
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
    cloud::check(subject, &mut findings).await;
    let Findings(mut findings) = findings;
    findings.sort_by_key(|finding| finding.severity);
    Diagnosis {
        ok: findings
            .iter()
            .all(|finding| finding.severity != Severity::Error),
        findings,
    }
}
