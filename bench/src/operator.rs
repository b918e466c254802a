//! Draining a backend, and learning that it has drained, in each proxy's own way.
//!
//! ebbgate answers when the drain is over. The peers are polled without pause, their best case.

use std::fs;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use ebbgate_tests::{Signal, TOKEN};
use http::{Method, Request, header};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UnixStream};

use crate::proxy::{Peer, Proxy, envoy, nginx};

/// Fifty times the length of a call. A drain that is not over by then never will be.
pub(crate) const DEADLINE: Duration = Duration::from_secs(1);

/// Drains and resumes the first of a proxy's backends.
pub(crate) struct Operator<'a> {
    proxy: &'a mut Proxy,
    backends: &'a [SocketAddr],
    channel: Channel,
}

enum Channel {
    Ebbgate(Admin),
    Haproxy(BufReader<UnixStream>),
    Nginx,
    Envoy(Admin),
}

impl<'a> Operator<'a> {
    pub(crate) async fn new(proxy: &'a mut Proxy, backends: &'a [SocketAddr]) -> Result<Self> {
        let channel = match proxy.peer {
            Peer::Ebbgate => Channel::Ebbgate(Admin::connect(proxy.admin).await?),
            Peer::Haproxy => {
                let mut cli = BufReader::new(UnixStream::connect(proxy.path("admin.sock")).await?);
                command(&mut cli, "prompt").await?;
                Channel::Haproxy(cli)
            }
            Peer::Nginx => Channel::Nginx,
            Peer::Direct => bail!("there is no proxy to drain with"),
            Peer::Envoy => Channel::Envoy(Admin::connect(proxy.admin).await?),
        };
        Ok(Self {
            proxy,
            backends,
            channel,
        })
    }

    /// Returns when the operator knew that the backend had no work, or `None` if the deadline
    /// came first and its work had to be cut.
    pub(crate) async fn drain(&mut self) -> Result<Option<Instant>> {
        let (backend, deadline) = (self.backends[0], Instant::now() + DEADLINE);
        let drained = match &mut self.channel {
            Channel::Ebbgate(admin) => {
                let path = format!("/v1/backends/{backend}/drain?timeout={DEADLINE:?}");
                admin
                    .send(Method::POST, &path)
                    .await?
                    .contains(r#""clean""#)
            }
            Channel::Haproxy(cli) => {
                command(cli, "set server back/s0 state maint").await?;
                let idle = poll(deadline, async || {
                    let stats = command(cli, "show stat back 4 1").await?;
                    let line = stats.lines().find(|line| line.starts_with("back,s0,"));
                    Ok(line.context("no statistics")?.split(',').nth(4) == Some("0"))
                });
                let idle = idle.await?;
                if !idle {
                    command(cli, "shutdown sessions server back/s0").await?;
                }
                idle
            }
            Channel::Nginx => self.reload_nginx(";", " down;", deadline).await?,
            Channel::Envoy(admin) => {
                let endpoints = self.proxy.path(envoy::ENDPOINTS);
                envoy::write_endpoints(&endpoints, self.backends, Some(backend))?;
                let idle = format!("{backend}::rq_active::0\n");
                let open = format!("{backend}::health_flags::healthy");
                poll(deadline, async || {
                    let clusters = admin.send(Method::GET, "/clusters").await?;
                    Ok(clusters.contains(&idle) && !clusters.contains(&open))
                })
                .await?
            }
        };
        Ok(drained.then(Instant::now))
    }

    pub(crate) async fn resume(&mut self) -> Result<()> {
        match &mut self.channel {
            Channel::Ebbgate(admin) => {
                let path = format!("/v1/backends/{}/resume?wait=healthy", self.backends[0]);
                admin.send(Method::POST, &path).await?;
            }
            Channel::Haproxy(cli) => {
                command(cli, "set server back/s0 state ready").await?;
                command(cli, "set server back/s0 health up").await?;
            }
            Channel::Nginx => {
                let deadline = Instant::now() + DEADLINE;
                self.reload_nginx(" down;", ";", deadline).await?;
            }
            Channel::Envoy(_) => {
                let endpoints = self.proxy.path(envoy::ENDPOINTS);
                envoy::write_endpoints(&endpoints, self.backends, None)?;
            }
        }
        Ok(())
    }

    /// Edits the backend's line and reloads. The drain is over when the old worker has exited.
    async fn reload_nginx(&mut self, from: &str, to: &str, deadline: Instant) -> Result<bool> {
        let (path, backend) = (self.proxy.path(nginx::CONFIG), self.backends[0]);
        let config = fs::read_to_string(&path)?;
        fs::write(
            &path,
            config.replace(&format!("{backend}{from}"), &format!("{backend}{to}")),
        )?;
        let process = self.proxy.process();
        let mut workers = process.family();
        workers.retain(|pid| *pid != process.pid());
        process.signal(Signal::HUP);
        let lives = |pid: &u32| PathBuf::from(format!("/proc/{pid}")).exists();
        let exited = poll(deadline, async || Ok(!workers.iter().any(lives))).await?;
        for pid in workers.into_iter().filter(lives) {
            ebbgate_tests::send_signal(pid, Signal::TERM);
        }
        Ok(exited)
    }
}

/// A kept link to an HTTP admin API.
pub(crate) struct Admin(http1::SendRequest<Empty<Bytes>>);

impl Admin {
    pub(crate) async fn connect(address: SocketAddr) -> Result<Self> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// The body of a response that must succeed.
    pub(crate) async fn send(&mut self, method: Method, path: &str) -> Result<String> {
        let request = Request::builder()
            .method(method)
            .uri(path)
            .header(header::HOST, "127.0.0.1")
            .header(header::AUTHORIZATION, format!("Bearer {TOKEN}"))
            .body(Empty::new())?;
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request).await?.into_parts();
        let body = String::from_utf8(body.collect().await?.to_bytes().into())?;
        ensure!(head.status.is_success(), "{path}: {} {body}", head.status);
        Ok(body)
    }
}

/// Runs a command on HAProxy's socket, and reads up to the next prompt.
async fn command(cli: &mut BufReader<UnixStream>, line: &str) -> Result<String> {
    cli.write_all(format!("{line}\n").as_bytes()).await?;
    let mut answer = Vec::new();
    while !answer.ends_with(b"\n>") {
        ensure!(
            cli.read_until(b'>', &mut answer).await? > 0,
            "HAProxy closed its socket"
        );
    }
    Ok(String::from_utf8(answer)?)
}

async fn poll(deadline: Instant, mut done: impl AsyncFnMut() -> Result<bool>) -> Result<bool> {
    while Instant::now() < deadline {
        if done().await? {
            return Ok(true);
        }
        tokio::task::yield_now().await;
    }
    Ok(false)
}
