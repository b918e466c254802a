//! Every address of a name, looked up again and again.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolverConfig},
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::rr::RecordType,
};
use tokio::time::{Interval, MissedTickBehavior, interval};

use super::{Finding, News, Source};
use crate::{config::registry::DnsDiscovery, drain::canonical, pool::Member};

pub(super) struct Records {
    config: DnsDiscovery,
    resolver: Option<TokioResolver>,
    refresh: Interval,
    /// The last answer, or why there was none.
    last: Option<Result<Vec<SocketAddr>, String>>,
}

impl Records {
    pub(super) fn new(config: DnsDiscovery) -> Self {
        let mut refresh = interval(config.refresh);
        refresh.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            config,
            resolver: None,
            refresh,
            last: None,
        }
    }

    /// The A records, or else the AAAA: one backend under two addresses could not be drained.
    async fn look_up(&mut self) -> Result<Vec<SocketAddr>, NetError> {
        let resolver = match &self.resolver {
            Some(resolver) => resolver,
            None => self.resolver.insert(resolver(&self.config.nameservers)?),
        };
        for kind in [RecordType::A, RecordType::AAAA] {
            let lookup = match resolver.lookup(&*self.config.host, kind).await {
                Err(error) if error.is_no_records_found() => continue,
                lookup => lookup?,
            };
            let ips = lookup.answers().iter().filter_map(|it| it.data.ip_addr());
            let dialled = ips.filter(|ip| !ip.is_unspecified());
            let mut found: Vec<_> = dialled
                .map(|ip| canonical((ip, self.config.port).into()))
                .collect();
            found.sort();
            if !found.is_empty() {
                return Ok(found);
            }
        }
        Ok(Vec::new())
    }
}

#[async_trait]
impl Source for Records {
    async fn next(&mut self) -> News {
        let answer = loop {
            self.refresh.tick().await;
            let answer = self.look_up().await.map_err(|error| error.to_string());
            if self.last.as_ref() != Some(&answer) {
                break self.last.insert(answer);
            }
        };
        let host: Arc<str> = self.config.host.as_str().into();
        let member = |address: &SocketAddr| Member {
            host: Some(host.clone()),
            ..Member::new(*address, 1)
        };
        match answer {
            Ok(addresses) => News {
                members: Some(addresses.iter().map(member).collect()),
                ..News::default()
            },
            Err(error) => {
                tracing::warn!(%host, error, "cannot resolve; keeping the last addresses");
                let outage = Some(format!("cannot resolve {host}: {error}"));
                News {
                    members: None,
                    finding: Finding {
                        outage,
                        dubbo: None,
                    },
                }
            }
        }
    }
}

fn resolver(nameservers: &[SocketAddr]) -> Result<TokioResolver, NetError> {
    let server = |address: &SocketAddr| {
        let mut server = NameServerConfig::udp_and_tcp(address.ip());
        for connection in &mut server.connections {
            connection.port = address.port();
        }
        server
    };
    let mut builder = match nameservers {
        [] => TokioResolver::builder_tokio()?,
        _ => TokioResolver::builder_with_config(
            ResolverConfig::from_name_servers(nameservers.iter().map(server).collect()),
            TokioRuntimeProvider::default(),
        ),
    };
    let options = builder.options_mut();
    // `refresh` decides when to ask again.
    options.positive_max_ttl = Some(Duration::ZERO);
    options.negative_max_ttl = Some(Duration::ZERO);
    builder.build()
}
