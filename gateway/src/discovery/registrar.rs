//! Registers a wrapped provider in etcd.

use std::{net::SocketAddr, path::PathBuf};

use super::etcd::registration;
use crate::{
    config::{
        File, Identity,
        registry::{self, Kind, Login, Tls},
    },
    store::{self, Claims, Store},
};

/// Where a provider is registered.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Registration")]
pub struct EtcdOptions {
    /// Register the provider in this etcd cluster, under a lease
    #[arg(
        long,
        value_name = "URL",
        value_delimiter = ',',
        requires = "etcd_prefix"
    )]
    etcd: Vec<String>,
    /// The prefix that the gateways discover
    #[arg(long, value_name = "PREFIX", requires = "etcd")]
    etcd_prefix: Option<String>,
    /// Log in as this user
    #[arg(long, value_name = "NAME", requires_all = ["etcd", "etcd_password"])]
    etcd_username: Option<String>,
    /// The user's password
    #[arg(
        long,
        value_name = "PASSWORD",
        env = "EBBGATE_ETCD_PASSWORD",
        hide_env_values = true
    )]
    etcd_password: Option<String>,
    /// The authorities to trust, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_ca: Option<PathBuf>,
    /// A client certificate, as PEM
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_certificate: Option<PathBuf>,
    /// The client certificate's key, as PEM
    #[arg(long, value_name = "FILE", requires = "etcd_certificate")]
    etcd_key: Option<PathBuf>,
}

impl EtcdOptions {
    /// Checks the options and starts to connect, if they name a cluster.
    pub fn connect(&self) -> anyhow::Result<Option<Registrar>> {
        let Self {
            etcd,
            etcd_prefix,
            etcd_username,
            etcd_password,
            etcd_ca,
            etcd_certificate,
            etcd_key,
        } = self.clone();
        if etcd.is_empty() {
            return Ok(None);
        }
        let identity = etcd_certificate.map(File).zip(etcd_key.map(File));
        let tls = Tls {
            ca: etcd_ca.map(File),
            identity: identity.map(|(certificate, key)| Identity { certificate, key }),
        };
        let login = etcd_username.zip(etcd_password);
        let config = registry::Store {
            kind: Kind::Etcd,
            servers: etcd,
            login: login.map(|(username, password)| Login { username, password }),
            tls: (tls.ca.is_some() || tls.identity.is_some()).then_some(tls),
            session: registry::Store::SESSION,
        };
        let config = config.checked().map_err(anyhow::Error::msg)?;
        store::check_one(&config)?;
        Ok(Some(Registrar {
            prefix: registry::etcd_prefix(etcd_prefix).map_err(anyhow::Error::msg)?,
            claims: Claims::start(&Store::open(&config), [].into(), [].into()),
        }))
    }
}

/// Keeps one provider registered, through outages.
pub struct Registrar {
    prefix: String,
    claims: Claims,
}

impl Registrar {
    pub fn register(&self, address: SocketAddr, weight: u32) {
        self.claims.set(registration(&self.prefix, address, weight));
    }

    /// Gives up after a moment if etcd is away; the lease then expires.
    pub async fn withdraw(self) {
        self.claims.withdraw().await;
    }
}
