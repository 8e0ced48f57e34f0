//! A second registration of some bytes, which opens them to peers or to windows.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::{Arc, OnceLock};

use anyverbs_memory::internal::retry_later;

use super::RemoteMemory;
use super::held::Loan;
use crate::raw::Mr;
use crate::sys::*;
use crate::{Error, ErrorKind, Refused, Result};

/// A remote key, which keeps its bytes allocated for as long as it works.
pub(super) struct Exposure {
    pub(super) mr: Mr,
    loan: Option<Loan>,
    /// Present if windows can be bound to it.
    pub(super) deferred: Option<Arc<DeferredExposure>>,
}

/// Holds an exposure that was dropped while windows were still bound to it. Each bind has a
/// reference to this, so the region is deregistered after the last.
pub(super) type DeferredExposure = OnceLock<Exposure>;

impl Exposure {
    pub(super) const REVOKE: &str = "revoke access to a buffer";

    /// # Safety
    /// If `access` lets the peer write or allows windows, no reference to the bytes is made until
    /// `revoke` succeeds.
    pub(super) unsafe fn new(loan: Loan, access: ibv_access_flags) -> Result<Self, Refused<Loan>> {
        let piece = loan.piece();
        let registered = match piece.len {
            0 => Err(Error::invalid("expose a buffer", "its length is 0, but must be at least 1")),
            // SAFETY: the loan keeps the bytes until they are deregistered.
            _ => unsafe { loan.buffer.mr().register_part(piece.bytes(), access) },
        };
        match registered {
            Ok(mr) => {
                let deferred = (access & IBV_ACCESS_MW_BIND != 0).then(Arc::default);
                Ok(Self { mr, loan: Some(loan), deferred })
            }
            Err(error) => Err(Refused::new(error, loan)),
        }
    }

    #[inline]
    pub(super) fn loan(&self) -> &Loan {
        self.loan.as_ref().expect("only revocation takes the loan")
    }

    pub(super) fn remote(&self) -> RemoteMemory {
        let piece = self.loan().piece();
        RemoteMemory::new(piece.start.addr().get() as u64, piece.len as u64, self.mr.rkey)
    }

    fn take(&mut self) -> Self {
        Self { mr: self.mr.take(), loan: self.loan.take(), deferred: None }
    }

    fn may_have_windows(&self) -> bool {
        self.deferred.as_ref().is_some_and(|deferred| Arc::strong_count(deferred) > 1)
    }

    pub(super) fn revoke(&mut self) -> Result<Loan> {
        let is_bound = || {
            let reason =
                "a window is still bound to it; close that and poll the completion, or drop it";
            Error::new(ErrorKind::Busy, Self::REVOKE, reason)
        };
        // Only `soft0` is known to refuse by itself, and it knows what a flushed bind did.
        if self.may_have_windows() && !self.mr.pd.context.provider.is_soft() {
            return Err(is_bound());
        }
        self.mr.deregister().map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) if self.may_have_windows() => is_bound(),
            _ => error,
        })?;
        Ok(self.loan.take().expect("revocation succeeds once"))
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        if let Some(deferred) = self.deferred.take() {
            // With no window bound this is the last reference, so the exposure is dropped at once.
            let _ = deferred.set(self.take());
        } else if self.mr.deregister().is_err() {
            let mut refused = self.take();
            retry_later(move || refused.mr.deregister().is_ok());
        }
    }
}

impl fmt::Debug for Exposure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.loan.as_ref().map(|_| self.remote()).iter().try_for_each(|remote| remote.fmt(f))
    }
}
