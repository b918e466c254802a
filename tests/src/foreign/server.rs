//! A Java provider or a Go server.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::journal::Journal;
use super::program::Program;
use crate::{PATIENCE, Process};

/// It keeps its record of calls across restarts. Dropping it kills it.
pub struct Server {
    pub address: SocketAddr,
    program: Program,
    journal: Journal,
    ready: bool,
    ran: Vec<u64>,
    cancelled: Vec<u64>,
}

impl Server {
    /// Starts `program` with its journal's path and then `args`, and does not wait.
    pub(crate) fn spawn(address: SocketAddr, mut program: Program, args: &[String]) -> Self {
        let path = program.path("journal");
        program.arg(&path).args(args);
        let mut server = Self {
            address,
            program,
            journal: Journal::create(&path),
            ready: false,
            ran: Vec::new(),
            cancelled: Vec::new(),
        };
        server.respawn();
        server
    }

    /// Waits until it has exported its services. Several JVMs may be starting on few cores, so
    /// this is more patient than other waits.
    pub async fn ready(&mut self) {
        let deadline = Instant::now() + 4 * PATIENCE;
        while !self.catch_up().ready {
            let status = self.process().exit_status();
            assert!(status.is_none(), "the server ended at start: {status:?}");
            assert!(Instant::now() < deadline, "the server never became ready");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    /// `kill -9`. Its sockets are closed when this returns.
    pub fn kill(&mut self) {
        self.program.kill();
    }

    /// Starts it again, killing it first if it runs, and does not wait.
    pub fn respawn(&mut self) {
        self.kill();
        self.catch_up().ready = false;
        self.program.spawn();
    }

    /// [`Self::respawn`], then [`Self::ready`].
    pub async fn restart(&mut self) {
        self.respawn();
        self.ready().await;
    }

    /// For signals and the exit status. Under a wrapper, this is the wrapper.
    pub fn process(&mut self) -> &mut Process {
        self.program.process()
    }

    /// The ids of the calls that it has begun, in all its lives.
    pub fn ran(&mut self) -> &[u64] {
        &self.catch_up().ran
    }

    /// The ids of the calls that were cancelled while it worked on them. Only Go reports these.
    pub fn cancelled(&mut self) -> &[u64] {
        &self.catch_up().cancelled
    }

    pub fn log(&self) -> String {
        self.program.log()
    }

    fn catch_up(&mut self) -> &mut Self {
        self.journal.read(|word, id| match word {
            "ready" => self.ready = true,
            "ran" => self.ran.push(id.parse().expect("an id")),
            "cancelled" => self.cancelled.push(id.parse().expect("an id")),
            _ => panic!("a server noted {word} {id}"),
        });
        self
    }
}
