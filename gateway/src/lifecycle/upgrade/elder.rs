//! A replaced process: it hands over its links, reports to the current one, and exits with its last link.

use std::{
    cell::RefCell,
    collections::{BTreeMap, VecDeque},
    future::pending,
    io::{self, ErrorKind},
    os::fd::AsFd,
    time::Instant,
};

use anyhow::{Result, bail};
use futures_util::FutureExt;
use rustix::process::{Pid, WaitOptions, WaitStatus, kill_process, wait};
use sd_notify::NotifyState;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use super::{
    channel::Channel,
    message::{Downward, Upward},
    successor::Successor,
};
use crate::{
    control::{Control, Owed},
    drain::{Closure, Holder, Report, Round, Standing, Subject, Tally},
    lifecycle::{
        gateway::Gateway,
        notify,
        signals::{Signals, Wish},
        state_dir::StateDir,
        stop::{PARTING, await_idle},
    },
    proxy::{Consignment, Workers},
};

/// Runs from the commit to this process's exit. `committed` is called once the successor alone accepts.
pub(in crate::lifecycle) async fn retire(
    gateway: Gateway,
    successor: Successor,
    signals: &mut Signals,
    committed: impl FnOnce(u32),
) -> Result<()> {
    let Gateway {
        control,
        workers,
        consignments,
        elders,
        kernel,
        operator,
        registries,
        admin,
        requests,
        tasks,
        state_dir,
        service_sockets,
        ..
    } = gateway;
    let Successor {
        pid,
        channel,
        frozen,
    } = successor;
    notify(&[NotifyState::MainPid(pid), NotifyState::Ready]);
    tracing::info!(successor = pid, "replaced; handing over the live links");
    let owed = frozen.retire().await?;
    let closing = admin.close();
    drop((requests, tasks, service_sockets));
    elders.release();
    if let Some(kernel) = kernel {
        kernel.retire();
    }
    // These were meant for the gateway, which this process was when they came.
    while let Some(wish) = signals.next().now_or_never() {
        forward(wish, &state_dir);
    }
    committed(pid);

    let elder = Elder {
        control,
        workers,
        channel,
        receipts: RefCell::default(),
        closures: RefCell::default(),
        own_stop: RefCell::default(),
    };
    let leave = async {
        registries.hand_over();
        tokio::join!(operator.hand_over(), closing);
    };
    let duty = elder.serve(owed, consignments, leave);
    if std::process::id() == 1 {
        // A container ends with its first process, so this one stays, for the signals.
        let duty = async {
            duty.await;
            elder.close();
            pending().await
        };
        return tokio::select! {
            never = duty => never,
            never = async { loop { forward(signals.next().await, &state_dir) } } => never,
            status = reap(|pid| Some(pid) == state_dir.current_pid()) => match status?.exit_status() {
                Some(0) => Ok(()),
                _ => bail!("the gateway's current process has failed"),
            },
        };
    }
    tokio::select! {
        () = duty => {}
        () = elder.stop_on(signals) => {}
        reaped = reap(|_| false) => drop(reaped?),
    }
    Ok(())
}

struct Elder {
    control: Control,
    workers: Workers,
    channel: Channel,
    /// For the parcels sent, oldest first.
    receipts: RefCell<VecDeque<oneshot::Sender<io::Result<()>>>>,
    /// What the current process last said.
    closures: RefCell<BTreeMap<Subject, Closure>>,
    /// Closes every listener, once this process itself is told to stop.
    own_stop: RefCell<Option<Closure>>,
}

impl Elder {
    async fn serve(
        &self,
        mut owed: mpsc::UnboundedReceiver<Owed>,
        mut consignments: mpsc::UnboundedReceiver<Consignment>,
        leave: impl Future<Output = ()>,
    ) {
        let (answer, mut answers) = mpsc::unbounded_channel();
        let mut idle = Box::pin(async {
            leave.await;
            _ = await_idle(&self.control, Some(&self.workers)).await;
            // Once more, so that the workers' last reports are queued before this ends.
            _ = self.control.census().await;
        });
        // Speaking and listening are separate, so that two full channels never wait for each other.
        let speak = async {
            loop {
                tokio::select! {
                    biased;
                    Some(owed) = owed.recv() => self.pass_on(owed).await?,
                    Some(message) = answers.recv() => self.channel.send(&message, &[]).await?,
                    Some(consignment) = consignments.recv() => self.deliver(consignment).await,
                    () = &mut idle => return io::Result::Ok(()),
                }
            }
        };
        let ended = tokio::select! {
            spoken = speak => spoken,
            listened = self.listen(answer) => listened,
        };
        if ended.is_err() && self.workers.links() > 0 {
            // Whether it stopped or crashed, a later gateway must not find work that it cannot see.
            tracing::info!("the current process has gone, so this one goes too");
            _ = timeout(PARTING, await_idle(&self.control, Some(&self.workers))).await;
        }
    }

