//! The group's load balancers.

use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_elasticloadbalancingv2::Client;
use aws_sdk_elasticloadbalancingv2::types::TargetDescription;
use futures_util::future::join_all;

use super::Aws;
use crate::cloud::{Balancers, Result};
use crate::lifecycle::Balancing;
use crate::time::seconds;

impl Aws {
    async fn load_balancing(&self) -> Result<Client> {
        Ok(Client::new(
            &self.session.config("ELASTIC_LOAD_BALANCING_V2").await?,
        ))
    }

    pub(super) async fn deregistration_delay(
        &self,
        target_group: &str,
    ) -> Result<Option<Duration>> {
        let reply = self
            .load_balancing()
            .await?
            .describe_target_group_attributes()
            .target_group_arn(target_group)
            .send()
            .await;
        let reply = reply.map_err(|error| {
            self.session
                .failure("elasticloadbalancing:DescribeTargetGroupAttributes", error)
        })?;
        let delay = reply
            .attributes()
            .iter()
            .find(|attribute| attribute.key() == Some("deregistration_delay.timeout_seconds"));
        Ok(delay
            .and_then(|attribute| attribute.value()?.parse().ok())
            .map(seconds))
    }

    pub(super) async fn change_target(
        &self,
        target_group: &str,
        instance: &str,
        registered: bool,
    ) -> Result<()> {
        let (client, target) = (
            self.load_balancing().await?,
            TargetDescription::builder().id(instance).build(),
        );
        if registered {
            let reply = client
                .register_targets()
                .target_group_arn(target_group)
                .targets(target)
                .send()
                .await;
            return reply.map(drop).map_err(|error| {
                self.session
                    .failure("elasticloadbalancing:RegisterTargets", error)
            });
        }
        let reply = client
            .deregister_targets()
            .target_group_arn(target_group)
            .targets(target)
            .send()
            .await;
        match reply.map_err(|error| {
            self.session
                .failure("elasticloadbalancing:DeregisterTargets", error)
        }) {
            // It was not registered, which is all that we want.
            Err(error) if error.code == "InvalidTarget" => Ok(()),
            other => other.map(drop),
        }
    }
}

#[async_trait(?Send)]
impl Balancers for Aws {
    async fn balancing(&self, group: &str) -> Result<Balancing> {
        let mut balancing = Balancing::default();
        for group in self.groups(vec![group.to_owned()]).await? {
            balancing
                .target_groups
                .extend_from_slice(group.target_group_arns());
            balancing.others |= !group.load_balancer_names().is_empty();
            for source in group.traffic_sources() {
                match source.identifier() {
                    Some(arn) if balancing.target_groups.iter().any(|known| known == arn) => {}
                    Some(arn) if source.r#type() == Some("elbv2") => {
                        balancing.target_groups.push(arn.to_owned())
                    }
                    _ => balancing.others = true,
                }
            }
        }
        let delays = join_all(
            balancing
                .target_groups
                .iter()
                .map(|arn| self.deregistration_delay(arn)),
        )
        .await;
        balancing.delay_fault = delays
            .iter()
            .find_map(|delay| Some(delay.as_ref().err()?.message.clone()));
        let longest = delays
            .into_iter()
            .try_fold(Duration::ZERO, |longest, delay| {
                Some(longest.max(delay.ok()??))
            });
        balancing.delay = longest.filter(|_| !balancing.others);
        Ok(balancing)
    }

    async fn set_registered(&self, target_group: &str, registered: bool) -> Result<()> {
        match self
            .change_target(target_group, &self.session.instance_id().await?, registered)
            .await
        {
            Err(error) if error.code == "TargetGroupNotFound" => Ok(()),
            other => other,
        }
    }
}
