//! A listener, as one worker sees it.

use std::{
    cell::RefCell, collections::BTreeMap, fmt, net::SocketAddr, rc::Rc, sync::Arc, time::Duration,
};

use super::{dubbo, http, pool::Pool, worker::Worker};
use crate::{
    config::Route,
    control::{ListenerSetup, Traffic},
    drain::{Gate, Name},
};

pub(super) struct Listener {
    pub(super) name: Name,
    pub(super) worker: Rc<Worker>,
    pub(super) gate: Rc<Gate>,
    pub(super) traffic: RefCell<Traffic>,
    plan: RefCell<Rc<Plan>>,
}

impl Listener {
    pub(super) fn new(
        worker: &Rc<Worker>,
        gate: Rc<Gate>,
        setup: &Arc<ListenerSetup>,
        pools: &BTreeMap<Name, Rc<Pool>>,
    ) -> Rc<Self> {
        let plan = RefCell::new(Plan::new(setup, pools));
        Rc::new(Self {
            name: setup.name.clone(),
            worker: worker.clone(),
            gate,
            traffic: RefCell::default(),
            plan,
        })
    }

    pub(super) fn update(&self, setup: &Arc<ListenerSetup>, pools: &BTreeMap<Name, Rc<Pool>>) {
        if !Arc::ptr_eq(&self.plan().setup, setup) {
            self.plan.replace(Plan::new(setup, pools));
        }
    }

    /// Counts a finished call, and writes it to the access log if that is on.
    pub(super) fn log_call(
        &self,
        protocol: &'static str,
        peer: SocketAddr,
        backend: Option<SocketAddr>,
        took: Duration,
        call: fmt::Arguments<'_>,
    ) {
        self.traffic.borrow_mut().count_call(took);
        if self.worker.config().log.access {
            let (listener, backend, took_us) = (
                &*self.name,
                backend.map(tracing::field::display),
                took.as_micros() as u64,
            );
            tracing::info!(target: "access", listener, protocol, %peer, backend, took_us, call = call.to_string());
        }
    }

    /// A reload replaces it, so take it anew for each call.
    pub(super) fn plan(&self) -> Rc<Plan> {
        self.plan.borrow().clone()
    }
}

/// A listener's settings, with its routes leading to this worker's pools.
pub(super) struct Plan {
    pub(super) setup: Arc<ListenerSetup>,
    /// Takes what no route matches.
    pub(super) pool: Option<Rc<Pool>>,
    pub(super) http: http::Routes,
    pub(super) dubbo: dubbo::Routes,
}

impl Plan {
    fn new(setup: &Arc<ListenerSetup>, pools: &BTreeMap<Name, Rc<Pool>>) -> Rc<Self> {
        let routes: Vec<(&Route, Rc<Pool>)> = setup
            .config
            .routes
            .iter()
            .filter_map(|route| Some((route, pools.get(&route.pool)?.clone())))
            .collect();
        Rc::new(Self {
            setup: setup.clone(),
            pool: setup
                .config
                .pool
                .as_ref()
                .and_then(|name| pools.get(name))
                .cloned(),
            http: http::Routes::new(&routes),
            dubbo: dubbo::Routes::new(&routes),
        })
    }
}
