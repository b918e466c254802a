//! `[listener.NAME]`

use std::time::Duration;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Address, File, duration, registry::Publish};
use crate::drain::Name;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listener {
    pub listen: Address,
    pub protocol: Protocol,
    /// Takes what no route matches.
    pub pool: Option<Name>,
    #[serde(default)]
    pub routes: Vec<Route>,
    pub tls: Option<ServerTls>,
    /// Every connection starts with a PROXY protocol header.
    #[serde(default)]
    pub proxy_protocol: bool,
    /// Peers whose forwarding headers are believed. If set, only they may send a PROXY header.
    #[serde(default, deserialize_with = "networks")]
    pub trusted_peers: Vec<IpNet>,
    /// For a client to send a handshake, a request head or the next part of a frame.
    #[serde(default = "head_timeout", deserialize_with = "duration")]
    pub head_timeout: Duration,
    /// Closes a client link that has had no work for this long. The default depends on the protocol.
    #[serde(default, deserialize_with = "duration")]
    pub idle_timeout: Option<Duration>,
    #[serde(default = "service_restart")]
    pub websocket_close_code: u16,
    pub publish: Option<Publish>,
}

impl Listener {
    /// Every pool that it may send work to.
    pub fn pools(&self) -> impl Iterator<Item = &Name> {
        self.routes
            .iter()
            .map(|route| &route.pool)
            .chain(&self.pool)
    }
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema, clap::ValueEnum,
)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    Tcp,
    /// HTTP/1.1 and HTTP/2, with gRPC, Triple and WebSocket.
    Http,
    Dubbo,
}

impl Protocol {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Http => "http",
            Self::Dubbo => "dubbo",
        }
    }
}

/// Sends the calls that match all its conditions to a pool.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Route {
    pub pool: Name,
    /// HTTP: a host name, or `*.` and a domain.
    pub host: Option<String>,
    /// HTTP: a path prefix.
    pub path: Option<String>,
    pub service: Option<String>,
    pub version: Option<String>,
    pub method: Option<String>,
    pub group: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerTls {
    /// Chosen by the name that the client asks for; the first is the default.
    pub certificates: Vec<Identity>,
    /// Asks clients for a certificate signed by one of these authorities.
    pub client_ca: Option<File>,
    #[serde(default)]
    pub client_auth: ClientAuth,
}

/// A certificate chain and its key, as PEM files.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Identity {
    pub certificate: File,
    pub key: File,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClientAuth {
    #[default]
    Required,
    Optional,
}

fn head_timeout() -> Duration {
    Duration::from_secs(30)
}

fn service_restart() -> u16 {
    1012
}

fn networks<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    let parse = |text: &String| {
        let network = text
            .parse::<IpNet>()
            .or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
        network.map_err(|_| {
            de::Error::custom(format!(
                "{text:?} is not an IP address or a network such as \"127.0.0.0/8\""
            ))
        })
    };
    Vec::<String>::deserialize(deserializer)?
        .iter()
        .map(parse)
        .collect()
}
