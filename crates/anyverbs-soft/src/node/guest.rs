//! The processes that hold our arena, and so may be touching our memory.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, RwLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, SendFlags};

use super::Node;
use super::handshake::{self, Greeting};
use super::quiesce::GuestAccess;
use crate::error::Result;
use crate::os::threads::Threads;
use crate::os::unpoisoned;
use crate::shm::ArenaFile;

pub(super) struct Guest {
    pub(super) socket: OwnedFd,
    /// A hang-up does not always tell of death, since a forked child keeps the socket open.
    pub(super) pidfd: Option<OwnedFd>,
    pub(super) greeting: Greeting,
    pub(super) access: GuestAccess,
    /// Nothing may go ahead of the answer.
    is_answered: AtomicBool,
}

impl Guest {
    /// Reads a caller's greeting, and gives it the lanes in `file`.
    pub(super) fn greeted(node: &Node, socket: OwnedFd, file: &ArenaFile) -> Result<Self> {
        let pid = handshake::identify(&socket)?;
        let (greeting, fds) = Greeting::receive(&socket)?;
        let mut fds = fds.into_iter();
        let access = GuestAccess::new(node, file, Threads::new(fds.next(), pid))?;
        Ok(Self { socket, pidfd: fds.next(), greeting, access, is_answered: false.into() })
    }

    pub(super) fn answer(&self, node: &Node, lanes: &ArenaFile) -> Result<()> {
        let fds = [node.arena.file.as_fd(), node.service.waker.as_fd(), lanes.as_fd()];
        Greeting::from(node).send(&self.socket, &fds)?;
        self.is_answered.store(true, Ordering::SeqCst);
        Ok(())
    }

    pub(super) fn is_dead(&self) -> bool {
        self.pidfd.as_ref().is_some_and(is_readable)
    }

    /// Descriptors close only after a process's last copy, whether it exits or lets go of us.
    pub(super) fn has_left(&self) -> bool {
        self.is_dead() || is_readable(&self.socket)
    }
}

fn is_readable(fd: &OwnedFd) -> bool {
    poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}

/// The guests, by the token under which the service thread watches them.
#[derive(Default)]
pub(crate) struct Guests(RwLock<HashMap<u64, Arc<Guest>>>);

impl Guests {
    pub(super) fn insert(&self, token: u64, guest: Arc<Guest>) {
        unpoisoned(self.0.write()).insert(token, guest);
    }

    pub(super) fn remove(&self, token: u64) -> Option<Arc<Guest>> {
        unpoisoned(self.0.write()).remove(&token)
    }

    /// Whether the node with this nonce is still connected to us.
    pub(crate) fn include(&self, nonce: u64) -> bool {
        unpoisoned(self.0.read()).values().any(|guest| guest.greeting.nonce == nonce)
    }

    pub(super) fn matching(&self, wanted: impl Fn(&Guest) -> bool) -> Vec<Arc<Guest>> {
        unpoisoned(self.0.read()).values().filter(|guest| wanted(guest)).cloned().collect()
    }

    /// Has the guests that map our memory look what is freed. One whose socket is full has yet to
    /// look anyway.
    pub(super) fn announce_freed_memory(&self) {
        let listens = |it: &Guest| it.is_answered.load(Ordering::SeqCst) && it.access.maps_memory();
        for guest in self.matching(listens) {
            let _ = net::send(&guest.socket, &[0], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
        }
    }
}
