//! A real ZooKeeper or etcd for one test, and a link to it that can be cut.

use std::collections::BTreeMap;
use std::fs;
use std::net::SocketAddr;

pub use ebbgate::config::registry::Kind;
use ebbgate::config::registry::{self, Fleet};
use ebbgate::store::{Scope, Session, Store};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::directory::Directory;
use crate::{Certificate, Process, Signal, etcd, free_address, skip, soon, zookeeper};

#[derive(Default)]
pub struct Options {
    /// The server's certificate, which clients must also present.
    pub tls: Option<Certificate>,
    /// Whether writes wait for the disk, as they do in production.
    pub flushes: bool,
}

pub struct Server {
    pub kind: Kind,
    pub address: SocketAddr,
    options: Options,
    client: Option<Store>,
    process: Option<Process>,
    directory: Directory,
}

impl Server {
    /// `None`, having said that the test is skipped, if the store is not installed.
    pub async fn start(kind: Kind) -> Option<Self> {
        Self::start_with(kind, Options::default()).await
    }

    pub async fn start_with(kind: Kind, options: Options) -> Option<Self> {
        if !is_installed(kind) {
            skip(&format!(
                "{kind:?} is not installed; run `cargo xtask test`"
            ));
            return None;
        }
        let mut server = Self {
            kind,
            address: free_address(),
            options,
            client: None,
            process: None,
            directory: Directory::create(),
        };
        server.restart().await;
        Some(server)
    }

    /// Starts it again on the data that it had, and waits until it answers.
    pub async fn restart(&mut self) {
        self.kill();
        let command = match self.kind {
            Kind::ZooKeeper => zookeeper::command,
            Kind::Etcd => etcd::command,
        };
        let mut command = command(self.address, &self.directory, &self.options);
        self.process = Some(Process::spawn(self.directory.log_output(&mut command)));
        self.client = Some(Store::open(&self.config("")));
        self.session().await;
    }

    pub fn kill(&mut self) {
        self.client = None;
        if let Some(process) = self.process.take() {
            process.signal_family(Signal::KILL);
        }
    }

    /// Kills it, and deletes its data.
    pub fn wipe(&mut self) {
        self.kill();
        fs::remove_dir_all(self.directory.path("data")).expect("delete the data");
    }

    /// The keys that name it in a gateway's configuration, for an inline table.
    pub fn keys(&self) -> String {
        self.keys_through(self.address)
    }

    pub fn keys_through(&self, address: SocketAddr) -> String {
        let tls = self.options.tls.as_ref().map(|certificate| {
            let (cert, key) = (certificate.cert_path(), certificate.key_path());
            format!(", tls = {{ ca = {cert:?}, identity = {{ certificate = {cert:?}, key = {key:?} }} }}")
        });
        let servers = match (self.kind, &tls) {
            (Kind::ZooKeeper, _) => format!("zookeeper = ['{address}']"),
            (Kind::Etcd, None) => format!("etcd = ['http://{address}']"),
            (Kind::Etcd, Some(_)) => format!("etcd = ['https://{address}']"),
        };
        servers + &tls.unwrap_or_default()
    }

    /// The settings of a client, with `more` keys such as `, session = '1s'`.
    pub fn config(&self, more: &str) -> registry::Store {
        let text = format!("fleet = {{ {}{more} }}", self.keys());
        let mut tables: BTreeMap<String, Fleet> = toml::from_str(&text).expect("valid settings");
        tables.remove("fleet").expect("the table was written").store
    }

    pub async fn session(&self) -> Session {
        let client = self.client.as_ref().expect("the store is running");
        soon("the store to answer", client.session()).await
    }

    pub async fn put(&self, key: &str, value: &str) {
        let session = self.session().await;
        session.put(key, value.as_bytes()).await.expect("put");
    }

    pub async fn delete(&self, key: &str) {
        self.session().await.delete(key).await.expect("delete");
    }

    /// The keys directly under `root`.
    pub async fn list(&self, root: &str) -> Vec<String> {
        let listing = self.session().await.watch(&Scope::children(root)).await;
        listing.expect("list").0.into_keys().collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn is_installed(kind: Kind) -> bool {
    match kind {
        Kind::ZooKeeper => zookeeper::is_installed(),
        Kind::Etcd => etcd::is_installed(),
    }
}

/// A relay that, when cut, silently drops everything, as a broken network does.
pub struct Cable {
    pub address: SocketAddr,
    cut: watch::Sender<bool>,
    _relay: JoinSet<()>,
}

impl Cable {
    pub async fn to(server: SocketAddr) -> Self {
        let (address, cut) = (free_address(), watch::Sender::new(false));
        let listener = TcpListener::bind(address).await.expect("bind the relay");
        let (state, mut relay) = (cut.subscribe(), JoinSet::new());
        relay.spawn(async move {
            let mut links = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                links.spawn(carry(client, server, state.clone()));
            }
        });
        Self {
            address,
            cut,
            _relay: relay,
        }
    }

    pub fn cut(&self) {
        self.cut.send_replace(true);
    }

    /// Links that were open during the cut are closed.
    pub fn mend(&self) {
        self.cut.send_replace(false);
    }
}

async fn carry(mut client: TcpStream, server: SocketAddr, mut cut: watch::Receiver<bool>) {
    let Ok(mut server) = TcpStream::connect(server).await else {
        return;
    };
    tokio::select! {
        biased;
        _ = cut.wait_for(|cut| *cut) => {}
        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => return,
    }
    _ = cut.wait_for(|cut| !cut).await;
}

/// The key under which Dubbo registers a provider of `service`.
pub fn dubbo_key(root: &str, service: &str, address: SocketAddr, query: &str) -> String {
    let url = format!("dubbo://{address}/{service}?interface={service}&side=provider&{query}");
    let escape = |c: char| match c {
        ':' | '/' | '?' | '=' | '&' | ',' => format!("%{:02X}", c as u8),
        _ => c.to_string(),
    };
    let node: String = url.chars().map(escape).collect();
    format!("{root}/{service}/providers/{node}")
}

/// Declares a test for each store, from an `async fn name(store: Server)`.
#[macro_export]
macro_rules! for_stores {
    ($name:ident) => {
        mod $name {
            $crate::for_stores!(@ $name, zookeeper, ZooKeeper);
            $crate::for_stores!(@ $name, etcd, Etcd);
        }
    };
    (@ $name:ident, $case:ident, $kind:ident) => {
        #[tokio::test]
        async fn $case() {
            use $crate::store::{Kind, Server};
            if let Some(store) = Server::start(Kind::$kind).await {
                super::$name(store).await;
            }
        }
    };
}
