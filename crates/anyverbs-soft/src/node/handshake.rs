//! How two processes find each other and exchange descriptors.
//!
//! The caller sends a [`Greeting`], its `/proc/self/task` and its pidfd. The host answers with its
//! own greeting, its arena, the eventfd that wakes it and the caller's lanes. Both check that the
//! other is the same user.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::process::{Pid, geteuid};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Node, names};
use crate::error::{Error, Result};
use crate::limits::MAX_QP;
use crate::os;
use crate::shm::LAYOUT_VERSION;

/// The first range holds the special queue pairs 0 and 1, and the last the multicast number.
pub(crate) const RANGES: u32 = (1 << 24) / MAX_QP as u32 - 2;

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Greeting {
    version: u32,
    pub(super) range: u32,
    pub(super) nonce: u64,
    /// Where the nonce lies in the sender's private memory, to test `process_vm_readv` on.
    pub(super) nonce_address: u64,
}

impl Greeting {
    pub(super) fn from(node: &Node) -> Self {
        let nonce_address = (&raw const node.nonce).expose_provenance() as u64;
        Self { version: LAYOUT_VERSION, range: node.range, nonce: node.nonce, nonce_address }
    }

    pub(super) fn send(&self, socket: &OwnedFd, fds: &[BorrowedFd]) -> Result<(), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(fds));
        net::sendmsg(socket, &[IoSlice::new(self.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// Fails with `AGAIN` until the greeting has come.
    pub(super) fn receive(socket: &OwnedFd) -> Result<(Self, Vec<OwnedFd>), Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut greeting = Self::new_zeroed();
        let data = &mut [IoSliceMut::new(greeting.as_mut_bytes())];
        let received = net::recvmsg(socket, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut fds = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                fds.extend(rights);
            }
        }
        if received.bytes != size_of::<Self>() || greeting.version != LAYOUT_VERSION {
            return Err(Errno::PROTO);
        }
        Ok((greeting, fds))
    }
}

pub(super) fn range_of(qp_num: u32) -> u32 {
    qp_num / MAX_QP as u32
}

/// Ranges are not per user, so that a number on this host does not mean two queue pairs. Only
/// when none is free is one shared with another user, who has another address.
fn range_name(range: u32) -> String {
    names::shared(format_args!("range/{range}"))
}

pub(crate) fn socket(kind: SocketType) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, SOCKET_FLAGS, None)
}

/// Takes a free range of queue pair numbers, for as long as the returned listener is open.
pub(super) fn claim_range() -> Result<(u32, OwnedFd)> {
    let first = os::random() as u32 % RANGES;
    let ranges = (first..first + RANGES).map(|step| 1 + step % RANGES);
    match names::bind_first(SocketType::SEQPACKET, socket, ranges, range_name) {
        Ok((range, listener)) => Ok(net::listen(&listener, 4096).map(|()| (range, listener))?),
        Err(Errno::ADDRINUSE) => {
            Err(Error::new(Errno::NOSPC, format!("{RANGES} processes have it open already")))
        }
        Err(errno) => Err(errno.into()),
    }
}

/// Connects to the process that has `range`, if it is this user's.
pub(super) fn call(range: u32) -> Result<OwnedFd, Errno> {
    names::call(socket, &range_name(range))
}

/// Checks that the other end is this user, and returns its process id if our namespace has one.
pub(crate) fn identify(socket: &OwnedFd) -> Result<Option<Pid>, Errno> {
    let (pid, uid) = os::process::credentials(socket)?;
    if uid == geteuid().as_raw() { Ok(pid) } else { Err(Errno::ACCESS) }
}
