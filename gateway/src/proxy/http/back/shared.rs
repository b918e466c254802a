//! HTTP/2 links to a backend, each shared by many calls and driven by a task of its own.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    io::{self, ErrorKind},
    rc::Rc,
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::FutureExt;
use h2::client::{Builder, Connection, ResponseFuture, SendRequest};
use http::Request;
use tokio::{sync::Mutex, task::spawn_local, time::timeout};

use super::Far;
use crate::{
    drain::{Hold, Lease},
    proxy::{
        alarm::Alarm,
        client::Client,
        http::{
            body::{Chunk, Outflow, SEND_BUFFER},
            caller::remember,
            wire::Wire,
        },
        upstream::Upstream,
    },
};

const STREAM_WINDOW: u32 = 128 << 10;
const MOST_STREAMS: usize = 1000;
/// It covers every stream's window, so no number of stalled readers can starve the rest.
const LINK_WINDOW: u32 = 2 * MOST_STREAMS as u32 * STREAM_WINDOW;
/// For a newer process to send its settings.
const RELAY_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Shared {
    links: RefCell<Vec<Rc<Link>>>,
    /// Held while connecting, so that a burst of calls opens one link. It keeps the latest failure.
    connecting: Mutex<Option<(Instant, io::Error)>>,
}

impl Shared {
    /// A stream on a link that is below its limit. h2 would park one beyond it, out of a drain's sight.
    pub(super) fn seat(&self) -> Option<Seat> {
        let links = self.links.borrow();
        let has_room =
            |link: &&Rc<Link>| link.streams.get() < link.limit.get() && !link.is_retired.get();
        links.iter().find(has_room).map(Seat::take)
    }

    pub(super) async fn connect(&self, far: &Far, client: &Client) -> io::Result<Seat> {
        let asked = Instant::now();
        let mut failed = self.connecting.lock().await;
        if let Some(seat) = self.seat() {
            return Ok(seat);
        }
        if let Some((_, error)) = failed.as_ref().filter(|(at, _)| *at > asked) {
            return Err(copy(error));
        }
        let opened = Driver::open(far, client).await;
        let driver = opened.inspect_err(|error| *failed = Some((Instant::now(), copy(error))))?;
        let mut links = self.links.borrow_mut();
        links.retain(|link| !link.is_retired.get());
        let seat = Seat::take(links.push_mut(driver.link.clone()));
        spawn_local(driver.run());
        Ok(seat)
    }

    pub(super) fn retire(&self) {
        self.links.borrow().iter().for_each(|link| link.retire());
    }
}

fn copy(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}

struct Link {
    /// `None` once the link has closed.
    sender: RefCell<Option<SendRequest<Chunk>>>,
    streams: Cell<usize>,
    limit: Cell<usize>,
    /// It takes no new streams.
    is_retired: Cell<bool>,
    has_answered: Cell<bool>,
    /// The wire's count of writes, as of the driver's last poll.
    writes: Cell<u64>,
    /// The leases of streams whose reset has yet to be written.
    cancelled: RefCell<Vec<Lease>>,
    driver: RefCell<Option<Waker>>,
}

impl Link {
    fn retire(&self) {
        self.is_retired.set(true);
        self.wake();
    }

    fn wake(&self) {
        self.driver.borrow().iter().for_each(Waker::wake_by_ref);
    }
}

/// One stream's place on a link.
pub(in crate::proxy::http) struct Seat {
    link: Rc<Link>,
    writes_before: u64,
    is_reused: bool,
}

impl Seat {
    fn take(link: &Rc<Link>) -> Self {
        link.streams.update(|streams| streams + 1);
        Self {
            link: link.clone(),
            writes_before: link.writes.get(),
            is_reused: link.has_answered.get(),
        }
    }

    /// A failure, such as a GOAWAY or the end of the stream ids, retires the link.
    pub(super) fn open(
        &self,
        request: Request<()>,
        is_whole: bool,
    ) -> Result<(ResponseFuture, Outflow), h2::Error> {
        let mut sender = self.link.sender.borrow_mut();
        let sender = sender.as_mut().ok_or(h2::Reason::REFUSED_STREAM)?;
        // A sender whose stream took the link's last place would refuse the next. Its clone does not.
        if sender
            .poll_ready(&mut Context::from_waker(Waker::noop()))
            .is_pending()
        {
            *sender = sender.clone();
        }
        let (response, stream) = sender
            .send_request(request, is_whole)
            .inspect_err(|_| self.link.retire())?;
        Ok((response, Outflow::new(stream)))
    }

    pub(super) fn note_answer(&self) {
        self.link.has_answered.set(true);
    }

    pub(super) fn is_reused(&self) -> bool {
        self.is_reused
    }

    /// Whether the link has closed without writing anything since the seat was taken.
    pub(super) fn is_unwritten(&self) -> bool {
        self.link.sender.borrow().is_none() && self.link.writes.get() == self.writes_before
    }

