//! The processes that hold our arena, and so may be touching our memory.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Host;
use super::handshake::has_hung_up;
use super::message::{self, Descriptors, Greeting, Message};
use super::quiesce::GuestAccess;
use crate::error::Result;
use crate::os::threads::Threads;
use crate::os::{CloseOnFork, unpoisoned};

pub(super) struct Guest {
    socket: Arc<CloseOnFork>,
    pid: Option<Pid>,
    nonce: u64,
    pub(super) access: GuestAccess,
    /// Whether it has said that it leaves, or has hung up.
    is_removed: AtomicBool,
}

impl Guest {
    /// Whether it has made its last copy. Its socket closes only after that. Only a child that was
    /// made without `fork` can keep the socket open for longer than the guest lives.
    pub(super) fn has_left(&self) -> bool {
        self.is_removed.load(Ordering::Acquire)
            || has_hung_up(&self.socket)
            || self.pid.is_some_and(has_exited)
    }

    /// A socket stops being writable when it is a quarter full.
    fn has_room(&self) -> bool {
        let mut fds = [PollFd::new(&**self.socket, PollFlags::OUT)];
        poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }
}

/// It says no if another process has the id by now.
fn has_exited(pid: Pid) -> bool {
    let is_readable =
        |fd| poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
    pidfd_open(pid, PidfdFlags::empty()).map_or_else(|errno| errno == Errno::SRCH, is_readable)
}

/// The guests, by the tokens of their connections.
#[derive(Default)]
pub(crate) struct Guests(
    RwLock<HashMap<u64, Arc<Guest>>>,
    /// The same guests, under a lock whose holders neither allocate nor free.
    Mutex<Vec<Arc<Guest>>>,
);

impl Guests {
    /// Takes the request that is next in `socket`, and grants it.
    pub(super) fn admit(
        &self,
        host: &Host,
        token: u64,
        socket: &Arc<CloseOnFork>,
        pid: Option<Pid>,
        greeting: &Greeting,
    ) -> Result<Arc<Guest>> {
        let threads = host.reserve.lend(|| match message::consume(socket) {
            // Without the directory, we could never tell that a stopped guest stores no more.
            Descriptors { is_cut_short: true, .. } => Err(Errno::MFILE),
            Descriptors { mut fds, .. } => Ok(Threads::new(fds.pop(), pid)),
        })?;
        // A guest in another pid namespace takes one more descriptor.
        if let Threads::Open(_) = threads {
            host.reserve.refill()?;
        }
        host.reserve.lend(|| {
            let lanes = GuestAccess::create_file()?;
            let guest = Arc::new(Guest {
                socket: Arc::clone(socket),
                pid,
                nonce: greeting.nonce,
                access: GuestAccess::new(host, &lanes, threads)?,
                is_removed: false.into(),
            });
            unpoisoned(self.0.write()).insert(token, Arc::clone(&guest));
            self.update_copy();
            let fds = [host.arena.file.as_fd(), lanes.as_fd(), host.service.waker.as_fd()];
            let sent = Message::Grant(Greeting::from(host)).send(socket, &fds);
            sent.inspect_err(|_| self.remove(token))?;
            Ok(guest)
        })
    }

    pub(super) fn remove(&self, token: u64) {
        let guest = unpoisoned(self.0.write()).remove(&token);
        self.update_copy();
        guest.inspect(|guest| guest.is_removed.store(true, Ordering::Release));
    }

    /// The nonces of the processes that are connected to us.
    pub(crate) fn nonces(&self) -> HashSet<u64> {
        unpoisoned(self.0.read()).values().map(|guest| guest.nonce).collect()
    }

    fn update_copy(&self) {
        let inbound = unpoisoned(self.0.read());
        let mut copy = inbound.values().cloned().collect();
        std::mem::swap(&mut copy, &mut *unpoisoned(self.1.lock()));
        drop(inbound);
    }

    pub(super) fn for_each_without_allocating(&self, mut each: impl FnMut(&Guest)) {
        unpoisoned(self.1.lock()).iter().for_each(|guest| each(guest));
    }

    pub(super) fn matching(&self, wanted: impl Fn(&Guest) -> bool) -> Vec<Arc<Guest>> {
        unpoisoned(self.0.read()).values().filter(|guest| wanted(guest)).cloned().collect()
    }

    /// Has the guests that map our memory look what is freed. Other messages are few and must
    /// always fit, so one whose socket fills up is passed over: it has yet to look anyway.
    pub(super) fn announce_freed_memory(&self) {
        for guest in self.matching(|guest| guest.access.maps_memory() && guest.has_room()) {
            let _ = Message::Freed.send(&guest.socket, &[]);
        }
    }
}
