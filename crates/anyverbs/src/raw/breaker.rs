//! Moving a queue pair to Error from another thread than its owner's.

use std::sync::{Arc, Mutex, MutexGuard};

use anyverbs_memory::internal::retry_later;
use anyverbs_sys::*;

use super::{Handle, Provider};
use crate::lock;

type Target = Option<(Provider, Handle<ibv_qp>)>;

/// Does nothing once its [`Fuse`] is gone.
pub(crate) struct Breaker(Arc<Mutex<Target>>);

impl Breaker {
    /// If the device refuses, this is tried again until it succeeds or the fuse is gone.
    pub(crate) fn trip(self) {
        if !self.try_trip() {
            retry_later(move || self.try_trip());
        }
    }

    fn try_trip(&self) -> bool {
        lock(&self.0).as_ref().is_none_or(|(provider, qp)| {
            let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
            // SAFETY: the queue pair lives while it is the target, and the lock keeps its owner
            // from querying or modifying it meanwhile.
            unsafe { (provider.verbs.ibv_modify_qp)(qp.get(), &mut attr, IBV_QP_STATE as i32) == 0 }
        })
    }
}

/// The owner's end.
pub(super) struct Fuse(Arc<Mutex<Target>>);

impl Fuse {
    /// # Safety
    /// The fuse is dropped before the queue pair is destroyed, and is held while that is queried
    /// or modified.
    pub(super) unsafe fn new(provider: Provider, qp: *mut ibv_qp) -> (Self, Breaker) {
        let target = std::ptr::NonNull::new(qp).map(|qp| (provider, Handle(qp)));
        let target = Arc::new(Mutex::new(target));
        (Self(Arc::clone(&target)), Breaker(target))
    }

    pub(super) fn hold(&self) -> MutexGuard<'_, impl Sized> {
        lock(&self.0)
    }
}

impl Drop for Fuse {
    fn drop(&mut self) {
        *lock(&self.0) = None;
    }
}
