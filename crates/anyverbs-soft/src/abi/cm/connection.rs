//! Making and ending connections.

use std::ffi::{c_int, c_void};

use anyverbs_proto::cm::Reject;
use anyverbs_sys::*;

use super::id::{Handle, call, tear_down};
use crate::abi::boundary::array;
use crate::cm::Parameters;
use crate::error::{Error, Result};

/// What the program asks for, with the numbers of the id's own queue pair if it has one.
///
/// # Safety
/// `param` is null, or valid along with its private data.
unsafe fn parameters(id: Handle, param: *const rdma_conn_param) -> Result<Parameters> {
    // SAFETY: `param` is null or valid along with its private data, and the id and its QP are live.
    unsafe {
        if param.is_null() && id.qp().is_none() && (*id.c).qp_type != IBV_QPT_UD {
            return Err(Error::invalid("conn_param is null, and the id has no queue pair"));
        }
        let param = param.as_ref().copied().unwrap_or(rdma_conn_param {
            responder_resources: RDMA_MAX_RESP_RES as u8,
            initiator_depth: RDMA_MAX_INIT_DEPTH as u8,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        });
        let data = param.private_data.cast();
        let length = if param.private_data.is_null() { 0 } else { param.private_data_len };
        Ok(Parameters {
            private_data: array("private_data", data, length.into())?.into(),
            responder_resources: param.responder_resources,
            initiator_depth: param.initiator_depth,
            flow_control: param.flow_control != 0,
            retry_count: param.retry_count,
            rnr_retry_count: param.rnr_retry_count,
            srq: id.qp().map_or(param.srq != 0, |qp| !(*qp).srq.is_null()),
            qp_num: id.qp().map_or(param.qp_num, |qp| (*qp).qp_num),
        })
    }
}

pub(super) unsafe extern "C" fn connect(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
    // SAFETY: the program passes a live `id`, and `param` with its private data, or null.
    unsafe {
        call("connect", id, |id| {
            let params = parameters(id, param)?;
            id.cm(|cm| cm.connect(id.key, &params))?;
            id.complete()
        })
    }
}

pub(super) unsafe extern "C" fn accept(id: *mut rdma_cm_id, param: *mut rdma_conn_param) -> c_int {
    // SAFETY: the program passes a live `id`, and `param` with its private data, or null.
    unsafe {
        call("accept the connection", id, |id| {
            let params = parameters(id, param)?;
            if (*id.c).qp_type == IBV_QPT_UD {
                return id.cm(|cm| cm.accept(id.key, &params));
            }
            id.cm(|cm| cm.prepare_accept(id.key, &params))?;
            id.make_ready()?;
            id.cm(|cm| cm.accept(id.key, &params)).inspect_err(|_| id.flush())?;
            id.complete()
        })
    }
}

unsafe fn refuse(id: *mut rdma_cm_id, reason: u16, data: *const c_void, len: u8) -> c_int {
    // SAFETY: the caller passes a live `id` and `len` bytes of `data`, or null.
    unsafe {
        call("reject the connection", id, |id| {
            let len = if data.is_null() { 0 } else { len };
            let data = array("private_data", data.cast(), len.into())?;
            id.cm(|cm| cm.reject(id.key, reason, data))
        })
    }
}

pub(super) unsafe extern "C" fn reject(id: *mut rdma_cm_id, data: *const c_void, len: u8) -> c_int {
    // SAFETY: the program passes a live `id` and `len` bytes of `data`, or null.
    unsafe { refuse(id, Reject::CONSUMER, data, len) }
}

pub(super) unsafe extern "C" fn reject_ece(
    id: *mut rdma_cm_id,
    data: *const c_void,
    len: u8,
) -> c_int {
    // SAFETY: the program passes a live `id` and `len` bytes of `data`, or null.
    unsafe { refuse(id, Reject::VENDOR_OPTION, data, len) }
}

pub(super) unsafe extern "C" fn establish(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe {
        call("establish the connection", id, |id| match id.qp() {
            Some(_) => Err(Error::invalid("an id with a queue pair does that by itself")),
            None => id.cm(|cm| cm.establish(id.key)),
        })
    }
}

pub(super) unsafe extern "C" fn notify(id: *mut rdma_cm_id, event: ibv_event_type) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe {
        call("notify the connection manager", id, |id| match event {
            IBV_EVENT_COMM_EST => id.cm(|cm| cm.notify(id.key)),
            _ => Err(Error::invalid(format_args!("event is {}, not IBV_EVENT_COMM_EST", event.0))),
        })
    }
}

pub(super) unsafe extern "C" fn disconnect(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe {
        tear_down("disconnect", id, |id| {
            id.flush();
            let is_event_due = id.cm(|cm| cm.disconnect(id.key))?;
            if is_event_due { id.complete() } else { Ok(()) }
        })
    }
}
