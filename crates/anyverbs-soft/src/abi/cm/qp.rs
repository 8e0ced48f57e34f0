//! An id's own queue pair.

use std::ffi::c_int;
use std::ptr::null_mut;

use anyverbs_sys::*;

use super::cq::{CqSlot, release_cqs};
use super::id::{Handle, call, tear_down};
use super::{done, made};
use crate::abi::boundary::{input, is_null, output};
use crate::abi::trace::verbs as traced;
use crate::error::{Error, Result};

const CREATE: &str = "create the id's queue pair";

impl Handle<'_> {
    pub(super) fn qp(&self) -> Option<*mut ibv_qp> {
        // SAFETY: the id is live.
        Some(unsafe { (*self.c).qp }).filter(|qp| !qp.is_null())
    }

    fn advance(&self, qp: *mut ibv_qp, states: &[ibv_qp_state]) -> Result<()> {
        states.iter().try_for_each(|&state| {
            let (mut attr, mask) = self.with(|id| id.qp_attr(state))?;
            // SAFETY: the id's queue pair is live.
            done(unsafe { traced::ibv_modify_qp(qp, &mut attr, mask.cast_signed()) })
        })
    }

    /// Connects its queue pair, if it has one. Init comes again, since the negotiated depths set
    /// the access flags.
    pub(super) fn make_ready(&self) -> Result<()> {
        let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
        self.qp().map_or(Ok(()), |qp| self.advance(qp, &states)).inspect_err(|_| self.flush())
    }

    /// Puts its queue pair, if it has one, in Error.
    pub(super) fn flush(&self) {
        let mut attr = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        // SAFETY: the id's queue pair is live.
        self.qp()
            .map(|qp| unsafe { traced::ibv_modify_qp(qp, &mut attr, IBV_QP_STATE.cast_signed()) });
    }

    /// # Safety
    /// `attr` is as `ibv_create_qp_ex` needs it, but for what the id supplies.
    unsafe fn create_qp_ex(&self, attr: *mut ibv_qp_init_attr_ex) -> Result<()> {
        self.with(|id| id.check_on_device())?;
        if self.qp().is_some() {
            return Err(Error::invalid("the id has one already"));
        }
        // SAFETY: `attr` is null or writable as far as its mask selects, and its objects are null
        // or live. The classic attributes begin it.
        let create = || unsafe {
            let ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. } =
                *input("qp_init_attr", attr.cast())?;
            if (qp_type == IBV_QPT_UD) != ((*self.c).qp_type == IBV_QPT_UD) {
                return Err(Error::invalid("qp_type must be UD in RDMA_PS_UDP, and only there"));
            }
            let mask = (*attr).comp_mask;
            if qp_type == IBV_QPT_XRC_RECV {
                if mask & IBV_QP_INIT_ATTR_XRCD == 0 || (*attr).xrcd.is_null() {
                    ((*attr).xrcd, (*attr).comp_mask) =
                        (self.defaults().xrcd()?, mask | IBV_QP_INIT_ATTR_XRCD);
                }
            } else {
                if mask & IBV_QP_INIT_ATTR_PD == 0 || (*attr).pd.is_null() {
                    ((*attr).pd, (*attr).comp_mask) = ((*self.c).pd, mask | IBV_QP_INIT_ATTR_PD);
                }
                if send_cq.is_null() {
                    (*attr).send_cq = CqSlot::send(*self).get_or_create(cap.max_send_wr)?;
                }
                if srq.is_null() && qp_type != IBV_QPT_XRC_SEND {
                    (*attr).srq = (*self.c).srq;
                }
                if recv_cq.is_null() && qp_type != IBV_QPT_XRC_SEND {
                    (*attr).recv_cq =
                        CqSlot::recv(*self).get_or_create(cap.max_recv_wr.max(self.srq_depth()))?;
                }
            }
            let new = made(traced::ibv_create_qp_ex(self.defaults().verbs(), attr))?;
            // UC and XRC take the messages of RC's port space, and so set the id's type.
            self.cm(|cm| cm.id(self.key).map(|id| id.qp_type = qp_type))?;
            let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
            let states = if qp_type == IBV_QPT_UD { &states[..] } else { &states[..1] };
            self.advance(new, states).inspect_err(|_| _ = traced::ibv_destroy_qp(new))?;
            ((*self.c).qp, (*self.c).qp_type) = (new, qp_type);
            if !(*new).pd.is_null() {
                (*self.c).pd = (*new).pd;
            }
            Ok(())
        };
        create().inspect_err(|_| release_cqs(*self))
    }

    /// # Safety
    /// `pd` and the objects in `attr` are null or live.
    pub(super) unsafe fn create_qp(
        &self,
        pd: *mut ibv_pd,
        attr: &mut ibv_qp_init_attr,
    ) -> Result<()> {
        let mut extended = ibv_qp_init_attr_ex::default();
        // SAFETY: `pd` and the objects in `attr` are null or live, and the classic attributes begin
        // the extended ones.
        unsafe {
            (&raw mut extended).cast::<ibv_qp_init_attr>().write(*attr);
            (extended.comp_mask, extended.pd) = (IBV_QP_INIT_ATTR_PD, pd);
            self.create_qp_ex(&mut extended)?;
        }
        let ibv_qp_init_attr_ex { send_cq, recv_cq, srq, cap, .. } = extended;
        *attr = ibv_qp_init_attr { send_cq, recv_cq, srq, cap, ..*attr };
        Ok(())
    }

    pub(super) fn destroy_qp(&self) -> Result<()> {
        if let Some(qp) = self.qp() {
            self.attached.detach(*self, |_| true);
            // SAFETY: the id is live, and so far its queue pair.
            unsafe {
                done(traced::ibv_destroy_qp(qp))?;
                (*self.c).qp = null_mut();
            }
        }
        release_cqs(*self);
        Ok(())
    }
}

pub(super) unsafe extern "C" fn create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the program passes a live `id` and `pd` and a writable `attr`, or null.
    unsafe {
        call(CREATE, id, |id| {
            id.create_qp(pd, attr.as_mut().ok_or_else(|| is_null("qp_init_attr"))?)
        })
    }
}

pub(super) unsafe extern "C" fn create_qp_ex(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_init_attr_ex,
) -> c_int {
    // SAFETY: the program passes a live `id` and a writable `attr` whose objects are live, or null.
    unsafe { call(CREATE, id, |id| id.create_qp_ex(attr)) }
}

pub(super) unsafe extern "C" fn destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the program passes a live `id`, or null.
    unsafe { tear_down("destroy the id's queue pair", id, |id| id.destroy_qp()) };
}

pub(super) unsafe extern "C" fn init_qp_attr(
    id: *mut rdma_cm_id,
    attr: *mut ibv_qp_attr,
    mask: *mut c_int,
) -> c_int {
    // SAFETY: the program passes a live `id` and a writable `attr` and `mask`, or null. Programs
    // set only the state in `attr`.
    unsafe {
        call("give a queue pair's attributes", id, |id| {
            let state = *input("qp_attr", attr.cast::<ibv_qp_state>())?;
            let (values, bits) = id.with(|id| id.qp_attr(state))?;
            output("qp_attr_mask", mask, bits.cast_signed())?;
            output("qp_attr", attr, values)
        })
    }
}
