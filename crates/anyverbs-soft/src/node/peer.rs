//! Our view of another process, or of our own, whose queue pairs we send to.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::handshake::{self, Greeting};
use super::listeners::Listeners;
use super::peer_memory::PeerMemory;
use super::{Listening, Node, PeerMapping};
use crate::os::process::{self, Direction};
use crate::os::threads::Threads;
use crate::os::{Shared, Span, unpoisoned};
use crate::shm::{ArenaFile, Directory, Home, Lanes};

pub(crate) struct Peer {
    pub(crate) memory: PeerMemory,
    pub(crate) directory: Shared<Directory>,
    nonce: u64,
    pid: Option<Pid>,
    /// Whether the kernel lets us copy to and from the peer's private memory.
    reachable: AtomicBool,
    waker: OwnedFd,
    /// Closing it tells the peer that our lanes are free.
    socket: Arc<OwnedFd>,
    /// For the peer's word that it has freed memory.
    listening: Mutex<Option<Listening>>,
    listeners: Arc<Listeners>,
}

impl Peer {
    /// Finishes a call. Fails with `AGAIN` until the host has answered.
    fn from_answer(node: &Node, socket: &Arc<OwnedFd>) -> Result<Self, Errno> {
        let (greeting, fds) = Greeting::receive(socket)?;
        // The kernel drops the descriptors for which this process has no room.
        let [arena, waker, lanes] = fds.try_into().map_err(|_| Errno::MFILE)?;
        let arena = ArenaFile::verify(arena)?;
        let pid = handshake::identify(socket)?;
        Ok(Self {
            directory: arena.map(0)?,
            memory: PeerMemory::new(node, arena, ArenaFile::verify(lanes)?.map(0)?, pid),
            nonce: greeting.nonce,
            pid,
            reachable: pid.is_some_and(|pid| can_read_nonce(pid, &greeting)).into(),
            waker,
            socket: Arc::clone(socket),
            listening: Mutex::default(),
            listeners: Arc::clone(&node.service.listeners),
        })
    }

    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.directory.lifeline.is_cut()
    }

    /// Whether `qp_num` has ended with its process. An XRC receive queue pair that another process
    /// has open does not: all that its senders need is in the arena.
    pub(crate) fn has_lost(&self, qp_num: u32) -> bool {
        self.is_gone() && !self.directory.target(qp_num).is_opened()
    }

    /// Whether `key` is that of a region which only the kernel can reach.
    pub(crate) fn is_private(&self, key: u32) -> bool {
        self.directory.key(key).lookup(key).is_some_and(|listing| listing.home.is_none())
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
        super::service::wake(&self.directory, &self.waker, qp_num);
    }

    #[inline(always)]
    pub(crate) fn lanes(&self) -> &Lanes {
        &self.memory.area.lanes
    }

    /// Maps an allocation of the peer's, until the peer frees it.
    #[cold]
    pub(crate) fn map(self: &Arc<Self>, home: Home) -> Option<Arc<PeerMapping>> {
        if let listening @ None = &mut *unpoisoned(self.listening.lock()) {
            let peer = Arc::downgrade(self);
            let handler = Arc::new(move || drop(peer.upgrade().inspect(|it| it.unmap_freed())));
            *listening = self.listeners.add(&self.socket, handler).ok();
        }
        self.memory.map(&self.directory.header, home)
    }

    fn unmap_freed(&self) {
        let has_left = loop {
            match rustix::io::read(&self.socket, &mut [0]) {
                Ok(1..) => {}
                outcome => break outcome != Err(Errno::AGAIN),
            }
        };
        unpoisoned(self.listening.lock()).take_if(|_| has_left);
        self.memory.unmap_freed(&self.directory.header);
    }
}

/// Yama, seccomp or a pid namespace can each forbid this.
fn can_read_nonce(pid: Pid, greeting: &Greeting) -> bool {
    let mut nonce = [0; 8];
    let range = [greeting.nonce_address.into(), 8.into()];
    process::copy(pid, Direction::Read, [Span::of_bytes(&mut nonce)], &[range]) == Ok(8)
        && nonce == greeting.nonce.to_ne_bytes()
}

enum Contact {
    Calling(Arc<OwnedFd>),
    Known(Weak<Peer>),
}

/// The peers by range. Each lasts as long as some queue pair is connected to it.
#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<u32, Contact>>);

impl Peers {
    /// The peer that owns `qp_num`. Fails with `AGAIN` if it has not answered within `patience`,
    /// and a later call goes on waiting for the same answer. The service thread has no patience,
    /// since it may be the one to answer.
    pub(crate) fn find(
        &self,
        node: &Node,
        qp_num: u32,
        patience: Duration,
    ) -> Result<Arc<Peer>, Errno> {
        const SLICE: Duration = Duration::from_millis(2);
        let range = handshake::range_of(qp_num);
        let patience = if super::service::is_this_thread() { Duration::ZERO } else { patience };
        // In slices, because another thread may take the answer that we wait for.
        for _ in 0..patience.as_millis() / SLICE.as_millis() {
            match self.advance(node, range)? {
                Ok(peer) => return Ok(peer),
                Err(socket) => {
                    let slice = Timespec::try_from(SLICE).ok();
                    let _ = poll(&mut [PollFd::new(&socket, PollFlags::IN)], slice.as_ref());
                }
            }
        }
        self.advance(node, range)?.map_err(|_| Errno::AGAIN)
    }

    /// Returns the peer, or the socket on which its answer is due.
    fn advance(&self, node: &Node, range: u32) -> Result<Result<Arc<Peer>, Arc<OwnedFd>>, Errno> {
        let mut contacts = unpoisoned(self.0.lock());
        if let Some(peer) = known(&contacts, range).filter(|peer| !peer.is_gone()) {
            return Ok(Ok(peer));
        }
        let socket = match contacts.remove(&range) {
            Some(Contact::Calling(socket)) => socket,
            _ => Arc::new(greet(node, range)?),
        };
        match Peer::from_answer(node, &socket).map(Arc::new) {
            Ok(peer) => {
                contacts.insert(range, Contact::Known(Arc::downgrade(&peer)));
                Ok(Ok(peer))
            }
            Err(Errno::AGAIN) => {
                contacts.insert(range, Contact::Calling(Arc::clone(&socket)));
                Ok(Err(socket))
            }
            Err(errno) => Err(errno),
        }
    }

    /// Notes a death, for kernels and emulators that do not cut the lifeline themselves.
    pub(super) fn mourn(&self, range: u32, nonce: u64) {
        let contacts = unpoisoned(self.0.lock());
        if let Some(peer) = known(&contacts, range).filter(|peer| peer.nonce == nonce) {
            peer.directory.lifeline.cut();
        }
    }
}

fn known(contacts: &HashMap<u32, Contact>, range: u32) -> Option<Arc<Peer>> {
    match contacts.get(&range)? {
        Contact::Known(peer) => peer.upgrade(),
        Contact::Calling(_) => None,
    }
}

fn greet(node: &Node, range: u32) -> Result<OwnedFd, Errno> {
    let socket = handshake::call(range)?;
    // Without `/proc` no thread has an id, and none writes to the peer's memory.
    let threads = match Threads::open_own() {
        Err(Errno::NOENT) => None,
        threads => Some(threads?),
    };
    let pidfd = threads.as_ref().and_then(|_| pidfd_open(getpid(), PidfdFlags::empty()).ok());
    let fds: Vec<_> = threads.iter().chain(&pidfd).map(AsFd::as_fd).collect();
    Greeting::from(node).send(&socket, &fds)?;
    Ok(socket)
}
