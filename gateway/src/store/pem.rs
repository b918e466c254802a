//! A store's certificates, as both clients take them.

use std::fs;

use anyhow::Context;

use crate::config::{File, registry};

pub(super) struct Pem {
    pub(super) ca: Option<String>,
    /// A certificate chain and its key.
    pub(super) identity: Option<(String, String)>,
}

impl Pem {
    pub(super) fn read(config: &registry::Store) -> anyhow::Result<Self> {
        let read = |file: &File| {
            fs::read_to_string(&**file).with_context(|| format!("cannot read {}", file.display()))
        };
        let tls = config.tls.as_ref();
        let ca = tls.and_then(|tls| tls.ca.as_ref());
        let identity = tls.and_then(|tls| tls.identity.as_ref());
        Ok(Self {
            ca: ca.map(read).transpose()?,
            identity: match identity {
                Some(identity) => Some((read(&identity.certificate)?, read(&identity.key)?)),
                None => None,
            },
        })
    }
}
