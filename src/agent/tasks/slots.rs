//! Settles one task's open slots, oldest first: runs them, skips them, or says why it cannot tell yet.

use std::sync::LazyLock;
use std::time::Duration;

use tracing::warn;

use super::TaskId;
use super::ledger::Running;
use crate::agent::Agent;
use crate::apps::Managed;
use crate::pm2::{Launch, WorkerState};
use crate::protocol::Outcome;
use crate::settings::Task;
use crate::tasks::runner::Job;
use crate::tasks::{Claimed, Decision, RunOn, STILL_RUNNING, Situation, decide};
use crate::text::{path_segment, unique_token, word};
use crate::time::{Time, millis, seconds};

/// Recent enough to show that the app was stopped, or its tasks changed, before the slot.
const LIST_AGE: Duration = millis(500);
const SHORTEST_RETRY: Duration = seconds(1);
const LONGEST_RETRY: Duration = seconds(30);

static TOKEN: LazyLock<String> = LazyLock::new(unique_token);

enum Attempt {
    Settled,
    NotBefore(Time),
    Undecided(String),
}

/// Returns when to look again at the slots that stay open.
pub async fn settle(agent: &'static Agent, id: &TaskId) -> Time {
    let open_slots = || {
        agent
            .ledger
            .get_mut()
            .agenda(id)
            .map(|agenda| agenda.open.clone())
            .unwrap_or_default()
    };
    let apps = agent.recent_apps(LIST_AGE).await;
    let managed = id.app.as_ref().and_then(|app| apps.named(app));
    let task = managed.and_then(|managed| {
        managed
            .settings
            .tasks
            .iter()
            .find(|task| task.keys.name == id.name)
    });
    let Some((managed, task)) = managed.zip(task) else {
        return Time::now() + SHORTEST_RETRY;
    };

    let (mut look_again, mut last_tried) = (None::<Time>, None);
    // Slots may open while an earlier one is being tried.
    while let Some(slot) = open_slots()
        .into_iter()
        .find(|slot| Some(*slot) > last_tried)
    {
        last_tried = Some(slot);
        match attempt(agent, id, managed, task, slot).await {
            Attempt::Settled => {}
            Attempt::NotBefore(time) => look_again = look_again.into_iter().chain([time]).min(),
            Attempt::Undecided(cause) => {
                for later in open_slots().into_iter().filter(|later| *later >= slot) {
                    agent
                        .ledger
                        .get_mut()
                        .write(id, id.run(later, Outcome::Missed, Some(cause.clone())));
                }
                agent.ledger.save();
                let now = Time::now();
                return now + (now.since(slot) / 4).clamp(SHORTEST_RETRY, LONGEST_RETRY);
            }
        }
    }
    look_again.unwrap_or_default()
}

