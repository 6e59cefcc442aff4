//! The group's load balancers.

use std::time::Duration;

use async_trait::async_trait;
use aws_sdk_autoscaling::types::AutoScalingGroup;
use aws_sdk_elasticloadbalancingv2::Client;
use aws_sdk_elasticloadbalancingv2::types::TargetDescription;
use futures_util::future::join_all;

use super::Aws;
use crate::cloud::{Balancers, Result, TargetGroups};
use crate::lifecycle::Balancing;
use crate::time::seconds;

pub(super) struct Attributes {
    delay: Option<Duration>,
    is_network: bool,
}

impl Aws {
    async fn load_balancing(&self) -> Result<Client> {
        Ok(Client::new(
            &self.session.config("ELASTIC_LOAD_BALANCING_V2").await?,
        ))
    }

    pub(super) async fn attributes(&self, target_group: &str) -> Result<Attributes> {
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
        let value = |key| {
            reply
                .attributes()
                .iter()
                .find(|attribute| attribute.key() == Some(key))?
                .value()
        };
        let delay = value("deregistration_delay.timeout_seconds");
        Ok(Attributes {
            delay: delay.and_then(|delay| delay.parse().ok()).map(seconds),
            // Only a TCP, TLS or UDP target group has it, and asking for the protocol would take another permission.
            is_network: value("proxy_protocol_v2.enabled").is_some(),
        })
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
            balancing.replaces_unhealthy = replaces_unhealthy(&group);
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
        let target_groups = balancing.target_groups.clone();
        for read in join_all(target_groups.iter().map(|arn| self.attributes(arn))).await {
            match read {
                Ok(Attributes { delay, is_network }) => {
                    balancing.delay = balancing.delay.max(delay);
                    balancing.has_network_balancer |= is_network;
                }
                Err(error) => balancing.delay_fault = Some(error.message),
            }
        }
        Ok(balancing)
    }
}

fn replaces_unhealthy(group: &AutoScalingGroup) -> bool {
    let mut checks = group.health_check_type().unwrap_or_default().split(',');
    let mut suspended = group.suspended_processes().iter();
    checks.any(|check| matches!(check.trim(), "ELB" | "VPC_LATTICE"))
        && !suspended.any(|process| {
            matches!(
                process.process_name(),
                Some("HealthCheck" | "ReplaceUnhealthy")
            )
        })
}

#[async_trait(?Send)]
impl TargetGroups for Aws {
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
