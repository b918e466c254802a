//! What a store can do, and one bounded, unbroken conversation with it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::{sync::watch, time::timeout};

use super::PATIENCE;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The session is over. A write that was under way may or may not have happened.
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Refused(String),
}

/// The keys to watch.
#[derive(Clone, Debug)]
pub struct Scope {
    pub root: String,
    /// The path from the root to a key, where `*` is any name. ZooKeeper walks it; in etcd
    /// everything under the root counts.
    pub shape: &'static [&'static str],
    /// Whether values are needed as well as keys.
    pub values: bool,
}

impl Scope {
    pub fn children(root: impl Into<String>) -> Self {
        Self {
            root: root.into(),
            shape: &["*"],
            values: true,
        }
    }
}

/// A key and its value now, if it still exists.
pub type Change = (String, Option<Vec<u8>>);
pub(super) type Entries = BTreeMap<String, Vec<u8>>;
pub(super) type Changes = BoxStream<'static, Result<Vec<Change>, Error>>;

/// The last name in a key's path.
pub fn name_in(key: &str) -> &str {
    key.rsplit_once('/').map_or(key, |(_, name)| name)
}

pub struct Entry {
    pub value: Vec<u8>,
    /// Changes with each write.
    pub version: i64,
    /// The session that it dies with, or 0.
    pub(super) owner: i64,
}

/// One session with one kind of store. Every read sees all writes that ended before it began.
#[async_trait]
pub(super) trait Driver: Send + Sync {
    fn id(&self) -> i64;
    /// Returns once the session is broken. Dropping a driver leaves its keys to expire.
    async fn keep_alive(&self) -> Error;
    async fn get(&self, key: &str) -> Result<Option<Entry>, Error>;
    async fn put(&self, key: &str, value: &[u8]) -> Result<(), Error>;
    async fn delete(&self, key: &str) -> Result<(), Error>;
    /// Deletes in one step, unless the key `guard` exists.
    async fn delete_unless(&self, key: &str, guard: &str) -> Result<bool, Error>;
    /// Writes in one step, unless the key no longer has the version `seen`.
    async fn swap(
        &self,
        key: &str,
        seen: Option<i64>,
        value: &[u8],
        life: Life,
    ) -> Result<bool, Error>;
    /// All that is there, and every change from then on.
    async fn watch(&self, scope: &Scope) -> Result<(Entries, Changes), Error>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Life {
    Durable,
    Session,
}

#[derive(Clone)]
pub struct Session {
    driver: Arc<dyn Driver>,
    broken: watch::Sender<Option<Error>>,
}

impl Session {
    pub(super) fn new(driver: impl Driver + 'static) -> Self {
        Self {
            driver: Arc::new(driver),
            broken: watch::Sender::default(),
        }
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>, Error> {
        self.bounded(1, self.driver.get(key)).await
    }

    pub async fn put(&self, key: &str, value: &[u8]) -> Result<(), Error> {
        self.bounded(1, self.driver.put(key, value)).await
    }

    pub async fn delete(&self, key: &str) -> Result<(), Error> {
        self.bounded(1, self.driver.delete(key)).await
    }

    /// Deletes a key unless the key `guard` exists, and returns whether it is gone.
    pub async fn delete_unless(&self, key: &str, guard: &str) -> Result<bool, Error> {
        self.bounded(1, self.driver.delete_unless(key, guard)).await
    }

    /// Writes unless the key has changed since it was `seen`, and returns whether it wrote.
    pub async fn swap(&self, key: &str, seen: Option<i64>, value: &[u8]) -> Result<bool, Error> {
        self.bounded(1, self.driver.swap(key, seen, value, Life::Durable))
            .await
    }

    /// Makes a key last as long as this session, and returns whether it does.
    ///
    /// Another session's key is taken over only if its value is the same, and in one step, so
    /// that no watcher finds it missing.
    pub async fn claim(&self, key: &str, value: &[u8]) -> Result<bool, Error> {
        let seen = match self.get(key).await? {
            Some(held) if held.owner == self.driver.id() && held.value == value => return Ok(true),
            Some(held) if held.owner != self.driver.id() && held.value != value => {
                return Ok(false);
            }
            held => held.map(|held| held.version),
        };
        self.bounded(1, self.driver.swap(key, seen, value, Life::Session))
            .await
    }

    pub async fn watch(&self, scope: &Scope) -> Result<(Entries, Watch), Error> {
        // A whole registry may take a while to read.
        let (entries, changes) = self.bounded(6, self.driver.watch(scope)).await?;
        let session = self.clone();
        Ok((entries, Watch { session, changes }))
    }

    pub fn is_lost(&self) -> bool {
        self.broken.borrow().is_some()
    }

    pub async fn lost(&self) -> Error {
        let mut broken = self.broken.subscribe();
        loop {
            if let Some(error) = &*broken.borrow_and_update() {
                return error.clone();
            }
            // `self` is a sender.
            _ = broken.changed().await;
        }
    }

    pub(super) async fn keep_alive(&self) -> Error {
        let error = tokio::select! {
            error = self.lost() => return error,
            error = self.driver.keep_alive() => Error::Unreachable(error.to_string()),
        };
        self.broken.send_replace(Some(error.clone()));
        error
    }

    async fn bounded<T>(
        &self,
        patience: u32,
        operation: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        self.guarded(within(PATIENCE * patience, operation)).await
    }

    /// Ends the operation with the session, and the session with a broken operation.
    async fn guarded<T>(
        &self,
        operation: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Error> {
        let result = tokio::select! {
            biased;
            error = self.lost() => return Err(error),
            result = operation => result,
        };
        if let Err(error @ Error::Unreachable(_)) = &result {
            self.broken.send_replace(Some(error.clone()));
        }
        result
    }
}

pub struct Watch {
    session: Session,
    changes: Changes,
}

impl Watch {
    /// Cancel safe. After an error the watch is over.
    pub async fn next(&mut self) -> Result<Vec<Change>, Error> {
        let ended = || Error::Unreachable("it ended the watch".to_owned());
        let next = async { self.changes.next().await.ok_or_else(ended)? };
        self.session.guarded(next).await
    }
}

pub(super) async fn within<T>(
    limit: Duration,
    operation: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let silence = |_| Error::Unreachable(format!("no answer in {limit:?}"));
    timeout(limit, operation).await.map_err(silence)?
}
