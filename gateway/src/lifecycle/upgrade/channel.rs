//! Messages with descriptors, between two processes.
//!
//! Each message is one packet, so a channel can be passed on between any two of them, and a
//! cancelled send or receive leaves nothing half done. The pair has no name that anyone could dial.

use std::{
    fs::File,
    io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Seek, Write},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    net::{
        AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recvmsg,
        sendmsg, socketpair,
    },
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{io::Interest, net::UnixStream};

/// A longer message travels in a memory file, sent as the packet's last descriptor.
const LONGEST_INLINE: usize = 16 << 10;
/// The whole packet in that case. No MessagePack value starts with this byte.
const SPILLED: &[u8] = &[0xc1];
/// The kernel's limit for one packet.
const MOST_DESCRIPTORS: usize = 253;

pub(super) struct Channel(UnixStream);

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
        UnixStream::from_std(socket.into()).map(Self)
    }

    pub(super) fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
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
                &self.0,
                &[IoSlice::new(packet)],
                &mut ancillary,
                SendFlags::NOSIGNAL,
            )?)
        };
        self.0.async_io(Interest::WRITABLE, send).await.map(drop)
    }

    /// The other process's exit is `UnexpectedEof`, after everything that it sent.
    /// A message that cannot be read is `InvalidData`, and the channel stays usable.
    pub(super) async fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Vec<OwnedFd>)> {
        let (mut packet, mut descriptors) = self
            .0
            .async_io(Interest::READABLE, || self.receive_packet())
            .await?;
        if packet == SPILLED {
            let mut file = File::from(descriptors.pop().ok_or(ErrorKind::InvalidData)?);
            packet.clear();
            file.read_to_end(&mut packet)?;
        }
        Ok((decode(&packet)?, descriptors))
    }

    fn receive_packet(&self) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        let mut packet = vec![0; LONGEST_INLINE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received = match recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut packet)],
            &mut ancillary,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            // The peer exited with messages unread. That is said once, ahead of what it had sent.
            Err(rustix::io::Errno::CONNRESET) => return self.receive_packet(),
            received => received?,
        };
        let rights = ancillary.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let mut descriptors: Vec<_> = rights.flatten().collect();
        if received.flags.contains(ReturnFlags::CTRUNC) {
            // Out of descriptors. With none at all, the receiver refuses the message cleanly.
            descriptors.clear();
        }
        packet.truncate(received.bytes);
        if packet.is_empty() {
            Err(ErrorKind::UnexpectedEof.into())
        } else {
            Ok((packet, descriptors))
        }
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
