//! Wins a slot for one host by a conditional write. A claim is never deleted: a slower host would win it again.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::text::path_segment;
use crate::time::Time;

const FORMAT_VERSION: u32 = 1;

/// Errors are messages for the user.
#[async_trait(?Send)]
pub trait ClaimStore {
    /// True when this write created the object.
    async fn create(&self, key: &str, body: &[u8]) -> Result<bool, String>;
    async fn read(&self, key: &str) -> Result<Vec<u8>, String>;
    /// Whether claims would work, found without making one.
    async fn check(&self) -> Result<(), String>;
}

#[derive(Debug, PartialEq)]
pub enum Claimed {
    Won,
    /// Carries the holder.
    Lost(String),
    /// The write may or may not have happened. Trying the same claim again is safe.
    Undecided(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    version: u32,
    /// Unique to this process: with the holder alone, a restarted module would win its own slot twice.
    token: String,
    holder: String,
    claimed_at: Time,
}

impl Claim {
    pub fn new(token: &str, holder: &str, now: Time) -> Self {
        Claim {
            version: FORMAT_VERSION,
            token: token.to_owned(),
            holder: holder.to_owned(),
            claimed_at: now,
        }
    }

    /// `app` is empty for `run-on-leader`; no app's name encodes to the segment used then.
    pub fn key(app: &str, task: &str, slot: Time) -> String {
        let app = if app.is_empty() {
            "run.on.leader".into()
        } else {
            path_segment(app)
        };
        format!(
            "{app}/{}/{}",
            path_segment(task),
            slot.format("%Y%m%dT%H%M%SZ")
        )
    }

    pub async fn attempt(&self, store: &dyn ClaimStore, key: &str) -> Claimed {
        let written = store
            .create(key, &serde_json::to_vec(self).unwrap_or_default())
            .await;
        if written == Ok(true) {
            return Claimed::Won;
        }
        // "It exists" may be about our own write whose reply was lost, so only the stored token settles it.
        match store
            .read(key)
            .await
            .map(|body| serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default())
        {
            Ok(stored) if stored["token"] == self.token => Claimed::Won,
            Ok(stored) => Claimed::Lost(crate::text::excerpt(
                stored["holder"].as_str().unwrap_or("another host"),
                80,
            )),
            Err(cause) => Claimed::Undecided(written.err().unwrap_or(cause)),
        }
    }
}

#[test]
fn the_key_of_a_slot_never_changes() {
    assert_eq!(
        Claim::key("my web", "a/b", Time(86_400_000)),
        "my%20web/a%2Fb/19700102T000000Z"
    );
    assert_eq!(
        Claim::key("", "digest", Time(0)),
        "run.on.leader/digest/19700101T000000Z"
    );
}
