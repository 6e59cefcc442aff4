//! The answer to `status`.

use std::time::Duration;

use crate::agent::Agent;
use crate::home::VERSION;
use crate::lifecycle::{Seen, Transition, choose_hooks};
use crate::pm2::WorkerState;
use crate::protocol::{CloudStatus, Notices, Status};
use crate::time::{Time, millis, seconds};

const LIST_AGE: Duration = millis(500);
/// Polling status must not use up the account's rate limit.
const FLEET_AGE: Duration = seconds(15);
const FLEET_PATIENCE: Duration = seconds(1);
/// AWS allows five minutes between health checks, and their time is kept to the minute.
const LONGEST_CHECK_INTERVAL: Duration = seconds(420);

impl Agent {
    /// Once the apps have proved ready, only leaving or having no app online ends it: a health check that failed at
    /// every restart of one worker would take the whole host out.
    pub fn is_ready(&self) -> bool {
        let is_serving = self
            .apps()
            .all
            .iter()
            .any(|managed| managed.app.has(WorkerState::Online));
        !self.phase().is_going() && self.life.get().proved_ready && is_serving
    }

    /// Health checks tell of a balancer that the cloud does not list.
    pub fn is_ready_polled(&self) -> bool {
        let is_recent = |at| Time::now().since(at) < LONGEST_CHECK_INTERVAL;
        self.settings.host.http_port.is_some()
            && self.life.get().ready_polled_at.is_some_and(is_recent)
    }

    pub async fn status(&'static self) -> Status {
        tokio::join!(
            self.recent_apps(LIST_AGE),
            self.refresh_fleet(FLEET_AGE, FLEET_PATIENCE)
        );
        super::publish(self);
        Status {
            version: VERSION.into(),
            pid: std::process::id(),
            phase: self.phase(),
            phase_reason: self.phase_reason(),
            ready: self.is_ready(),
            cloud: self.cloud_status(),
            leader: self.leader(),
            apps: self.app_statuses(),
            tasks: self.task_statuses(),
            drain: self.drain.get().report(),
            stopped_apps: self.drain.get().owed.keys().cloned().collect(),
            problems: self.problems.list(),
        }
    }

    fn cloud_status(&self) -> CloudStatus {
        let (facts, rules) = (self.sight.facts(), self.rules());
        let ours = |transition| {
            let choice = choose_hooks(
                facts.hooks.as_deref(),
                transition,
                rules.hook_setting(transition),
            );
            choice.ours.into_iter().map(|hook| hook.name).collect()
        };
        CloudStatus {
            provider: self.clouds.provider,
            instance_id: self.sight.instance_id(),
            region: self.sight.identity().map(|identity| identity.region),
            group: self.sight.group(),
            state: self
                .sight
                .membership()
                .and_then(|membership| membership.state),
            notices: match facts.interruption {
                _ if self.clouds.cloud().is_none() => Notices::Off,
                Seen::Unknown => Notices::Unknown,
                Seen::Absent => Notices::None,
                Seen::Present(_) => Notices::Notice,
            },
            launch_hooks: ours(Transition::Launch),
            terminate_hooks: ours(Transition::Terminate),
        }
    }
}
