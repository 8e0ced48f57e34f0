//! An id's own shared receive queue.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyverbs_sys::*;

use super::cq::{CqSlot, release_cqs};
use super::id::{Handle, call, tear_down};
use super::{done, made};
use crate::abi::boundary::{input, is_null};
use crate::abi::srq;
use crate::abi::trace::verbs as traced;
use crate::error::{Error, Result};

const CREATE: &str = "create the id's shared receive queue";

impl Handle<'_> {
    /// How many receives its queue holds, or 0 if it has none.
    pub(super) fn srq_depth(&self) -> u32 {
        let mut attr = ibv_srq_attr::default();
        // SAFETY: the id and its queue are live.
        unsafe { (*self.c).srq.as_mut().map(|own| srq::query_srq(own, &mut attr)) };
        attr.max_wr
    }

    /// # Safety
    /// `attr` is as `ibv_create_srq_ex` needs it, but for what the id supplies.
    unsafe fn create_srq(&self, attr: &mut ibv_srq_init_attr_ex) -> Result<()> {
        self.with(|id| id.check_on_device())?;
        // SAFETY: the objects in `attr` are null or live, and so is the id.
        unsafe {
            if !(*self.c).srq.is_null() {
                return Err(Error::invalid("the id has one already"));
            }
            let mask = attr.comp_mask;
            let lacks = |bit, is_null| mask & bit == 0 || is_null;
            if lacks(IBV_SRQ_INIT_ATTR_TYPE, false) {
                let is_xrc = (*self.c).qp_type == IBV_QPT_XRC_RECV;
                attr.srq_type = if is_xrc { IBV_SRQT_XRC } else { IBV_SRQT_BASIC };
            }
            if lacks(IBV_SRQ_INIT_ATTR_PD, attr.pd.is_null()) {
                attr.pd = (*self.c).pd;
            }
            attr.comp_mask |= IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD;
            if attr.srq_type == IBV_SRQT_XRC {
                if lacks(IBV_SRQ_INIT_ATTR_XRCD, attr.xrcd.is_null()) {
                    attr.xrcd = self.defaults().xrcd()?;
                }
                if lacks(IBV_SRQ_INIT_ATTR_CQ, attr.cq.is_null()) {
                    attr.cq = CqSlot::recv(*self).get_or_create(attr.attr.max_wr)?;
                }
                attr.comp_mask |= IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
            }
            ((*self.c).srq, (*self.c).pd) =
                (made(traced::ibv_create_srq_ex(self.defaults().verbs(), attr))?, attr.pd);
        }
        Ok(())
    }

    pub(super) fn destroy_srq(&self) -> Result<()> {
        // SAFETY: the id is live, and so far its queue.
        unsafe {
            if !(*self.c).srq.is_null() {
                done(traced::ibv_destroy_srq((*self.c).srq))?;
                (*self.c).srq = null_mut();
            }
        }
        release_cqs(*self);
        Ok(())
    }
}

pub(super) unsafe extern "C" fn create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the program passes a live `id` and `pd` and a writable `attr`, or null.
    unsafe {
        call(CREATE, id, |id| {
            let ibv_srq_init_attr { srq_context, attr: sizes } = *input("attr", attr)?;
            let comp_mask = IBV_SRQ_INIT_ATTR_PD;
            let mut extended =
                ibv_srq_init_attr_ex { srq_context, attr: sizes, comp_mask, pd, ..<_>::default() };
            id.create_srq(&mut extended).inspect_err(|_| release_cqs(id))?;
            (*attr).attr = extended.attr;
            Ok(())
        })
    }
}

pub(super) unsafe extern "C" fn create_srq_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_srq_init_attr_ex,
) -> c_int {
    // SAFETY: the program passes a live `id` and a writable `attr` whose objects are live, or null.
    unsafe {
        call(CREATE, id, |id| {
            id.create_srq(attr.as_mut().ok_or_else(|| is_null("attr"))?)
                .inspect_err(|_| release_cqs(id))
        })
    }
}

pub(super) unsafe extern "C" fn destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: the program passes a live `id`, or null.
    unsafe { tear_down("destroy the id's shared receive queue", id, |id| id.destroy_srq()) };
}