    async fn listen(&self, answer: mpsc::UnboundedSender<Upward>) -> io::Result<()> {
        loop {
            match self.channel.receive().await {
                Ok((Downward::Closures(closures), _)) => {
                    self.closures.replace(
                        closures
                            .into_iter()
                            .map(|(subject, closed)| (subject, closed.into()))
                            .collect(),
                    );
                    self.follow();
                    self.disclaim_strangers()
                        .into_iter()
                        .for_each(|report| _ = answer.send(report));
                }
                Ok((Downward::Census, _)) => {
                    let (control, answer) = (self.control.clone(), answer.clone());
                    tokio::spawn(async move {
                        _ = answer.send(Upward::Census(control.census().await.unwrap_or_default()))
                    });
                }
                Ok((Downward::Receipt(result), _)) => {
                    _ = self
                        .receipts
                        .borrow_mut()
                        .pop_front()
                        .map(|receipt| receipt.send(result.map_err(io::Error::other)));
                }
                Ok((Downward::Ready | Downward::Failed(_) | Downward::Commit, _)) => {}
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    tracing::error!(%error, "cannot understand the current process")
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn pass_on(&self, owed: Owed) -> io::Result<()> {
        match owed {
            Owed::Report(Holder::Worker(worker), report) => {
                self.channel
                    .send(&Upward::Report { worker, report }, &[])
                    .await
            }
            Owed::ReadOnly(backend) => self.channel.send(&Upward::ReadOnly(backend), &[]).await,
            Owed::Report(..) => Ok(()),
        }
    }

    async fn deliver(
        &self,
        Consignment {
            mut parcel,
            receipt,
        }: Consignment,
    ) {
        let sockets = std::mem::take(&mut parcel.sockets);
        match self
            .channel
            .send(
                &Upward::Parcel(Box::new(parcel)),
                &sockets.iter().map(AsFd::as_fd).collect::<Vec<_>>(),
            )
            .await
        {
            Ok(()) => self.receipts.borrow_mut().push_back(receipt),
            Err(error) => _ = receipt.send(Err(error)),
        }
    }

    /// The workers have no gate for what came after their time, so they would never report on it.
    fn disclaim_strangers(&self) -> Vec<Upward> {
        let (snapshot, closures) = (self.control.snapshot(), self.closures.borrow());
        let strangers = closures.iter().filter(|(subject, _)| match subject {
            Subject::Backend(address) => !snapshot.backends.contains_key(address),
            Subject::Listener(name) => !snapshot.listeners.contains_key(name),
        });
        let reports = strangers.map(|(subject, closure)| Report {
            subject: subject.clone(),
            round: closure.round,
            standing: Standing::Clear,
            tally: Tally::default(),
        });
        reports
            .flat_map(|report| {
                (0..self.workers.count()).map(move |worker| Upward::Report {
                    worker,
                    report: report.clone(),
                })
            })
            .collect()
    }

    fn follow(&self) {
        let mut closures = self.closures.borrow().clone();
        if let Some(stop) = *self.own_stop.borrow() {
            for name in self.control.snapshot().listeners.keys() {
                closures
                    .entry(Subject::Listener(name.clone()))
                    .or_insert(stop);
            }
        }
        self.control.follow(closures);
    }

    /// A stop signal to an elder drains its own links, and leaves the gateway serving.
    async fn stop_on(&self, signals: &mut Signals) {
        while signals.next().await != Wish::Stop {
            tracing::warn!("this process has been replaced; signal the one in the pid file");
        }
        let limit = self.control.snapshot().config.drain.timeout;
        let since = Instant::now();
        for (cut, pause) in [(false, limit), (true, PARTING)] {
            self.own_stop.replace(Some(Closure {
                round: Round::default(),
                since,
                timeout: Some(limit),
                cut,
            }));
            self.follow();
            sleep(pause).await;
        }
    }

    /// Leaves the current process's verdicts, as an exit would.
    fn close(&self) {
        _ = rustix::net::shutdown(self.channel.as_fd(), rustix::net::Shutdown::Both);
    }
}

fn forward(wish: Wish, state_dir: &StateDir) {
    if let Some(Err(error)) = state_dir
        .current_pid()
        .map(|pid| kill_process(pid, wish.signal()))
    {
        tracing::warn!(%error, "cannot pass a signal to the current process");
    }
}

/// Collects children as they exit, until one that `is_awaited`.
async fn reap(is_awaited: impl Fn(Pid) -> bool) -> io::Result<WaitStatus> {
    let mut exits = signal(SignalKind::child())?;
    loop {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if is_awaited(pid) {
                return Ok(status);
            }
        }
        exits.recv().await;
    }
}
