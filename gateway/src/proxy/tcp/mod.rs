//! The TCP proxy: opaque bytes, with each half closing on its own.

mod flow;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod link;
mod relay;
mod websocket;

use std::{io, net::SocketAddr, rc::Rc, time::Instant};

use bytes::Bytes;
use tokio::task::spawn_local;

pub(super) use self::link::Moved;
use self::{flow::Flow, link::Link, relay::Relay};
use super::{
    client::Client,
    dial::Greeting,
    pool::{Pool, Refusal},
    stream::Stream,
    worker::{Tables, Worker},
    workers::Seat,
};
use crate::{
    drain::{Lease, Work},
    pool::{Attempts, Fate},
};

pub(super) async fn serve(client: Client, stream: Stream, unread: Bytes) {
    let work = work_of(&client);
    let pool = client.listener.plan().pool.clone();
    let connected = tokio::select! {
        biased;
        connected = Box::pin(connect(&client, pool.as_deref(), &work)) => connected,
        () = client.link.cut() => Err(None),
    };
    match (connected, pool) {
        (Ok((backend, address, lease)), Some(pool)) => {
            let relay = Relay::new(stream, backend, unread);
            Link::new(client, relay, lease, address, Some(pool))
                .run()
                .await;
        }
        (Err(Some(Refusal::Superseded)), _) => _ = Box::pin(client.move_idle(stream, unread)).await,
        _ => {
            client.listener.traffic.borrow_mut().errors += 1;
            stream.reset();
        }
    }
}

/// The backend's side of an HTTP link that has switched protocols.
pub(super) struct Tunnel {
    pub(super) backend: Stream,
    pub(super) unread: Bytes,
    /// `None` if it leads to a newer process, which holds the lease.
    pub(super) lease: Option<(Lease, SocketAddr)>,
    pub(super) pool: Rc<Pool>,
    pub(super) is_websocket: bool,
}

pub(super) fn tunnel(client: Client, stream: Stream, unread: Bytes, tunnel: Tunnel) {
    let mut relay = Relay::new(stream, tunnel.backend, unread);
    relay.downward = Flow::starting_with(tunnel.unread);
    let Some((lease, address)) = tunnel.lease else {
        return drop(spawn_local(async move { relay.run(client.worker()).await }));
    };
    if tunnel.is_websocket {
        relay.upward.follow_frames();
        relay.downward.follow_frames();
    }
    spawn_local(Link::new(client, relay, lease, address, Some(tunnel.pool)).run());
}

/// Continues a link that an older process began.
pub(super) fn adopt(
    client: Client,
    stream: Stream,
    backend: Stream,
    moved: Moved,
    tables: &Tables,
) -> io::Result<()> {
    let gate = tables
        .backends
        .get(&moved.backend)
        .ok_or_else(|| io::Error::other("its backend is unknown"))?;
    let mut work = work_of(&client);
    if moved.upward.frames.is_some() {
        work.kind = "WebSocket";
    }
    let lease = gate.adopt(work);
    let relay = Relay {
        client: stream,
        backend,
        upward: moved.upward,
        downward: moved.downward,
    };
    let pool = moved.pool.and_then(|name| tables.pools.get(&name)).cloned();
    let mut link = Link::new(client, relay, lease, moved.backend, pool);
    link.client_spoke_last = moved.client_spoke_last;
    link.last_byte = link
        .last_byte
        .checked_sub(moved.silent_for)
        .unwrap_or(link.last_byte);
    spawn_local(link.run());
    Ok(())
}

/// Joins two streams until both halves have ended, passing on a reset.
pub(super) async fn pump(one: Stream, other: Stream, worker: Rc<Worker>, _seat: Seat) {
    Relay::new(one, other, Bytes::new()).run(&worker).await;
}

fn work_of(client: &Client) -> Work {
    Work {
        kind: "TCP link",
        detail: None,
        peer: client.origin.peer,
        since: Instant::now(),
    }
}

/// The error is `None` when the attempts or the drain's time have run out.
async fn connect(
    client: &Client,
    pool: Option<&Pool>,
    work: &Work,
) -> Result<(Stream, SocketAddr, Lease), Option<Refusal>> {
    let pool = pool.ok_or(None)?;
    let mut attempts = Attempts::default();
    loop {
        let (upstream, lease) = pool.acquire(None, &mut attempts, work).await?;
        tokio::select! {
            biased;
            connected = upstream.connect(Greeting { origin: Some(client.origin), alpn: None }) => {
                if let Ok(stream) = connected {
                    return Ok((stream, upstream.address, lease));
                }
            }
            () = lease.cut() => {}
        }
        if !attempts.may_resend(upstream.address, Fate::Unreachable) {
            return Err(None);
        }
        client.listener.traffic.borrow_mut().resends += 1;
    }
}
