//! A grpc-go server and client, and h2spec, from `tests/go`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub use crate::foreign::{Answer, Caller, Job, Plan, Report, Server, Shape};
use crate::foreign::{Program, build_once};

/// The directory of the built programs. The first call builds them, if their sources changed.
pub fn build() -> &'static Path {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        build_once("go", |output| {
            let mut go = Command::new("go");
            go.args(["build", "-buildvcs=false", "-o"]);
            go.arg(output).args([".", "tool"]);
            go
        })
    });
    &BUILT
}

/// Starts a clear-text server of `/demo.Sample/{Shape}`, and waits until it listens.
///
/// It answers gRPC health checks for `demo.Sample` and for the empty name. USR1 makes it
/// `NOT_SERVING`, USR2 makes it `SERVING` again, and TERM stops it gracefully, with GOAWAY.
pub async fn server(address: SocketAddr) -> Server {
    let mut server = Server::spawn(address, peer("server"), &[address.to_string()]);
    server.ready().await;
    server
}

/// Spawns a client, which uses TLS if it is given a certificate for `localhost` to trust. A job's
/// target is `ADDRESS`, or `ADDRESS?timeout=MILLISECONDS` for a deadline other than a minute.
pub fn client(trusted: Option<&Path>) -> Caller {
    let mut program = peer("client");
    program.args(trusted);
    Caller::spawn(program)
}

/// The HTTP/2 conformance suite.
pub fn h2spec() -> Command {
    Command::new(build().join("h2spec"))
}

fn peer(role: &str) -> Program {
    let mut program = Program::under(None);
    program.arg(build().join("grpcpeer")).arg(role);
    program
}
