//! Posts alerts to `webhook_url`, in order, from a queue that nothing waits for.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::Notify;
use tracing::{info, warn};
use url::Url;

use crate::agent::Agent;
use crate::cloud::{Proxy, describe_failure, http_client};
use crate::protocol::EventKind;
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
}

#[derive(Default)]
pub struct Queue {
    posts: RefCell<VecDeque<Value>>,
    filled: Notify,
}

impl Agent {
    /// Logs the event, adds it to the history and posts it.
    pub fn announce(&self, alert: Alert, kind: EventKind, text: String, details: impl Serialize) {
        match alert {
            Alert::LaunchAbandoned | Alert::TaskFailed | Alert::TaskMissed => warn!("{text}"),
            _ => info!("{text}"),
        }
        if self.settings.host.webhook_url.is_some() {
            // Chat services read these three as markup, such as a mention of everybody.
            let line = format!("{}: {text}", self.host_name())
                .replace('&', "&amp;")
                .replace('<', "&lt;")
                .replace('>', "&gt;");
            let post = json!({ "event": alert, "text": line, "at": Time::now(), "instance_id": self.sight.instance_id(), "details": details });
            let mut posts = self.outlets.posts.posts.borrow_mut();
            if posts.len() == LONGEST_QUEUE {
                posts.pop_front();
            }
            posts.push_back(post);
            self.outlets.posts.filled.notify_one();
        }
        self.add_event(kind, text, details);
    }
}

/// A post that fails is not sent again.
pub async fn deliver(agent: &'static Agent, url: &Url) {
    let queue = &agent.outlets.posts;
    loop {
        let next = queue.posts.borrow_mut().pop_front();
        let Some(post) = next else {
            queue.filled.notified().await;
            continue;
        };
        let failure = send(url, &post).await.err();
        agent.problems.set(
            "webhook",
            failure
                .map(|cause| format!("could not post to the webhook: {cause}; check webhook_url")),
        );
    }
}

async fn send(url: &Url, post: &Value) -> Result<(), String> {
    let request = http_client(Proxy::FromEnvironment, url)?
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
