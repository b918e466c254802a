//! Every protocol under load while drains, kills, reloads and upgrades arrive at random.
//!
//! This is the short form. `cargo xtask soak` sets `EBBGATE_SOAK_SECONDS` and `EBBGATE_SOAK_SEED`.

use std::collections::HashSet;
use std::fs;
use std::net::SocketAddr;
use std::ops::Range;
use std::process::Command;
use std::time::{Duration, Instant};

use ebbgate::demo::{Load, Protocol, Provider, RunningLoad};
use ebbgate_tests::{Api, Gateway, Response, free_address, provider, run, soon};
use fastrand::Rng;
use futures_util::future::join_all;
use http::Method;
use procfs::process::Process;
use serde_json::Value;
use tokio::time::{sleep, sleep_until};

const PROTOCOLS: [Protocol; 5] = [
    Protocol::Tcp,
    Protocol::Http1,
    Protocol::Http2,
    Protocol::Grpc,
    Protocol::Dubbo,
];

#[tokio::test]
async fn no_call_is_lost_or_repeated_and_nothing_leaks() {
    let setting = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let length = Duration::from_secs(setting("EBBGATE_SOAK_SECONDS", 5));
    let seed = setting("EBBGATE_SOAK_SEED", 1);
    println!("soaking for {length:?} with seed {seed}");
    let mut rng = Rng::with_seed(seed);

    let mut services = Vec::new();
    for protocol in PROTOCOLS {
        services.push(Service::start(protocol, rng.fork()).await);
    }
    let pools: Vec<_> = services.iter().map(Service::pool).collect();
    let gateway = Gateway::start(&config(&pools, &mut rng)).await;
    let began = Instant::now();
    let end = began + length;
    let operate = join_all(services.iter_mut().map(|it| it.soak(&gateway, end)));
    // A process that keeps being replaced cannot show a leak, so upgrades end at half time.
    let upgrades = reconfigure(&gateway, &pools, rng, began + length / 2, end);
    let footprints = async {
        sleep_until((began + length.mul_f64(0.7)).into()).await;
        let earlier = Footprint::of(&gateway).await;
        sleep_until(end.into()).await;
        (earlier, Footprint::of(&gateway).await)
    };
    let (_, (), (earlier, last)) = tokio::join!(operate, upgrades, footprints);

    println!("at 70%: {earlier:?}\nat the end: {last:?}");
    assert!(last.memory_kib <= earlier.memory_kib + earlier.memory_kib / 4 + 8192);
    assert!(last.descriptors <= earlier.descriptors + 64);
    assert!(last.map_entries <= earlier.map_entries + 64);
}

/// One protocol's listener, pool and providers.
struct Service {
    protocol: Protocol,
    address: SocketAddr,
    providers: Vec<Provider>,
    rng: Rng,
    drains: usize,
    /// Which provider was killed without a drain, and when the calls that this may fail ended.
    crashes: Vec<(usize, Range<Instant>)>,
}

type Pool = (Protocol, SocketAddr, Vec<SocketAddr>);

impl Service {
    async fn start(protocol: Protocol, rng: Rng) -> Self {
        Self {
            protocol,
            address: free_address(),
            providers: join_all([protocol; 3].map(provider)).await,
            rng,
            drains: 0,
            crashes: Vec::new(),
        }
    }

    fn pool(&self) -> Pool {
        let backends = self.providers.iter().map(Provider::address).collect();
        (self.protocol, self.address, backends)
    }

    async fn soak(&mut self, api: &Api, end: Instant) {
        let load = Load {
            interval: Duration::from_millis(20),
            delay: Duration::from_millis(10),
            ..Load::new(self.protocol, self.address)
        };
        let load = load.start();
        while Instant::now() < end {
            sleep(Duration::from_millis(self.rng.u64(..300))).await;
            let index = self.rng.usize(..self.providers.len());
            match self.rng.u8(..20) {
                0 => self.crash(api, index, &load).await,
                roll => self.drain(api, index, roll % 2 == 0).await,
            }
        }
        self.audit(load).await;
    }

    async fn drain(&mut self, api: &Api, index: usize, and_kill: bool) {
        let provider = &mut self.providers[index];
        let path = format!("/v1/backends/{}/drain", provider.address());
        post(api, &path).await.verdict("clean");
        let at_verdict = provider.seen();
        assert_eq!(at_verdict.running, 0, "{}: a false verdict", self.protocol);
        if and_kill {
            provider.restart().await.unwrap();
        }
        sleep(Duration::from_millis(self.rng.u64(..60))).await;
        let late = provider.seen().calls - at_verdict.calls;
        assert_eq!(late, 0, "{}: calls after a verdict", self.protocol);
        resume(api, provider).await;
        self.drains += 1;
    }

