//! The commands that only report.

use super::client::call;
use super::output::print_json;
use super::{Context, Exit, NO, YES, block_on, views};
use crate::apps::Apps;
use crate::cloud::{self, Clouds, Place};
use crate::doctor::{self, Subject};
use crate::pm2::Pm2;
use crate::protocol::{Diagnosis, Request, Status};
use crate::settings::Provider;
use crate::tasks::Scope;

pub fn status(context: &Context) -> Exit {
    context.show(&call(&context.home, &Request::Status)?, views::status);
    Ok(YES)
}

pub fn tasks(context: &Context) -> Exit {
    context.show(&call(&context.home, &Request::Tasks)?, views::tasks);
    Ok(YES)
}

pub fn history(context: &Context) -> Exit {
    context.show(&call(&context.home, &Request::History)?, views::history);
    Ok(YES)
}

/// The module examines itself where it can, since its credentials may differ from this shell's.
pub fn doctor(context: &Context) -> Exit {
    let diagnosis = match call::<Status>(&context.home, &Request::Status) {
        Ok(_) if context.overrides.is_empty() => call(&context.home, &Request::Doctor)?,
        reached => block_on(examine_from_here(context, reached.err()))?,
    };
    context.show(&diagnosis, views::diagnosis);
    Ok(if diagnosis.ok { YES } else { NO })
}

async fn examine_from_here(context: &Context, unreachable: Option<String>) -> Diagnosis {
    let (home, settings) = (&context.home, &context.settings());
    let pm2 = Pm2::connect(home).await.ok();
    let listed = match &pm2 {
        Some(pm2) => pm2.list().await.unwrap_or_default(),
        None => Vec::new(),
    };
    let (apps, clouds) = (
        &Apps::new(listed, settings, &Apps::default()),
        &Clouds::new(settings),
    );
    doctor::examine(&Subject {
        home,
        settings,
        clouds,
        apps,
        daemon_pid: pm2.map(|pm2| pm2.daemon_pid),
        unreachable,
    })
    .await
}

pub fn iam_policy(context: &Context) -> Exit {
    let settings = context.settings();
    if let Some(fault) = settings.damage.as_ref().or(["cloud", "claim_store"]
        .iter()
        .find_map(|key| Some(&settings.bad_value(key)?.message)))
    {
        return Err(fault.clone());
    }
    let provider = match (cloud::provider(&settings), &settings.host.claim_store) {
        (Provider::None, None) => {
            return Err(
                "this host is on no known cloud; add --cloud aws or --cloud alibaba".into(),
            );
        }
        (Provider::None, Some(store)) => store.provider,
        (provider, _) => provider,
    };
    let status = call::<Status>(&context.home, &Request::Status)
        .ok()
        .filter(|status| status.cloud.provider == provider);
    let place = status.map(|Status { cloud, leader, .. }| Place {
        region: cloud.region,
        group: cloud.group,
        is_beanstalk: leader.scope == Scope::Environment,
    });
    print_json(&cloud::policy(
        provider,
        &settings,
        &place.unwrap_or_default(),
    ));
    Ok(YES)
}
