//! A client of the admin API of one gateway, or of several at once.

use std::{
    collections::BTreeSet,
    env, fs, io,
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::join_all;
use http::{Method, StatusCode};
use reqwest::{Certificate, Identity, RequestBuilder};
use serde::{Serialize, de::DeserializeOwned};
use tokio::time::sleep;
use url::{Host, Url};

use super::credentials;
use crate::{
    admin::{CALLER, ErrorBody, Status},
    cause::explain,
    config::Admin,
    drain::{Blocker, Part, Verdict},
};

/// A gateway that does not answer a connect or `/live` for this long is given up.
const PATIENCE: Duration = Duration::from_secs(5);
/// How often a gateway is asked whether it lives, while a request waits.
const PULSE: Duration = Duration::from_secs(2);

/// The flags that say which gateways a command is for.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Gateway")]
pub(super) struct Target {
    /// Its admin address or URL. With a list, or a name with several addresses, all are reached
    #[arg(long, short, env = "EBBGATE_ADMIN", value_name = "ADDR")]
    #[arg(value_delimiter = ',', default_values_t = [Admin::DEFAULT_ADDRESS.to_string()])]
    admin: Vec<String>,
    /// Holds its token [default: $EBBGATE_TOKEN, or the file of a gateway on this host]
    #[arg(long, env = "EBBGATE_TOKEN_FILE", value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, env = "EBBGATE_CA", value_name = "FILE")]
    ca: Option<PathBuf>,
    /// A PEM file with a client certificate and its key
    #[arg(long, env = "EBBGATE_IDENTITY", value_name = "FILE")]
    identity: Option<PathBuf>,
}

impl Target {
    pub(super) fn plaintext(admin: SocketAddr, token_file: PathBuf) -> Self {
        Self {
            admin: vec![admin.to_string()],
            token_file: Some(token_file),
            ca: None,
            identity: None,
        }
    }

    /// Resolves the names. Nothing is sent yet.
    pub(super) async fn gateways(&self) -> Result<Gateways> {
        let mut all = Vec::<Gateway>::new();
        for text in self.admin.iter().filter(|text| !text.trim().is_empty()) {
            let url = (self.url(text.trim())).with_context(|| {
                format!("{text:?} is not an admin address; write one like 127.0.0.1:9900")
            })?;
            for address in resolve(&url).await? {
                if all.iter().all(|known| known.address != address) {
                    all.push(self.gateway(url.clone(), address)?);
                }
            }
        }
        ensure!(!all.is_empty(), "--admin or EBBGATE_ADMIN is empty");
        Ok(Gateways(all))
    }

    fn url(&self, text: &str) -> Result<Url> {
        let url = if text.contains("://") {
            Url::parse(text)?
        } else {
            let scheme = self.ca.as_ref().map_or("http", |_| "https");
            let has_port = text.contains(':') && !text.ends_with(']');
            let port = Admin::DEFAULT_ADDRESS.port();
            Url::parse(&match has_port {
                true => format!("{scheme}://{text}"),
                false => format!("{scheme}://{text}:{port}"),
            })?
        };
        ensure!(
            matches!(url.scheme(), "http" | "https"),
            "use http or https"
        );
        Ok(url)
    }

    fn gateway(&self, url: Url, address: SocketAddr) -> Result<Gateway> {
        let read =
            |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .resolve(url.host_str().unwrap_or_default(), address)
            .connect_timeout(PATIENCE)
            // A reused connection could be closed by an upgrade just as a request is sent.
            .pool_max_idle_per_host(0);
        if let Some(path) = &self.ca {
            http = http.tls_certs_only(Certificate::from_pem_bundle(&read(path)?)?);
        } else if url.scheme() == "http" {
            http = http.tls_certs_only([]);
        }
        if let Some(path) = &self.identity {
            let identity = Identity::from_pem(&read(path)?);
            http = http.identity(identity.with_context(|| path.display().to_string())?);
        }
        Ok(Gateway {
            address,
            url,
            token_file: self.token_file.clone(),
            token_may_be_stale: false,
            http: http.build()?,
        })
    }
}

/// A dual-stack name is not two gateways, so IPv6 addresses count only where there are no others.
async fn resolve(url: &Url) -> Result<BTreeSet<SocketAddr>> {
    let port = url.port_or_known_default().unwrap_or_default();
    let mut found: BTreeSet<SocketAddr> = match url.host().context("the address has no host")? {
        Host::Ipv4(ip) => [(ip, port).into()].into(),
        Host::Ipv6(ip) => [(ip, port).into()].into(),
        Host::Domain(name) => (tokio::net::lookup_host((name, port)).await)
            .with_context(|| format!("cannot resolve {name}"))?
            .collect(),
    };
    if found.iter().any(SocketAddr::is_ipv4) {
        found.retain(SocketAddr::is_ipv4);
    }
    Ok(found)
}

/// One gateway or more.
pub(super) struct Gateways(Vec<Gateway>);

impl Gateways {
    pub(super) fn all(&self) -> &[Gateway] {
        &self.0
    }

    pub(super) fn first(&self) -> &Gateway {
        &self.0[0]
    }

    /// For a command that may outlive the token that it was given, and then searches for the next.
    pub(super) fn across_token_changes(mut self) -> Self {
        (self.0.iter_mut()).for_each(|gateway| gateway.token_may_be_stale = true);
        self
    }

    /// Sends a request to all at once.
    pub(super) async fn each<T: DeserializeOwned>(
        &self,
        call: &Call,
    ) -> Vec<(&Gateway, Result<T>)> {
        let ask = async |gateway| (gateway, Gateway::send(gateway, call).await);
        join_all(self.0.iter().map(ask)).await
    }

    /// As [`Self::each`], but fails if any does.
    pub(super) async fn every<T: DeserializeOwned>(&self, call: &Call) -> Result<Vec<T>> {
        let answers = self.each(call).await.into_iter();
        answers
            .map(|(gateway, answer)| match self.0.len() {
                1 => answer,
                _ => answer.with_context(|| format!("gateway {}", gateway.address)),
            })
            .collect()
    }

    /// The worst verdict. One that gives none makes it `unconfirmed`, unless all do.
    pub(super) async fn verdict(&self, call: &Call) -> Result<Verdict> {
        let mut answers = self.each::<Verdict>(call).await;
        if answers.len() == 1 || answers.iter().all(|(_, answer)| answer.is_err()) {
            return answers.swap_remove(0).1;
        }
        let part = |(gateway, answer): (&Gateway, Result<Verdict>)| Part {
            name: gateway.address.to_string(),
            verdict: answer.unwrap_or_else(|error| {
                Verdict::unconfirmed(Blocker::new(gateway.address, format!("{error:#}")))
            }),
        };
        Ok(Verdict::worst(answers.into_iter().map(part).collect()))
    }
}

pub(super) struct Gateway {
    pub(super) address: SocketAddr,
    url: Url,
    token_file: Option<PathBuf>,
    token_may_be_stale: bool,
    http: reqwest::Client,
}

impl Gateway {
    pub(super) async fn status(&self) -> Result<Status> {
        self.send(&Call::get(["status"])).await
    }

    /// Waits as long as the request takes, but not for a gateway that has frozen.
    /// What the gateway itself refuses is a [`Refusal`].
    pub(super) async fn send<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        tokio::select! {
            answer = self.exchange(call) => answer,
            () = self.frozen() => bail!("the gateway at {} has stopped answering", self.address),
        }
    }

    async fn exchange<T: DeserializeOwned>(&self, call: &Call) -> Result<T> {
        // Looked up for each request, since the gateway may have written it only just now.
        let mut tokens = Vec::from_iter(credentials::given(self.token_file.as_deref())?);
        if tokens.is_empty() || self.token_may_be_stale {
            tokens.extend(credentials::search(self.address));
        }
        let with_tokens = (tokens.iter()).map(|it| self.request(call).bearer_auth(it.reveal()));
        // With no token at all, a request still tells a locked gateway from an absent one.
        let without = tokens.is_empty().then(|| self.request(call));
        for request in with_tokens.chain(without) {
            let response = request.send().await.map_err(|it| self.unreachable(it))?;
            let status = response.status();
            if status == StatusCode::UNAUTHORIZED {
                continue;
            }
            let body = response.bytes().await.map_err(|it| self.unreachable(it))?;
            if let Ok(ErrorBody { error }) = serde_json::from_slice(&body) {
                bail!(Refusal { status, error });
            }
            return serde_json::from_slice(&body).with_context(|| {
                let address = self.address;
                format!("{address} answered {status}, but not as ebbgate's admin API does")
            });
        }
        bail!(Refusal {
            status: StatusCode::UNAUTHORIZED,
            error: format!(
                "the gateway at {} needs {}; set EBBGATE_TOKEN, or pass --token-file with the \
                 file `token` in its state directory (which may need sudo)",
                self.address,
                if tokens.is_empty() {
                    "a token"
                } else {
                    "another token"
                },
            ),
        })
    }

    fn request(&self, call: &Call) -> RequestBuilder {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("v1").extend(&call.path);
        }
        let request = self.http.request(call.method.clone(), url);
        let user = env::var("SUDO_USER").or_else(|_| env::var("USER"));
        let user = user.unwrap_or_else(|_| format!("uid {}", rustix::process::getuid().as_raw()));
        request
            .query(&call.query)
            .header(CALLER, user.escape_default().to_string())
    }

    async fn frozen(&self) {
        let mut url = self.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().push("live");
        }
        loop {
            sleep(PULSE).await;
            let pulse = self.http.get(url.clone()).timeout(PATIENCE).send().await;
            if pulse.is_err_and(|error| error.is_timeout()) {
                return;
            }
        }
    }

    fn unreachable(&self, error: reqwest::Error) -> anyhow::Error {
        let (is_connect, is_timeout) = (error.is_connect(), error.is_timeout());
        let error = anyhow::Error::from(error);
        let root = error.root_cause();
        let is_garbled = root.downcast_ref().is_some_and(hyper::Error::is_parse);
        // Unlike a failed handshake, which shows that something is running.
        let is_unanswered = root
            .downcast_ref()
            .and_then(io::Error::raw_os_error)
            .is_some();
        let advice = if is_garbled && self.url.scheme() == "http" {
            "; if it serves TLS, pass --ca, or an https:// URL to --admin"
        } else if is_connect && (is_unanswered || is_timeout) {
            "; is it running? Name another with --admin or EBBGATE_ADMIN"
        } else {
            ""
        };
        let (address, cause) = (self.address, explain(root));
        anyhow::anyhow!("cannot reach the gateway at {address}: {cause}{advice}")
    }
}

/// A request, by the segments of its path under `/v1`.
pub(super) struct Call {
    method: Method,
    path: Vec<String>,
    query: serde_json::Map<String, serde_json::Value>,
}

impl Call {
    pub(super) fn new<const N: usize>(method: Method, path: [&str; N]) -> Self {
        Self {
            method,
            path: path.map(str::to_owned).into(),
            query: serde_json::Map::new(),
        }
    }

    pub(super) fn get<const N: usize>(path: [&str; N]) -> Self {
        Self::new(Method::GET, path)
    }

    pub(super) fn post<const N: usize>(path: [&str; N]) -> Self {
        Self::new(Method::POST, path)
    }

    pub(super) fn with(mut self, params: impl Serialize) -> Self {
        if let Ok(serde_json::Value::Object(params)) = serde_json::to_value(params) {
            let given = params.into_iter().filter(|(_, value)| !value.is_null());
            self.query.extend(given);
        }
        self
    }
}

/// The gateway's own word on why it did not do as asked.
#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub(super) struct Refusal {
    pub(super) status: StatusCode,
    error: String,
}
