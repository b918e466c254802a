//! Turns a store's settings into a session.

use anyhow::Context;

use super::{Error, Session, etcd, pem::Pem, zookeeper};
use crate::config::{
    Config,
    registry::{self, Discovery, Kind},
};

/// Fails if the certificates or keys for any store cannot be used.
pub fn check(config: &Config) -> anyhow::Result<()> {
    let sources = config.pools.values().flat_map(|pool| &pool.discovery);
    let discovered = sources.filter_map(|source| match source {
        Discovery::Dubbo(dubbo) => Some(&dubbo.store),
        Discovery::Etcd(etcd) => Some(&etcd.store),
        Discovery::Dns(_) => None,
    });
    let published = config.listeners.values().flat_map(|it| &it.publish);
    discovered
        .chain(published.map(|publish| &publish.store))
        .chain(config.fleet.iter().map(|fleet| &fleet.store))
        .try_for_each(check_one)
}

pub fn check_one(config: &registry::Store) -> anyhow::Result<()> {
    let dialler = Dialler::load(config);
    dialler.map(drop).with_context(|| config.to_string())
}

/// A store's settings, with its certificates loaded.
enum Dialler {
    ZooKeeper(Box<zookeeper_client::Connector>),
    Etcd(reqwest::Client),
}

impl Dialler {
    fn load(config: &registry::Store) -> anyhow::Result<Self> {
        let pem = Pem::read(config)?;
        Ok(match config.kind {
            Kind::ZooKeeper => Self::ZooKeeper(zookeeper::connector(config, pem)?.into()),
            Kind::Etcd => Self::Etcd(etcd::client(config, pem)?),
        })
    }
}

/// Reads the certificates anew each time, so that rotating them needs no reload.
pub(super) async fn connect(config: &registry::Store) -> Result<Session, Error> {
    let owned = config.clone();
    let loaded = tokio::task::spawn_blocking(move || Dialler::load(&owned)).await;
    let dialler = loaded.unwrap_or_else(|panic| Err(panic.into()));
    let dialler = dialler.map_err(|error| Error::Refused(format!("{error:#}")))?;
    Ok(match dialler {
        Dialler::ZooKeeper(connector) => {
            Session::new(zookeeper::ZooKeeper::connect(*connector, config).await?)
        }
        Dialler::Etcd(client) => Session::new(etcd::Etcd::connect(client, config).await?),
    })
}
