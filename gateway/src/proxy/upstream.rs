//! One backend in one pool, as one worker sees it.

use std::{
    cell::{Cell, RefCell},
    io,
    net::SocketAddr,
    rc::Rc,
    sync::Arc,
    time::Instant,
};

use super::{
    dial::{self, Greeting},
    dubbo, http,
    stream::Stream,
    worker::Worker,
};
use crate::{control::PoolSetup, drain::Gate, pool::Member};

pub(super) struct Upstream {
    pub(super) address: SocketAddr,
    /// Every link to the backend holds one of its `Link`s, and every unit of work a `Lease`.
    pub(super) gate: Rc<Gate>,
    pub(super) worker: Rc<Worker>,
    pub(super) http: http::Links,
    pub(super) dubbo: dubbo::Links,
    member: Member,
    pool: RefCell<Arc<PoolSetup>>,
    retired: Cell<bool>,
}

impl Upstream {
    pub(super) fn new(
        worker: &Rc<Worker>,
        gate: &Rc<Gate>,
        pool: &Arc<PoolSetup>,
        member: &Member,
    ) -> Rc<Self> {
        Rc::new(Self {
            address: member.address,
            gate: gate.clone(),
            worker: worker.clone(),
            http: http::Links::default(),
            dubbo: dubbo::Links::default(),
            member: member.clone(),
            pool: RefCell::new(pool.clone()),
            retired: Cell::new(false),
        })
    }

    pub(super) fn pool(&self) -> Arc<PoolSetup> {
        self.pool.borrow().clone()
    }

    pub(super) fn sends_proxy_header(&self) -> bool {
        self.pool.borrow().config.proxy_protocol.is_some()
    }

    /// The backend said READONLY.
    pub(super) fn hear_read_only(&self) {
        self.worker.reporter.read_only(self.address);
    }

    /// Takes new settings, unless its open links would be wrong under them.
    pub(super) fn try_update(&self, pool: &Arc<PoolSetup>, member: &Member) -> bool {
        if Arc::ptr_eq(&self.pool.borrow(), pool) {
            return self.member.host == member.host;
        }
        let old = self.pool();
        let fits = (
            &old.config.tls,
            old.config.proxy_protocol,
            old.protocol,
            &self.member.host,
        ) == (
            &pool.config.tls,
            pool.config.proxy_protocol,
            pool.protocol,
            &member.host,
        );
        if fits {
            self.pool.replace(pool.clone());
        }
        fits
    }

    pub(super) fn retire(&self) {
        self.retired.set(true);
        self.gate.wake();
    }

    /// Whether its links must close as soon as they are empty. The gate wakes them when this turns true.
    pub(super) fn is_closing(&self) -> bool {
        !self.gate.is_open() || self.retired.get() || self.worker.is_superseded()
    }

    /// Opens a link, under a lease. A failure ejects the backend until a check passes.
    pub(super) async fn connect(&self, greeting: Greeting) -> io::Result<Stream> {
        let began = Instant::now();
        let socket = dial::socket_for(self.address)?;
        self.worker.afford(&socket)?;
        dial::dial(socket, &self.pool(), &self.member, greeting)
            .await
            .inspect_err(|error| {
                if !dial::is_our_fault(error) {
                    self.worker
                        .reporter
                        .unreachable(self.address, began, error.to_string().into());
                }
            })
    }
}
