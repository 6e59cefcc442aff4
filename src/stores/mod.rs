//! The claim stores that are databases, and the choice among all four.

mod postgres;
mod postgres_tls;
mod redis;

use std::rc::Rc;
use std::time::Duration;

pub use redis::Redis;
use url::Url;

use crate::cloud::Clouds;
use crate::settings::{Settings, StoreAddress};
use crate::tasks::ClaimStore;
use crate::time::seconds;

/// Far beyond the longest `catch_up_seconds`.
const RECORD_LIFE: Duration = seconds(30 * 86_400);
const TIMEOUT: Duration = seconds(4);
const NO_ANSWER: &str = "no answer in time (timed out)";

/// `Ok(None)` without a `claim_store`; an error when a bad setting holds the tasks that need it.
pub type Claims = Result<Option<Rc<dyn ClaimStore>>, String>;

/// Sends nothing.
pub fn open(settings: &Settings, clouds: &Clouds) -> Claims {
    let check = |key| {
        settings
            .bad_value(key)
            .map_or(Ok(()), |mistake| Err(mistake.message.clone()))
    };
    check("claim_store")?;
    Ok(match &settings.host.claim_store {
        None => None,
        Some(StoreAddress::Bucket(bucket)) => {
            check("api_url")?;
            Some(clouds.bucket(bucket))
        }
        Some(StoreAddress::Redis(database)) => Some(Rc::new(redis::RedisClaims::new(database))),
        Some(StoreAddress::Postgres(database)) => Some(Rc::new(postgres::Postgres::new(database)?)),
    })
}

/// An address for a message: without its user, password or parameters.
pub fn public_address(url: &Url) -> String {
    let place = &url[url::Position::BeforeHost..url::Position::AfterPort];
    format!("{}://{place}", url.scheme())
}
