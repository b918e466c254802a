//! The demo's processes: a gateway, and three providers for each protocol.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::admin::{Status, Token};
use crate::cli::client::{Gateway, Gateways, Target};
use crate::demo::{Call, Protocol, Provider, Reply};

const PROTOCOLS: [(&str, Protocol); 3] = [
    ("dubbo", Protocol::Dubbo),
    ("http", Protocol::Http1),
    ("tcp", Protocol::Tcp),
];
const PROVIDERS: usize = 3;
const STOP_LIMIT: Duration = Duration::from_secs(2);

pub(super) struct Stage {
    pub(super) services: Vec<Service>,
    pub(super) desk: Desk,
    gateway: Child,
}

/// One pool, behind two listeners: `NAME` and `NAME-2`.
pub(super) struct Service {
    pub(super) name: &'static str,
    pub(super) protocol: Protocol,
    pub(super) listeners: [SocketAddr; 2],
    pub(super) providers: Vec<Provider>,
}

/// What an operator needs to work the gateway.
pub(super) struct Desk {
    pub(super) binary: PathBuf,
    pub(super) token: Token,
    gateways: Gateways,
    directory: TempDir,
}

impl Stage {
    /// Starts every process, without waiting for the gateway.
    pub(super) async fn build() -> Result<Self> {
        let desk = Desk::new().await?;
        let mut config = format!(
            "workers = 2\nstate_dir = 'state'\nadmin.listen = '{}'\n",
            desk.api().address
        );
        let mut free = free_addresses(PROTOCOLS.len() * (2 + PROVIDERS))?;
        let mut services = Vec::new();
        for (name, protocol) in PROTOCOLS {
            let mut service = Service {
                name,
                protocol,
                listeners: [free.remove(0), free.remove(0)],
                providers: Vec::new(),
            };
            for address in free.drain(..PROVIDERS) {
                let provider = Provider::spawn(&desk.binary, protocol, address).await?;
                service.providers.push(provider);
            }
            config += &service.config();
            services.push(service);
        }
        fs::write(desk.path("ebbgate.toml"), config)?;
        let log = File::create(desk.path("log"))?;
        let gateway = (desk.command().args(["run", "--config"]))
            .arg(desk.path("ebbgate.toml"))
            .stdout(Stdio::null())
            .stderr(log)
            .spawn()?;
        Ok(Self {
            services,
            desk,
            gateway,
        })
    }

    pub(super) async fn ready(&mut self) -> Result<Status> {
        loop {
            let ended = self.gateway.try_wait()?;
            ensure!(ended.is_none(), "the gateway did not start");
            match self.desk.api().status().await {
                Ok(status) if status.ready => return Ok(status),
                _ => sleep(Duration::from_millis(20)).await,
            }
        }
    }

    /// The last lines of the gateway's log.
    pub(super) fn log(&self) -> String {
        let log = fs::read_to_string(self.desk.path("log")).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(10)..].join("\n")
    }

    /// Stops the gateway gracefully, so that it removes its cgroups. The providers die first, or
    /// it would wait for their calls.
    pub(super) async fn strike(mut self) {
        for provider in self.services.iter_mut().flat_map(|it| &mut it.providers) {
            provider.kill().await;
        }
        if let Some(pid) = self.gateway.id().and_then(|id| Pid::from_raw(id as i32)) {
            _ = kill_process(pid, Signal::TERM);
        }
        _ = timeout(STOP_LIMIT, self.gateway.wait()).await;
        _ = self.gateway.kill().await;
    }
}

impl Service {
    fn config(&self) -> String {
        let Self {
            name,
            listeners: [first, second],
            ..
        } = self;
        let route = format!("protocol = '{}', pool = '{name}'", self.protocol.listener());
        let backends = self.providers.iter().map(|it| it.address().to_string());
        let backends: Vec<_> = backends.collect();
        format!(
            "listener.{name} = {{ listen = '{first}', {route} }}\n\
             listener.{name}-2 = {{ listen = '{second}', {route} }}\n\
             pool.{name} = {{ backends = {backends:?}, warmup = '200ms' }}\n"
        )
    }
}

impl Desk {
    async fn new() -> Result<Self> {
        let directory = TempDir::with_prefix("ebbgate-demo-")?;
        let token = Token::generate(directory.path())?;
        let admin = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?;
        let target = Target::plaintext(admin, Token::file_in(directory.path()));
        Ok(Self {
            binary: std::env::current_exe()?,
            token,
            gateways: target.gateways().await?,
            directory,
        })
    }

    pub(super) fn api(&self) -> &Gateway {
        self.gateways.first()
    }

    /// Dials `backend` itself from a client under `ebbgate exec`, and returns who answered.
    pub(super) async fn call_directly(
        &self,
        protocol: Protocol,
        backend: SocketAddr,
    ) -> Result<u16> {
        let output = (self.command().args(["exec", "--"]).arg(&self.binary))
            .args(["demo", "call", "--protocol", protocol.flag()])
            .args([format!("--id={}", Call::quick().id), backend.to_string()])
            .output()
            .await?;
        let reply = Reply::parse(&output.stdout).with_context(|| {
            let cause = String::from_utf8_lossy(&output.stderr);
            format!("a direct call to {backend} failed: {}", cause.trim())
        });
        Ok(reply?.provider)
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.binary);
        command
            .env("EBBGATE_ADMIN", format!("http://{}", self.api().address))
            .env(Token::VARIABLE, self.token.reveal())
            .env_remove("EBBGATE_TOKEN_FILE")
            .stdin(Stdio::null())
            .kill_on_drop(true);
        command
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }
}

/// Outgoing connections take their ports on 127.0.0.1, so on a loopback address of our own none
/// can borrow the port of a provider that is down.
fn free_addresses(count: usize) -> Result<Vec<SocketAddr>> {
    let host = Ipv4Addr::new(127, 0, fastrand::u8(1..), fastrand::u8(1..255));
    let held: Result<Vec<_>, _> = (0..count).map(|_| TcpListener::bind((host, 0))).collect();
    let addresses: Result<Vec<_>, _> = held?.iter().map(TcpListener::local_addr).collect();
    let mut addresses = addresses?;
    addresses.sort();
    Ok(addresses)
}
