//! The completion queues that an id makes when the program gives none.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyverbs_sys::*;

use super::id::Handle;
use super::made;
use crate::abi::cq;
use crate::error::Result;

/// The fields of an id for one of its completion queues and that one's channel.
#[derive(Clone, Copy)]
pub(super) struct CqSlot(*mut *mut ibv_cq, *mut *mut ibv_comp_channel);

impl CqSlot {
    fn release(self) {
        // SAFETY: the fields are a live id's, and hold null or what `own_cq` made.
        unsafe {
            if !(*self.0).is_null() && cq::destroy_cq(*self.0) == 0 {
                *self.0 = null_mut();
            }
            if (*self.0).is_null() && !(*self.1).is_null() {
                cq::destroy_comp_channel(self.1.replace(null_mut()));
            }
        }
    }
}

impl Handle<'_> {
    /// The slots for sends and for receives.
    pub(super) fn cq_slots(&self) -> [CqSlot; 2] {
        let c = self.c;
        // SAFETY: the id is live.
        unsafe {
            [
                CqSlot(&raw mut (*c).send_cq, &raw mut (*c).send_cq_channel),
                CqSlot(&raw mut (*c).recv_cq, &raw mut (*c).recv_cq_channel),
            ]
        }
    }

    /// The queue in `slot`, made if need be. Its context is the id, as `rdma_verbs.h` expects.
    pub(super) fn own_cq(&self, slot: CqSlot, entries: u32) -> Result<*mut ibv_cq> {
        let (verbs, entries) = (self.defaults.verbs(), entries.clamp(1, i32::MAX as u32) as c_int);
        // SAFETY: the id and its context are live.
        unsafe {
            if (*slot.0).is_null() {
                *slot.1 = made(cq::create_comp_channel(verbs))?;
                *slot.0 = made(cq::create_cq(verbs, entries, self.c.cast(), *slot.1, 0))?;
            }
            Ok(*slot.0)
        }
    }

    /// Frees those of its completion queues that nothing needs any more.
    pub(super) fn release_cqs(&self) {
        let [send, receive] = self.cq_slots();
        // SAFETY: the id is live.
        let serves_srq =
            unsafe { (*self.c).qp_type == IBV_QPT_XRC_RECV && !(*self.c).srq.is_null() };
        if self.qp().is_none() {
            send.release();
            if !serves_srq {
                receive.release();
            }
        }
    }
}
