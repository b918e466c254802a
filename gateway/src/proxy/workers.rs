//! The worker threads, as seen from outside.

use std::{
    io,
    net::{SocketAddr, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use tokio::{
    runtime::{Builder, LocalOptions},
    sync::{mpsc, oneshot},
};

use super::{Consignment, Parcel, worker::Worker};
use crate::{
    control::Control,
    drain::{Holder, Name},
};

#[derive(Clone)]
pub struct Workers(Arc<[Desk]>);

/// Aligned so that two workers' counts never share a cache line.
#[repr(align(128))]
struct Desk {
    mail: mpsc::UnboundedSender<Letter>,
    /// Seats taken, which also bounds the mail.
    links: AtomicUsize,
}

impl Workers {
    /// Links that must move to a successor are sent to `courier`.
    pub fn spawn(
        count: usize,
        control: &Control,
        courier: &mpsc::UnboundedSender<Consignment>,
    ) -> io::Result<Self> {
        let desk = |_| {
            let (mail, letters) = mpsc::unbounded_channel();
            (
                Desk {
                    mail,
                    links: AtomicUsize::new(0),
                },
                letters,
            )
        };
        let (desks, letters): (Vec<_>, Vec<_>) = (0..count).map(desk).unzip();
        let workers = Self(desks.into());
        for (index, letters) in letters.into_iter().enumerate() {
            let (workers, courier) = (workers.clone(), courier.clone());
            let attachment = control.attach(Holder::Worker(index));
            let (started, result) = std::sync::mpsc::channel();
            thread::Builder::new()
                .name(format!("worker-{index}"))
                .spawn(move || {
                    // A long interval lets every ready link add to a shared link's write before it is flushed.
                    match Builder::new_current_thread()
                        .enable_all()
                        .event_interval(512)
                        .build_local(LocalOptions::default())
                    {
                        Ok(runtime) => {
                            drop(started);
                            runtime.block_on(Worker::run(
                                index, workers, courier, attachment, letters,
                            ));
                        }
                        Err(error) => _ = started.send(error),
                    }
                })?;
            if let Ok(error) = result.recv() {
                return Err(error);
            }
        }
        Ok(workers)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The client links that this process carries.
    pub fn links(&self) -> usize {
        self.0.iter().map(|desk| desk.links.load(Relaxed)).sum()
    }

    /// Takes over a link from an older process. Once this returns, drains count it here.
    pub async fn adopt(&self, parcel: Parcel) -> io::Result<()> {
        let (reply, adopted) = oneshot::channel();
        let seat = self.seat();
        self.send(
            seat.worker,
            Letter::Moved {
                parcel: Box::new(parcel),
                seat,
                reply,
            },
        );
        adopted.await.map_err(io::Error::other)?
    }

    /// A place with the worker that has the fewest links.
    pub(super) fn seat(&self) -> Seat {
        let emptiest = (0..self.count()).min_by_key(|index| self.0[*index].links.load(Relaxed));
        self.seat_with(emptiest.unwrap_or_default())
    }

    pub(super) fn seat_with(&self, worker: usize) -> Seat {
        self.0[worker].links.fetch_add(1, Relaxed);
        Seat {
            workers: self.clone(),
            worker,
        }
    }

    pub(super) fn send(&self, worker: usize, letter: Letter) {
        // Workers end only with the process.
        _ = self.0[worker].mail.send(letter);
    }

    /// Returns once every worker has read the mail sent to it so far.
    pub(super) async fn flush_mail(&self) {
        let (marker, mut read) = mpsc::channel(1);
        (0..self.count()).for_each(|worker| self.send(worker, Letter::Marker(marker.clone())));
        drop(marker);
        read.recv().await;
    }
}

pub(super) enum Letter {
    Accepted {
        listener: Name,
        socket: TcpStream,
        peer: SocketAddr,
        seat: Seat,
    },
    Moved {
        parcel: Box<Parcel>,
        seat: Seat,
        reply: oneshot::Sender<io::Result<()>>,
    },
    /// Dropped when read.
    Marker(mpsc::Sender<()>),
}

/// One link's place in a worker's count.
pub(super) struct Seat {
    workers: Workers,
    pub(super) worker: usize,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.workers.0[self.worker].links.fetch_sub(1, Relaxed);
    }
}
