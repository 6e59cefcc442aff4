//! Grants a slot to `run-on-leader` or `runOnLeader`, which then do the work in their own process.

use std::time::Duration;

use tokio::time::sleep;

use super::TaskId;
use super::ledger::Running;
use crate::agent::Agent;
use crate::files::create_private_directory;
use crate::host::ProcessId;
use crate::protocol::{Grant, RunRequest};
use crate::settings::LONGEST_TASK_NAME;
use crate::tasks::runner::Handle;
use crate::tasks::{Claimed, Decision, STILL_RUNNING, Situation, decide};
use crate::text::word;
use crate::time::{Time, millis, seconds};

/// Such a run has no timeout, so it holds a drain as long as a task's default one would.
const LONGEST_HOLD: Duration = seconds(3600);
const MOST_CLAIM_ATTEMPTS: u32 = 3;
const PAUSE: Duration = millis(250);

impl Agent {
    /// An error means that this host could not tell. Dropping the future withdraws the request.
    pub async fn begin_run(&'static self, request: RunRequest) -> Result<Grant, String> {
        let (task, slot) = (
            TaskId {
                app: None,
                name: request.name.trim().to_owned(),
            },
            request.slot,
        );
        if !(1..=LONGEST_TASK_NAME).contains(&task.name.chars().count()) {
            return Err(format!(
                "the name must have 1 to {LONGEST_TASK_NAME} characters"
            ));
        }
        let process = ProcessId::of(request.pid).ok_or(
            "the caller's process cannot be seen from the module; run both in one container",
        )?;
        let store = self
            .claim_store()
            .map_err(|fault| format!("tasks are held by a bad setting: {fault}"))?;
        let refuse = |reason: String| {
            self.skip(&task, slot, reason.clone());
            Ok(Grant {
                run: false,
                reason: Some(reason),
                result_file: None,
            })
        };

        self.sight.first_look().await;
        // The slot may be half a minute either way, so followers count their turn from the call.
        let asked_at = Time::now();
        let mut claim_attempts = 0;
        loop {
            let standing = self.standing_for(asked_at, store.is_some()).await;
            if let Some(grant) = self.earlier_answer(&task, &request) {
                return Ok(grant);
            }
            let situation = Situation {
                unavailable: Some(self.phase())
                    .filter(|phase| phase.is_going())
                    .map(|phase| format!("this host is {}", word(phase))),
                standing: Some(&standing),
                has_store: store.is_some(),
                running_since: self.ledger.get().running(&task).map(|_| Time::default()),
                takeover: self.settings.host.takeover_seconds,
                catch_up: Duration::MAX,
            };
            let decision = decide(asked_at, &situation, Time::now());
            let claimed = match (&decision, store) {
                (Decision::Skip(reason), _) => return refuse(reason.clone()),
                (Decision::Retry(_) | Decision::TooLate, _) => {
                    return Err(format!("could not tell who leads: {}", standing.reason));
                }
                (Decision::Wait, _) => None,
                // The request's own id, so that a call sent again after a restart finds its claim.
                (_, Some(store)) => Some(self.claim(store, &request.request_id, &task, slot).await),
                (_, None) => Some(Claimed::Won),
            };
            match claimed {
                Some(_) if decision == Decision::ClaimAndSkip => {
                    return refuse(STILL_RUNNING.into());
                }
                Some(Claimed::Won) => break,
                Some(Claimed::Lost(holder)) => {
                    return refuse(format!("already claimed by {holder}"));
                }
                Some(Claimed::Undecided(cause)) if claim_attempts + 1 == MOST_CLAIM_ATTEMPTS => {
                    return Err(cause);
                }
                Some(Claimed::Undecided(_)) => claim_attempts += 1,
                None => {}
            }
            sleep(PAUSE).await;
        }

        if let Some(grant) = self.earlier_answer(&task, &request) {
            return Ok(grant);
        }
        create_private_directory(&self.home.runs()).ok();
        let (handle, now) = (
            Handle {
                process,
                result_file: self.new_result_file(),
            },
            Time::now(),
        );
        let grant = Grant {
            run: true,
            reason: None,
            result_file: Some(handle.result_file.clone()),
        };
        let request_id = Some(request.request_id);
        self.begin(
            Running {
                task,
                slot,
                started_at: now,
                times_out_at: now + LONGEST_HOLD,
                handle,
                request_id,
            },
            None,
        );
        Ok(grant)
    }

    /// The same grant for a call that is sent again, and none for another call with the same slot.
    fn earlier_answer(&self, task: &TaskId, request: &RunRequest) -> Option<Grant> {
        self.collect_endings();
        let ledger = self.ledger.get();
        match ledger
            .running
            .iter()
            .find(|running| running.request_id.as_ref() == Some(&request.request_id))
        {
            Some(running) => Some(Grant {
                run: true,
                reason: None,
                result_file: Some(running.handle.result_file.clone()),
            }),
            None if ledger.has_started(task, request.slot) => Some(Grant {
                run: false,
                reason: Some("this slot has already been run on this host".into()),
                result_file: None,
            }),
            None => None,
        }
    }
}