    async fn crash(&mut self, api: &Api, index: usize, load: &RunningLoad) {
        let killed = Instant::now();
        self.providers[index].restart().await.unwrap();
        resume(api, &self.providers[index]).await;
        assert!(load.advance(40).await);
        self.crashes.push((index, killed..Instant::now()));
    }

    async fn audit(&self, load: RunningLoad) {
        let mut audit = load.stop().await.audit(&self.providers);
        let ids = |provider: &Provider| provider.runs().iter().map(|run| run.id).collect();
        let ran: Vec<HashSet<_>> = self.providers.iter().map(ids).collect();
        let failed = audit.failed.len();
        audit.failed.retain(|failure| {
            let runner = ran.iter().position(|ids| ids.contains(&failure.id));
            !self.crashes.iter().any(|(killed, window)| {
                window.contains(&failure.at) && runner.is_none_or(|runner| runner == *killed)
            })
        });
        println!(
            "{}: {} drains; {audit}; {} more calls failed with the {} backends killed undrained",
            self.protocol,
            self.drains,
            failed - audit.failed.len(),
            self.crashes.len()
        );
        assert!(self.drains > 0);
        audit.assert_clean();
    }
}

async fn reconfigure(gateway: &Gateway, pools: &[Pool], mut rng: Rng, half: Instant, end: Instant) {
    let (mut reloads, mut upgrades) = (0, 0);
    while Instant::now() < end {
        sleep(Duration::from_millis(rng.u64(..1000))).await;
        if upgrades == 0 || (rng.bool() && Instant::now() < half) {
            post(gateway, "/v1/upgrade").await.ok();
            upgrades += 1;
        } else {
            gateway.write_config(&config(pools, &mut rng));
            post(gateway, "/v1/reload").await.ok();
            reloads += 1;
        }
    }
    println!("{reloads} reloads, {upgrades} upgrades");
}

/// The same pools each time, with new weights.
fn config(pools: &[Pool], rng: &mut Rng) -> String {
    let sections = pools.iter().enumerate().map(|(index, (protocol, listen, backends))| {
        let weighted = |it| format!("{{ address = '{it}', weight = {} }},", rng.u8(1..4));
        let backends: String = backends.iter().map(weighted).collect();
        let listener = protocol.listener();
        let upstream = if *protocol == Protocol::Http2 { "http2" } else { listener };
        format!(
            "listener.l{index} = {{ listen = '{listen}', protocol = '{listener}', pool = 'p{index}' }}
             pool.p{index} = {{ backends = [{backends}], protocol = '{upstream}', warmup = '100ms' }}\n"
        )
    });
    sections.collect()
}

async fn resume(api: &Api, provider: &Provider) {
    let path = format!("/v1/backends/{}/resume?wait=healthy", provider.address());
    post(api, &path).await.ok();
}

/// Asks again if the request met a process on its way out, as a deploy script would.
async fn post(api: &Api, path: &str) -> Response {
    let answered = async {
        loop {
            match api.try_send(Method::POST, path).await {
                Ok(response) if response.status != 503 => return response,
                _ => sleep(Duration::from_millis(20)).await,
            }
        }
    };
    soon(path, answered).await
}

/// What the serving process holds.
#[derive(Debug)]
struct Footprint {
    memory_kib: u64,
    descriptors: usize,
    /// In its eBPF hash maps, if it has any.
    map_entries: usize,
}

impl Footprint {
    async fn of(gateway: &Gateway) -> Self {
        let pid = gateway.pid().await;
        let process = Process::new(pid as i32).unwrap();
        let mut footprint = Self {
            memory_kib: process.status().unwrap().rssanon.unwrap(),
            descriptors: process.fd_count().unwrap(),
            map_entries: 0,
        };
        for entry in fs::read_dir(format!("/proc/{pid}/fdinfo"))
            .unwrap()
            .flatten()
        {
            let info = fs::read_to_string(entry.path()).unwrap_or_default();
            let field = |name| info.lines().find_map(|line| line.strip_prefix(name));
            if let (Some("1"), Some(id)) = (field("map_type:\t"), field("map_id:\t")) {
                let mut dump = Command::new("bpftool");
                dump.args(["--json", "map", "dump", "id", id]);
                let entries: Vec<Value> = serde_json::from_str(&run(dump).await.stdout).unwrap();
                footprint.map_entries += entries.len();
            }
        }
        footprint
    }
}
