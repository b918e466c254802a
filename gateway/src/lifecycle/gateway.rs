//! The parts of a running gateway, and the order in which they start.

use std::{
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tokio::{
    sync::{mpsc, watch},
    task::JoinHandle,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Started, notify, provider_qos, qos,
    readiness::Readiness,
    setup,
    sockets::{Services, Sockets},
    state_dir::StateDir,
    upgrade::{Elders, Predecessor},
};
use crate::{
    admin,
    config::{Config, KernelMode},
    control::{Control, KernelStatus, Snapshot, StateFile},
    discovery::Registries,
    fleet::Operator,
    kernel::{self, Kernel},
    proxy::{self, Consignment, Workers},
};

/// How long a start may take before signals are heeded. Only a fleet's store makes it take longer.
const OPENING: Duration = Duration::from_secs(8);

pub(super) struct Gateway {
    /// What a reload reads.
    pub(super) file: Option<PathBuf>,
    pub(super) state_dir: StateDir,
    pub(super) control: Control,
    pub(super) workers: Workers,
    pub(super) consignments: mpsc::UnboundedReceiver<Consignment>,
    pub(super) elders: Elders,
    pub(super) kernel: Option<kernel::KernelHandle>,
    pub(super) operator: Operator,
    pub(super) registries: Registries,
    pub(super) admin: admin::Server,
    pub(super) admin_tls: Option<watch::Sender<Arc<rustls::ServerConfig>>>,
    pub(super) requests: mpsc::Receiver<admin::Request>,
    pub(super) readiness: Readiness,
    /// Those of the admin API and QoS, kept for a successor.
    pub(super) service_sockets: Sockets,
    /// They end when the process stops or is replaced.
    pub(super) tasks: Vec<AbortOnDropHandle<()>>,
    started: Started,
}

impl Gateway {
    pub(super) async fn start(
        file: Option<PathBuf>,
        config: Config,
        mut predecessor: Option<&mut Predecessor>,
    ) -> Result<Self> {
        let (state_dir, mut sockets) = match &mut predecessor {
            Some(predecessor) => predecessor.take_offer(&config).await?,
            None => (
                StateDir::lock(&config.state_dir()?).await?,
                Sockets::default(),
            ),
        };
        admin::install_metrics();
        let state_file = StateFile::inside(&state_dir.path);
        let stored = state_file.read()?;
        let tokens = admin::Tokens::load(&state_dir.path)?;
        let (kernel, kernel_status) = start_kernel(&config, &state_dir.path)?;
        let (admin_tls, tls) = setup::admin_tls(&config)?.map(watch::channel).unzip();
        let services = Services::bind(&config, &mut sockets)?;
        let setup = setup::prepare(config, &Snapshot::default(), &mut sockets)?;
        let config = setup.config.clone();

        let control = Control::start(setup, state_file, stored.clone(), proxy::probe);
        let kernel = kernel.map(|kernel| kernel.attach(&control));
        let (courier, consignments) = mpsc::unbounded_channel();
        let count = config
            .workers
            .or_else(|| thread::available_parallelism().ok())
            .map_or(1, NonZeroUsize::get);
        let workers =
            Workers::spawn(count, &control, &courier).context("cannot start the workers")?;
        let operator = Operator::start(&control, config.fleet.as_ref())?;
        let registries = Registries::start(&control);
        let mut elders = Elders::new(&control, &workers);
        let readiness = Readiness::default();

        if let Some(predecessor) = &mut predecessor {
            let inheritance = predecessor.take_over(&mut elders).await?;
            readiness.update(|flags| flags.offline = inheritance.offline);
            registries.set_online(!inheritance.offline);
            control.lead(inheritance.memory).await?;
            control.open();
            predecessor.commit(&mut elders).await?;
            // The new configuration has no use for these, and nobody else accepts on them now.
            sockets.stop_listening();
            readiness.update(|flags| flags.started = true);
        } else {
            state_dir
                .record_pid(std::process::id())
                .context("cannot write the pid file")?;
            control.lead(stored.into()).await?;
        }

        let (send, requests) = mpsc::channel(16);
        let host = admin::Host {
            control: control.clone(),
            operator: operator.clone(),
            kernel: kernel_status,
            tokens,
            ready: readiness.subscribe(),
            requests: send,
        };
        let started = Started {
            admin: services.admin.local_addr()?,
            state_dir: state_dir.path.clone(),
            is_successor: predecessor.is_some(),
        };
        let admin = admin::Server::start(host, services.admin, services.probes, tls)?;
        let mut tasks = vec![tokio::spawn(provider_qos::mirror_drains(
            control.snapshots(),
        ))];
        if let Some(listener) = services.qos {
            tasks.push(tokio::spawn(qos::serve(
                listener.try_into()?,
                readiness.clone(),
                registries.clone(),
            )));
        }
        if predecessor.is_none() {
            tasks.push(open(&control, &operator, &readiness).await);
        }
        Ok(Self {
            file,
            state_dir,
            control,
            workers,
            consignments,
            elders,
            kernel,
            operator,
            registries,
            admin,
            admin_tls,
            requests,
            readiness,
            service_sockets: services.sockets,
            tasks: tasks.into_iter().map(AbortOnDropHandle::new).collect(),
            started,
        })
    }

    pub(super) fn announce_ready(&self, on_ready: impl FnOnce(&Config, &Started)) {
        let (pid, version, workers) = (
            std::process::id(),
            env!("CARGO_PKG_VERSION"),
            self.workers.count(),
        );
        tracing::info!(pid, version, workers, admin = %self.started.admin, "serving");
        // Systemd hears of a successor from the process that it still takes for the main one.
        if !self.started.is_successor {
            notify(&[NotifyState::Ready]);
        }
        on_ready(&self.control.snapshot().config, &self.started);
    }
}

/// Begins to accept, once the fleet's verdicts cover this gateway and the first checks have run.
async fn open(control: &Control, operator: &Operator, readiness: &Readiness) -> JoinHandle<()> {
    let started = readiness.started();
    let (control, operator, readiness) = (control.clone(), operator.clone(), readiness.clone());
    let opening = tokio::spawn(async move {
        operator.joined().await;
        control.open();
        if control.until(|snapshot| snapshot.booted).await.is_ok() {
            readiness.update(|flags| flags.started = true);
        }
    });
    if timeout(OPENING, started).await.is_err() {
        tracing::warn!("the fleet's store has not answered; serving nothing until it does");
    }
    opening
}

fn start_kernel(config: &Config, state_dir: &Path) -> Result<(Option<Kernel>, KernelStatus)> {
    let reason = match config.kernel.mode {
        KernelMode::Off => "the configuration sets mode = \"off\"".to_owned(),
        mode => match Kernel::start(&config.kernel, state_dir) {
            Ok(kernel) => {
                let status = kernel.status();
                return Ok((Some(kernel), status));
            }
            Err(error) if mode == KernelMode::Require => {
                return Err(error.context("the kernel programs are required"));
            }
            Err(error) => {
                tracing::warn!("running without the kernel programs: {error:#}");
                format!("{error:#}")
            }
        },
    };
    Ok((None, KernelStatus::Off { reason }))
}
