//! A request for another process's arena, and how its end reaches the service thread.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, OnceLock};

use rustix::io::Errno;

use super::Peer;

/// How often a request follows a connection that closed unanswered with a new one. Two calls that
/// cross, or one that is closed as idle, cause that at most three times.
const MAX_CALLS: u8 = 8;

/// A request for the process that has a range. The handshake goes on, and the peer that it yields
/// is kept, for as long as somebody holds this.
pub(crate) struct Contact {
    pub(super) range: u32,
    outcome: OnceLock<Result<Arc<Peer>, Errno>>,
    calls: AtomicU8,
    _release: Release,
}

impl Contact {
    /// The error for a process that has refused us because it is out of descriptors.
    pub(crate) const PEER_IS_FULL: Errno = Errno::USERS;

    pub(super) fn new(range: u32, release: Release) -> Arc<Self> {
        let (outcome, calls) = Default::default();
        Arc::new(Self { range, outcome, calls, _release: release })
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
    pub(super) fn settle(&self, outcome: Result<Arc<Peer>, Errno>) {
        let _ = self.outcome.set(outcome);
    }

    /// Counts a call, and fails if there have been too many.
    pub(super) fn count_call(&self) -> Result<(), Errno> {
        if self.calls.fetch_add(1, Relaxed) < MAX_CALLS { Ok(()) } else { Err(Errno::CONNRESET) }
    }
}

/// Has the service thread look through the connections.
pub(super) struct Review {
    is_due: AtomicBool,
    waker: Arc<OwnedFd>,
}

impl Review {
    pub(super) fn new(waker: &Arc<OwnedFd>) -> Arc<Self> {
        Arc::new(Self { is_due: false.into(), waker: Arc::clone(waker) })
    }

    pub(super) fn request(&self) {
        if !self.is_due.swap(true, SeqCst) {
            super::service::signal(&self.waker);
        }
    }

    pub(super) fn take(&self) -> bool {
        self.is_due.load(SeqCst) && self.is_due.swap(false, SeqCst)
    }
}

/// Requests a review when it is dropped. It takes no lock, so it can be dropped anywhere.
pub(super) struct Release(pub(super) Arc<Review>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.request();
    }
}
