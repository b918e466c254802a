//! Listening sockets, and the spreading of new connections over the workers.

use std::{
    io::{self, ErrorKind},
    net::{Shutdown, SocketAddr, TcpStream},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::retry_on_intr,
};
use socket2::{Domain, Socket, Type};
use tokio::{io::Interest, task::spawn_local, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{client, listener::Listener, stream, workers::Letter};
use crate::{
    control::{ListenerEntry, Snapshot},
    drain::canonical,
    sys,
};

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 65_535;
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// A listening socket, whose connections inherit its options.
pub fn bind(address: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
    socket.set_reuse_address(true)?;
    stream::tune(&socket)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

/// Accepts for one listener while it is open.
#[derive(Default)]
pub(super) struct Door {
    socket: Option<Arc<Socket>>,
    accepting: Option<AbortOnDropHandle<()>>,
}

impl Door {
    pub(super) fn update(
        &mut self,
        listener: &Rc<Listener>,
        entry: &ListenerEntry,
        snapshot: &Snapshot,
    ) {
        let socket = &entry.setup.socket;
        if snapshot.standby {
            // The socket is the successor's now.
            self.accepting = None;
            return;
        }
        let replaced = self.socket.replace(socket.clone());
        let is_new = replaced
            .as_ref()
            .is_none_or(|old| !Arc::ptr_eq(old, socket));
        if let Some(old) = replaced.filter(|_| is_new) {
            self.close(listener, &old, snapshot);
        }
        if entry.view.closure.is_some() {
            if is_new || listener.gate.is_open() {
                self.close(listener, socket, snapshot);
            }
        } else if snapshot.booted && self.accepting.is_none() {
            // Here, so that it listens before a resume is answered. The task reports a failure.
            _ = socket.listen(BACKLOG);
            self.accepting = Some(AbortOnDropHandle::new(spawn_local(keep_accepting(
                listener.clone(),
                socket.clone(),
            ))));
        }
    }

    /// Serves the connections that are already queued, and refuses later ones.
    fn close(&mut self, listener: &Rc<Listener>, socket: &Arc<Socket>, snapshot: &Snapshot) {
        self.accepting = None;
        let uses_it = |entry: &ListenerEntry| {
            entry.view.closure.is_none() && Arc::ptr_eq(&entry.setup.socket, socket)
        };
        if snapshot.listeners.values().any(uses_it) {
            // A reload has given the address to another listener.
            return;
        }
        std::iter::from_fn(|| accept(socket).ok())
            .take(BACKLOG as usize)
            .for_each(|(socket, peer)| admit(listener, socket, peer));
        // On Linux this stops the listening but keeps the socket, for a later resume.
        _ = socket.shutdown(Shutdown::Read);
        let (hold, workers) = (listener.gate.hold_open(), listener.worker.workers.clone());
        spawn_local(async move {
            workers.flush_mail().await;
            drop(hold);
        });
    }
}

async fn keep_accepting(listener: Rc<Listener>, socket: Arc<Socket>) {
    let mut last_error = None;
    loop {
        let accept_all = async {
            socket.listen(BACKLOG)?;
            let door = sys::watch_readable(socket.try_clone()?.into())?;
            loop {
                match door.async_io(Interest::READABLE, |_| accept(&socket)).await {
                    Ok((socket, peer)) => admit(&listener, socket, peer),
                    Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
                    Err(error) => return Err(error),
                }
            }
        };
        let Err(error): io::Result<std::convert::Infallible> = accept_all.await;
        if last_error.replace(error.kind()) != Some(error.kind()) {
            tracing::error!(listener = %listener.name, %error, "cannot accept connections; retrying");
        }
        sleep(PAUSE_AFTER_ERROR).await;
    }
}

/// Looks first, since the kernel builds a whole socket before it finds the queue empty.
fn accept(door: &Socket) -> io::Result<(TcpStream, SocketAddr)> {
    let mut queue = [PollFd::new(door, PollFlags::IN)];
    if retry_on_intr(|| poll(&mut queue, Some(&Timespec::default())))? == 0 {
        return Err(ErrorKind::WouldBlock.into());
    }
    let (socket, peer) = door.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC)?;
    let peer = peer.as_socket().ok_or(ErrorKind::ConnectionAborted)?;
    Ok((socket.into(), peer))
}

fn admit(listener: &Rc<Listener>, socket: TcpStream, peer: SocketAddr) {
    let (worker, peer) = (&listener.worker, canonical(peer));
    if worker.workers.links() >= worker.config().limits.connections
        || worker.afford(&socket).is_err()
    {
        listener.traffic.borrow_mut().rejected += 1;
        return stream::reset_on_close(&socket);
    }
    let seat = worker.workers.seat();
    if seat.worker == worker.index {
        client::welcome(listener, socket, peer, seat);
    } else {
        worker.workers.send(
            seat.worker,
            Letter::Accepted {
                listener: listener.name.clone(),
                socket,
                peer,
                seat,
            },
        );
    }
}
