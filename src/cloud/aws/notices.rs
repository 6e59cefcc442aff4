//! What EC2's metadata service announces.

use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;

use super::Aws;
use crate::cloud::metadata::Metadata;
use crate::cloud::{Advisories, Identity, Notices, Result};
use crate::lifecycle::{Interruption, Target};
use crate::text::excerpt;
use crate::time::{Moment, Time, seconds};

const SPOT_WARNING: Duration = seconds(120);

#[derive(Deserialize)]
struct InstanceAction {
    action: String,
    time: String,
}

#[derive(Deserialize)]
struct Advice {
    #[serde(rename = "noticeTime")]
    notice_time: String,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase", default)]
struct Event {
    code: String,
    description: String,
    state: String,
    not_before: String,
}

fn interruption(metadata: &Metadata, action: &str, time: &str) -> Option<Interruption> {
    let (longest_warning, hibernates) = match action {
        "terminate" | "stop" => (SPOT_WARNING, false),
        // Hibernation starts with the notice.
        "hibernate" => (seconds(15), true),
        _ => return None,
    };
    Some(Interruption {
        hibernates,
        at: metadata.moment_of(Time::parse(time)?),
        at_text: time.to_owned(),
        longest_warning,
    })
}

#[async_trait(?Send)]
impl Notices for Aws {
    async fn identity(&self) -> Result<Identity> {
        self.session.metadata()?.identity().await
    }

    fn spot_warning(&self) -> Duration {
        SPOT_WARNING
    }

    async fn interruption(&self) -> Result<Option<Interruption>> {
        const PATH: &str = "meta-data/spot/instance-action";
        let metadata = self.session.metadata()?;
        if let Some(InstanceAction { action, time }) = metadata.json(PATH).await? {
            return interruption(metadata, &action, &time)
                .map(Some)
                .ok_or_else(|| metadata.unexpected(PATH, &format!("{action} at {time}")));
        }
        // The legacy item may hold something other than a time, or keep the time of a termination that failed.
        let legacy = metadata.text("meta-data/spot/termination-time").await?;
        Ok(legacy
            .and_then(|time| interruption(metadata, "terminate", &time))
            .filter(|notice| notice.at > Moment::now()))
    }
}

#[async_trait(?Send)]
impl Advisories for Aws {
    async fn target(&self) -> Result<Option<Target>> {
        const PATH: &str = "meta-data/autoscaling/target-lifecycle-state";
        let metadata = self.session.metadata()?;
        let Some(state) = metadata.text(PATH).await? else {
            return Ok(None);
        };
        Ok(Some(match state.as_str() {
            "InService" => Target::InService,
            "Standby" | "Detached" => Target::Standby,
            "Warmed:Stopped" | "Warmed:Running" | "Warmed:Hibernated" => Target::WarmPool,
            "Terminated" | "Warmed:Terminated" => Target::Terminated,
            _ => return Err(metadata.unexpected(PATH, &state)),
        }))
    }

    async fn rebalance(&self) -> Result<Option<String>> {
        let advice: Option<Advice> = self
            .session
            .metadata()?
            .json("meta-data/events/recommendations/rebalance")
            .await?;
        Ok(advice.map(|advice| excerpt(&advice.notice_time, 40)))
    }

    async fn maintenance(&self) -> Result<Vec<String>> {
        let events: Option<Vec<Event>> = self
            .session
            .metadata()?
            .json("meta-data/events/maintenance/scheduled")
            .await?;
        let pending = events
            .into_iter()
            .flatten()
            .filter(|event| !["completed", "canceled"].contains(&event.state.as_str()));
        Ok(pending
            .map(|event| {
                excerpt(
                    &format!(
                        "{} from {} ({})",
                        event.code, event.not_before, event.description
                    ),
                    200,
                )
            })
            .collect())
    }
}
