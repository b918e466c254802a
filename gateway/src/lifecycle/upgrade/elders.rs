//! The current process's side of its older processes: they are holders, and they send it links.

use std::{
    io::{self, ErrorKind},
    mem,
    os::fd::OwnedFd,
    sync::Arc,
};

use tokio::{sync::oneshot, task::JoinSet};
use tokio_util::sync::CancellationToken;

use super::{
    channel::{Channel, LostDescriptors},
    message::{Downward, Identity, Upward},
};
use crate::{
    control::{Attachment, Census, Control, Cue, Reporter},
    drain::{Closure, Holder, Subject},
    proxy::Workers,
};

pub(in crate::lifecycle) struct Elders {
    control: Control,
    workers: Workers,
    paused: Vec<Elder>,
    /// Each task returns its elder if that is still alive.
    attending: JoinSet<Option<Elder>>,
    pause: CancellationToken,
}

impl Elders {
    pub(in crate::lifecycle) fn new(control: &Control, workers: &Workers) -> Self {
        Self {
            control: control.clone(),
            workers: workers.clone(),
            paused: Vec::new(),
            attending: JoinSet::new(),
            pause: CancellationToken::new(),
        }
    }

    /// Makes every verdict wait for it. It is attended from the next [`Self::resume`].
    pub(super) fn add(&mut self, identity: Identity, channel: Arc<Channel>) {
        let attach = |worker| {
            self.control.attach(Holder::Elder {
                pid: identity.pid,
                worker,
            })
        };
        let attachment = attach(0);
        let others = (1..identity.workers).map(|worker| attach(worker).reporter);
        let reporters = [attachment.reporter.clone()]
            .into_iter()
            .chain(others)
            .collect();
        self.paused.push(Elder {
            identity,
            channel,
            attachment,
            reporters,
            told: None,
            inquiries: Vec::new(),
        });
    }

    pub(super) fn resume(&mut self) {
        for elder in self.paused.drain(..) {
            self.attending.spawn(elder.attend(
                self.control.clone(),
                self.workers.clone(),
                self.pause.clone(),
            ));
        }
    }

    /// Stops using the channels, between two messages, so that they can be passed to a successor.
    pub(super) async fn pause(&mut self) {
        mem::take(&mut self.pause).cancel();
        self.paused.extend(
            mem::take(&mut self.attending)
                .join_all()
                .await
                .into_iter()
                .flatten(),
        );
    }

    pub(super) fn channels(&self) -> impl Iterator<Item = (Identity, &Channel)> {
        self.paused
            .iter()
            .map(|elder| (elder.identity, &*elder.channel))
    }

    /// They are the successor's now.
    pub(super) fn release(self) {
        self.paused
            .iter()
            .flat_map(|elder| &elder.reporters)
            .for_each(Reporter::detach);
    }
}

struct Elder {
    identity: Identity,
    channel: Arc<Channel>,
    attachment: Attachment,
    /// One for each of its workers.
    reporters: Vec<Reporter>,
    told: Option<Vec<(Subject, Closure)>>,
    inquiries: Vec<oneshot::Sender<Census>>,
}

impl Elder {
    async fn attend(
        mut self,
        control: Control,
        workers: Workers,
        pause: CancellationToken,
    ) -> Option<Self> {
        // A successor that failed to commit may have told it other things meanwhile.
        self.told = None;
        let mut next = self.answer(Cue::Snapshot(control.snapshot()));
        loop {
            if let Some(message) = next {
                // A failed send means that it has exited, which the next receive confirms.
                tokio::select! {
                    biased;
                    _ = self.channel.send(&message, &[]) => {}
                    () = pause.cancelled() => return Some(self),
                }
            }
            next = tokio::select! {
                biased;
                () = pause.cancelled() => return Some(self),
                cue = self.attachment.next() => self.answer(cue),
                received = self.channel.receive() => match received {
                    Ok((message, sockets)) => self.obey(message, sockets, &workers).await,
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => break,
                    Err(error) => self.refuse(error),
                },
            };
        }
        tracing::info!(pid = self.identity.pid, "an older process has exited");
        self.reporters.iter().for_each(Reporter::detach);
        None
    }

    fn answer(&mut self, cue: Cue) -> Option<Downward> {
        match cue {
            Cue::Snapshot(snapshot) => {
                let closures: Vec<_> = snapshot.closures().collect();
                let is_news = self
                    .told
                    .replace(closures.clone())
                    .is_none_or(|told| told != closures);
                is_news.then(|| {
                    Downward::Closures(
                        closures
                            .into_iter()
                            .map(|(subject, closure)| (subject, closure.into()))
                            .collect(),
                    )
                })
            }
            Cue::Census(reply) => {
                self.inquiries.retain(|reply| !reply.is_closed());
                self.inquiries.push(reply);
                Some(Downward::Census)
            }
        }
    }

    /// Only a parcel comes with descriptors, and receipts go by their order, so each needs one.
    fn refuse(&self, unread: io::Error) -> Option<Downward> {
        match unread.downcast::<LostDescriptors>() {
            Ok(lost) => Some(Downward::Receipt(Err(lost.to_string()))),
            Err(error) => {
                tracing::error!(pid = self.identity.pid, %error, "cannot understand an older process");
                None
            }
        }
    }

    async fn obey(
        &mut self,
        message: Upward,
        sockets: Vec<OwnedFd>,
        workers: &Workers,
    ) -> Option<Downward> {
        match message {
            Upward::Report { worker, report } => self.reporters.get(worker)?.report(report),
            Upward::ReadOnly(backend) => self.attachment.reporter.read_only(backend),
            Upward::Census(census) => self
                .inquiries
                .drain(..)
                .for_each(|reply| _ = reply.send(census.clone())),
            Upward::Parcel(mut parcel) => {
                parcel.sockets = sockets;
                return Some(Downward::Receipt(
                    workers
                        .adopt(*parcel)
                        .await
                        .map_err(|error: io::Error| error.to_string()),
                ));
            }
            Upward::Offer { .. } | Upward::Socket(_) | Upward::Elder(_) | Upward::Intent { .. } => {
            }
        }
        None
    }
}
