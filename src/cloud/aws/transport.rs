//! HTTP for the SDK and for S3. Neither bounds a reply, and both take any 200 for a success.

use async_trait::async_trait;
use aws_smithy_http_client::proxy::ProxyConfig;
use aws_smithy_http_client::{Builder, ConnectorBuilder, tls};
use aws_smithy_runtime_api::client::http::{
    HttpClient, HttpConnector, HttpConnectorFuture, HttpConnectorSettings, SharedHttpClient,
    SharedHttpConnector,
};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_runtime_api::client::runtime_components::RuntimeComponents;
use http::header::CONTENT_TYPE;
use object_store::client::{self as s3, HttpError, HttpErrorKind, HttpService};

use crate::cloud::http::{NOT_THE_API, is_web_page, read_body};

/// A list of a few thousand members takes megabytes.
const LARGEST_REPLY: usize = 16 << 20;

#[derive(Debug)]
pub struct Checked<T>(pub T);

pub fn sdk_client() -> SharedHttpClient {
    let client = Builder::new().build_with_connector_fn(|settings, components| {
        let provider = tls::Provider::Rustls(tls::rustls_provider::CryptoMode::Ring);
        let mut connector = ConnectorBuilder::default().tls_provider(provider);
        connector.set_connector_settings(settings.cloned());
        connector.set_sleep_impl(components.and_then(|components| components.sleep_impl()));
        connector.proxy_config(ProxyConfig::from_env()).build()
    });
    SharedHttpClient::new(Checked(client))
}

impl HttpClient for Checked<SharedHttpClient> {
    fn http_connector(
        &self,
        settings: &HttpConnectorSettings,
        components: &RuntimeComponents,
    ) -> SharedHttpConnector {
        SharedHttpConnector::new(Checked(self.0.http_connector(settings, components)))
    }
}

impl HttpConnector for Checked<SharedHttpConnector> {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let kind = request.headers().get(CONTENT_TYPE).unwrap_or_default();
        let is_query = kind.starts_with("application/x-www-form-urlencoded");
        let sent = self.0.call(request);
        HttpConnectorFuture::new(async move {
            let refused = |cause: String| ConnectorError::other(cause.into(), None);
            let mut reply = sent.await?;
            let body = read_body(reply.take_body(), LARGEST_REPLY)
                .await
                .map_err(refused)?;
            // The Query APIs wrap even an empty result in <ActionResponse>.
            let is_foreign = is_web_page(reply.headers().get(CONTENT_TYPE), &body)
                || is_query && !body.windows(9).any(|tag| tag == b"Response>");
            if reply.status().is_success() && is_foreign {
                return Err(refused(NOT_THE_API.into()));
            }
            *reply.body_mut() = body.into();
            Ok(reply)
        })
    }
}

impl s3::HttpConnector for Checked<reqwest::Client> {
    fn connect(&self, _: &object_store::ClientOptions) -> object_store::Result<s3::HttpClient> {
        Ok(s3::HttpClient::new(Checked(self.0.clone())))
    }
}

#[async_trait]
impl HttpService for Checked<reqwest::Client> {
    async fn call(&self, request: s3::HttpRequest) -> Result<s3::HttpResponse, HttpError> {
        let refused = |cause| HttpError::new(HttpErrorKind::Decode, std::io::Error::other(cause));
        let (head, body) = HttpService::call(&self.0, request).await?.into_parts();
        let body = read_body(body, LARGEST_REPLY).await.map_err(refused)?;
        let kind = head.headers.get(CONTENT_TYPE);
        if head.status.is_success() && is_web_page(kind.and_then(|kind| kind.to_str().ok()), &body)
        {
            return Err(refused(NOT_THE_API.into()));
        }
        Ok(s3::HttpResponse::from_parts(head, body.into()))
    }
}
