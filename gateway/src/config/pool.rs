//! `[pool.NAME]`

use std::{fmt, time::Duration};

use serde::{Deserialize, Deserializer, Serialize, de};

use super::{
    Address, File, Identity, duration, parse_duration, registry::Discovery, value::scalar,
};

pub(super) const QOS_PORT: u16 = 22222;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    pub backends: Vec<Backend>,
    pub discovery: Option<Discovery>,
    pub protocol: Option<PoolProtocol>,
    pub balance: Balance,
    #[serde(deserialize_with = "duration")]
    pub warmup: Duration,
    pub min_active: usize,
    pub when_empty: WhenEmpty,
    #[serde(deserialize_with = "duration")]
    pub queue_timeout: Duration,
    /// When a draining TCP link counts as idle.
    pub idle_close: IdleClose,
    /// Connects to this from a watched cgroup go straight to a backend.
    #[serde(rename = "virtual")]
    pub virtual_address: Option<Address>,
    /// All must pass. The default is a heartbeat for Dubbo, and a TCP connect otherwise.
    pub checks: Vec<Check>,
    #[serde(deserialize_with = "duration")]
    pub check_interval: Duration,
    #[serde(deserialize_with = "duration")]
    pub check_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub connect_timeout: Duration,
    /// For a Dubbo reply, or an HTTP response's head.
    #[serde(deserialize_with = "duration")]
    pub response_timeout: Duration,
    /// Closes an unused HTTP link to a backend.
    #[serde(deserialize_with = "duration")]
    pub idle_timeout: Duration,
    /// How long a Dubbo link to a backend may be silent before it sends a heartbeat.
    #[serde(deserialize_with = "duration")]
    pub heartbeat: Duration,
    pub tls: Option<ClientTls>,
    /// Starts every link to a backend with a PROXY protocol header.
    pub proxy_protocol: Option<ProxyVersion>,
    /// Calls a provider's QoS `offline` when its drain starts, and `online` on resume.
    pub qos: Option<ProviderQos>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            backends: Vec::new(),
            discovery: None,
            protocol: None,
            balance: Balance::default(),
            warmup: Duration::from_secs(30),
            min_active: 1,
            when_empty: WhenEmpty::default(),
            queue_timeout: Duration::from_secs(30),
            idle_close: IdleClose::default(),
            virtual_address: None,
            checks: Vec::new(),
            check_interval: Duration::from_secs(1),
            check_timeout: Duration::from_secs(2),
            connect_timeout: Duration::from_secs(3),
            response_timeout: Duration::from_hours(1),
            idle_timeout: Duration::from_secs(60),
            // Below the shortest idle limit that a provider can have.
            heartbeat: Duration::from_secs(1),
            tls: None,
            proxy_protocol: None,
            qos: None,
        }
    }
}

/// Written as an address, or as `{ address, weight }`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct Backend {
    pub address: Address,
    #[serde(default = "Backend::default_weight")]
    pub weight: u32,
}

impl Backend {
    pub const fn default_weight() -> u32 {
        1
    }
}

impl<'de> Deserialize<'de> for Backend {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> de::Visitor<'de> for Either {
            type Value = Backend;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("\"host:port\" or { address = \"host:port\", weight = 2 }")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Backend, E> {
                Ok(Backend {
                    address: text.parse().map_err(E::custom)?,
                    weight: Backend::default_weight(),
                })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, map: A) -> Result<Backend, A::Error> {
                Backend::deserialize(de::value::MapAccessDeserializer::new(map))
            }
        }

        deserializer.deserialize_any(Either)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum PoolProtocol {
    Tcp,
    /// HTTP/1.1, but gRPC goes as HTTP/2.
    Http,
    Http2,
    Dubbo,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Balance {
    #[default]
    #[serde(alias = "least-active")]
    LeastActive,
    #[serde(alias = "round-robin")]
    RoundRobin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WhenEmpty {
    #[default]
    Refuse,
    /// Queue calls for `queue_timeout`, and send clients no notice.
    Hold,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum IdleClose {
    #[default]
    DrainTimeout,
    After(Duration),
    Off,
}

impl<'de> Deserialize<'de> for IdleClose {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match &*scalar(deserializer)? {
            "off" => Ok(Self::Off),
            text => parse_duration(text)
                .map(Self::After)
                .map_err(de::Error::custom),
        }
    }
}

/// One health check. A `port` replaces the backend's own.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Check {
    Tcp {
        port: Option<u16>,
    },
    /// Passes on a 2xx or 3xx answer to a GET.
    Http {
        path: String,
        host: Option<String>,
        port: Option<u16>,
    },
    /// `grpc.health.v1.Health/Check`
    Grpc {
        #[serde(default)]
        service: String,
        port: Option<u16>,
    },
    /// A heartbeat.
    Dubbo {},
    /// Dubbo QoS `ready`.
    Qos {
        port: Option<u16>,
        port_offset: Option<i16>,
    },
}

/// Where a provider's QoS server listens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderQos {
    pub port: Option<u16>,
    /// Added to the provider's own port, for hosts that run several.
    pub port_offset: Option<i16>,
}

impl ProviderQos {
    pub fn port_beside(self, provider: u16) -> u16 {
        self.port_offset
            .map(|offset| provider.saturating_add_signed(offset))
            .or(self.port)
            .unwrap_or(QOS_PORT)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ClientTls {
    /// The authorities to trust. The default is the system's.
    pub ca: Option<File>,
    /// The name that a backend must prove. The default is its host name, or else its IP address.
    pub server_name: Option<String>,
    pub identity: Option<Identity>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProxyVersion {
    V1,
    V2,
}
