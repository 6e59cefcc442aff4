//! Claims on S3, by `If-None-Match: *`.

use std::sync::Arc;

use async_trait::async_trait;
use object_store::aws::{AmazonS3, AmazonS3Builder, AwsCredential};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path;
use object_store::{
    ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig,
    StaticCredentialProvider, UpdateVersion,
};
use url::Url;

use super::Session;
use crate::cloud::{CloudError, Fault, PROBE_NAME, Proxy, http_client};
use crate::settings::StoreAddress;
use crate::tasks::ClaimStore;
use crate::text::root_cause;

pub struct S3Claims {
    session: Arc<Session>,
    address: StoreAddress,
}

/// Hands object_store the module's own client, with its timeouts.
#[derive(Debug)]
struct SharedClient(reqwest::Client);

impl HttpConnector for SharedClient {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}

fn default_endpoint(region: &str) -> String {
    format!(
        "https://s3.{region}.amazonaws.com{}",
        if region.starts_with("cn-") { ".cn" } else { "" }
    )
}

impl S3Claims {
    pub fn new(session: Arc<Session>, address: StoreAddress) -> Self {
        S3Claims { session, address }
    }

    async fn open(&self, key: &str) -> Result<(AmazonS3, Path), Box<dyn std::error::Error>> {
        let region = match &self.address.region {
            Some(region) => region.clone(),
            None => self.session.region().await?,
        };
        let endpoint = self
            .session
            .endpoint("S3")?
            .unwrap_or_else(|| default_endpoint(&region));
        let keys = self.session.credentials().await?;
        let credential = AwsCredential {
            key_id: keys.access_key_id,
            secret_key: keys.secret_access_key,
            token: keys.token,
        };
        let bucket = AmazonS3Builder::new()
            .with_bucket_name(&self.address.bucket)
            .with_region(region)
            .with_http_connector(SharedClient(http_client(
                Proxy::FromEnvironment,
                &Url::parse(&endpoint)?,
            )?))
            .with_endpoint(endpoint)
            .with_credentials(Arc::new(StaticCredentialProvider::new(credential)))
            // The caller retries, after reading the claim back.
            .with_retry(RetryConfig {
                max_retries: 0,
                ..RetryConfig::default()
            });
        Ok((
            bucket.build()?,
            Path::parse(format!("{}{key}", self.address.prefix))?,
        ))
    }

    async fn with_object<T>(
        &self,
        action: &str,
        key: &str,
        call: impl AsyncFnOnce(AmazonS3, Path) -> object_store::Result<T>,
    ) -> Result<T, String> {
        let action = format!(
            "{action} on the claim store s3://{}/{}",
            self.address.bucket, self.address.prefix
        );
        let (bucket, path) = self
            .open(key)
            .await
            .map_err(|error| format!("{action} failed: {error}"))?;
        call(bucket, path).await.map_err(|error| {
            let cause = root_cause(&error);
            let error = match crate::cloud::xml_error_code(&error.to_string()) {
                Some(code @ "AccessDenied") => {
                    CloudError::refused(Fault::Denied, &action, code, "")
                }
                Some(code)
                    if code.contains("Token")
                        || code.contains("Signature")
                        || code.contains("AccessKey") =>
                {
                    CloudError::refused(Fault::Credentials, &action, code, "")
                }
                Some(code) => CloudError::refused(
                    Fault::Other,
                    &action,
                    code,
                    "check the bucket's name and region",
                ),
                None => CloudError::unreachable(&action, &cause),
            };
            self.session.keys.forget_if_refused(&error);
            error.message
        })
    }
}

#[async_trait(?Send)]
impl ClaimStore for S3Claims {
    async fn create(&self, key: &str, body: &[u8]) -> Result<bool, String> {
        self.with_object("s3:PutObject", key, async |bucket, path| {
            match bucket
                .put_opts(&path, body.to_vec().into(), PutMode::Create.into())
                .await
            {
                Err(Error::AlreadyExists { .. }) => Ok(false),
                other => other.map(|_| true),
            }
        })
        .await
    }

    async fn read(&self, key: &str) -> Result<Vec<u8>, String> {
        self.with_object("s3:GetObject", key, async |bucket, path| {
            Ok(bucket.get(&path).await?.bytes().await?.to_vec())
        })
        .await
    }

    /// A write on a condition that cannot hold. S3 asks for both permissions before it looks at the condition.
    async fn check(&self) -> Result<(), String> {
        let impossible = PutMode::Update(UpdateVersion {
            e_tag: Some(format!("\"{}\"", "0".repeat(32))),
            version: None,
        });
        self.with_object(
            "s3:PutObject with s3:GetObject",
            PROBE_NAME,
            async |bucket, path| match bucket
                .put_opts(&path, Vec::new().into(), impossible.into())
                .await
            {
                Err(error @ (Error::Precondition { .. } | Error::NotFound { .. }))
                    if !error.to_string().contains("NoSuchBucket") =>
                {
                    Ok(())
                }
                other => other.map(drop),
            },
        )
        .await
    }
}

#[test]
fn the_default_endpoint_is_the_regions_own() {
    assert_eq!(
        default_endpoint("eu-west-1"),
        "https://s3.eu-west-1.amazonaws.com"
    );
    assert_eq!(
        default_endpoint("cn-north-1"),
        "https://s3.cn-north-1.amazonaws.com.cn"
    );
}
