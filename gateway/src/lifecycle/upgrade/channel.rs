//! Messages with descriptors, between two processes.
//!
//! Each message is one packet, so a channel can be passed on between any two of them, and a
//! cancelled send or receive leaves nothing half done. The pair has no name that anyone could dial.

use std::{
    fs::File,
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Seek, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, RecvMsg, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg,
        sendmsg, socketpair,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixStream, time::sleep};

/// A longer message travels in a memory file, sent as the packet's last descriptor.
const LONGEST_INLINE: usize = 16 << 10;
/// The whole packet in that case. No MessagePack value starts with this byte.
const SPILLED: &[u8] = &[0xc1];
/// The kernel's limit for one packet.
const MOST_DESCRIPTORS: usize = 253;
/// Between tries, if another thread was quicker to take the spare descriptor's place.
const PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Channel {
    socket: UnixStream,
    /// Given up to receive a memory file while the process has no other descriptor left.
    spare: Mutex<Option<OwnedFd>>,
}

impl Channel {
    /// This process's end, and the other's.
    pub(super) fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = socketpair(
            AddressFamily::UNIX,
            SocketType::SEQPACKET,
            SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
            None,
        )?;
        Ok((Self::new(ours)?, theirs))
    }

    /// Refuses a socket that another user made.
    pub(super) fn new(socket: OwnedFd) -> io::Result<Self> {
        let peer = rustix::net::sockopt::socket_peercred(&socket)?;
        if peer.uid != rustix::process::geteuid() {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                format!("the handover socket belongs to user {}", peer.uid.as_raw()),
            ));
        }
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self {
            spare: Mutex::new(Some(socket.try_clone()?)),
            socket: UnixStream::from_std(socket.into())?,
        })
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(super) async fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> io::Result<()> {
        let encoded = encode(message)?;
        let spill = (encoded.len() > LONGEST_INLINE)
            .then(|| spill(&encoded))
            .transpose()?;
        let packet = if spill.is_some() { SPILLED } else { &encoded };
        let descriptors: Vec<_> = descriptors
            .iter()
            .copied()
            .chain(spill.as_ref().map(File::as_fd))
            .collect();
        let send = || {
            let mut space =
                [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !ancillary.push(SendAncillaryMessage::ScmRights(&descriptors)) {
                return Err(io::Error::other("too many descriptors for one message"));
            }
            Ok(sendmsg(
                &self.socket,
                &[IoSlice::new(packet)],
                &mut ancillary,
                SendFlags::NOSIGNAL,
            )?)
        };
        self.socket
            .async_io(Interest::WRITABLE, send)
            .await
            .map(drop)
    }

    /// The other process's exit is `UnexpectedEof`, after everything that it sent.
    /// A message that cannot be read is `InvalidData`, and the channel stays usable. If it came
    /// with descriptors, the error is a [`LostDescriptors`].
    pub(super) async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        loop {
            let taken = self
                .socket
                .async_io(Interest::READABLE, || self.take_packet());
            let opened = taken.await?.map(Packet::open);
            self.keep_spare();
            match opened {
                Some(opened) => return opened,
                None => sleep(PAUSE).await,
            }
        }
    }

    /// A spilled packet stays queued until one of its descriptors fits: only then does it show
    /// whether there are others, for which its sender awaits an answer.
    fn take_packet(&self) -> io::Result<Option<Packet>> {
        let is_blind = |packet: &Packet| packet.bytes == SPILLED && packet.descriptors.is_empty();
        let mut packet = self.peek()?;
        if packet.is_cut && is_blind(&packet) {
            drop(self.spare().take());
            packet = self.peek()?;
            if is_blind(&packet) {
                return Ok(None);
            }
        }
        let mut none = RecvAncillaryBuffer::default();
        self.read(&mut [0], &mut none, RecvFlags::empty())?;
        Ok(Some(packet))
    }

    fn peek(&self) -> io::Result<Packet> {
        let mut bytes = vec![0; LONGEST_INLINE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
        let received = self.read(&mut bytes, &mut ancillary, flags)?;
        if received.bytes == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        bytes.truncate(received.bytes);
        let rights = ancillary.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        Ok(Packet {
            bytes,
            descriptors: rights.flatten().collect(),
            is_cut: received.flags.contains(ReturnFlags::CTRUNC),
        })
    }

    fn read(
        &self,
        bytes: &mut [u8],
        ancillary: &mut RecvAncillaryBuffer<'_>,
        flags: RecvFlags,
    ) -> io::Result<RecvMsg> {
        match recvmsg(
            &self.socket,
            &mut [IoSliceMut::new(bytes)],
            ancillary,
            flags,
        ) {
            // The peer exited with messages unread. That is said once, ahead of what it had sent.
            Err(rustix::io::Errno::CONNRESET) => self.read(bytes, ancillary, flags),
            received => Ok(received?),
        }
    }

    fn keep_spare(&self) {
        let mut spare = self.spare();
        if spare.is_none() {
            *spare = self.as_fd().try_clone_to_owned().ok();
        }
    }

    fn spare(&self) -> MutexGuard<'_, Option<OwnedFd>> {
        self.spare.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Why a message could not be read. The descriptors that came with it have been closed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct LostDescriptors(String);

impl LostDescriptors {
    fn because(cause: impl ToString) -> io::Error {
        io::Error::new(ErrorKind::InvalidData, Self(cause.to_string()))
    }
}

struct Packet {
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    /// It had more descriptors than this process could take.
    is_cut: bool,
}

impl Packet {
    fn open<T: DeserializeOwned>(mut self) -> io::Result<(T, Vec<OwnedFd>)> {
        if self.is_cut {
            return Err(LostDescriptors::because(
                "the process is out of descriptors",
            ));
        }
        match self.message() {
            Err(error) if !self.descriptors.is_empty() => Err(LostDescriptors::because(error)),
            message => Ok((message?, self.descriptors)),
        }
    }

    fn message<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        if self.bytes == SPILLED {
            let mut file = File::from(self.descriptors.pop().ok_or(ErrorKind::InvalidData)?);
            self.bytes.clear();
            file.read_to_end(&mut self.bytes)?;
        }
        decode(&self.bytes)
    }
}

/// Fields go by name, so that a newer release can add some.
pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut serializer = rmp_serde::Serializer::new(Vec::new())
        .with_struct_map()
        .with_human_readable();
    message
        .serialize(&mut serializer)
        .map_err(io::Error::other)?;
    Ok(serializer.into_inner())
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let mut deserializer = rmp_serde::Deserializer::from_read_ref(bytes).with_human_readable();
    T::deserialize(&mut deserializer).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}

fn spill(bytes: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create("ebbgate-handover", MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}
