//! The first two steps of a drain: turn new requests away, then serve those that still come.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use super::Tick;
use crate::cloud::{Cloud, Fault};
use crate::lifecycle::{Cause, Stage, TurnedAway, settle_time};
use crate::time::{Time, seconds};

const FIRST_LOOK_PATIENCE: Duration = seconds(3);
const BALANCING_PATIENCE: Duration = seconds(1);
const DEREGISTRATION_PATIENCE: Duration = seconds(5);
/// However short the time, a deregistration is worth one prompt answer.
const LEAST_PATIENCE: Duration = seconds(1);
const RETRY_PAUSE: Duration = seconds(5);

impl Tick<'_> {
    pub(super) async fn turn_traffic_away(&self) -> bool {
        self.update(|progress| progress.retry_at = None);
        let how = self.try_to_turn_away().await;
        if how == TurnedAway::Impossible {
            self.note("nothing could turn traffic away, so the apps serve as long as they can; see http_port".into());
        }
        if self.progress.turned_away != Some(how) {
            self.update(|progress| {
                (progress.turned_away, progress.turned_away_at) = (Some(how), Time::now())
            });
        }
        true
    }

    pub(super) async fn settle(&self) -> bool {
        let (agent, progress, now) = (self.agent, &self.progress, Time::now());
        // A scale-in that joins the drain has done the rest.
        if matches!(
            agent.sight.facts().current_stage(),
            Some(Stage::LeaveWait | Stage::Left)
        ) && self.by_cloud() == TurnedAway::ByCloud
        {
            self.update(|progress| progress.turned_away = Some(TurnedAway::ByCloud));
            return true;
        }
        let how = progress.turned_away.unwrap_or(TurnedAway::NoBalancer);
        let length = settle_time(
            how,
            agent.settings.host.settle_seconds,
            agent.life.get().machine.hibernates(),
        );
        if now >= (progress.turned_away_at + length).min(self.plan.settle_end) {
            return true;
        }
        if progress.retry_at.is_some_and(|retry_at| now >= retry_at) {
            self.turn_traffic_away().await;
        }
        false
    }

    /// These calls get a few seconds at most, and less when that would come out of the apps' time.
    async fn within<T>(&self, patience: Duration, call: impl Future<Output = T>) -> Option<T> {
        timeout(
            patience.min(self.plan.settle_end.since(Time::now()).max(LEAST_PATIENCE)),
            call,
        )
        .await
        .ok()
    }

    /// The cloud tells only its own balancers. Where the group has none, whatever polls `/ready` has yet to notice.
    fn by_cloud(&self) -> TurnedAway {
        let facts = self.agent.sight.facts();
        let has_none = facts
            .balancing
            .as_ref()
            .is_some_and(|balancing| !balancing.exists());
        let may_have_just_begun = matches!(
            facts.last_stage(),
            None | Some(Stage::InService | Stage::Leaving | Stage::Warming)
        );
        match (has_none, may_have_just_begun) {
            (true, _) if self.agent.is_ready_polled() => TurnedAway::ReadyFails,
            (false, true) => TurnedAway::Deregistered,
            _ => TurnedAway::ByCloud,
        }
    }

    async fn try_to_turn_away(&self) -> TurnedAway {
        let (agent, cause) = (self.agent, self.progress.report.cause);
        let has_port = agent.settings.host.http_port.is_some();
        let with_no_balancer = if agent.is_ready_polled() {
            TurnedAway::ReadyFails
        } else {
            TurnedAway::NoBalancer
        };
        let Some(cloud) = agent.clouds.cloud().filter(|_| cause != Cause::Drill) else {
            return with_no_balancer;
        };
        if matches!(cause, Cause::ScaleIn | Cause::WarmPool) {
            return self.by_cloud();
        }

        self.within(FIRST_LOOK_PATIENCE, agent.sight.first_look())
            .await;
        let stage = agent.sight.facts().last_stage();
        match stage {
            None | Some(Stage::InService | Stage::Launching | Stage::Outside | Stage::Unknown) => {}
            Some(_) => return self.by_cloud(),
        }

        if let Some(group) = agent.sight.group()
            && let Some(Ok(balancing)) = self
                .within(BALANCING_PATIENCE, cloud.balancing(&group))
                .await
        {
            agent.sight.note(|facts| facts.balancing = Some(balancing));
        }
        if !agent.sight.may_be_balanced() {
            return with_no_balancer;
        }
        let balancing = agent.sight.facts().balancing.clone();
        let is_out = match balancing {
            Some(balancing) => {
                let outcomes = join_all(
                    balancing
                        .target_groups
                        .iter()
                        .map(|group| self.deregister(cloud, group)),
                )
                .await;
                !balancing.others && !outcomes.contains(&false)
            }
            None => {
                self.try_again_later();
                false
            }
        };
        match (is_out, has_port) {
            (true, _) => TurnedAway::Deregistered,
            (false, true) => TurnedAway::ReadyFails,
            (false, false) => TurnedAway::Impossible,
        }
    }

    async fn deregister(&self, cloud: &dyn Cloud, target_group: &str) -> bool {
        // Recorded first: a call whose reply is lost may still have worked.
        let is_new = self
            .agent
            .drain
            .update(|record| record.deregistered.insert(target_group.to_owned()));
        let failure = match self
            .within(
                DEREGISTRATION_PATIENCE,
                cloud.set_registered(target_group, false),
            )
            .await
        {
            Some(Ok(())) => return true,
            Some(Err(error)) => Some(error),
            None => None,
        };
        let cause = failure
            .as_ref()
            .map_or("no answer in time", |error| &error.message);
        self.note(format!("could not deregister from {target_group}: {cause}"));
        if failure.is_none_or(|error| error.fault != Fault::Denied) {
            self.try_again_later();
        } else if is_new {
            self.agent
                .drain
                .update(|record| record.deregistered.remove(target_group));
        }
        false
    }

    fn try_again_later(&self) {
        self.update(|progress| progress.retry_at = Some(Time::now() + RETRY_PAUSE));
    }
}
