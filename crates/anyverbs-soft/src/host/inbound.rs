//! Inbound peers: the processes that hold our arena, and so may be accessing our memory.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Host;
use super::handshake::has_hung_up;
use super::message::{self, Descriptors, Hello, Message};
use super::quiesce::InboundAccess;
use crate::error::Result;
use crate::os::threads::Threads;
use crate::os::{CloseOnFork, fd, unpoisoned};

pub(super) struct InboundPeer {
    socket: Arc<CloseOnFork>,
    pid: Option<Pid>,
    nonce: u64,
    pub(super) access: InboundAccess,
    /// Whether it has said that it leaves, or has hung up.
    is_removed: AtomicBool,
}

impl InboundPeer {
    /// Whether it has made its last copy. Its socket closes only after that. Only a child that was
    /// made without `fork` can keep the socket open for longer than the peer lives.
    pub(super) fn has_left(&self) -> bool {
        self.is_removed.load(Ordering::Acquire)
            || has_hung_up(&self.socket)
            || self.pid.is_some_and(has_exited)
    }

    /// A socket stops being writable when it is a quarter full.
    fn has_room(&self) -> bool {
        fd::poll(&**self.socket, PollFlags::OUT, Duration::ZERO) != Ok(PollFlags::empty())
    }
}

/// Gives false if the process id has been reused.
fn has_exited(pid: Pid) -> bool {
    let is_readable =
        |fd| fd::poll(fd, PollFlags::IN, Duration::ZERO).is_ok_and(|it| !it.is_empty());
    pidfd_open(pid, PidfdFlags::empty()).map_or_else(|errno| errno == Errno::SRCH, is_readable)
}

/// The inbound peers, by the tokens of their connections.
#[derive(Default)]
pub(crate) struct InboundPeers(
    RwLock<HashMap<u64, Arc<InboundPeer>>>,
    /// The same peers, under a lock whose holders neither allocate nor free.
    Mutex<Vec<Arc<InboundPeer>>>,
);

impl InboundPeers {
    /// Takes the request that is next in `socket`, and grants it.
    pub(super) fn admit(
        &self,
        host: &Host,
        token: u64,
        socket: &Arc<CloseOnFork>,
        pid: Option<Pid>,
        hello: &Hello,
    ) -> Result<Arc<InboundPeer>> {
        let threads = host.reserve.with_spares(|| match message::consume(socket) {
            // Without the directory, we could never tell that a stopped peer stores no more.
            Descriptors { is_truncated: true, .. } => Err(Errno::MFILE),
            Descriptors { mut fds, .. } => Ok(Threads::new(fds.pop(), pid)),
        })?;
        // A peer in another pid namespace takes one more descriptor.
        if let Threads::Open(_) = threads {
            host.reserve.refill()?;
        }
        host.reserve.with_spares(|| {
            let area = InboundAccess::create_file()?;
            let peer = Arc::new(InboundPeer {
                socket: Arc::clone(socket),
                pid,
                nonce: hello.nonce,
                access: InboundAccess::new(host, &area, threads)?,
                is_removed: false.into(),
            });
            unpoisoned(self.0.write()).insert(token, Arc::clone(&peer));
            self.update_copy();
            let fds = [host.arena.file.as_fd(), area.as_fd(), host.service.waker.as_fd()];
            let sent = Message::Grant(Hello::from(host)).send(socket, &fds);
            sent.inspect_err(|_| self.remove(token))?;
            Ok(peer)
        })
    }

    pub(super) fn remove(&self, token: u64) {
        let peer = unpoisoned(self.0.write()).remove(&token);
        self.update_copy();
        peer.inspect(|peer| peer.is_removed.store(true, Ordering::Release));
    }

    /// The nonces of the processes that are connected to us.
    pub(crate) fn nonces(&self) -> HashSet<u64> {
        unpoisoned(self.0.read()).values().map(|peer| peer.nonce).collect()
    }

    fn update_copy(&self) {
        let inbound = unpoisoned(self.0.read());
        let mut copy = inbound.values().cloned().collect();
        std::mem::swap(&mut copy, &mut *unpoisoned(self.1.lock()));
        drop(inbound);
    }

    pub(super) fn for_each_without_allocating(&self, mut each: impl FnMut(&InboundPeer)) {
        unpoisoned(self.1.lock()).iter().for_each(|peer| each(peer));
    }

    pub(super) fn matching(&self, wanted: impl Fn(&InboundPeer) -> bool) -> Vec<Arc<InboundPeer>> {
        unpoisoned(self.0.read()).values().filter(|peer| wanted(peer)).cloned().collect()
    }

    /// Tells the peers that map our memory to read the log of freed allocations. A peer whose
    /// socket is filling up is skipped, so that other messages always fit. It has an unread
    /// notification anyway.
    pub(super) fn announce_freed_memory(&self) {
        for peer in self.matching(|peer| peer.access.maps_memory() && peer.has_room()) {
            let _ = Message::Freed.send(&peer.socket, &[]);
        }
    }
}
