//! Polls the API for this instance's place in its group: often in a transition, and rarely at rest.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::timeout;

use crate::agent::Agent;
use crate::cloud::{Cloud, CloudError, Fault, Membership};
use crate::lifecycle::{Cause, Phase, Reading, Stage, Target, Transition, choose_hooks};
use crate::time::{Time, seconds};

/// How long the API is given to follow the metadata.
const LONGEST_DISAGREEMENT: Duration = seconds(300);
/// A permission is not granted from one poll to the next.
const RETRY_AFTER_DENIAL: Duration = seconds(300);

pub async fn watch(agent: &'static Agent, cloud: &dyn Cloud) {
    agent.sight.target_tried.wait().await;
    let mut failures = 0;
    let mut details_due = None;
    loop {
        // This read serves every wish for one until now.
        agent.sight.group_wanted.notified().now_or_never();
        let asked_at = Time::now();
        if let Some(membership) = agent
            .problems
            .unless_failed("membership", cloud.membership().await)
        {
            // The machine acts on a stage at once, so the hooks that go with it come first.
            let has_moved = agent.sight.membership().as_ref() != Some(&membership);
            if has_moved || details_due.is_some_and(|due| asked_at >= due) {
                details_due = read_details(agent, cloud, &membership).await;
            }
            if has_moved {
                agent.scheduler.forget_fleet();
            }
            publish(agent, membership, asked_at);
            failures = 0;
        } else {
            agent.observe(|facts| (facts.api_answers, facts.awaits_api) = (false, false));
            failures += 1;
        }
        agent.sight.group_tried.set(()).ok();

        let (usual, quick) = (
            cloud.poll_period(is_in_transition(agent)),
            cloud.poll_period(true),
        );
        let pause = if failures == 0 {
            usual
        } else {
            (quick * (1 << (failures - 1).min(8))).min(usual.max(quick * 3))
        };
        timeout(
            pause.mul_f64(0.9 + fastrand::f64() / 5.0),
            agent.sight.group_wanted.notified(),
        )
        .await
        .ok();
    }
}

/// Reads the group's hooks and balancers. After a failure, says when to try again.
async fn read_details(agent: &Agent, cloud: &dyn Cloud, membership: &Membership) -> Option<Time> {
    let Some(group) = &membership.group else {
        ["hooks", "balancing"]
            .into_iter()
            .for_each(|key| agent.problems.set(key, None));
        return None;
    };
    let needs_balancing = matches!(
        membership.stage,
        Stage::InService | Stage::Leaving | Stage::Warming
    ) || agent.sight.facts().balancing.is_none()
        || agent.problems.get("balancing").is_some();
    let balancing = async {
        if needs_balancing {
            cloud.balancing(group).await.map(Some)
        } else {
            Ok(None)
        }
    };
    let (hooks, balancing) = tokio::join!(cloud.hooks(group), balancing);

    let pause = |error: &CloudError| {
        if error.fault == Fault::Denied {
            RETRY_AFTER_DENIAL
        } else {
            Duration::ZERO
        }
    };
    let lacks_delay = matches!(&balancing, Ok(Some(balancing)) if balancing.delay_fault.is_some());
    let failures = hooks
        .as_ref()
        .err()
        .into_iter()
        .chain(balancing.as_ref().err());
    let retry_after = failures
        .map(pause)
        .chain(lacks_delay.then_some(RETRY_AFTER_DENIAL))
        .min();
    let hooks = agent.problems.unless_failed("hooks", hooks);
    let balancing = agent
        .problems
        .unless_failed("balancing", balancing)
        .flatten();
    agent.sight.note(|facts| {
        facts.hooks = hooks.or(facts.hooks.take());
        facts.balancing = balancing.or(facts.balancing.take());
    });

    let (facts, rules) = (agent.sight.facts(), agent.rules());
    agent.problems.set(
        "delay",
        facts
            .balancing
            .as_ref()
            .and_then(|balancing| balancing.delay_fault.clone()),
    );
    let doubt = |transition| {
        choose_hooks(
            facts.hooks.as_deref(),
            transition,
            rules.hook_setting(transition),
        )
        .doubt
    };
    agent.problems.set_all(
        "hook choice",
        [Transition::Launch, Transition::Terminate]
            .into_iter()
            .filter_map(doubt),
    );
    retry_after.map(|pause| Time::now() + pause)
}

fn publish(agent: &'static Agent, membership: Membership, asked_at: Time) {
    let stage = membership.stage;
    let unknown = membership
        .state
        .as_ref()
        .filter(|_| stage == Stage::Unknown);
    let message = |state| {
        format!(
            "the API gives this instance the state {state:?}, which this release does not know; it causes nothing"
        )
    };
    agent.problems.set("state", unknown.map(message));
    let mut life = agent.life.get_mut();
    life.was_member |= membership.group.is_some();
    life.outside_since = (stage == Stage::Outside).then(|| life.outside_since.unwrap_or(asked_at));
    drop(life);
    agent.sight.membership.replace(Some(membership));
    agent.observe(|facts| {
        facts.stage = Some(Reading::after(facts.stage, stage, asked_at));
        (facts.api_answers, facts.awaits_api) = (true, false);
    });
}

fn is_in_transition(agent: &Agent) -> bool {
    let (facts, life) = (agent.sight.facts(), agent.life.get());
    let stage = facts.last_stage();
    let lags = facts.target.is_some_and(|target| {
        let agrees = matches!(
            (target.value, stage),
            (Target::InService, Some(Stage::InService))
                | (Target::Standby, Some(Stage::Standby))
                | (Target::WarmPool, Some(Stage::Warm))
        );
        !agrees && Time::now().since(target.since) < LONGEST_DISAGREEMENT
    });
    let moves = match life.machine.phase(&facts) {
        Phase::Launching | Phase::Leaving | Phase::Draining => true,
        Phase::Drained => matches!(life.machine.cause(), Some(Cause::ScaleIn | Cause::WarmPool)),
        Phase::InService | Phase::Standby => false,
    };
    lags || life.machine.is_waiting() || moves && stage != Some(Stage::Warm)
}
