//! Our view of another process, or of our own, whose queue pairs we send to.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, getpid, pidfd_open};

use super::Node;
use super::handshake::{self, Greeting};
use crate::os::process::{self, Direction};
use crate::os::{Mapping, Shared, Span, unpoisoned};
use crate::shm::{ArenaFile, Directory, Lanes};

/// The allocations of one peer that stay mapped. Freed ones cost address space but no memory.
const MAX_MAPPINGS: usize = 512;

pub(crate) struct Peer {
    pub(crate) arena: ArenaFile,
    pub(crate) directory: Shared<Directory>,
    pub(crate) lanes: Shared<Lanes>,
    nonce: u64,
    pid: Option<Pid>,
    /// Whether the kernel lets us copy to and from the peer's private memory.
    reachable: AtomicBool,
    waker: OwnedFd,
    /// Closing it tells the peer that our lanes are free.
    _socket: Arc<OwnedFd>,
    /// By arena offset.
    mappings: Mutex<HashMap<u64, Arc<Mapping>>>,
}

impl Peer {
    /// Finishes a call. Fails with `AGAIN` until the host has answered.
    fn from_answer(socket: &Arc<OwnedFd>) -> Result<Self, Errno> {
        let (greeting, fds) = Greeting::receive(socket)?;
        // The kernel drops the descriptors for which this process has no room.
        let [arena, waker] = fds.try_into().map_err(|_| Errno::MFILE)?;
        let arena = ArenaFile::verify(arena)?;
        let pid = handshake::identify(socket)?;
        Ok(Self {
            directory: arena.map(0)?,
            lanes: arena.map(greeting.lanes)?,
            arena,
            nonce: greeting.nonce,
            pid,
            reachable: pid.is_some_and(|pid| can_read_nonce(pid, &greeting)).into(),
            waker,
            _socket: Arc::clone(socket),
            mappings: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn is_gone(&self) -> bool {
        self.directory.lifeline.is_cut()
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
        super::service::wake(&self.directory.service, &self.waker, qp_num);
    }

    #[cold]
    pub(crate) fn map(&self, offset: u64, len: u64) -> Option<Arc<Mapping>> {
        let mut mappings = unpoisoned(self.mappings.lock());
        if mappings.len() >= MAX_MAPPINGS && !mappings.contains_key(&offset) {
            let oldest = *mappings.keys().min()?;
            mappings.remove(&oldest);
        }
        Some(Arc::clone(match mappings.entry(offset) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(self.arena.map_bytes(offset, len).ok()?.into()),
        }))
    }
}

/// Yama, seccomp or a pid namespace can each forbid this.
fn can_read_nonce(pid: Pid, greeting: &Greeting) -> bool {
    let mut nonce = [0; 8];
    let range = [greeting.nonce_address.into(), 8.into()];
    process::copy(pid, Direction::Read, Span::of_bytes(&mut nonce), &range) == Ok(8)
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
    /// and a later call goes on waiting for the same answer.
    pub(crate) fn find(
        &self,
        node: &Node,
        qp_num: u32,
        patience: Duration,
    ) -> Result<Arc<Peer>, Errno> {
        const SLICE: Duration = Duration::from_millis(2);
        let range = handshake::range_of(qp_num);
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
        match Peer::from_answer(&socket).map(Arc::new) {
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
    handshake::identify(&socket)?;
    let pidfd = pidfd_open(getpid(), PidfdFlags::empty()).ok();
    Greeting::from(node, 0).send(&socket, pidfd.as_ref().map(AsFd::as_fd).as_slice())?;
    Ok(socket)
}
