//! Claims on OSS, by `x-oss-forbid-overwrite`. A bucket that is or ever was versioned ignores that header.

use std::cell::Cell;
use std::error::Error;
use std::rc::Rc;

use async_trait::async_trait;
use percent_encoding::utf8_percent_encode;
use reqsign_aliyun_oss::{Credential, RequestSigner, SigningVersion};
use reqsign_core::{Context, SignRequest};
use reqwest::header::AUTHORIZATION;
use reqwest::{Method, StatusCode};
use url::Url;

use super::api::{Api, fault};
use super::signer::Sha256Only;
use crate::cloud::http::fetch;
use crate::cloud::{CloudError, Proxy, http_client};
use crate::settings::StoreAddress;
use crate::tasks::ClaimStore;
use crate::text::RESERVED;

const PROBE_KEY: &str = "overwrite-probe";

pub struct OssClaims {
    api: Rc<Api>,
    address: StoreAddress,
    /// Whether the bucket honours the condition, once that is known.
    is_sound: Cell<Option<bool>>,
}

pub fn default_address(bucket: &str, region: &str, from_inside: bool) -> String {
    format!(
        "https://{bucket}.oss-{region}{}.aliyuncs.com",
        if from_inside { "-internal" } else { "" }
    )
}

impl OssClaims {
    pub fn new(api: Rc<Api>, address: StoreAddress) -> Self {
        OssClaims {
            api,
            address,
            is_sound: Cell::new(None),
        }
    }

    fn name(&self) -> String {
        format!(
            "the claim store oss://{}/{}",
            self.address.bucket, self.address.prefix
        )
    }

    fn refuse_if_unsound(&self) -> Result<(), String> {
        if self.is_sound.get() == Some(false) {
            let advice = "use a bucket on which versioning was never enabled";
            return Err(format!(
                "{} is refused: the bucket is versioned, so every host would win every claim; {advice}",
                self.name()
            ));
        }
        Ok(())
    }

    async fn put_if_absent(&self, key: &str, body: &[u8]) -> Result<bool, String> {
        let reply = self
            .request("oss:PutObject", Method::PUT, key, body)
            .await?;
        // Versioning can be switched on at any time.
        if reply.headers().contains_key("x-oss-version-id") {
            self.is_sound.set(Some(false));
        }
        self.refuse_if_unsound()
            .map(|()| reply.status().is_success())
    }

    async fn request(
        &self,
        permission: &str,
        method: Method,
        key: &str,
        body: &[u8],
    ) -> Result<http::Response<String>, String> {
        let action = format!("{permission} on {}", self.name());
        let request = self
            .signed(method, key, body)
            .await
            .map_err(|error| format!("{action} failed: {error}"))?;
        let reply = fetch(request)
            .await
            .map_err(|cause| CloudError::unreachable(&action, &cause).message)?;
        let code = crate::cloud::xml_error_code(reply.body())
            .unwrap_or(reply.status().as_str())
            .to_owned();
        if reply.status().is_success()
            || reply.status() == StatusCode::CONFLICT && code == "FileAlreadyExists"
        {
            return Ok(reply);
        }
        let error = CloudError::refused(
            fault(&code),
            &action,
            &code,
            "check the bucket's name and region",
        );
        self.api.keys.forget_if_refused(&error);
        Err(error.message)
    }

    async fn signed(
        &self,
        method: Method,
        key: &str,
        body: &[u8],
    ) -> Result<reqwest::RequestBuilder, Box<dyn Error>> {
        let StoreAddress {
            bucket,
            prefix,
            region: named_region,
            ..
        } = &self.address;
        let region = match named_region {
            Some(region) => region.clone(),
            None => self.api.metadata()?.identity().await?.region,
        };
        let base = match self.api.api_url.clone()? {
            Some(url) => format!("{}/{bucket}", url.as_str().trim_end_matches('/')),
            None => default_address(bucket, &region, named_region.is_none()),
        };
        let path: String = format!("{prefix}{key}")
            .split('/')
            .map(|part| format!("/{}", utf8_percent_encode(part, RESERVED)))
            .collect();
        let url = Url::parse(&format!("{base}{path}"))?;

        let request = http::Request::builder()
            .method(method)
            .uri(url.as_str())
            .header("x-oss-forbid-overwrite", "true");
        let (mut parts, ()) = request.body(())?.into_parts();
        let keys = self.api.credentials().await?;
        let credential = Credential {
            access_key_id: keys.access_key_id,
            access_key_secret: keys.secret_access_key,
            security_token: keys.token,
            expires_in: None,
        };
        let signer = RequestSigner::new(bucket)
            .with_region(region)
            .with_signing_version(SigningVersion::V4);
        signer
            .sign_request(
                &Context::new().with_crypto(Sha256Only),
                &mut parts,
                Some(&credential),
                None,
            )
            .await?;
        // Alibaba's own SDKs leave an empty list out, which does not change the signature.
        let authorization = parts.headers[AUTHORIZATION]
            .to_str()?
            .replace("AdditionalHeaders=, ", "");
        parts.headers.insert(AUTHORIZATION, authorization.parse()?);
        Ok(http_client(Proxy::FromEnvironment, &url)?
            .request(parts.method, url)
            .headers(parts.headers)
            .body(body.to_vec()))
    }
}

#[async_trait(?Send)]
impl ClaimStore for OssClaims {
    async fn create(&self, key: &str, body: &[u8]) -> Result<bool, String> {
        if self.is_sound.get().is_none() {
            self.check().await?;
        }
        self.refuse_if_unsound()?;
        self.put_if_absent(key, body).await
    }

    async fn read(&self, key: &str) -> Result<Vec<u8>, String> {
        // Reading back our own write proves nothing unless the condition is known to hold.
        self.refuse_if_unsound()?;
        self.is_sound
            .get()
            .ok_or_else(|| format!("{} has not been checked yet", self.name()))?;
        Ok(self
            .request("oss:GetObject", Method::GET, key, b"")
            .await?
            .into_body()
            .into_bytes())
    }

    /// Writes one probe object twice: the second write must be refused.
    async fn check(&self) -> Result<(), String> {
        let overwritten = self.put_if_absent(PROBE_KEY, b"{}").await?
            && self.put_if_absent(PROBE_KEY, b"{}").await?;
        self.is_sound.set(Some(!overwritten));
        self.read(PROBE_KEY).await.map(drop)
    }
}
