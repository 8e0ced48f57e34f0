//! Leases, and their revocation.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::control::message::Direction;
use crate::owner::{Owner, Status};
use crate::region::Region;
use crate::{Pending, Result, Ticket};

/// Some of a [`Memory`](crate::Memory)'s bytes, lent to whoever has the [ticket](Self::ticket).
///
/// Dropping it [revokes](Self::revoke) it, and blocks until that is done.
#[must_use = "a lease is revoked when it is dropped"]
pub struct Lease {
    pub(crate) owner: Arc<Owner>,
    pub(crate) ticket: Ticket,
    pub(crate) status: Arc<Status>,
    /// So that the memory is not released on one of the engine's threads.
    pub(crate) _region: Arc<Region>,
}

impl Lease {
    /// What another engine needs in order to use it. Send it in any way.
    pub fn ticket(&self) -> Ticket {
        self.ticket.clone()
    }

    /// Tells when every byte has been written, by one transfer or by [several](Ticket::part). It
    /// fails if the lease is revoked before then.
    ///
    /// The bytes are then visible to the CPU and to a GPU's kernels, even to running ones on CUDA.
    /// A holder can write them again until the lease is revoked.
    pub fn filled(&self) -> Pending<Result<()>> {
        self.status.moved(Direction::Write)
    }

    /// Likewise tells when every byte has been read.
    pub fn fetched(&self) -> Pending<Result<()>> {
        self.status.moved(Direction::Read)
    }

    /// Takes the next [notice](crate::Engine::notify) that was sent with its ticket. It fails once
    /// the lease is revoked and none is left.
    pub fn notice(&self) -> Pending<Result<Vec<u8>>> {
        self.status.notice()
    }

    /// Takes the bytes back. Once the result has been awaited, waited for or dropped, no byte of a
    /// transfer with this ticket lands, and no read that would see later changes succeeds.
    ///
    /// That holds whether a holder is slow, stopped, cut off or dead, and takes at most the engine's
    /// [`revoke_timeout`](crate::EngineBuilder::revoke_timeout). A holder's other transfers go on.
    pub fn revoke(&self) -> Revocation<'_> {
        self.owner.revoke(self.ticket.proof().lease);
        Revocation { pending: self.status.revoked(), _lease: self }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Err(error) = self.revoke().wait() {
            tracing::error!(%error, "a lease was dropped, and its bytes may still be written");
        }
    }
}

impl fmt::Debug for Lease {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Lease").field(&self.ticket).finish()
    }
}

/// A revocation that is under way. It is a future for any executor. Dropping it blocks until it is
/// done, so `lease.revoke();` is enough.
///
/// It fails only if a device refuses to stop a holder's queue pair, and then bytes may still land.
#[derive(Debug)]
pub struct Revocation<'a> {
    pending: Pending<Result<()>>,
    _lease: &'a Lease,
}

impl Revocation<'_> {
    /// Blocks until it is done.
    pub fn wait(self) -> Result<()> {
        self.pending.wait()
    }
}

impl Future for Revocation<'_> {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        Pin::new(&mut self.pending).poll(context)
    }
}

impl Drop for Revocation<'_> {
    fn drop(&mut self) {
        let _ = self.pending.wait();
    }
}