async fn attempt(
    agent: &'static Agent,
    id: &TaskId,
    managed: &Managed,
    task: &Task,
    slot: Time,
) -> Attempt {
    // A clock that was far off can open a slot again, and our own claim on it would look like a win.
    if agent.ledger.get().has_started(id, slot) {
        agent
            .ledger
            .update(|ledger| ledger.agenda(id).map(|agenda| agenda.settle(slot)));
        return Attempt::Settled;
    }
    let for_fleet = task.keys.run_on == RunOn::Leader;
    let store = if for_fleet {
        agent.claim_store()
    } else {
        Ok(None)
    };
    let skip = |reason: String| {
        agent.skip(id, slot, reason);
        Attempt::Settled
    };
    let store = match store {
        Ok(store) => store,
        Err(fault) => return skip(format!("held by a bad setting: {fault}")),
    };
    // An app that is stopping may only be restarting.
    let may_return =
        agent.drain.get().owes(&managed.app.name) || managed.app.has(WorkerState::Stopping);
    let is_returning = may_return && managed.app.is_stopped();
    let unavailable = || match agent.phase() {
        phase if phase.is_going() => Some(format!("this host is {}", word(phase))),
        _ => (managed.app.is_stopped() && !is_returning).then(|| "its app is stopped".to_owned()),
    };
    let standing = if for_fleet && unavailable().is_none() {
        Some(agent.standing_for(slot, store.is_some()).await)
    } else {
        None
    };

    agent.collect_endings();
    let takeover = agent.settings.host.takeover_seconds;
    let situation = Situation {
        unavailable: unavailable()
            .or((for_fleet && standing.is_none()).then(|| "this host was not available".into())),
        standing: standing.as_ref(),
        has_store: store.is_some(),
        running_since: agent
            .ledger
            .get()
            .running(id)
            .map(|running| running.started_at),
        takeover,
        catch_up: task.keys.catch_up_seconds,
    };
    let now = Time::now();
    let decision = decide(slot, &situation, now);
    match decision {
        Decision::Skip(reason) => return skip(reason),
        Decision::Retry(cause) => return Attempt::Undecided(cause),
        Decision::TooLate => {
            agent.give_up(id, &[slot]);
            return Attempt::Settled;
        }
        Decision::Wait => {
            let turn = slot
                + takeover
                    * standing
                        .and_then(|standing| standing.rank)
                        .unwrap_or_default();
            return Attempt::NotBefore(if turn > now {
                turn
            } else {
                now + SHORTEST_RETRY
            });
        }
        _ if is_returning => return Attempt::NotBefore(now + SHORTEST_RETRY),
        Decision::Run | Decision::Claim | Decision::ClaimAndSkip => {}
    }

    // Fetched first, since a claim that is won cannot be given back.
    let launch = match agent.pm2.launch_of(&managed.app.name).await {
        Ok(Some(launch)) => launch,
        Ok(None) => return skip("its app was deleted".into()),
        Err(error) => return Attempt::Undecided(error.to_string()),
    };
    if let Some(reason) = unavailable() {
        return skip(reason);
    }
    if let Some(store) = store {
        match agent.claim(store, &TOKEN, id, slot).await {
            Claimed::Won => {}
            Claimed::Lost(_) | Claimed::Undecided(_) if decision == Decision::ClaimAndSkip => {}
            Claimed::Lost(holder) => {
                if holder == agent.host_name() {
                    warn!(
                        "task {:?}: this host claimed {slot} before the module restarted, so it may not have run",
                        id.label()
                    );
                }
                return skip(format!("claimed by {holder}"));
            }
            Claimed::Undecided(cause) => {
                return Attempt::Undecided(format!("the claim is undecided: {cause}"));
            }
        }
    }
    if decision == Decision::ClaimAndSkip {
        return skip(STILL_RUNNING.into());
    }
    start(agent, id, task, slot, launch);
    Attempt::Settled
}

fn start(agent: &'static Agent, id: &TaskId, task: &Task, slot: Time, launch: Launch) {
    let Launch {
        directory,
        mut environment,
        uid,
        gid,
    } = launch;
    environment.insert("PM2_LIFECYCLE_SLOT".into(), slot.to_string());
    let folder = agent
        .home
        .logs()
        .join(path_segment(id.app.as_deref().unwrap_or_default()));
    let (log, timeout) = (
        folder.join(format!("{}.log", path_segment(&id.name))),
        task.keys.timeout_seconds,
    );
    let job = Job {
        command: task.keys.command.clone(),
        directory,
        environment,
        uid,
        gid,
        timeout,
        log,
        result_file: agent.new_result_file(),
    };
    let now = Time::now();
    match agent.start_job(&job) {
        Ok(handle) => {
            let running = Running {
                task: id.clone(),
                slot,
                started_at: now,
                times_out_at: now + timeout,
                handle,
                request_id: None,
            };
            agent.begin(running, Some(job.log));
        }
        Err(error) => agent.conclude(
            id,
            id.run(
                slot,
                Outcome::Failed,
                Some(format!("could not start its runner: {error}")),
            ),
        ),
    }
}
