//! Backends under an etcd prefix.

use std::{collections::BTreeMap, net::SocketAddr};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{Finding, News, Source, outage, resolve};
use crate::{
    config::{Backend, registry::EtcdDiscovery},
    pool::Member,
    store::{Mirror, Scope, Store, name_in},
};

/// The value of a key, where it is JSON.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    /// etcd's own naming package writes `Addr`.
    #[serde(alias = "Addr")]
    address: String,
    #[serde(default = "Backend::default_weight")]
    weight: u32,
}

/// The key and value that register an address.
pub(super) fn registration(
    prefix: &str,
    address: SocketAddr,
    weight: u32,
) -> BTreeMap<String, Vec<u8>> {
    let value = serde_json::json!(Record {
        address: address.to_string(),
        weight,
    });
    [(format!("{prefix}/{address}"), value.to_string().into())].into()
}

pub(super) struct Prefix {
    store: Store,
    mirror: Mirror<Member>,
}

impl Prefix {
    pub(super) fn new(store: &Store, config: EtcdDiscovery) -> Self {
        let parse = async |key: String, value: Vec<u8>| {
            let member = parse(&key, &value).await;
            member
                .inspect_err(|error| tracing::warn!(key, error, "ignoring a registration"))
                .ok()
        };
        Self {
            store: store.clone(),
            mirror: Mirror::start(store, Scope::children(config.prefix), config.linger, parse),
        }
    }
}

#[async_trait]
impl Source for Prefix {
    async fn next(&mut self) -> News {
        self.mirror.changed().await;
        let listing = self.mirror.listing.borrow_and_update();
        let members = || listing.entries.values().cloned().collect();
        News {
            members: listing.answered.then(members),
            finding: Finding {
                outage: outage(&self.store, &listing),
                dubbo: None,
            },
        }
    }
}

/// The address is in a JSON value, or is the value, or else ends the key.
async fn parse(key: &str, value: &[u8]) -> Result<Member, String> {
    let value = String::from_utf8_lossy(value);
    match value.trim() {
        "" => resolve(name_in(key)).await,
        json if json.starts_with('{') => {
            let Record { address, weight } =
                serde_json::from_str(json).map_err(|error| error.to_string())?;
            let member = resolve(&address).await?;
            Ok(Member { weight, ..member })
        }
        address => resolve(address).await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_address_is_read_from_json_from_the_value_or_from_the_key() {
        let expected = |weight| Ok(Member::new(([127, 0, 0, 1], 80).into(), weight));
        for (key, value, weight) in [
            ("/p/a", r#"{"address":"127.0.0.1:80","weight":3}"#, 3),
            ("/p/a", r#"{"Op":0,"Addr":"127.0.0.1:80"}"#, 1),
            ("/p/a", "[::ffff:127.0.0.1]:80\n", 1),
            ("/p/127.0.0.1:80", "", 1),
        ] {
            assert_eq!(parse(key, value.as_bytes()).await, expected(weight));
        }
        for value in ["", "{", "{}", "nonsense", "0.0.0.0:80", "127.0.0.1:0"] {
            assert!(parse("/p/a", value.as_bytes()).await.is_err(), "{value}");
        }
    }
}
