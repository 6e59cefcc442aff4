//! HTTP clients, all on the one TLS stack.

use std::sync::OnceLock;

use reqwest::{Client, redirect};
use url::Url;

use crate::text::root_cause;
use crate::time::seconds;

#[derive(Clone, Copy)]
pub enum Proxy {
    /// For the metadata service and the apps on this host. It carries no secret over TLS, and an app's certificate
    /// does not name its loopback address, so certificates are not checked.
    Never,
    FromEnvironment,
}

/// Made on first use, since loading the system's certificates costs memory. No client follows a redirect.
pub fn http_client(proxy: Proxy, url: &Url) -> Result<Client, String> {
    static CLIENTS: [OnceLock<Result<Client, String>>; 3] = [const { OnceLock::new() }; 3];
    let builder = || {
        #[expect(
            deprecated,
            reason = "the successor, aws-lc, needs CMake and far longer to build for each target"
        )]
        rustls::crypto::ring::default_provider()
            .install_default()
            .ok();
        Client::builder()
            .redirect(redirect::Policy::none())
            .connect_timeout(seconds(3))
            .timeout(seconds(5))
    };
    let build =
        |builder: reqwest::ClientBuilder| builder.build().map_err(|error| root_cause(&error));
    match (proxy, url.scheme()) {
        (Proxy::Never, _) => CLIENTS[0]
            .get_or_init(|| build(builder().no_proxy().tls_danger_accept_invalid_certs(true))),
        (Proxy::FromEnvironment, "http") => {
            CLIENTS[1].get_or_init(|| build(builder().tls_certs_only([])))
        }
        (Proxy::FromEnvironment, _) => CLIENTS[2].get_or_init(|| build(builder())),
    }
    .clone()
}

/// Never shows the address, which may hold a secret.
pub fn describe_failure(error: reqwest::Error) -> String {
    if error.is_timeout() {
        "no answer in time (timed out)".into()
    } else {
        root_cause(&error.without_url())
    }
}

/// A reply's status and body, refusing one that is larger than any real answer.
pub async fn fetch(request: reqwest::RequestBuilder) -> Result<::http::Response<String>, String> {
    const LARGEST_BODY: usize = 4 << 20;
    let (parts, body) =
        ::http::Response::from(request.send().await.map_err(describe_failure)?).into_parts();
    let collected =
        http_body_util::BodyExt::collect(http_body_util::Limited::new(body, LARGEST_BODY)).await;
    let bytes = collected.map_err(|error| root_cause(&*error))?.to_bytes();
    Ok(::http::Response::from_parts(
        parts,
        String::from_utf8_lossy(&bytes).trim().to_owned(),
    ))
}
