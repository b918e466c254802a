//! The usual arrangement of a test: one listener, one pool, and sample providers.

use std::net::SocketAddr;

use ebbgate::demo::{Call, Client, Load, Protocol, Provider, Reply, Report, RunningLoad};
use tokio_util::task::AbortOnDropHandle;
use toml::{Table, Value};

use crate::{Gateway, binary, eventually, free_address, soon};

/// A gateway whose listener `front` sends to its pool `back`, and that pool's providers.
pub struct Rig {
    pub protocol: Protocol,
    /// The listener's address.
    pub address: SocketAddr,
    // Dropped first, so that the gateway stops while its backends still listen.
    pub gateway: Gateway,
    pub providers: Vec<Provider>,
}

impl Rig {
    /// Starts `providers` in-process providers and their gateway. See [`config`] for `settings`.
    pub async fn start(protocol: Protocol, providers: usize, settings: &str) -> Self {
        let mut started = Vec::new();
        for _ in 0..providers {
            started.push(provider(protocol).await);
        }
        Self::around(protocol, started, &[], settings).await
    }

    /// As [`Self::start`], with each provider a process that `kill -9` and TERM really end.
    pub async fn spawn(protocol: Protocol, providers: usize, settings: &str) -> Self {
        let mut spawned = Vec::new();
        for _ in 0..providers {
            let provider = Provider::spawn(&binary(), protocol, free_address()).await;
            spawned.push(provider.expect("spawn a provider"));
        }
        Self::around(protocol, spawned, &[], settings).await
    }

    /// Starts a gateway whose pool has these providers, and `others` too.
    pub async fn around(
        protocol: Protocol,
        providers: Vec<Provider>,
        others: &[SocketAddr],
        settings: &str,
    ) -> Self {
        let address = free_address();
        let mut backends: Vec<_> = providers.iter().map(Provider::address).collect();
        backends.extend(others);
        Self {
            protocol,
            address,
            gateway: Gateway::start(&config(protocol, address, &backends, settings)).await,
            providers,
        }
    }

    /// The address of a provider.
    pub fn backend(&self, provider: usize) -> SocketAddr {
        self.providers[provider].address()
    }

    /// A client of the listener.
    pub async fn client(&self) -> Client {
        let client = Client::connect(self.protocol, self.address).await;
        client.expect("connect to the listener")
    }

    /// Makes a quick call on a link of its own, and returns the index of the provider that ran it.
    pub async fn call(&self) -> usize {
        let reply = soon("a reply", self.client().await.call(Call::quick())).await;
        self.index_of(reply.expect("the call succeeds").provider)
    }

    /// Whether a quick call on a link of its own succeeds. A refusal may come as early as the connect.
    pub async fn serves(&self) -> bool {
        match Client::connect(self.protocol, self.address).await {
            Ok(mut client) => soon("an outcome", client.call(Call::quick())).await.is_ok(),
            Err(_) => false,
        }
    }

    pub fn index_of(&self, port: u16) -> usize {
        let mut ports = self
            .providers
            .iter()
            .map(|provider| provider.address().port());
        ports.position(|it| it == port).expect("a known provider")
    }

    /// A light load on the listener.
    pub fn load(&self) -> Load {
        Load::new(self.protocol, self.address)
    }

    /// Waits until a provider has begun another call.
    pub async fn await_call(&self, provider: usize) {
        let calls = || self.providers[provider].seen().calls;
        let before = calls();
        eventually("a call to reach the provider", async || calls() > before).await;
    }

    /// Starts a call on a link of its own, and waits until a provider is running it.
    pub async fn begin(&self, call: Call) -> Begun {
        let mut client = self.client().await;
        let outcome = tokio::spawn(async move { client.call(call).await });
        Begun {
            provider: self.await_run(call).await,
            outcome: AbortOnDropHandle::new(outcome),
        }
    }

    /// Waits until a provider has begun this call, and returns its index.
    pub async fn await_run(&self, call: Call) -> usize {
        let ran = |provider: &Provider| provider.runs().iter().any(|run| run.id == call.id);
        let find = || self.providers.iter().position(ran);
        eventually("a provider to begin the call", async || find().is_some()).await;
        find().expect("a record only grows")
    }

    /// The calls begun by all providers.
    pub fn calls(&self) -> usize {
        self.providers.iter().map(|it| it.seen().calls).sum()
    }

    /// Stops a load, and asserts that each of its calls ran once and was answered.
    pub async fn assert_unharmed(&self, load: RunningLoad) -> Report {
        let report = load.stop().await;
        report.audit(&self.providers).assert_clean();
        report
    }
}

/// A call that a provider is running. Dropping it closes its link.
pub struct Begun {
    /// The provider's index.
    pub provider: usize,
    outcome: AbortOnDropHandle<Result<Reply, String>>,
}

impl Begun {
    pub async fn outcome(self) -> Result<Reply, String> {
        let outcome = soon("the call to end", self.outcome).await;
        outcome.expect("the client does not panic")
    }
}

/// An in-process provider on a port of its own.
pub async fn provider(protocol: Protocol) -> Provider {
    let provider = Provider::start(protocol, free_address()).await;
    provider.expect("start a provider")
}

/// A config with the listener `front`, the pool `back`, no warm-up, and a short `quiet`.
///
/// `settings` is TOML that is merged over it, such as `pool.back.warmup = "2s"`.
pub fn config(
    protocol: Protocol,
    listen: SocketAddr,
    backends: &[SocketAddr],
    settings: &str,
) -> String {
    let backends: Vec<_> = backends.iter().map(SocketAddr::to_string).collect();
    let upstream = match protocol {
        Protocol::Http2 => "pool.back.protocol = 'http2'",
        _ => "",
    };
    let base = format!(
        "listener.front = {{ listen = '{listen}', protocol = '{}', pool = 'back' }}
         pool.back.backends = {backends:?}
         pool.back.warmup = '0s'
         drain.quiet = '100ms'
         {upstream}",
        protocol.listener()
    );
    let mut config: Table = base.parse().expect("the base config is TOML");
    merge(&mut config, settings.parse().expect("settings are TOML"));
    config.to_string()
}

fn merge(base: &mut Table, over: Table) {
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(over)) => merge(base, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// Declares one test for each listed protocol, from an `async fn name(protocol: Protocol)`.
#[macro_export]
macro_rules! for_protocols {
    ($name:ident: $($case:ident),+) => {
        mod $name {
            $(
                #[tokio::test]
                async fn $case() {
                    super::$name($crate::for_protocols!(@ $case)).await;
                }
            )+
        }
    };
    (@ tcp) => { ebbgate::demo::Protocol::Tcp };
    (@ http1) => { ebbgate::demo::Protocol::Http1 };
    (@ http2) => { ebbgate::demo::Protocol::Http2 };
    (@ grpc) => { ebbgate::demo::Protocol::Grpc };
    (@ dubbo) => { ebbgate::demo::Protocol::Dubbo };
}
