//! A transfer or a notice that is under way.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use event_listener::EventListener;

use crate::control::message::JobId;
use crate::holder::{Holder, Outcome, Peer, Work};
use crate::region::Region;
use crate::{Error, ErrorKind, Pending, Result, Ticket, wait};

/// A write, a read or a notice, which has started. It is a future for any executor, and can be
/// waited for by blocking.
///
/// Once it has ended, for any reason, nothing writes its local memory. Nothing reads that either, but
/// for a copy between GPUs that a stalled owner has begun. If it has failed, any of its bytes may have
/// been moved.
///
/// Dropping it cancels it, and blocks until it has ended. To avoid that in async code, give it a
/// [`timeout`](Self::timeout), or [`cancel`](Self::cancel) it and await it.
#[must_use = "a transfer is cancelled when it is dropped"]
pub struct Transfer {
    outcome: Arc<Outcome>,
    listener: Option<EventListener>,
    /// Absent if it was refused.
    job: Option<(Arc<Peer>, JobId)>,
    /// So that the memory is not released on one of the engine's threads.
    _region: Option<Arc<Region>>,
}

impl Transfer {
    /// Starts the work, unless its `check` has failed.
    pub(crate) fn start(
        holder: &Arc<Holder>,
        ticket: &Ticket,
        work: Work,
        check: Result<()>,
    ) -> Self {
        let (outcome, peer) = (Arc::<Outcome>::default(), ticket.address());
        let region =
            if let Work::Move { region, .. } = &work { Some(region.clone()) } else { None };
        let submitted = match check {
            Ok(()) => holder.submit(ticket, work, &outcome),
            Err(error) => Err((error, work)),
        };
        let refuse = |(error, work): (Error, Work)| {
            outcome.set(Err(error.during(work.action(peer)).with_peer(peer)))
        };
        let job = submitted.map_err(refuse).ok();
        Self { outcome, listener: None, job, _region: region }
    }

    fn running(&self) -> Option<&(Arc<Peer>, JobId)> {
        self.job.as_ref().filter(|_| !self.has_ended())
    }

    /// Has it cancelled at `deadline`, and fail with [`TimedOut`](ErrorKind::TimedOut).
    pub fn deadline(self, deadline: Instant) -> Self {
        self.set_deadline(Some(deadline));
        self
    }

    /// The same, counted from now.
    pub fn timeout(self, timeout: Duration) -> Self {
        self.set_deadline(wait::after(timeout));
        self
    }

    /// Replaces or removes its [deadline](Self::deadline).
    pub fn set_deadline(&self, deadline: Option<Instant>) {
        self.running().inspect(|(peer, job)| peer.set_deadline(*job, deadline));
    }

    /// Has it post nothing more, and fail with [`Cancelled`](ErrorKind::Cancelled) unless it has
    /// ended. That takes at most the engine's [`revoke_timeout`](crate::EngineBuilder::revoke_timeout).
    ///
    /// Bytes of a write that are on their way may still land, until the lease is revoked.
    pub fn cancel(&self) {
        if let Some((peer, job)) = self.running() {
            peer.stop(*job, Error::new(ErrorKind::Cancelled, "it was cancelled"));
        }
    }

    /// Whether it has succeeded or failed.
    pub fn has_ended(&self) -> bool {
        self.outcome.result.get().is_some()
    }

    /// Tells its result to a task or a thread that does not own it.
    pub fn ended(&self) -> Pending<Result<()>> {
        Pending::new(&self.outcome, |outcome| outcome.result.get().cloned())
    }

    /// Blocks until it ends. The thread does the engine's work with that peer while there is some,
    /// and otherwise sleeps.
    pub fn wait(&self) -> Result<()> {
        self.block(None).expect("only a deadline ends the wait early")
    }

    /// Like [`wait`](Self::wait), but gives `None` once `timeout` has passed. The transfer goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        self.block(wait::after(timeout))
    }

    fn block(&self, deadline: Option<Instant>) -> Option<Result<()>> {
        self.running().inspect(|(peer, _)| peer.drive(&self.outcome, deadline));
        wait::block(&self.outcome.event, deadline, || self.outcome.result.get().cloned())
    }
}

impl Future for Transfer {
    type Output = Result<()>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let Self { outcome, listener, .. } = self.get_mut();
        wait::poll((&outcome.event, listener), context, || outcome.result.get().cloned())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.has_ended() {
            self.cancel();
            let _ = self.wait();
        }
    }
}

impl fmt::Debug for Transfer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("result", &self.outcome.result.get())
            .finish_non_exhaustive()
    }
}
