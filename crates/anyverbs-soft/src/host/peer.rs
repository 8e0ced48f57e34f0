//! Our view of another process, or of our own, whose queue pairs we send to.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::io::Errno;
use rustix::process::Pid;

use super::contact::ScanOnDrop;
use super::message::{Hello, Message};
use super::peer_memory::PeerMemory;
use super::{Host, PeerMapping, Share};
use crate::os::process::{self, Direction};
use crate::os::threads::Threads;
use crate::os::{CloseOnFork, Shared, Span, fd};
use crate::shm::{AccessSlots, ArenaFile, Directory, ShmBacking};

pub(crate) struct Peer {
    pub(crate) memory: PeerMemory,
    pub(crate) directory: Shared<Directory>,
    pid: Option<Pid>,
    /// Whether the kernel lets us copy to and from the peer's private memory.
    reachable: AtomicBool,
    /// Its eventfd. Without that it is woken through the socket.
    waker: Option<(OwnedFd, Share)>,
    socket: Arc<CloseOnFork>,
    /// When dropped, has the service thread tell the peer that we have released its arena.
    _scan_on_drop: ScanOnDrop,
}

impl Peer {
    /// Asks the process at the other end of `socket` for its arena.
    pub(super) fn request(host: &Host, socket: &OwnedFd) -> Result<(), Errno> {
        // Without `/proc` no thread has an id, and none writes to the peer's memory.
        let threads = match Threads::open_own() {
            Err(Errno::NOENT) => None,
            threads => Some(threads?),
        };
        let fds = threads.as_ref().map(AsFd::as_fd);
        Message::Request(Hello::from(host)).send(socket, fds.as_slice())
    }

    /// Takes the reply, which came with `fds`.
    pub(super) fn new(
        host: &Host,
        socket: &Arc<CloseOnFork>,
        pid: Option<Pid>,
        hello: &Hello,
        fds: Vec<OwnedFd>,
    ) -> Result<Self, Errno> {
        let mut fds = fds.into_iter();
        // The kernel drops the descriptors for which this process has no room.
        let mut next_file = || ArenaFile::verify(fds.next().ok_or(Errno::MFILE)?);
        let (arena, area) = (next_file()?, next_file()?);
        Ok(Self {
            directory: arena.map(0)?,
            memory: PeerMemory::new(host, arena, area.map(0)?, pid),
            pid,
            reachable: pid.is_some_and(|pid| can_read_nonce(pid, hello)).into(),
            waker: fds.next().zip(host.peers.wakers.take(1).ok()),
            socket: Arc::clone(socket),
            _scan_on_drop: host.peers.scan_on_drop(),
        })
    }

    pub(super) fn close_waker(&mut self) {
        self.waker = None;
    }

    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.directory.liveness.has_died()
    }

    /// Whether `qp_num` has ended with its process. An XRC receive queue pair that another process
    /// has open does not: all that its senders need is in the arena.
    pub(crate) fn has_lost(&self, qp_num: u32) -> bool {
        self.is_gone() && !self.directory.target(qp_num).is_opened()
    }

    /// Whether `key` is that of a region which only the kernel can reach.
    pub(crate) fn is_private(&self, key: u32) -> bool {
        self.directory.key(key).lookup(key).is_some_and(|(entry, _)| entry.backing.is_none())
    }

    /// The peer's process id, if we can copy to and from its private memory.
    pub(crate) fn reachable_pid(&self) -> Option<Pid> {
        self.pid.filter(|_| self.reachable.load(Ordering::Relaxed))
    }

    /// Notes that the kernel has begun to refuse those copies.
    pub(crate) fn mark_unreachable(&self) {
        self.reachable.store(false, Ordering::Relaxed);
    }

    /// Has the peer's service thread look at one of its queue pairs.
    #[inline(never)]
    pub(crate) fn wake(&self, qp_num: u32) {
        match &self.waker {
            _ if !self.directory.request_service(qp_num) => {}
            Some((eventfd, _)) => _ = fd::signal(eventfd),
            // If the socket is full, the peer has yet to read it anyway.
            None => drop(Message::Wake.send(&self.socket, &[])),
        }
    }

    #[inline(always)]
    pub(crate) fn slots(&self) -> &AccessSlots {
        &self.memory.area.slots
    }

    /// Maps an allocation of the peer's, until the peer frees it.
    #[cold]
    pub(crate) fn map(&self, backing: ShmBacking) -> Option<Arc<PeerMapping>> {
        self.memory.map(&self.directory.header, backing)
    }

    pub(super) fn unmap_freed(&self) {
        self.memory.unmap_freed(&self.directory.header);
    }
}

/// Yama, seccomp or a pid namespace can each forbid this.
fn can_read_nonce(pid: Pid, hello: &Hello) -> bool {
    let mut nonce = [0; 8];
    let range = [hello.nonce_address.into(), 8.into()];
    process::copy(pid, Direction::Read, [Span::of_bytes(&mut nonce)], &[range]) == Ok(8)
        && nonce == hello.nonce.to_ne_bytes()
}
