//! A client of a gateway's admin API.

use std::fmt::Display;
use std::net::SocketAddr;

use http::Method;
use serde_json::Value;

use crate::eventually;

/// The `EBBGATE_TOKEN` of a test gateway.
pub const TOKEN: &str = "a-token-for-the-tests";

/// Clone it to call the API from a spawned task.
#[derive(Clone)]
pub struct Api {
    pub address: SocketAddr,
    pub token: String,
    pub http: reqwest::Client,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub text: String,
    /// Null unless the body is JSON.
    pub json: Value,
}

impl Response {
    /// The JSON of a response that must have succeeded.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!((200..300).contains(&self.status), "{self:?}");
        self.json
    }

    /// The JSON of a response that must be this verdict.
    #[track_caller]
    pub fn verdict(self, expected: &str) -> Value {
        assert_eq!(self.json["verdict"], expected, "{self:?}");
        self.json
    }
}

impl Api {
    pub fn new(address: SocketAddr) -> Self {
        let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        Self {
            address,
            token: TOKEN.into(),
            http: builder.build().expect("build an HTTP client"),
        }
    }

    /// A request that carries the token.
    pub fn request(&self, method: Method, path: &str) -> reqwest::RequestBuilder {
        let url = format!("http://{}{path}", self.address);
        self.http.request(method, url).bearer_auth(&self.token)
    }

    pub async fn try_send(&self, method: Method, path: &str) -> reqwest::Result<Response> {
        let request = self.request(method, path).timeout(4 * crate::PATIENCE);
        let response = request.send().await?;
        let status = response.status().as_u16();
        let text = response.text().await?;
        let json = serde_json::from_str(&text).unwrap_or_default();
        Ok(Response { status, text, json })
    }

    pub async fn send(&self, method: Method, path: &str) -> Response {
        let response = self.try_send(method.clone(), path).await;
        response.unwrap_or_else(|error| panic!("{method} {path}: {error:?}"))
    }

    pub async fn get(&self, path: &str) -> Response {
        self.send(Method::GET, path).await
    }

    pub async fn post(&self, path: &str) -> Response {
        self.send(Method::POST, path).await
    }

    pub async fn is_ready(&self) -> bool {
        let response = self.try_send(Method::GET, "/ready").await;
        response.is_ok_and(|response| response.status == 200)
    }

    pub async fn status(&self) -> Value {
        self.get("/v1/status").await.ok()
    }

    pub async fn backend(&self, backend: impl Display) -> Value {
        self.get(&format!("/v1/backends/{backend}")).await.ok()
    }

    /// Waits until the backend's `field` has this value, such as `"state"` and `"draining"`.
    pub async fn await_backend(&self, backend: impl Display, field: &str, value: impl Into<Value>) {
        let (path, value) = (format!("/v1/backends/{backend}"), value.into());
        let what = format!("{field} of {backend} to be {value}");
        eventually(&what, async || self.get(&path).await.json[field] == value).await;
    }

    /// `query` is such as `"timeout=2s&force=true"`, or empty.
    pub async fn drain(&self, backend: impl Display, query: &str) -> Response {
        self.post(&format!("/v1/backends/{backend}/drain?{query}"))
            .await
    }

    /// Resumes a backend, and waits until it is healthy.
    pub async fn resume(&self, backend: impl Display) {
        let path = format!("/v1/backends/{backend}/resume?wait=healthy&timeout=30s");
        self.post(&path).await.ok();
    }

    /// The sum of the series named `name` that carry `label`, such as `verdict="clean"`.
    pub async fn metric(&self, name: &str, label: &str) -> f64 {
        let metrics = self.get("/metrics").await.text;
        metrics
            .lines()
            .filter(|line| line.split(['{', ' ']).next() == Some(name) && line.contains(label))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
            .sum()
    }
}
