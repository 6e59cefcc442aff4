//! Posts alerts to `webhook_url`, in order, from a queue that nothing waits for.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::broadcast::{self, error::RecvError};
use url::Url;

use super::problems::Problems;
use crate::cloud::{Route, describe_failure, http_client};
use crate::time::{Time, seconds};

/// Behind a dead receiver, the oldest posts give way.
const LONGEST_QUEUE: usize = 32;
const TIMEOUT: Duration = seconds(10);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Alert {
    Notice,
    Rebalance,
    Maintenance,
    DrainReport,
    LaunchAbandoned,
    TaskFailed,
    TaskMissed,
    TaskLost,
    AppUnhealthy,
    AppRecovered,
    WorkerRestarted,
    Rollout,
}

impl Alert {
    pub fn is_bad_news(self) -> bool {
        use Alert::*;
        matches!(
            self,
            LaunchAbandoned | TaskFailed | TaskMissed | TaskLost | AppUnhealthy | WorkerRestarted
        )
    }
}

pub struct Webhook(broadcast::Sender<Value>);

impl Webhook {
    /// A post that fails is not sent again.
    pub fn start(url: Url, problems: Problems) -> Self {
        let (sender, mut posts) = broadcast::channel(LONGEST_QUEUE);
        tokio::task::spawn_local(async move {
            loop {
                let failure = match posts.recv().await {
                    Ok(post) => send(&url, &post).await.err(),
                    Err(RecvError::Lagged(_)) => continue,
                    Err(RecvError::Closed) => return,
                };
                let explain =
                    |cause| format!("could not post to the webhook: {cause}; check webhook_url");
                problems.set("webhook", failure.map(explain));
            }
        });
        Webhook(sender)
    }

    pub fn post(
        &self,
        alert: Alert,
        line: &str,
        instance_id: Option<&str>,
        details: &impl Serialize,
    ) {
        // Chat services read these three as markup, such as a mention of everybody.
        let text = line
            .replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;");
        let post = json!({
            "event": alert, "text": text, "at": Time::now(), "instance_id": instance_id, "details": details,
        });
        self.0.send(post).ok();
    }
}

async fn send(url: &Url, post: &Value) -> Result<(), String> {
    let request = http_client(Route::Proxied, url)?
        .post(url.clone())
        .timeout(TIMEOUT)
        .json(post);
    let status = request.send().await.map_err(describe_failure)?.status();
    if status.is_success() {
        Ok(())
    } else {
        Err(format!("HTTP {status}"))
    }
}
