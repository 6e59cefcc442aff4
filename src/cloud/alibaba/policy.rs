//! The RAM permissions that the module needs: as a policy, and tried one by one.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::Alibaba;
use crate::cloud::{
    CloudError, PROBE_INSTANCE, PROBE_NAME, Permissions, Provider, own_bucket, uses_hooks,
};
use crate::lifecycle::{Balancing, Verdict};
use crate::settings::Settings;

pub fn policy(settings: &Settings) -> Value {
    let allow = |actions: &[&str], resource: &str| json!({ "Effect": "Allow", "Action": actions, "Resource": resource });
    let mut statements = vec![allow(
        &[
            "ess:DescribeScalingInstances",
            "ess:DescribeScalingGroups",
            "ess:DescribeLifecycleHooks",
        ],
        "*",
    )];
    if uses_hooks(settings) {
        let actions = [
            "ess:DescribeScalingActivities",
            "ess:DescribeLifecycleActions",
            "ess:CompleteLifecycleAction",
            "ess:RecordLifecycleActionHeartbeat",
            "ecs:ListTagResources",
        ];
        statements.extend([
            allow(&actions, "*"),
            allow(&["ecs:TagResources"], "acs:ecs:*:*:instance/*"),
        ]);
    }
    if let Some(store) = own_bucket(settings, Provider::Alibaba) {
        statements.push(allow(
            &["oss:PutObject", "oss:GetObject"],
            &format!("acs:oss:*:*:{}/{}*", store.name, store.prefix),
        ));
    }
    json!({ "Version": "1", "Statement": statements })
}

#[async_trait(?Send)]
impl Permissions for Alibaba {
    async fn probe_changes(&self, group: &str, has_hooks: bool, _: &Balancing) -> Vec<CloudError> {
        let mut results = Vec::new();
        if has_hooks {
            results.extend(self.probe_lists(group, PROBE_NAME).await);
            results.push(self.send_heartbeat(PROBE_NAME, PROBE_NAME, 30).await);
            results.push(
                self.send_completion(PROBE_NAME, PROBE_NAME, Verdict::Continue)
                    .await,
            );
            if let Ok(own) = self.taggable_id().await {
                results.push(self.write_tag(PROBE_INSTANCE, PROBE_NAME).await);
                results.push(self.read_tags(&[own]).await.map(drop));
            }
        }
        results.into_iter().filter_map(Result::err).collect()
    }
}
