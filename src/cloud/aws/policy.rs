//! The IAM permissions that the module needs: as a policy, and tried one by one.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::Aws;
use crate::cloud::{
    CloudError, Hooks, PROBE_INSTANCE, PROBE_NAME, Permissions, Place, Provider, own_bucket,
    uses_hooks, variable,
};
use crate::lifecycle::{Balancing, Hook, Transition, Verdict};
use crate::settings::{Settings, is_off};
use crate::time::Moment;

fn partition(region: Option<&str>) -> &'static str {
    match region {
        Some(region) if region.starts_with("cn-") => "aws-cn",
        Some(region) if region.starts_with("us-gov-") => "aws-us-gov",
        _ => "aws",
    }
}

pub fn policy(settings: &Settings, place: &Place) -> Value {
    let (group, arn) = (
        place.group.as_deref(),
        format!("arn:{}", partition(place.region.as_deref())),
    );
    let allow = |id: &str, actions: &[&str], resource: &str| json!({ "Sid": id, "Effect": "Allow", "Action": actions, "Resource": resource });
    let mut statements = vec![
        allow(
            "ReadGroup",
            &[
                "autoscaling:DescribeAutoScalingInstances",
                "autoscaling:DescribeAutoScalingGroups",
                "autoscaling:DescribeLifecycleHooks",
                "elasticloadbalancing:DescribeTargetGroupAttributes",
            ],
            "*",
        ),
        allow(
            "TurnTrafficAway",
            &[
                "elasticloadbalancing:DeregisterTargets",
                "elasticloadbalancing:RegisterTargets",
            ],
            &format!("{arn}:elasticloadbalancing:*:*:targetgroup/*"),
        ),
        // RegisterTargets makes these calls with the caller's rights.
        allow(
            "RegisterAgain",
            &[
                "ec2:DescribeInstances",
                "ec2:DescribeInternetGateways",
                "ec2:DescribeSubnets",
                "ec2:DescribeVpcs",
            ],
            "*",
        ),
    ];
    let named = &settings.host.beanstalk_environment;
    let on_beanstalk = !is_off(named)
        && (place.is_beanstalk
            || !named.is_empty()
            || variable("AWS_ENV_NAME").is_some()
            || group.is_some_and(|name| name.starts_with("awseb-")));
    if uses_hooks(settings) {
        // Beanstalk replaces its groups.
        let group = group.filter(|_| !on_beanstalk).unwrap_or("*");
        let actions = [
            "autoscaling:CompleteLifecycleAction",
            "autoscaling:RecordLifecycleActionHeartbeat",
        ];
        statements.push(allow(
            "ResolveHooks",
            &actions,
            &format!("{arn}:autoscaling:*:*:autoScalingGroup:*:autoScalingGroupName/{group}"),
        ));
    }
    if on_beanstalk {
        let resource = format!(
            "{arn}:elasticbeanstalk:*:*:environment/*/{}",
            if named.is_empty() { "*" } else { named }
        );
        statements.push(allow(
            "ReadEnvironment",
            &["elasticbeanstalk:DescribeEnvironmentResources"],
            &resource,
        ));
        // Beanstalk is reported to read its stack with the caller's rights.
        let stacks = format!("{arn}:cloudformation:*:*:stack/awseb-*/*");
        statements.push(allow(
            "ReadEnvironmentStack",
            &["cloudformation:ListStackResources"],
            &stacks,
        ));
    }
    if place.is_only_for_queues {
        statements.clear();
    }
    if !place.queues.is_empty() {
        let queues = place.queues.iter().map(|queue| {
            let region = super::sqs::region_of(queue).or(place.region.as_deref());
            format!("arn:{}:{}", partition(region), super::sqs::resource(queue))
        });
        let queues: std::collections::BTreeSet<String> = queues.collect();
        statements.push(json!({ "Sid": "ReadQueues", "Effect": "Allow", "Action": ["sqs:GetQueueAttributes"], "Resource": queues }));
    }
    if let Some(store) = own_bucket(settings, Provider::Aws) {
        statements.push(allow(
            "ClaimSlots",
            &["s3:PutObject", "s3:GetObject"],
            &format!("{arn}:s3:::{}/{}*", store.name, store.prefix),
        ));
        // Without it S3 answers 403, not 404, for a claim that does not exist.
        statements.push(allow(
            "SeeUnclaimedSlots",
            &["s3:ListBucket"],
            &format!("{arn}:s3:::{}", store.name),
        ));
        // For a bucket with SSE-KMS. With S3 Bucket Keys the context is the bucket, and otherwise the object.
        let bucket = format!("{arn}:s3:::{}", store.name);
        let objects = format!("{bucket}/{}*", store.prefix);
        let mut use_key = allow(
            "UseBucketKey",
            &["kms:GenerateDataKey", "kms:Decrypt"],
            &format!("{arn}:kms:*:*:key/*"),
        );
        use_key["Condition"] = json!({ "StringLike": {
            "kms:ViaService": "s3.*.amazonaws.com*",
            "kms:EncryptionContext:aws:s3:arn": [bucket, objects],
        }});
        statements.push(use_key);
    }
    json!({ "Version": "2012-10-17", "Statement": statements })
}

#[async_trait(?Send)]
impl Permissions for Aws {
    async fn probe_changes(
        &self,
        group: &str,
        has_hooks: bool,
        balancing: &Balancing,
    ) -> Vec<CloudError> {
        let mut failures = Vec::new();
        if has_hooks {
            let hook = Hook::named(PROBE_NAME, Transition::Terminate);
            failures.extend(self.heartbeat(group, &hook, Moment::now()).await.err());
            failures.extend(self.complete(group, &hook, Verdict::Continue).await.err());
        }
        for target_group in &balancing.target_groups {
            failures.extend(self.attributes(target_group).await.err());
            for registered in [false, true] {
                failures.extend(
                    self.change_target(target_group, PROBE_INSTANCE, registered)
                        .await
                        .err(),
                );
            }
        }
        failures
    }
}
