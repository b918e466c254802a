//! ZooKeeper 3.6 or later, whose recursive watches make each change cost one read.

use std::collections::BTreeSet;

use async_trait::async_trait;
use futures_util::{FutureExt, StreamExt, TryStreamExt, future::try_join_all, stream};
use zookeeper_client::{
    Acls, AddWatchMode, Client, Connector, CreateMode, CreateOptions, Error as Fault, EventType,
    PersistentWatcher, SessionState, TlsOptions,
};

use super::{
    Change, Error, Scope,
    pem::Pem,
    session::{Changes, Driver, Entries, Entry, Life},
};
use crate::config::registry;

/// Reads in flight at once while a tree is walked.
const PIPELINE: usize = 256;

pub(super) fn connector(config: &registry::Store, pem: Pem) -> anyhow::Result<Connector> {
    let mut connector = Client::connector()
        .with_session_timeout(config.session)
        .with_fail_eagerly()
        .with_detached();
    if let Some(login) = &config.login {
        let digest = format!("{}:{}", login.username, login.password);
        connector = connector.with_auth("digest", digest.as_bytes());
    }
    if let Some(ca) = pem.ca {
        let mut tls = TlsOptions::new().with_pem_ca(&ca)?;
        if let Some((certificate, key)) = pem.identity {
            tls = tls.with_pem_identity(&certificate, &key)?;
        }
        connector = connector.with_tls(tls);
    }
    Ok(connector)
}

pub(super) struct ZooKeeper {
    client: Client,
    /// With credentials, new nodes are private to them, as Dubbo's own are.
    acls: Acls<'static>,
}

impl ZooKeeper {
    pub(super) async fn connect(
        connector: Connector,
        config: &registry::Store,
    ) -> Result<Self, Error> {
        let mut servers = config.servers.clone();
        fastrand::shuffle(&mut servers);
        let client = match config.tls {
            Some(_) => connector.secure_connect(&servers.join(",")).await?,
            None => connector.connect(&servers.join(",")).await?,
        };
        let acls = match config.login {
            Some(_) => Acls::creator_all(),
            None => Acls::anyone_all(),
        };
        Ok(Self { client, acls })
    }

    fn options(&self, life: Life) -> CreateOptions<'static> {
        match life {
            Life::Durable => CreateMode::Persistent.with_acls(self.acls),
            Life::Session => CreateMode::Ephemeral.with_acls(self.acls),
        }
    }

    async fn create(&self, key: &str, value: &[u8], life: Life) -> Result<(), Fault> {
        let options = self.options(life);
        match self.client.create(key, value, &options).await {
            Err(Fault::NoNode) => {
                let (parent, _) = key.rsplit_once('/').unwrap_or_default();
                let durable = self.options(Life::Durable);
                self.client.mkdir(parent, &durable).await?;
                self.client.create(key, value, &options).await.map(drop)
            }
            created => created.map(drop),
        }
    }

    /// A node's owner is fixed, so it is deleted and created in one transaction.
    async fn recreate(&self, key: &str, version: i32, value: &[u8]) -> Result<(), Fault> {
        let mut writer = self.client.new_multi_writer();
        writer.add_delete(key, Some(version))?;
        writer.add_create(key, value, &self.options(Life::Session))?;
        Ok(writer.commit().await.map(drop)?)
    }

    async fn walk(&self, scope: &Scope) -> Result<Vec<String>, Fault> {
        let mut paths = vec![scope.root.clone()];
        for step in scope.shape {
            if *step != "*" {
                paths
                    .iter_mut()
                    .for_each(|path| *path += &format!("/{step}"));
                continue;
            }
            let lists = stream::iter(paths).map(|path| async move {
                let names = match self.client.list_children(&path).await {
                    Err(Fault::NoNode) => Vec::new(),
                    // A shared registry may hold branches that are other people's.
                    Err(Fault::NoAuth) if path != scope.root => Vec::new(),
                    names => names?,
                };
                let below = names.iter().map(|name| format!("{path}/{name}"));
                Ok::<Vec<_>, Fault>(below.collect())
            });
            paths = lists.buffer_unordered(PIPELINE).try_concat().await?;
        }
        Ok(paths)
    }
}

#[async_trait]
impl Driver for ZooKeeper {
    fn id(&self) -> i64 {
        self.client.session_id().0
    }

    async fn keep_alive(&self) -> Error {
        let mut states = self.client.state_watcher();
        let state = match states.state() {
            SessionState::SyncConnected => states.changed().await,
            state => state,
        };
        interrupted(state)
    }

