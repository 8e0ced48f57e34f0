//! The messages on a [`Connection`](super::connection::Connection).

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::Host;
use crate::shm::layout_version;

/// A process's identity.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Hello {
    pub(super) range: u32,
    _padding: u32,
    pub(super) nonce: u64,
    /// Where the nonce lies in the sender's private memory, to test `process_vm_readv` on.
    pub(super) nonce_address: u64,
}

impl Hello {
    pub(super) fn from(host: &Host) -> Self {
        let nonce_address = (&raw const host.nonce).expose_provenance() as u64;
        Self { range: host.range, _padding: 0, nonce: host.nonce, nonce_address }
    }
}

#[derive(Clone, Copy)]
pub(super) enum Message {
    /// The connecting side's first message. It carries no descriptor, so the kernel never refuses
    /// it.
    Hello(Hello),
    /// The sender asks for the receiver's arena, and passes its `/proc/self/task`.
    Request(Hello),
    /// Answers a request with the sender's arena, the inbound area, and the sender's eventfd.
    Grant(Hello),
    /// Answers a request, or a hello, with the error that the sender ran into.
    Refusal(Errno),
    /// The sender has released the receiver's arena, and has made its last copy.
    Leave,
    /// The receiver's service thread has work.
    Wake,
    /// The sender has freed memory that the receiver may have mapped.
    Freed,
    /// Any message from a process of another layout version, which is given. Every version begins
    /// a frame with its number, and answers another's hello with a frame of its own.
    OtherLayout(u32),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Frame {
    version: u32,
    kind: u16,
    errno: u16,
    hello: Hello,
}

impl Message {
    pub(super) fn send(self, socket: &OwnedFd, fds: &[BorrowedFd]) -> Result<(), Errno> {
        let mut frame = Frame { version: layout_version(), ..Frame::new_zeroed() };
        match self {
            Self::Hello(hello) => (frame.kind, frame.hello) = (1, hello),
            Self::Request(hello) => (frame.kind, frame.hello) = (2, hello),
            Self::Grant(hello) => (frame.kind, frame.hello) = (3, hello),
            Self::Refusal(errno) => (frame.kind, frame.errno) = (4, errno.raw_os_error() as u16),
            Self::Leave => frame.kind = 5,
            Self::Wake => frame.kind = 6,
            Self::Freed => frame.kind = 7,
            Self::OtherLayout(_) => {}
        }
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        net::sendmsg(socket, &[IoSlice::new(frame.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next message, which stays in the socket until [`consume`] is called. There is none once
    /// the other end is closed. Fails with `AGAIN` until one comes, and with `BADMSG` if it is
    /// malformed.
    pub(super) fn peek(socket: &OwnedFd) -> Result<Option<Self>, Errno> {
        let mut frame = Frame::new_zeroed();
        let mut peek =
            || net::recv(socket, frame.as_mut_bytes(), RecvFlags::PEEK | RecvFlags::TRUNC);
        let (_, len) = match peek() {
            // The other end closed with a message of ours unread. What it sent is still there.
            Err(Errno::CONNRESET) => peek()?,
            outcome => outcome?,
        };
        Ok(Some(match (frame.kind, frame.errno) {
            _ if len == 0 => return Ok(None),
            _ if len >= 4 && frame.version != layout_version() => Self::OtherLayout(frame.version),
            _ if len != size_of::<Frame>() => return Err(Errno::BADMSG),
            (1, _) => Self::Hello(frame.hello),
            (2, _) => Self::Request(frame.hello),
            (3, _) => Self::Grant(frame.hello),
            (4, errno @ 1..4096) => Self::Refusal(Errno::from_raw_os_error(errno.into())),
            (5, _) => Self::Leave,
            (6, _) => Self::Wake,
            (7, _) => Self::Freed,
            _ => return Err(Errno::BADMSG),
        }))
    }
}

/// The descriptors that came with a message.
pub(super) struct Descriptors {
    pub(super) fds: Vec<OwnedFd>,
    /// Whether the kernel has dropped the last ones, as this process has no room for them.
    pub(super) is_truncated: bool,
}

/// Removes the message that was peeked at.
pub(super) fn consume(socket: &OwnedFd) -> Descriptors {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut byte = [0];
    let data = &mut [IoSliceMut::new(&mut byte)];
    let mut receive = || net::recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC);
    // The first try may report that the other end closed with a message of ours unread.
    let received = receive().or_else(|_| receive());
    let is_truncated = received.is_ok_and(|it| it.flags.contains(ReturnFlags::CTRUNC));
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    Descriptors { fds, is_truncated }
}
