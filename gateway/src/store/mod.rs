//! ZooKeeper and etcd as one small store: keys, watches, a compare-and-swap, and keys that die
//! with their session.
//!
//! Any break in the connection ends a [`Session`]. Its users start afresh on the next one, which
//! takes their claims over before they expire. Recovery, a restart and an upgrade are thus the
//! same code.

mod claims;
mod dial;
mod etcd;
mod mirror;
mod pem;
mod session;
mod zookeeper;

use std::{
    sync::{Arc, Mutex, PoisonError, Weak},
    time::Duration,
};

use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

pub use self::{
    claims::Claims,
    dial::{check, check_one},
    mirror::{Listing, Mirror},
    session::{Change, Error, Scope, Session, Watch, name_in},
};
use crate::config::registry;

/// How long one operation may take.
const PATIENCE: Duration = Duration::from_secs(5);
/// How long a command waits out a break in the connection.
const RECONNECTING: Duration = Duration::from_secs(1);

/// Keeps a session open for as long as any clone lives.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    config: registry::Store,
    sessions: watch::Receiver<Result<Session, Error>>,
    _keeper: AbortOnDropHandle<()>,
}

impl Store {
    pub fn open(config: &registry::Store) -> Self {
        let unborn = Error::Unreachable("it has not answered yet".to_owned());
        let (publish, sessions) = watch::channel(Err(unborn));
        let keeper = tokio::spawn(keep_connected(config.clone(), publish));
        Self(Arc::new(Shared {
            config: config.clone(),
            sessions,
            _keeper: AbortOnDropHandle::new(keeper),
        }))
    }

    pub fn config(&self) -> &registry::Store {
        &self.0.config
    }

    /// Waits for a living session, however long.
    pub async fn session(&self) -> Session {
        let mut sessions = self.0.sessions.clone();
        loop {
            if let Ok(session) = &*sessions.borrow_and_update()
                && !session.is_lost()
            {
                return session.clone();
            }
            // The keeper lives as long as `self`.
            _ = sessions.changed().await;
        }
    }

    /// A living session, or why there is none.
    pub async fn session_now(&self) -> Result<Session, Error> {
        let session = timeout(RECONNECTING, self.session()).await;
        session.or_else(|_| self.0.sessions.borrow().clone())
    }

    /// The pause between one failed attempt at standing work and the next.
    pub async fn back_off(&self, work: &str, error: &Error, last: &mut Option<Error>) {
        // A lost session is logged once, by its keeper.
        if matches!(error, Error::Refused(_)) {
            if last.replace(error.clone()).as_ref() != Some(error) {
                tracing::error!(store = %self.config(), %error, "cannot {work}");
            }
            sleep(Duration::from_secs(1)).await;
        }
    }
}

/// Gives equal settings one session, since ZooKeeper limits each client host to 60.
#[derive(Default)]
pub struct Stores(Mutex<Vec<Weak<Shared>>>);

impl Stores {
    pub fn open(&self, config: &registry::Store) -> Store {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|store| store.strong_count() > 0);
        let mut living = known.iter().filter_map(Weak::upgrade).map(Store);
        living
            .find(|store| store.config() == config)
            .unwrap_or_else(|| {
                let store = Store::open(config);
                known.push(Arc::downgrade(&store.0));
                store
            })
    }
}

async fn keep_connected(config: registry::Store, sessions: watch::Sender<Result<Session, Error>>) {
    let connected = metrics::gauge!("ebbgate_store_connected", "store" => config.to_string());
    let mut failures = 0_u32;
    loop {
        let error = match dial::connect(&config).await {
            Ok(session) => {
                tracing::info!(store = %config, "connected to the store");
                connected.set(1);
                failures = 0;
                _ = sessions.send_replace(Ok(session.clone()));
                session.keep_alive().await
            }
            Err(error) => error,
        };
        if failures == 0 {
            tracing::warn!(store = %config, %error, "no session with the store; trying again");
        }
        connected.set(0);
        _ = sessions.send_replace(Err(error));
        failures = failures.saturating_add(1);
        let pause = Duration::from_millis(100) * failures.min(10);
        sleep(pause.mul_f32(0.5 + fastrand::f32() / 2.0)).await;
    }
}
