//! Both directions between two streams.

use std::{
    future::poll_fn,
    io,
    task::{Context, Poll},
};

use bytes::Bytes;

use super::{flow::Flow, websocket::Toward};
use crate::proxy::{stream::Stream, worker::Worker};

pub(super) struct Relay {
    pub(super) client: Stream,
    pub(super) backend: Stream,
    pub(super) upward: Flow,
    pub(super) downward: Flow,
}

impl Relay {
    pub(super) fn new(client: Stream, backend: Stream, unread: Bytes) -> Self {
        Self {
            client,
            backend,
            upward: Flow::starting_with(unread),
            downward: Flow::default(),
        }
    }

    pub(super) async fn run(mut self, worker: &Worker) {
        if poll_fn(|cx| self.poll(cx, worker)).await.is_err() {
            self.reset();
        }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>, worker: &Worker) -> Poll<io::Result<()>> {
        // Downward first: a reply that came just before a reset should still reach the client.
        let downward = self.downward.poll(
            cx,
            &mut self.backend,
            &mut self.client,
            Toward::Client,
            worker,
        )?;
        let upward = self.upward.poll(
            cx,
            &mut self.client,
            &mut self.backend,
            Toward::Backend,
            worker,
        )?;
        if downward.is_ready() && upward.is_ready() {
            Poll::Ready(Ok(()))
        } else {
            Poll::Pending
        }
    }

    pub(super) fn reset(self) {
        self.client.reset();
        self.backend.reset();
    }
}
