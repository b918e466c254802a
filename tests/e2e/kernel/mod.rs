//! The kernel plane, in the real kernel. These tests need root.

mod life_cycle;
mod steering;
mod tracking;

use std::{
    fmt::Display,
    fs,
    net::SocketAddr,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use ebbgate::demo::Protocol;
use ebbgate_tests::{Gateway, Process, config, free_address, soon};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{ChildStdin, ChildStdout},
};

const SOCKETS: &str = env!("CARGO_BIN_EXE_sockets");
const REFUSED: &str = "ConnectionRefused";

/// A TCP gateway with the kernel plane on, in front of `backends`.
fn prepare(backends: &[SocketAddr], settings: &str) -> Gateway {
    Gateway::prepare(&configure(free_address(), backends, settings))
}

fn configure(listen: SocketAddr, backends: &[SocketAddr], settings: &str) -> String {
    config(
        Protocol::Tcp,
        listen,
        backends,
        &format!("kernel.mode = 'require'\n{settings}"),
    )
}

async fn start(backends: &[SocketAddr], settings: &str) -> Gateway {
    let mut gateway = prepare(backends, settings);
    gateway.launch().await;
    gateway
}

/// The setting that watches `cgroup`.
fn watching(cgroup: &Cgroup) -> String {
    format!("kernel.cgroups = [{:?}]\n", cgroup.0)
}

fn mapped(address: SocketAddr) -> String {
    format!("[::ffff:{}]:{}", address.ip(), address.port())
}

/// A process that opens sockets on command: see `src/bin/sockets.rs`.
struct Sockets {
    process: Process,
    commands: ChildStdin,
    answers: Lines<BufReader<ChildStdout>>,
}

/// A connection that a [`Sockets`] keeps open.
struct Held {
    /// The port of the server that answered.
    port: u16,
    local: SocketAddr,
    peer: SocketAddr,
}

impl Sockets {
    fn unwatched() -> Self {
        Self::spawn(Command::new(SOCKETS))
    }

    fn under_exec(gateway: &Gateway) -> Self {
        Self::spawn(gateway.command(&["exec", "--", SOCKETS]))
    }

    fn within(cgroup: &Cgroup) -> Self {
        let sockets = Self::unwatched();
        fs::write(
            cgroup.0.join("cgroup.procs"),
            sockets.process.pid().to_string(),
        )
        .unwrap();
        sockets
    }

    fn spawn(mut command: Command) -> Self {
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let commands = ChildStdin::from_std(process.child.stdin.take().unwrap()).unwrap();
        let answers = ChildStdout::from_std(process.child.stdout.take().unwrap()).unwrap();
        Self {
            process,
            commands,
            answers: BufReader::new(answers).lines(),
        }
    }

    async fn ask(&mut self, command: impl Display) -> String {
        self.commands
            .write_all(format!("{command}\n").as_bytes())
            .await
            .unwrap();
        let answer = soon("the sockets process to answer", self.answers.next_line()).await;
        answer.unwrap().expect("the sockets process ended")
    }

    async fn listen(&mut self, address: impl Display) {
        assert_eq!(self.ask(format!("listen {address}")).await, "ok");
    }

    /// Starts `N` servers.
    async fn servers<const N: usize>(&mut self) -> [SocketAddr; N] {
        let addresses = [(); N].map(|()| free_address());
        for address in addresses {
            self.listen(address).await;
        }
        addresses
    }

    /// Makes a call on a new connection, and returns the port of the server that answered.
    async fn call(&mut self, address: impl Display) -> u16 {
        let answer = self.ask(format!("call {address}")).await;
        answer
            .parse()
            .unwrap_or_else(|_| panic!("a call to {address} failed: {answer}"))
    }

    async fn hold(&mut self, address: impl Display) -> Held {
        let answer = self.ask(format!("hold {address}")).await;
        let [port, local, peer] = answer.split(' ').collect::<Vec<_>>()[..] else {
            panic!("a call to {address} failed: {answer}");
        };
        Held {
            port: port.parse().unwrap(),
            local: local.parse().unwrap(),
            peer: peer.parse().unwrap(),
        }
    }

    async fn close(&mut self) {
        self.ask("close").await;
    }

    /// How many clients have ever reached the server at `address`.
    async fn arrived(&mut self, address: SocketAddr) -> u64 {
        self.ask(format!("arrived {}", address.port()))
            .await
            .parse()
            .unwrap()
    }
}

/// A cgroup of the test's own. Declare it before the processes that are to live in it.
struct Cgroup(PathBuf);

impl Cgroup {
    fn new() -> Self {
        let here = ebbgate::kernel::Hierarchy::find().unwrap().current;
        let cgroup = Self(here.join(format!("ebbgate-test-{:x}", fastrand::u64(..))));
        fs::create_dir(&cgroup.0).unwrap();
        cgroup
    }

    /// A [`Gateway::wrapper`] that starts it in this cgroup.
    fn wrapper(&self) -> Vec<String> {
        let enter = format!(r#"echo 0 > {}/cgroup.procs && exec "$@""#, self.0.display());
        ["sh", "-c", &enter, "sh"].map(String::from).into()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        fn remove(cgroup: &Path) {
            children(cgroup).iter().for_each(|child| remove(child));
            let _ = fs::remove_dir(cgroup);
        }
        remove(&self.0);
    }
}

fn children(cgroup: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    entries
        .map(|entry| entry.path())
        .filter(|path| path.is_dir())
        .collect()
}
