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
pub(super) struct CqSlot<'a> {
    id: Handle<'a>,
    cq: *mut *mut ibv_cq,
    channel: *mut *mut ibv_comp_channel,
}

impl<'a> CqSlot<'a> {
    pub(super) fn send(id: Handle<'a>) -> Self {
        // SAFETY: a handle's C structure is valid.
        unsafe {
            Self { id, cq: &raw mut (*id.c).send_cq, channel: &raw mut (*id.c).send_cq_channel }
        }
    }

    pub(super) fn recv(id: Handle<'a>) -> Self {
        // SAFETY: a handle's C structure is valid.
        unsafe {
            Self { id, cq: &raw mut (*id.c).recv_cq, channel: &raw mut (*id.c).recv_cq_channel }
        }
    }

    /// The queue's context is the id, as `rdma_verbs.h` expects.
    pub(super) fn get_or_create(self, entries: u32) -> Result<*mut ibv_cq> {
        let Self { id, cq, channel } = self;
        let (verbs, entries) = (id.defaults().verbs(), entries.clamp(1, i32::MAX as u32) as c_int);
        // SAFETY: the fields are a live id's, and its context is live.
        unsafe {
            if (*cq).is_null() {
                *channel = made(cq::create_comp_channel(verbs))?;
                *cq = made(cq::create_cq(verbs, entries, id.c.cast(), *channel, 0))?;
            }
            Ok(*cq)
        }
    }

    fn release(self) {
        let Self { cq, channel, .. } = self;
        // SAFETY: the fields are a live id's, and hold null or what `get_or_create` made.
        unsafe {
            if !(*cq).is_null() && cq::destroy_cq(*cq) == 0 {
                *cq = null_mut();
            }
            if (*cq).is_null() && !(*channel).is_null() {
                cq::destroy_comp_channel(channel.replace(null_mut()));
            }
        }
    }
}

/// Frees those of an id's completion queues that nothing needs any more.
pub(super) fn release_cqs(id: Handle) {
    // SAFETY: a handle's C structure is valid.
    let serves_srq = unsafe { (*id.c).qp_type == IBV_QPT_XRC_RECV && !(*id.c).srq.is_null() };
    if id.qp().is_none() {
        CqSlot::send(id).release();
        if !serves_srq {
            CqSlot::recv(id).release();
        }
    }
}
