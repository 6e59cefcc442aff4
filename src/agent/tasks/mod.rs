//! Opens each task's slots as they come due, and follows the runs to their end.

mod external;
mod fleet;
mod ledger;
mod outcomes;
mod slots;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::Duration;

pub use fleet::AGE_FOR_DECIDING;
pub use ledger::Ledger;
use ledger::TaskId;
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Agent;
use crate::apps::Apps;
use crate::protocol::TaskStatus;
use crate::settings::Task;
use crate::time::{Time, millis, seconds};

/// Even with no catch-up, a slot survives a restart of the module.
const SHORTEST_WINDOW: Duration = seconds(5);
const MOST_LOST_SLOTS_RECORDED: usize = 20;
/// A timer knows nothing of a clock that is set, or of hibernation.
const LONGEST_SLEEP: Duration = seconds(10);
const RUN_POLL: Duration = millis(250);
/// An app may be missing for a while at boot, or in a deployment.
const LONGEST_ABSENCE: Duration = seconds(600);

#[derive(Default)]
pub struct Scheduler {
    woken: Notify,
    turns: RefCell<HashMap<TaskId, Turn>>,
    /// A claim that is under way may become a run.
    claiming: Cell<usize>,
    fleet: fleet::Cache,
}

/// When a task's open slots are next looked at. A task with no entry is looked at now.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    UnderWay,
    NotBefore(Time),
}

impl Scheduler {
    pub fn wake(&self) {
        self.woken.notify_one();
    }

    /// Ends the task's pause, since what it waited for may have changed.
    fn reconsider(&self, task: &TaskId) {
        self.turns
            .borrow_mut()
            .retain(|other, turn| other != task || *turn == Turn::UnderWay);
        self.wake();
    }
}

pub async fn run(agent: &'static Agent) {
    agent.sight.first_look().await;
    let mut absent_since = HashMap::new();
    loop {
        agent.collect_endings();
        let (apps, now) = (agent.apps(), Time::now());
        let before = agent.ledger.get().agendas.clone();
        forget_removed_tasks(agent, &apps, &mut absent_since, now);

        let mut wake_at = now
            + if agent.ledger.get().running.is_empty() {
                LONGEST_SLEEP
            } else {
                RUN_POLL
            };
        for managed in &apps.all {
            for task in &managed.settings.tasks {
                wake_at = attend(agent, &managed.app.name, task, now)
                    .into_iter()
                    .fold(wake_at, Time::min);
            }
        }
        if agent.ledger.get().agendas != before {
            agent.ledger.save();
        }
        timeout(
            wake_at.since(Time::now()) + millis(1),
            agent.scheduler.woken.notified(),
        )
        .await
        .ok();
    }
}

fn forget_removed_tasks(
    agent: &Agent,
    apps: &Apps,
    absent_since: &mut HashMap<String, Time>,
    now: Time,
) {
    absent_since
        .retain(|app, _| apps.named(app).is_none() && agent.ledger.get().agendas.contains_key(app));
    agent
        .ledger
        .get_mut()
        .agendas
        .retain(|app, agendas| match apps.named(app) {
            Some(managed) => {
                agendas.retain(|name, _| {
                    managed
                        .settings
                        .tasks
                        .iter()
                        .any(|task| task.keys.name == *name)
                });
                !agendas.is_empty()
            }
            None => now.since(*absent_since.entry(app.clone()).or_insert(now)) < LONGEST_ABSENCE,
        });
}

/// Returns when the task next needs attention.
fn attend(agent: &'static Agent, app: &str, task: &Task, now: Time) -> Option<Time> {
    let (id, window) = (
        TaskId::scheduled(app, &task.keys.name),
        task.keys.catch_up_seconds.max(SHORTEST_WINDOW),
    );
    let mut ledger = agent.ledger.get_mut();
    let agenda = ledger
        .agendas
        .entry(app.to_owned())
        .or_default()
        .entry(id.name.clone())
        .or_default();
    let newest = agenda.open.last().copied();
    let first_lost = agenda.advance(&task.schedule, window, now);
    let (oldest_open, has_new_slot) = (
        agenda.open.first().copied(),
        agenda.open.last().copied() > newest,
    );
    let next_slot = task.schedule.next_after(agenda.cursor.max(now));
    let open = agenda.open.clone();
    drop(ledger);

    let lost = std::iter::successors(first_lost, |slot| task.schedule.next_after(*slot));
    let lost = lost
        .take_while(|slot| *slot <= now && !open.contains(slot))
        .take(MOST_LOST_SLOTS_RECORDED);
    agent.give_up(&id, &lost.collect::<Vec<_>>());

    let mut turns = agent.scheduler.turns.borrow_mut();
    match turns.get(&id) {
        Some(Turn::UnderWay) => {}
        _ if oldest_open.is_none() => _ = turns.remove(&id),
        Some(Turn::NotBefore(time)) if *time > now && !has_new_slot => {
            return next_slot.into_iter().chain([*time]).min();
        }
        _ => {
            turns.insert(id.clone(), Turn::UnderWay);
            spawn_local(async move {
                let look_again = slots::settle(agent, &id).await;
                agent
                    .scheduler
                    .turns
                    .borrow_mut()
                    .insert(id, Turn::NotBefore(look_again));
                agent.scheduler.wake();
            });
        }
    }
    next_slot
}

impl Agent {
    pub fn has_task_under_way(&self) -> bool {
        self.scheduler.claiming.get() > 0 || !self.ledger.get().running.is_empty()
    }

    /// Names the tasks that still run, and with `stop` ends those that run under a runner.
    pub fn cut_tasks_short(&self, stop: bool) -> Vec<String> {
        let ledger = self.ledger.get();
        ledger
            .running
            .iter()
            .filter(|running| stop && running.request_id.is_none())
            .for_each(|running| running.handle.ask_to_stop());
        ledger
            .running
            .iter()
            .map(|running| running.task.label())
            .collect()
    }

    pub fn task_statuses(&self) -> Vec<TaskStatus> {
        let (apps, ledger) = (self.apps(), self.ledger.get());
        let status = |app: &str, Task { keys, schedule }: &Task| {
            let id = TaskId::scheduled(app, &keys.name);
            TaskStatus {
                app: app.to_owned(),
                name: keys.name.clone(),
                cron: keys.cron.clone(),
                timezone: keys.timezone.clone(),
                run_on: keys.run_on,
                next_run: schedule.next_after(Time::now()),
                running: ledger.running(&id).is_some(),
                last: ledger
                    .runs
                    .iter()
                    .filter(|run| id.owns(run))
                    .max_by_key(|run| run.slot)
                    .cloned(),
            }
        };
        apps.all
            .iter()
            .flat_map(|managed| {
                managed
                    .settings
                    .tasks
                    .iter()
                    .map(|task| status(&managed.app.name, task))
            })
            .collect()
    }
}
