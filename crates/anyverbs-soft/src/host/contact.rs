//! A request for another process's arena, and how the service thread learns that it is dropped.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

use super::Peer;
use crate::error::Error;
use crate::os::fd;
use crate::shm::layout_version;

/// The first layout version whose processes reach those of other versions over UDP.
const FIRST_WITH_FALLBACK: u32 = 7;
/// The last layout version whose processes close a connection of another version without a reply.
const LAST_SILENT: u32 = 5;

/// How many connections a request tries. A close for idleness costs one. A simultaneous connect
/// costs one for each batch of the backlog that comes before the other's connection.
const MAX_ATTEMPTS: u8 = 32;

/// A request for the process that has a range. The handshake goes on, and the peer that it yields
/// is kept, for as long as somebody holds this.
pub(crate) struct Contact {
    pub(super) range: u32,
    outcome: OnceLock<Result<Arc<Peer>, Errno>>,
    attempts: AtomicU8,
    other_layout: OnceLock<u32>,
    _scan_on_drop: ScanOnDrop,
}

impl Contact {
    /// The error for a process that has refused us because it is out of descriptors.
    pub(crate) const PEER_IS_FULL: Errno = Errno::USERS;
    /// The errors for a process of another layout version: one that falls back to UDP as we do, and
    /// one that is too old for that.
    pub(crate) const OTHER_LAYOUT: Errno = Errno::PROTO;
    pub(crate) const OLD_LAYOUT: Errno = Errno::PROTONOSUPPORT;

    pub(super) fn new(range: u32, scan_on_drop: ScanOnDrop) -> Arc<Self> {
        let (outcome, attempts, other_layout) = Default::default();
        Arc::new(Self { range, outcome, attempts, other_layout, _scan_on_drop: scan_on_drop })
    }

    /// Fails with `AGAIN` until the process has answered.
    pub(super) fn peer(&self) -> Result<Arc<Peer>, Errno> {
        self.outcome.get().cloned().unwrap_or(Err(Errno::AGAIN))
    }

    pub(super) fn is_pending(&self) -> bool {
        self.outcome.get().is_none()
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.outcome.get().is_some_and(Result::is_err)
    }

    /// Whether the process is known to have died or closed the device.
    pub(crate) fn has_ended(&self) -> bool {
        match self.outcome.get() {
            Some(Ok(peer)) => peer.is_gone(),
            Some(Err(errno)) => *errno == Errno::CONNREFUSED,
            None => false,
        }
    }

    /// Only the first outcome counts.
    pub(super) fn resolve(&self, outcome: Result<Arc<Peer>, Errno>) {
        let _ = self.outcome.set(outcome);
    }

    pub(super) fn resolve_other_layout(&self, version: u32) {
        let _ = self.other_layout.set(version);
        let falls_back = version >= FIRST_WITH_FALLBACK;
        self.resolve(Err(if falls_back { Self::OTHER_LAYOUT } else { Self::OLD_LAYOUT }));
    }

    /// Whether the process has another layout version, and expects us to use UDP.
    pub(crate) fn needs_udp(&self) -> bool {
        matches!(self.outcome.get(), Some(Err(Self::OTHER_LAYOUT)))
    }

    /// Names both versions, if the process has another.
    pub(crate) fn layout_error(&self) -> Option<Error> {
        let (theirs, ours) = (self.other_layout.get()?, layout_version());
        let older = if *theirs == LAST_SILENT { " or older," } else { "" };
        let reason = format_args!(
            "the peer's soft0 has shared-memory layout {theirs}{older} and this one has {ours}, \
             and they cannot fall back to UDP; build both with the same release"
        );
        Some(Error::new(Self::OLD_LAYOUT, reason))
    }

    /// Counts a connection, and fails if too many have been closed without a reply.
    pub(super) fn count_attempt(&self) -> Result<(), Errno> {
        if self.attempts.fetch_add(1, Relaxed) < MAX_ATTEMPTS {
            return Ok(());
        }
        self.resolve_other_layout(LAST_SILENT);
        Err(Self::OLD_LAYOUT)
    }
}

/// A request that the service thread scan the connections.
pub(super) struct ScanRequest {
    is_due: AtomicBool,
    waker: Arc<OwnedFd>,
}

impl ScanRequest {
    pub(super) fn new(waker: &Arc<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { is_due: false.into(), waker: Arc::clone(waker) })
    }

    pub(super) fn request(&self) {
        if !self.is_due.swap(true, SeqCst) {
            fd::signal(&self.waker);
        }
    }

    pub(super) fn take(&self) -> bool {
        self.is_due.load(SeqCst) && self.is_due.swap(false, SeqCst)
    }
}

/// Requests a scan when it is dropped. It takes no lock, so it can be dropped anywhere.
pub(super) struct ScanOnDrop(pub(super) Arc<ScanRequest>);

impl Drop for ScanOnDrop {
    fn drop(&mut self) {
        self.0.request();
    }
}
