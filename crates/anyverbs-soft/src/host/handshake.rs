//! How two processes find each other: each listens under the name of its range of queue pair
//! numbers, and both check that the other is the same user.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{Pid, geteuid};

use super::names;
use crate::error::{Error, Result};
use crate::limits::MAX_QP;
use crate::os::{self, CloseOnFork};

/// The first range holds the special queue pairs 0 and 1, and the last the multicast number.
pub(crate) const RANGES: u32 = (1 << 24) / MAX_QP as u32 - 2;

pub(crate) const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) fn range_of(qp_num: u32) -> u32 {
    qp_num / MAX_QP as u32
}

/// Ranges are not per user, so that a number on this host does not mean two queue pairs. Only
/// when none is free is one shared with another user, who has another address.
pub(super) fn range_name(range: u32) -> String {
    names::shared(format_args!("range/{range}"))
}

pub(crate) fn socket(kind: SocketType) -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, kind, SOCKET_FLAGS, None)
}

/// A socket that a forked child does not keep.
pub(crate) fn close_on_fork_socket(kind: SocketType) -> Result<CloseOnFork, Errno> {
    socket(kind).map(CloseOnFork::new)
}

/// `SO_PEERCRED` shows the user that the process had when this was last called.
pub(super) fn listen(listener: &CloseOnFork) -> Result<(), Errno> {
    net::listen(&**listener, 4096)
}

/// Takes a free range of queue pair numbers, for as long as the returned listener is open.
pub(super) fn claim_range() -> Result<(u32, CloseOnFork)> {
    let first = os::random() as u32 % RANGES;
    let ranges = (first..first + RANGES).map(|step| 1 + step % RANGES);
    match names::bind_first(SocketType::SEQPACKET, close_on_fork_socket, ranges, range_name) {
        Ok((range, listener)) => Ok(listen(&listener).map(|()| (range, listener))?),
        Err(Errno::ADDRINUSE) => {
            Err(Error::new(Errno::NOSPC, format!("{RANGES} processes have it open already")))
        }
        Err(errno) => Err(errno.into()),
    }
}

/// Connects to the process that has `range`, if it is this user's.
pub(super) fn connect(range: u32) -> Result<CloseOnFork, Errno> {
    names::connect(close_on_fork_socket, &range_name(range))
}

/// Checks that the other end is this user, and returns its process id if our namespace has one.
pub(crate) fn identify(socket: &OwnedFd) -> Result<Option<Pid>, Errno> {
    let (pid, uid) = os::process::credentials(socket)?;
    if uid == geteuid().as_raw() { Ok(pid) } else { Err(Errno::ACCESS) }
}

/// Whether the other end is closed, whatever there is left to read.
pub(super) fn has_hung_up(socket: &OwnedFd) -> bool {
    os::fd::poll(socket, PollFlags::empty(), Duration::ZERO)
        .is_ok_and(|it| it.contains(PollFlags::HUP))
}
