//! What the agent needs from a cloud, as small traits, and the choice of provider behind them.

mod alibaba;
mod aws;
mod error;
mod http;
mod metadata;

use std::time::Duration;

use async_trait::async_trait;
use serde_json::Value;

pub use error::{CloudError, Fault};
pub use http::{Proxy, describe_failure, http_client};

use crate::lifecycle::{Balancing, Hold, Hook, Interruption, Stage, Target, Verdict};
use crate::settings::{Provider, Settings};
use crate::tasks::{ClaimStore, Fleet};
use crate::time::Time;

pub type Result<T> = std::result::Result<T, CloudError>;

/// Names a hook or an action that does not exist, so that a permission can be tried without changing anything.
const PROBE_NAME: &str = "pm2-lifecycle-doctor-probe";
const PROBE_INSTANCE: &str = "i-00000000000000000";

#[derive(Clone, Debug, serde::Deserialize)]
pub struct Identity {
    #[serde(alias = "instanceId", alias = "instance-id")]
    pub instance_id: String,
    #[serde(alias = "region-id")]
    pub region: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub group: Option<String>,
    pub stage: Stage,
    /// The cloud's own word for the stage.
    pub state: Option<String>,
}

impl Membership {
    const OUTSIDE: Membership = Membership {
        group: None,
        stage: Stage::Outside,
        state: None,
    };
}

#[derive(Clone, Debug, PartialEq)]
pub enum Completion {
    /// Carries what was sent, which for a batch may differ from our own verdict.
    Done(Verdict),
    /// Others share the action. Says what it waits for.
    Later(String),
}

/// The metadata service. `Ok(None)` is "no notice"; an error is "could not tell".
#[async_trait(?Send)]
pub trait Notices {
    async fn identity(&self) -> Result<Identity>;
    /// The most warning that a spot notice gives.
    fn spot_warning(&self) -> Duration;
    async fn interruption(&self) -> Result<Option<Interruption>>;
    async fn target(&self) -> Result<Option<Target>> {
        Ok(None)
    }
    /// The time at which the advice was given.
    async fn rebalance(&self) -> Result<Option<String>> {
        Ok(None)
    }
    /// A line for each scheduled event.
    async fn maintenance(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

#[async_trait(?Send)]
pub trait Hooks {
    /// How often to read the membership, at rest or in a transition.
    fn poll_period(&self, in_transition: bool) -> Duration;
    async fn membership(&self) -> Result<Membership>;
    async fn hooks(&self, group: &str) -> Result<Vec<Hook>>;
    async fn heartbeat(&self, group: &str, hook: &Hook, needed_until: Time) -> Result<Hold>;
    async fn complete(&self, group: &str, hook: &Hook, verdict: Verdict) -> Result<Completion>;
}

#[async_trait(?Send)]
pub trait Members {
    async fn fleet(&self, group: &str) -> Result<Fleet>;
}

#[async_trait(?Send)]
pub trait Balancers {
    async fn balancing(&self, group: &str) -> Result<Balancing>;
    /// Only for the target groups that `balancing` lists.
    async fn set_registered(&self, target_group: &str, registered: bool) -> Result<()>;
}

#[async_trait(?Send)]
pub trait Permissions {
    /// Tries each call that changes something, on a target that does not exist. Returns what failed.
    async fn probe_changes(
        &self,
        group: &str,
        has_hooks: bool,
        balancing: &Balancing,
    ) -> Vec<CloudError>;
}

pub trait Cloud: Notices + Hooks + Members + Balancers + Permissions {}
impl<T: Notices + Hooks + Members + Balancers + Permissions> Cloud for T {}

/// The clients that the settings call for. Making them sends nothing.
pub struct Clouds {
    pub provider: Provider,
    /// `Ok(None)` off the cloud; an error when a bad setting turns the calls off.
    pub cloud: std::result::Result<Option<Box<dyn Cloud>>, String>,
    /// `Ok(None)` without a `claim_store`; an error when a bad setting holds the tasks that need it.
    pub claims: std::result::Result<Option<Box<dyn ClaimStore>>, String>,
}

impl Clouds {
    pub fn new(settings: &Settings) -> Self {
        let bad = |keys: [&str; 2]| {
            keys.iter()
                .find_map(|key| settings.bad_value(key))
                .map(|mistake| mistake.message.clone())
        };
        let off = bad(["cloud", "metadata_url"]);
        let provider = if settings.is_bad("cloud") {
            Provider::None
        } else {
            provider(settings)
        };
        // Role credentials come from the metadata service, which is asked only on its own cloud.
        let is_on = |cloud| provider == cloud && off.is_none();
        let (aws, alibaba) = (
            || aws::Aws::new(settings, is_on(Provider::Aws)),
            || alibaba::Alibaba::new(settings, is_on(Provider::Alibaba)),
        );
        let (on_aws, on_alibaba) = (
            is_on(Provider::Aws).then(aws),
            is_on(Provider::Alibaba).then(alibaba),
        );

        let claims = settings
            .host
            .claim_store
            .as_ref()
            .map(|address| -> Box<dyn ClaimStore> {
                match address.provider {
                    Provider::Alibaba => Box::new(
                        on_alibaba
                            .as_ref()
                            .unwrap_or(&alibaba())
                            .claim_store(address),
                    ),
                    _ => Box::new(on_aws.as_ref().unwrap_or(&aws()).claim_store(address)),
                }
            });
        let store_fault = bad(["claim_store", "api_url"])
            .filter(|_| claims.is_some() || settings.is_bad("claim_store"));
        let cloud = (on_aws.map(|aws| Box::new(aws) as Box<dyn Cloud>))
            .or(on_alibaba.map(|alibaba| Box::new(alibaba) as _));
        Clouds {
            provider,
            cloud: off.map_or(Ok(cloud), Err),
            claims: store_fault.map_or(Ok(claims), Err),
        }
    }

    pub fn cloud(&self) -> Option<&dyn Cloud> {
        self.cloud.as_ref().ok()?.as_deref()
    }
}

pub fn provider(settings: &Settings) -> Provider {
    settings
        .host
        .cloud
        .unwrap_or_else(|| crate::host::firmware_cloud(&crate::host::root()))
}

/// Where a host runs, as far as that is known.
#[derive(Default)]
pub struct Place {
    pub region: Option<String>,
    pub group: Option<String>,
    pub is_beanstalk: bool,
}

/// The least policy for these settings. `place` narrows it where the cloud allows.
pub fn policy(provider: Provider, settings: &Settings, place: &Place) -> Value {
    match provider {
        Provider::Alibaba => alibaba::policy(settings),
        _ => aws::policy(settings, place),
    }
}

fn uses_hooks(settings: &Settings) -> bool {
    use crate::lifecycle::HookSetting::Off;
    settings.host.launch_hook != Off || settings.host.terminate_hook != Off
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name)
        .ok()
        .map(|value| value.trim().to_owned())
        .filter(|value| !value.is_empty())
}

/// A bad `api_url` turns API calls off rather than send them to the default address.
fn api_fault(settings: &Settings) -> Result<()> {
    let fault = |message: &str| {
        CloudError::new(Fault::Other, format!("API calls are off, since {message}"))
    };
    settings
        .bad_value("api_url")
        .map_or(Ok(()), |mistake| Err(fault(&mistake.message)))
}

/// Region names become part of host names.
fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// The code in an XML error. The rest of such a body may quote the request's credentials.
fn xml_error_code(body: &str) -> Option<&str> {
    Some(body.split_once("<Code>")?.1.split_once('<')?.0)
}
