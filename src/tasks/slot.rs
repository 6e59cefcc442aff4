//! What this host does about one due slot.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Standing;
use super::leader::LAST_RANK;
use crate::time::{Time, seconds};

/// A slot is not late merely because a call or a restart took a moment.
const GRACE: Duration = seconds(10);
/// Without claims, a late answer about the leader may come after another host has run the slot.
const UNCLAIMED_PATIENCE: Duration = seconds(20);

pub const STILL_RUNNING: &str = "the task is still running for an earlier slot";

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunOn {
    Leader,
    EveryInstance,
}

pub struct Situation<'a> {
    /// Why this host can run nothing just now: it is leaving, or the app is stopped.
    pub unavailable: Option<String>,
    /// `None` for a task that runs on every instance.
    pub standing: Option<&'a Standing>,
    pub has_store: bool,
    /// When this host's unfinished run of the task began.
    pub running_since: Option<Time>,
    pub takeover: Duration,
    pub catch_up: Duration,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    Run,
    /// Run only after winning the claim.
    Claim,
    /// Claim, so that no other host overlaps our unfinished run, and then skip.
    ClaimAndSkip,
    Wait,
    /// Nothing can be decided yet; record why, and ask again.
    Retry(String),
    Skip(String),
    TooLate,
}

/// How long after its time a slot may still start.
pub fn latest_start(catch_up: Duration, takeover: Option<Duration>) -> Duration {
    catch_up.max(takeover.unwrap_or_default() * LAST_RANK + GRACE)
}

pub fn decide(due: Time, situation: &Situation, now: Time) -> Decision {
    let Situation {
        standing,
        has_store,
        running_since,
        takeover,
        ..
    } = *situation;
    let claims = has_store && standing.is_some();
    if now.since(due) > latest_start(situation.catch_up, claims.then_some(takeover)) {
        return Decision::TooLate;
    }
    if let Some(reason) = &situation.unavailable {
        return Decision::Skip(reason.clone());
    }
    let overlaps = running_since.is_some_and(|since| since < due);
    match standing {
        _ if overlaps && claims => Decision::ClaimAndSkip,
        _ if overlaps => Decision::Skip(STILL_RUNNING.into()),
        // An older slot is being caught up, and this one takes its turn.
        _ if running_since.is_some() => Decision::Wait,
        None => Decision::Run,
        Some(Standing {
            rank: Some(rank), ..
        }) if claims && now < due + takeover * *rank => Decision::Wait,
        Some(Standing { rank: Some(_), .. }) if claims => Decision::Claim,
        Some(Standing {
            is_leader: Some(true),
            ..
        }) => Decision::Run,
        Some(Standing {
            is_leader: Some(false),
            reason,
            ..
        }) => Decision::Skip(format!("not the leader: {reason}")),
        Some(_) if now.since(due) > UNCLAIMED_PATIENCE => Decision::TooLate,
        Some(Standing { reason, .. }) => Decision::Retry(reason.clone()),
    }
}