    async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        // Requests go out in order, and a follower may lag without the first.
        let (synced, read) = tokio::join!(self.client.sync(key), self.client.get_data(key));
        synced?;
        Ok(if_present(read)?.map(|(value, stat)| Entry {
            value,
            version: stat.version.into(),
            owner: stat.ephemeral_owner,
        }))
    }

    async fn put(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        while if_present(self.client.set_data(key, value, None).await)?.is_none() {
            match self.create(key, value, Life::Durable).await {
                Err(Fault::NodeExists) => {}
                created => return Ok(created?),
            }
        }
        Ok(())
    }

    async fn delete(&self, key: &str) -> Result<(), Error> {
        Ok(if_present(self.client.delete(key, None).await).map(drop)?)
    }

    /// A transaction can require that a node is missing only by creating it.
    async fn delete_unless(&self, key: &str, guard: &str) -> Result<bool, Error> {
        let mut writer = self.client.new_multi_writer();
        writer.add_create(guard, &[], &self.options(Life::Session))?;
        writer.add_delete(guard, None)?;
        writer.add_delete(key, None)?;
        match writer.commit().await.map_err(Fault::from) {
            Ok(_) | Err(Fault::NoNode) => Ok(true),
            Err(Fault::NodeExists) => Ok(false),
            Err(fault) => Err(fault.into()),
        }
    }

    async fn swap(
        &self,
        key: &str,
        seen: Option<i64>,
        value: &[u8],
        life: Life,
    ) -> Result<bool, Error> {
        // Versions come from `get`, where they were 32 bits wide.
        let written = match (seen.map(|version| version as i32), life) {
            (None, _) => self.create(key, value, life).await,
            (Some(version), Life::Session) => self.recreate(key, version, value).await,
            (version, Life::Durable) => self.client.set_data(key, value, version).await.map(drop),
        };
        match written {
            Ok(()) => Ok(true),
            Err(Fault::NodeExists | Fault::NoNode | Fault::BadVersion) => Ok(false),
            Err(fault) => Err(fault.into()),
        }
    }

    async fn watch(&self, scope: &Scope) -> Result<(Entries, Changes), Error> {
        let client = &self.client;
        let watching = client.watch(&scope.root, AddWatchMode::PersistentRecursive);
        let (watcher, ()) = tokio::try_join!(watching, client.sync(&scope.root))?;
        let keys = self.walk(scope).await?;
        let entries = if scope.values {
            let reads = stream::iter(keys).map(|key| read(client, key));
            let found = reads.buffer_unordered(PIPELINE);
            let found = found.try_filter_map(async |(key, value)| Ok(value.map(|it| (key, it))));
            found.try_collect().await?
        } else {
            keys.into_iter().map(|key| (key, Vec::new())).collect()
        };
        let follower = Follower {
            client: client.clone(),
            scope: scope.clone(),
            watcher,
        };
        let changes = stream::try_unfold(follower, async |mut follower| {
            Ok(Some((follower.next().await?, follower)))
        });
        Ok((entries, changes.boxed()))
    }
}

struct Follower {
    client: Client,
    scope: Scope,
    watcher: PersistentWatcher,
}

impl Follower {
    /// Reads each touched key rather than trusting its event, so that a takeover shows no gap.
    async fn next(&mut self) -> Result<Vec<Change>, Error> {
        let mut touched = BTreeSet::new();
        while touched.len() < PIPELINE {
            let event = match self.watcher.changed().now_or_never() {
                Some(event) => event,
                None if touched.is_empty() => self.watcher.changed().await,
                None => break,
            };
            if event.event_type == EventType::Session {
                return Err(interrupted(event.session_state));
            }
            if fits(&self.scope, &event.path) {
                touched.insert(event.path);
            }
        }
        Ok(try_join_all(touched.into_iter().map(|key| read(&self.client, key))).await?)
    }
}

fn fits(scope: &Scope, path: &str) -> bool {
    let below = path.strip_prefix(&scope.root).unwrap_or_default();
    let names: Vec<_> = below.split('/').skip(1).collect();
    let mut pairs = names.iter().zip(scope.shape);
    names.len() == scope.shape.len() && pairs.all(|(name, step)| name == step || *step == "*")
}

async fn read(client: &Client, key: String) -> Result<Change, Fault> {
    let found = match client.get_data(&key).await {
        Err(Fault::NoAuth) => None,
        found => if_present(found)?,
    };
    Ok((key, found.map(|(value, _)| value)))
}

fn if_present<T>(result: Result<T, Fault>) -> Result<Option<T>, Fault> {
    match result {
        Err(Fault::NoNode) => Ok(None),
        result => result.map(Some),
    }
}

fn interrupted(state: SessionState) -> Error {
    Error::Unreachable(format!("the connection broke ({state})"))
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unimplemented => Self::Refused("ZooKeeper 3.6 or later is needed".to_owned()),
            Fault::NoAuth
            | Fault::InvalidAcl
            | Fault::BadArguments(_)
            | Fault::NoNode
            | Fault::NotEmpty
            | Fault::NoChildrenForEphemerals
            | Fault::QuotaExceeded
            | Fault::Throttled => Self::Refused(fault.to_string()),
            _ => Self::Unreachable(fault.to_string()),
        }
    }
}
