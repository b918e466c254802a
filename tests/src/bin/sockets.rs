//! Opens sockets on command, so that a test can have clients and servers in any cgroup or
//! network namespace. It reads a command a line, and answers each with a line.
//!
//! A client sends one byte, and the server answers with its port. Health probes send nothing.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use socket2::{Domain, SockRef, Socket, Type};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    task::JoinSet,
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut state = State::default();
    let mut lines = BufReader::new(tokio::io::stdin()).lines();
    while let Some(line) = lines.next_line().await? {
        match state.obey(&line.split(' ').collect::<Vec<_>>()).await {
            Ok(answer) => println!("{answer}"),
            Err(error) => println!("{:?}", error.downcast::<io::Error>()?.kind()),
        }
    }
    Ok(())
}

#[derive(Default)]
struct State {
    servers: HashMap<u16, Arc<Server>>,
    held: Vec<Socket>,
    churn: JoinSet<u64>,
    stop: Arc<AtomicBool>,
}

#[derive(Default)]
struct Server {
    /// Clients that have ever sent their byte.
    arrived: AtomicU64,
    open: AtomicU64,
}

impl State {
    async fn obey(&mut self, words: &[&str]) -> Result<String> {
        Ok(match *words {
            ["listen", address] => {
                let listener = TcpListener::bind(address).await?;
                let server = self
                    .servers
                    .entry(listener.local_addr()?.port())
                    .or_default();
                tokio::spawn(serve(listener, server.clone()));
                "ok".into()
            }
            ["arrived", port] => self.servers[&port.parse()?]
                .arrived
                .load(SeqCst)
                .to_string(),
            ["open", port] => self.servers[&port.parse()?].open.load(SeqCst).to_string(),
            // Answers with the server's port, the local address, and what `getpeername` says.
            ["hold", address] => {
                let (stream, port) = call(address.parse()?).await?;
                let answer = format!("{port} {} {}", stream.local_addr()?, stream.peer_addr()?);
                self.held.push(stream.into_std()?.into());
                answer
            }
            ["call", address] => call(address.parse()?).await?.1.to_string(),
            // A connect that fails before its SYN: an IPv6-only socket dials an IPv4 address.
            ["misdial", address] => {
                let socket = Socket::new(Domain::IPV6, Type::STREAM, None)?;
                socket.set_only_v6(true)?;
                socket.connect(&address.parse::<SocketAddr>()?.into())?;
                "ok".into()
            }
            ["close"] => {
                self.held.clear();
                "ok".into()
            }
            ["churn", clients, ref addresses @ ..] => {
                let addresses = addresses
                    .iter()
                    .map(|it| it.parse())
                    .collect::<Result<Vec<_>, _>>()?;
                for _ in 0..clients.parse()? {
                    self.churn
                        .spawn(churn(addresses.clone(), self.stop.clone()));
                }
                "ok".into()
            }
            // Answers with the number of calls that failed.
            ["rest"] => {
                self.stop.store(true, SeqCst);
                let failures = std::mem::take(&mut self.churn).join_all().await;
                self.stop.store(false, SeqCst);
                failures.iter().sum::<u64>().to_string()
            }
            _ => bail!("unknown command {words:?}"),
        })
    }
}

async fn serve(listener: TcpListener, server: Arc<Server>) -> io::Result<()> {
    let port = listener.local_addr()?.port();
    loop {
        let (mut stream, _) = listener.accept().await?;
        let server = server.clone();
        tokio::spawn(async move {
            if stream.read_u8().await.is_ok() {
                server.arrived.fetch_add(1, SeqCst);
                server.open.fetch_add(1, SeqCst);
                let _ = stream.write_u16(port).await;
                let _ = stream.read_u8().await;
                server.open.fetch_sub(1, SeqCst);
            }
        });
    }
}

async fn call(address: SocketAddr) -> io::Result<(TcpStream, u16)> {
    let mut stream = TcpStream::connect(address).await?;
    stream.write_u8(0).await?;
    let port = stream.read_u16().await?;
    Ok((stream, port))
}

/// Connects and closes until told to stop, and returns how many calls failed.
async fn churn(addresses: Vec<SocketAddr>, stop: Arc<AtomicBool>) -> u64 {
    let mut failures = 0;
    while !stop.load(SeqCst) {
        match call(addresses[fastrand::usize(..addresses.len())]).await {
            // Most end with a reset, which also spares the machine's ports from TIME_WAIT.
            Ok((stream, _)) if fastrand::u8(..8) > 0 => {
                let _ = SockRef::from(&stream).set_linger(Some(Duration::ZERO));
            }
            Ok(_) => {}
            Err(_) => failures += 1,
        }
        tokio::time::sleep(Duration::from_millis(fastrand::u64(..40))).await;
    }
    failures
}
