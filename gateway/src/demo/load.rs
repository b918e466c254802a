//! Steady load from many sample clients, with a record of every call.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tokio::task::JoinSet;
use tokio::time::{sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::witness::lock;
use super::{Audit, Call, Client, Outcome, Protocol, Provider, Target};

/// How long a stopping load waits for the calls in flight.
const PATIENCE: Duration = Duration::from_secs(20);
const RECONNECT_PAUSE: Duration = Duration::from_millis(20);

/// The shape of a load. A client whose link closes between calls opens another; a call is never
/// sent twice.
#[derive(Clone)]
pub struct Load {
    pub target: Target,
    /// Further addresses of the same service. A client moves to the next address after a
    /// read-only notice or a refused connect.
    pub alternatives: Vec<SocketAddr>,
    pub links: usize,
    /// The most calls in flight on a link. Must be 1 for HTTP/1.1.
    pub depth: usize,
    /// The time between a link's calls. Zero calls as fast as replies come.
    pub interval: Duration,
    /// Replaces each link after this many calls.
    pub calls_per_link: Option<usize>,
    pub delay: Duration,
    pub reply_size: usize,
    pub request_size: usize,
}

impl Load {
    /// A light load that keeps calls in flight: 4 links, each making a 5 ms call every 10 ms.
    ///
    /// TCP links are replaced every 3 calls, since a busy one can only be cut, never drained.
    pub fn new(protocol: Protocol, address: SocketAddr) -> Self {
        Self {
            target: Target::new(protocol, address),
            alternatives: Vec::new(),
            links: 4,
            depth: 1,
            interval: Duration::from_millis(10),
            calls_per_link: (protocol == Protocol::Tcp).then_some(3),
            delay: Duration::from_millis(5),
            reply_size: 0,
            request_size: 0,
        }
    }

    /// Starts calling, on the current runtime.
    pub fn start(self) -> RunningLoad {
        let mut running = RunningLoad {
            report: Arc::default(),
            stop: CancellationToken::new(),
            abandon: CancellationToken::new(),
            callers: JoinSet::new(),
        };
        for link in 0..self.links {
            let stagger = self.interval.mul_f64(link as f64 / self.links as f64);
            let caller = Caller {
                load: self.clone(),
                report: running.report.clone(),
                stop: running.stop.child_token(),
                abandon: running.abandon.child_token(),
                due: Instant::now() + stagger,
                free_since: Instant::now(),
                began: FxHashMap::default(),
            };
            running.callers.spawn(caller.run());
        }
        running
    }
}

/// A load in progress. Dropping it closes its links.
pub struct RunningLoad {
    report: Arc<Mutex<Report>>,
    stop: CancellationToken,
    abandon: CancellationToken,
    callers: JoinSet<()>,
}

impl RunningLoad {
    /// Looks at the record so far.
    pub fn peek<T>(&self, look: impl FnOnce(&Report) -> T) -> T {
        look(&lock(&self.report))
    }

    /// Waits until `calls` more calls have ended, well or badly. Returns false if they have not
    /// within 20 s.
    pub async fn advance(&self, calls: usize) -> bool {
        let ended = || self.peek(|report| report.answers.len() + report.failures.len());
        let (goal, deadline) = (ended() + calls, Instant::now() + PATIENCE);
        while ended() < goal && Instant::now() < deadline {
            sleep(Duration::from_millis(2)).await;
        }
        ended() >= goal
    }

    /// Stops calling and waits for the calls in flight. Any that take over 20 s more have failed.
    pub async fn stop(mut self) -> Report {
        self.stop.cancel();
        let mut finish = async || while self.callers.join_next().await.is_some() {};
        if tokio::time::timeout(PATIENCE, finish()).await.is_err() {
            self.abandon.cancel();
            finish().await;
        }
        std::mem::take(&mut lock(&self.report))
    }
}

/// What a load's clients saw.
#[derive(Debug, Default)]
pub struct Report {
    pub answers: Vec<Answer>,
    /// A connect that every address refuses counts as a failed call.
    pub failures: Vec<Failure>,
    /// Links opened, the first ones included.
    pub connects: usize,
    /// Links that the peer closed or retired.
    pub disconnects: usize,
    /// Read-only notices received.
    pub notices: usize,
}

impl Report {
    pub fn audit<'a>(&self, providers: impl IntoIterator<Item = &'a Provider>) -> Audit {
        Audit::new(self, providers)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Answer {
    pub id: u64,
    /// The port of the provider that answered.
    pub provider: u16,
    /// When the call was sent or, if earlier calls held it up, when it was due: a stall thus
    /// counts against every call that it delayed.
    pub began: Instant,
    pub latency: Duration,
}

#[derive(Clone, Debug)]
pub struct Failure {
    pub id: u64,
    pub at: Instant,
    pub cause: String,
}

/// One client of a load, over its successive links.
struct Caller {
    load: Load,
    report: Arc<Mutex<Report>>,
    stop: CancellationToken,
    abandon: CancellationToken,
    due: Instant,
    /// When it last went from its full depth to having room for a call.
    free_since: Instant,
    began: FxHashMap<u64, Instant>,
}

impl Caller {
    async fn run(mut self) {
        let abandon = self.abandon.clone();
        abandon.run_until_cancelled(self.call_until_stopped()).await;
        for id in self.began.keys() {
            self.fail(*id, "no reply".into());
        }
    }

    async fn call_until_stopped(&mut self) {
        // Staggered, so that many clients do not overflow an accept queue.
        self.stop
            .run_until_cancelled(sleep_until(self.due.into()))
            .await;
        while !self.stop.is_cancelled() {
            match self.connect().await {
                Ok(client) => self.use_link(client).await,
                Err(error) => {
                    self.fail(Call::quick().id, format!("cannot connect: {error}"));
                    sleep(RECONNECT_PAUSE).await;
                }
            }
        }
    }

    async fn connect(&mut self) -> std::io::Result<Client> {
        let mut untried = self.load.alternatives.len();
        loop {
            match Client::connect_to(&self.load.target).await {
                Err(_) if untried > 0 => untried -= 1,
                result => return result.inspect(|_| lock(&self.report).connects += 1),
            }
            self.next_address();
        }
    }

    fn next_address(&mut self) {
        if let Some(next) = self.load.alternatives.first_mut() {
            std::mem::swap(next, &mut self.load.target.address);
            self.load.alternatives.rotate_left(1);
        }
    }

    async fn use_link(&mut self, mut client: Client) {
        let mut allowance = self.load.calls_per_link.unwrap_or(usize::MAX);
        let mut notices = 0;
        let mut retired = false;
        loop {
            let news = client.notices().read_only - notices;
            if news > 0 {
                notices += news;
                lock(&self.report).notices += news;
                // With nowhere else to go, a Dubbo client calls on, as Dubbo 2 does.
                retired |= !self.load.alternatives.is_empty();
            }
            retired |= client.is_closed();
            let calling = !retired && allowance > 0 && !self.stop.is_cancelled();
            if !calling && client.in_flight() == 0 {
                break;
            }
            let room = calling && client.in_flight() < self.load.depth;
            if room && (self.load.interval.is_zero() || self.due <= Instant::now()) {
                retired = !self.send(&mut client).await;
                allowance -= 1;
            } else if let Some(outcome) = self.wait(&mut client, room).await {
                self.record(outcome, room);
            }
        }
        lock(&self.report).disconnects += usize::from(retired);
        if notices > 0 {
            self.next_address();
        }
    }

    async fn send(&mut self, client: &mut Client) -> bool {
        let call = Call {
            reply_size: self.load.reply_size,
            request_size: self.load.request_size,
            ..Call::lasting(self.load.delay)
        };
        // The timer's own lateness, up to a millisecond, is no part of the latency.
        let held_up = !self.load.interval.is_zero() && self.due < self.free_since;
        let began = if held_up { self.due } else { Instant::now() };
        let sent = client.send(call).await;
        if sent {
            self.began.insert(call.id, began);
            self.due += self.load.interval;
        }
        sent
    }

    /// Waits for a call to end or, if there is room for one, for the next to fall due.
    async fn wait(&self, client: &mut Client, room: bool) -> Option<Outcome> {
        if !room {
            return client.receive().await;
        }
        tokio::select! {
            biased;
            outcome = client.receive() => outcome,
            () = sleep_until(self.due.into()) => None,
            () = self.stop.cancelled() => None,
        }
    }

    fn record(&mut self, Outcome { call, result }: Outcome, had_room: bool) {
        let now = Instant::now();
        let began = self.began.remove(&call.id).unwrap_or(now);
        if !had_room {
            self.free_since = now;
        }
        match result {
            Ok(reply) => lock(&self.report).answers.push(Answer {
                id: call.id,
                provider: reply.provider,
                began,
                latency: now - began,
            }),
            Err(cause) => self.fail(call.id, cause),
        }
    }

    fn fail(&self, id: u64, cause: String) {
        let at = Instant::now();
        lock(&self.report).failures.push(Failure { id, at, cause });
    }
}
