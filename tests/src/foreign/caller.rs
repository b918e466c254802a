//! A Java consumer or a Go client.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use procfs::net::TcpState;
use procfs::process::FDTarget;

use super::Server;
use super::journal::Journal;
use super::program::Program;
use crate::eventually;

/// How a call is made. A streaming side sends three messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// In Dubbo this is the sample call, which the Rust providers answer too.
    Unary,
    /// Java only: the method `place`, with some 150 KB of nested arguments.
    Complex,
    /// Java only: the method `subscribe`, whose provider calls back after it has replied.
    Callback,
    ServerStream,
    /// Go only.
    ClientStream,
    BidiStream,
}

/// The calls of one [`Job`].
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub shape: Shape,
    /// How long the server works on each reply.
    pub delay: Duration,
    pub threads: usize,
    /// For each thread.
    pub calls: u32,
}

impl Plan {
    /// A load that is light on CPU, yet keeps calls in flight nearly all the time.
    pub fn load(shape: Shape) -> Self {
        Self {
            shape,
            delay: Duration::from_millis(40),
            threads: 4,
            calls: 100_000,
        }
    }

    pub fn once(shape: Shape, delay: Duration) -> Self {
        Self {
            shape,
            delay,
            threads: 1,
            calls: 1,
        }
    }
}

/// A client process that never retries. Jobs with the same target share its connections.
pub struct Caller {
    program: Program,
    commands: Arc<File>,
    jobs: AtomicUsize,
}

impl Caller {
    pub(crate) fn spawn(mut program: Program) -> Self {
        program.spawn();
        let commands = program.process().child.stdin.take().expect("a pipe");
        Self {
            program,
            commands: Arc::new(OwnedFd::from(commands).into()),
            jobs: AtomicUsize::new(0),
        }
    }

    /// Starts a job, and does not wait. See `Java::consumer` and `go::client` for `target`.
    pub fn start(&self, target: &str, plan: Plan) -> Job {
        let number = self.jobs.fetch_add(1, Ordering::Relaxed);
        let path = self.program.path(&format!("job-{number}"));
        let job = Job {
            journal: Journal::create(&path),
            path,
            commands: self.commands.clone(),
            report: Report::default(),
            done: false,
        };
        let (shape, delay) = (plan.shape, plan.delay.as_millis());
        let (threads, calls) = (plan.threads, plan.calls);
        let arguments = format!("{target}\t{shape:?}\t{delay}\t{threads}\t{calls}");
        job.command("start", &arguments);
        job
    }

    /// Starts [`Plan::load`], and waits for its first answer.
    pub async fn load(&self, target: &str, shape: Shape) -> Job {
        let mut job = self.start(target, Plan::load(shape));
        job.next_answer(|_| true).await;
        job
    }

    /// Makes one quick call. The error is the client's own text.
    pub async fn call(&self, target: &str, shape: Shape) -> Result<Answer, String> {
        let job = self.start(target, Plan::once(shape, Duration::ZERO));
        let mut report = job.finish().await;
        report.answers.pop().ok_or_else(|| report.failures.concat())
    }

    /// The local ports of its open connections to `address`. A reconnect changes them.
    pub fn links(&mut self, address: SocketAddr) -> BTreeSet<u16> {
        let mut ports = BTreeSet::new();
        for pid in self.program.process().family() {
            let process = procfs::process::Process::new(pid as i32).expect("find the client");
            let descriptors = process.fd().expect("list descriptors").flatten();
            let owned: Vec<_> = descriptors.map(|descriptor| descriptor.target).collect();
            for socket in [process.tcp(), process.tcp6()]
                .into_iter()
                .flatten()
                .flatten()
            {
                let peer = socket.remote_address;
                if socket.state == TcpState::Established
                    && (peer.ip().to_canonical(), peer.port()) == (address.ip(), address.port())
                    && owned.contains(&FDTarget::Socket(socket.inode))
                {
                    ports.insert(socket.local_address.port());
                }
            }
        }
        ports
    }
}

/// Calls under way in a [`Caller`], which must outlive it.
pub struct Job {
    path: PathBuf,
    journal: Journal,
    commands: Arc<File>,
    report: Report,
    done: bool,
}

impl Job {
    /// What has happened so far.
    pub fn report(&mut self) -> &Report {
        self.journal.read(|word, rest| match word {
            "answered" => self.report.answers.push(Answer::parse(rest)),
            "failed" => self.report.failures.push(rest.into()),
            "done" => self.done = true,
            _ => panic!("a client noted {word} {rest}"),
        });
        &self.report
    }

    /// Waits for a new answer that is `wanted`. Panics if a call has failed, ever.
    pub async fn next_answer(&mut self, wanted: impl Fn(&Answer) -> bool) {
        let seen = self.report().answers.len();
        eventually("a call to be answered", async || {
            self.report().assert_no_failure();
            self.report.answers[seen..].iter().any(&wanted)
        })
        .await;
    }

    /// Waits for a new answer from the server on `address`.
    pub async fn served_by(&mut self, address: SocketAddr) {
        self.next_answer(|answer| answer.provider == address.port())
            .await;
    }

    /// Lets the running calls end, and makes no more.
    pub async fn stop(self) -> Report {
        self.command("stop", "");
        self.finish().await
    }

    /// Waits for all the planned calls to end.
    pub async fn finish(mut self) -> Report {
        eventually("the client's calls to end", async || {
            self.report();
            self.done
        })
        .await;
        self.report
    }

    fn command(&self, name: &str, arguments: &str) {
        let line = format!("{name}\t{}\t{arguments}\n", self.path.display());
        let written = (&*self.commands).write_all(line.as_bytes());
        written.expect("the client is running");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub id: u64,
    /// The port of the server that ran the call.
    pub provider: u16,
    /// The port that the client sent it to.
    pub via: u16,
    /// The id of the serialization that a Java provider received it in, or 0.
    pub serialization: u8,
}

impl Answer {
    fn parse(text: &str) -> Self {
        let mut fields = text.split(' ');
        let mut next = || fields.next().expect("four fields");
        Self {
            id: next().parse().expect("an id"),
            provider: next().parse().expect("a port"),
            via: next().parse().expect("a port"),
            serialization: next().parse().expect("a serialization"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    /// In the order of their arrival.
    pub answers: Vec<Answer>,
    /// The id and the error of each failed call.
    pub failures: Vec<String>,
}

impl Report {
    /// Asserts that there were calls, that none failed, and that each ran once on these servers.
    #[track_caller]
    pub fn assert_clean<'a>(&self, servers: impl IntoIterator<Item = &'a mut Server>) {
        let ran = servers.into_iter().flat_map(|server| server.ran());
        self.assert_each_ran_once(ran.copied());
    }

    /// As [`Self::assert_clean`], given the ids that the servers ran.
    #[track_caller]
    pub fn assert_each_ran_once(&self, ran: impl IntoIterator<Item = u64>) {
        self.assert_no_failure();
        assert!(!self.answers.is_empty(), "no call was made");
        let mut runs = HashMap::new();
        for id in ran {
            *runs.entry(id).or_insert(0) += 1;
        }
        for answer in &self.answers {
            assert_eq!(runs.get(&answer.id), Some(&1), "runs of {answer:?}");
        }
    }

    #[track_caller]
    pub fn assert_no_failure(&self) {
        if let [first, ..] = &self.failures[..] {
            let (failed, answered) = (self.failures.len(), self.answers.len());
            panic!("{failed} calls failed, {answered} were answered; the first: {first:.1500}");
        }
    }
}
