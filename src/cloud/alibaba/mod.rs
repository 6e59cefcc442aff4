//! Alibaba Cloud: the metadata service, Auto Scaling (ESS), instance tags and OSS.

mod actions;
mod api;
mod group;
mod marks;
mod oss;
mod policy;
mod signer;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::time::Duration;

use api::Api;
use async_trait::async_trait;
pub use policy::policy;

use super::metadata::Metadata;
use super::{Identity, Notices, Result};
use crate::lifecycle::Interruption;
use crate::settings::{Settings, StoreAddress};
use crate::time::{Time, seconds};

const METADATA_ADDRESS: &str = "http://100.100.100.200";

pub struct Alibaba {
    api: Rc<Api>,
    poll_period: Duration,
    /// The pending action of each hook, by the hook's id.
    actions: RefCell<HashMap<String, actions::Action>>,
    /// When the instance was last seen outside a wait state: no wait began earlier.
    not_waiting_at: Cell<Option<Time>>,
}

impl Alibaba {
    /// With `on_ecs` false the metadata service is never asked, not even for credentials.
    pub fn new(settings: &Settings, on_ecs: bool) -> Self {
        let address = settings
            .host
            .metadata_url
            .clone()
            .or_else(|| METADATA_ADDRESS.parse().ok())
            .filter(|_| on_ecs);
        let metadata = address.map(|address| Metadata::new(address, "x-aliyun-ecs-metadata-token"));
        Alibaba {
            api: Rc::new(Api::new(settings, metadata)),
            poll_period: settings.host.api_poll_seconds,
            actions: RefCell::default(),
            not_waiting_at: Cell::default(),
        }
    }

    pub fn claim_store(&self, address: &StoreAddress) -> oss::OssClaims {
        oss::OssClaims::new(self.api.clone(), address.clone())
    }
}

#[async_trait(?Send)]
impl Notices for Alibaba {
    async fn identity(&self) -> Result<Identity> {
        self.api.metadata()?.identity().await
    }

    fn spot_warning(&self) -> Duration {
        seconds(300)
    }

    async fn interruption(&self) -> Result<Option<Interruption>> {
        const PATH: &str = "meta-data/instance/spot/termination-time";
        let metadata = self.api.metadata()?;
        let Some(at_text) = metadata.text(PATH).await? else {
            return Ok(None);
        };
        let at = Time::parse(&at_text).ok_or_else(|| metadata.unexpected(PATH, &at_text))?;
        Ok(Some(Interruption {
            action: "terminate".into(),
            at,
            at_text,
            longest_warning: self.spot_warning(),
        }))
    }
}

#[test]
fn the_default_addresses_are_those_inside_a_vpc() {
    assert_eq!(METADATA_ADDRESS, "http://100.100.100.200");
    assert_eq!(
        api::ESS.default_address("cn-hangzhou"),
        "https://ess-vpc.cn-hangzhou.aliyuncs.com/"
    );
    assert_eq!(
        oss::default_address("b", "cn-hangzhou", true),
        "https://b.oss-cn-hangzhou-internal.aliyuncs.com"
    );
}