    /// Ends the lease once the reset that was just queued has been written.
    pub(super) fn release_after_flush(&self, lease: Lease) {
        if self.link.sender.borrow().is_some() {
            self.link.cancelled.borrow_mut().push(lease);
            self.link.wake();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.link.streams.update(|streams| streams - 1);
        if self.link.streams.get() == 0 {
            self.link.wake();
        }
    }
}

struct Driver {
    connection: Connection<Wire, Chunk>,
    wire: Wire,
    link: Rc<Link>,
    /// A link to a newer process has neither.
    backend: Option<(Rc<Upstream>, Hold)>,
    idle_since: Option<Instant>,
    alarm: Alarm,
}

enum End {
    Empty,
    /// In order, by the backend.
    Closed,
    Broken,
}

impl Driver {
    /// Returns once the peer's settings have come, so that its stream limit is known.
    async fn open(far: &Far, client: &Client) -> io::Result<Self> {
        let (stream, hold) = far.dial(client, b"h2").await?;
        let wire = Wire::new(stream, Bytes::new());
        let (sender, mut connection) = Builder::new()
            .enable_push(false)
            .initial_max_send_streams(0)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(LINK_WINDOW)
            .max_header_list_size(u32::try_from(far.header_limit()).unwrap_or(u32::MAX))
            .max_send_buffer_size(SEND_BUFFER)
            // A count over the link's whole life would end a healthy link with its calls.
            .max_local_error_reset_streams(None)
            .handshake(wire.clone())
            .await
            .map_err(io::Error::other)?;
        let settings = poll_fn(|cx| {
            if connection.poll_unpin(cx).is_ready()
                || matches!(wire.poll_deliver(cx), Poll::Ready(Err(_)))
            {
                return Poll::Ready(Err(io::Error::other("it did not answer in HTTP/2")));
            }
            match connection.max_concurrent_send_streams() {
                0 => Poll::Pending,
                limit => Poll::Ready(Ok(limit.min(MOST_STREAMS))),
            }
        });
        let patience = far
            .pool()
            .map_or(RELAY_TIMEOUT, |pool| pool.config.connect_timeout);
        let late = |_| io::Error::new(ErrorKind::TimedOut, "it allowed no HTTP/2 stream in time");
        let link = Link {
            limit: Cell::new(timeout(patience, settings).await.map_err(late)??),
            sender: RefCell::new(Some(sender)),
            streams: Cell::new(0),
            is_retired: Cell::new(false),
            has_answered: Cell::new(false),
            writes: Cell::new(wire.writes()),
            cancelled: RefCell::default(),
            driver: RefCell::default(),
        };
        Ok(Self {
            connection,
            wire,
            link: Rc::new(link),
            backend: far.upstream().cloned().zip(hold),
            idle_since: None,
            alarm: Alarm::default(),
        })
    }

    async fn run(mut self) {
        let end = poll_fn(|cx| self.poll(cx)).await;
        let Self {
            mut connection,
            wire,
            link,
            backend,
            ..
        } = self;
        link.is_retired.set(true);
        link.sender.take();
        if matches!(end, End::Empty) {
            // With no sender left, h2 says GOAWAY. The link does not wait for that to be taken.
            _ = connection.poll_unpin(&mut Context::from_waker(Waker::noop()));
        }
        _ = wire.poll_deliver(&mut Context::from_waker(Waker::noop()));
        link.writes.set(wire.writes());
        drop(connection);
        match (wire.reclaim(), end) {
            (Some((stream, _)), End::Empty) => {
                // A drain tallies this one as an idle link that it closed.
                let _tallied = backend
                    .as_ref()
                    .filter(|(_, hold)| !hold.gate().is_cut())
                    .map(|(_, hold)| hold.gate().link());
                stream.close_now();
            }
            (Some((stream, _)), End::Closed) => stream.close_now(),
            (Some((stream, _)), End::Broken) => stream.reset(),
            (None, _) => {}
        }
        link.cancelled.take();
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<End> {
        let link = &self.link;
        if let Poll::Ready(closed) = self.connection.poll_unpin(cx) {
            return Poll::Ready(if closed.is_ok() {
                End::Closed
            } else {
                End::Broken
            });
        }
        let is_flushed = match self.wire.poll_deliver(cx) {
            Poll::Ready(Err(_)) => return Poll::Ready(End::Broken),
            delivered => delivered.is_ready(),
        };
        link.writes.set(self.wire.writes());
        link.limit.set(
            self.connection
                .max_concurrent_send_streams()
                .min(MOST_STREAMS),
        );
        remember(&mut link.driver.borrow_mut(), cx);
        if is_flushed {
            link.cancelled.borrow_mut().clear();
        }
        let closure = self.backend.as_ref().and_then(|(_, hold)| hold.watch(cx));
        if link.streams.get() > 0 {
            self.idle_since = None;
            return Poll::Pending;
        }
        let is_unwanted = link.is_retired.get()
            || self.backend.as_ref().is_some_and(|(upstream, _)| {
                let due = *self.idle_since.get_or_insert_with(Instant::now)
                    + upstream.pool().config.idle_timeout;
                upstream.is_closing() || self.alarm.poll(cx, due).is_ready()
            });
        match is_unwanted {
            true if is_flushed => Poll::Ready(End::Empty),
            // A backend that does not read is waited for only by a drain that has time left.
            true if closure.is_none_or(|closure| closure.cut) => Poll::Ready(End::Broken),
            _ => Poll::Pending,
        }
    }
}
