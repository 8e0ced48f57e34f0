//! Moving a queue pair to Error from another thread than its owner's.

use std::sync::{Arc, Mutex, MutexGuard};

use anyverbs_memory::internal::retry_later;
use anyverbs_sys::*;

use super::{Handle, Provider};
use crate::lock;

type SharedQp = Option<(Provider, Handle<ibv_qp>)>;

/// Moves a queue pair to Error. It does nothing once its [`ErrorGuard`] has been dropped.
pub(crate) struct QpErrorHandle(Arc<Mutex<SharedQp>>);

impl QpErrorHandle {
    /// If the device refuses, this is tried again until it succeeds or the guard is dropped.
    pub(crate) fn set_error(self) {
        if !self.try_set_error() {
            retry_later(move || self.try_set_error());
        }
    }

    fn try_set_error(&self) -> bool {
        lock(&self.0).as_ref().is_none_or(|(provider, qp)| {
            let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
            // SAFETY: the queue pair lives until the guard clears this entry, and the lock keeps
            // its owner from querying or modifying it meanwhile.
            unsafe { (provider.verbs.ibv_modify_qp)(qp.get(), &mut attr, IBV_QP_STATE as i32) == 0 }
        })
    }
}

/// The queue pair's owner has this. It keeps the handle from racing with the owner's own verbs.
pub(super) struct ErrorGuard(Arc<Mutex<SharedQp>>);

impl ErrorGuard {
    /// # Safety
    /// The guard is dropped before the queue pair is destroyed, and is locked while that is queried
    /// or modified.
    pub(super) unsafe fn new(provider: Provider, qp: *mut ibv_qp) -> (Self, QpErrorHandle) {
        let shared = std::ptr::NonNull::new(qp).map(|qp| (provider, Handle(qp)));
        let shared = Arc::new(Mutex::new(shared));
        (Self(Arc::clone(&shared)), QpErrorHandle(shared))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, impl Sized> {
        lock(&self.0)
    }
}

impl Drop for ErrorGuard {
    fn drop(&mut self) {
        *lock(&self.0) = None;
    }
}
