//! The verbs that the header defines inline, which dispatch through the context.
//!
//! Each takes what its man page asks for: live objects, and pointers that are valid for the call.
#![allow(clippy::missing_safety_doc)]

use core::ffi::c_int;
use core::mem::offset_of;
use core::ptr::null_mut;

use crate::*;

/// The value of `ibv_context::abi_compat` when a `verbs_context` surrounds the context.
pub const VERBS_ABI_IS_EXTENDED: usize = usize::MAX;

/// Reads an operation of the extended context. That structure grows at its front, so an older
/// library's may start after the field.
macro_rules! extended_op {
    ($context:expr, $op:ident) => {{
        let context: *mut ibv_context = $context;
        let field = |offset: usize| context.byte_sub(offset_of!(verbs_context, context) - offset);
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $op);
        let mut op = verbs_context::default().$op;
        if (*context).abi_compat.addr() == VERBS_ABI_IS_EXTENDED
            && *field(offset_of!(verbs_context, sz)).cast::<usize>() >= needed
        {
            op = *field(offset_of!(verbs_context, $op)).cast();
        }
        op
    }};
}

fn unsupported<T>() -> *mut T {
    set_errno(libc::EOPNOTSUPP);
    null_mut()
}

/// Posts a list of send requests.
#[inline]
pub unsafe fn ibv_post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: `qp` and its context are live, and every provider sets this operation.
    unsafe { (*(*qp).context).ops.post_send.unwrap_unchecked()(qp, wr, bad_wr) }
}

/// Posts a list of receive requests.
#[inline]
pub unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: `qp` and its context are live, and every provider sets this operation.
    unsafe { (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, wr, bad_wr) }
}

/// Posts a list of receive requests to a shared receive queue.
#[inline]
pub unsafe fn ibv_post_srq_recv(
    srq: *mut ibv_srq,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: `srq` and its context are live, and a provider that makes SRQs sets this operation.
    unsafe { (*(*srq).context).ops.post_srq_recv.unwrap_unchecked()(srq, wr, bad_wr) }
}

/// Takes up to `num_entries` completions.
#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: `cq` and its context are live, and every provider sets this operation.
    unsafe { (*(*cq).context).ops.poll_cq.unwrap_unchecked()(cq, num_entries, wc) }
}

/// Asks for an event on the queue's channel at its next completion.
#[inline]
pub unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: `cq` and its context are live, and every provider sets this operation.
    unsafe { (*(*cq).context).ops.req_notify_cq.unwrap_unchecked()(cq, solicited_only) }
}

/// Views an extended completion queue as a classic one.
#[inline]
pub const fn ibv_cq_ex_to_cq(cq: *mut ibv_cq_ex) -> *mut ibv_cq {
    cq.cast()
}

/// Creates an extended completion queue.
pub unsafe fn ibv_create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: `context` is open, and `attr` is valid for the call.
    unsafe { extended_op!(context, create_cq_ex).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Creates a queue pair from extended attributes.
pub unsafe fn ibv_create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: `context` is open, and `attr` is valid for the call.
    unsafe { extended_op!(context, create_qp_ex).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Opens another handle to a queue pair of an XRC domain.
pub unsafe fn ibv_open_qp(context: *mut ibv_context, attr: *mut ibv_qp_open_attr) -> *mut ibv_qp {
    // SAFETY: `context` is open, and `attr` is valid for the call.
    unsafe { extended_op!(context, open_qp).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Opens an XRC domain.
pub unsafe fn ibv_open_xrcd(
    context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    // SAFETY: `context` is open, and `attr` is valid for the call.
    unsafe { extended_op!(context, open_xrcd).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Closes an XRC domain.
pub unsafe fn ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: `xrcd` and its context are live, so its table of operations is readable.
    unsafe { extended_op!((*xrcd).context, close_xrcd).map_or(libc::EOPNOTSUPP, |op| op(xrcd)) }
}

/// Creates a shared receive queue from extended attributes.
pub unsafe fn ibv_create_srq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: `context` is open, and `attr` is valid for the call.
    unsafe { extended_op!(context, create_srq_ex).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Reads the number by which XRC senders name a shared receive queue.
pub unsafe fn ibv_get_srq_num(srq: *mut ibv_srq, srq_num: *mut u32) -> c_int {
    // SAFETY: `srq` and its context are live, and `srq_num` is valid for the call.
    unsafe {
        extended_op!((*srq).context, get_srq_num).map_or(libc::EOPNOTSUPP, |op| op(srq, srq_num))
    }
}

/// Posts a list of operations on a tag-matching shared receive queue's list of tags.
#[inline]
pub unsafe fn ibv_post_srq_ops(
    srq: *mut ibv_srq,
    op: *mut ibv_ops_wr,
    bad_op: *mut *mut ibv_ops_wr,
) -> c_int {
    // SAFETY: `srq` and its context are live, and `op` and `bad_op` are valid for the call.
    unsafe {
        let Some(post) = extended_op!((*srq).context, post_srq_ops) else {
            bad_op.write(op);
            return libc::EOPNOTSUPP;
        };
        post(srq, op, bad_op)
    }
}

/// Paces a queue pair's sends.
pub unsafe fn ibv_modify_qp_rate_limit(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_rate_limit_attr,
) -> c_int {
    // SAFETY: `qp` and its context are live, and `attr` is valid for the call.
    unsafe {
        extended_op!((*qp).context, modify_qp_rate_limit)
            .map_or(libc::EOPNOTSUPP, |op| op(qp, attr))
    }
}

/// Steers packets to a queue pair. The flow's specifications follow `attr` in memory.
pub unsafe fn ibv_create_flow(qp: *mut ibv_qp, attr: *mut ibv_flow_attr) -> *mut ibv_flow {
    // SAFETY: `qp` and its context are live, and `attr` is valid for the call.
    unsafe {
        extended_op!((*qp).context, ibv_create_flow).map_or_else(unsupported, |op| op(qp, attr))
    }
}

/// Ends a flow.
pub unsafe fn ibv_destroy_flow(flow: *mut ibv_flow) -> c_int {
    // SAFETY: `flow` and its context are live, so its table of operations is readable.
    unsafe {
        extended_op!((*flow).context, ibv_destroy_flow).map_or(libc::EOPNOTSUPP, |op| op(flow))
    }
}

/// Allocates a memory window.
pub unsafe fn ibv_alloc_mw(pd: *mut ibv_pd, type_: ibv_mw_type) -> *mut ibv_mw {
    // SAFETY: `pd` and its context are live, and the operation is checked for null.
    unsafe { (*(*pd).context).ops.alloc_mw.map_or_else(unsupported, |op| op(pd, type_)) }
}

/// Unbinds a memory window, and frees it.
pub unsafe fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: `mw` and its context are live, and the operation is checked for null.
    unsafe { (*(*mw).context).ops.dealloc_mw.map_or(libc::EOPNOTSUPP, |op| op(mw)) }
}

/// Posts a request to bind a window of type 1, and stores the window's next key in it.
pub unsafe fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind) -> c_int {
    // SAFETY: `qp`, `mw` and `bind` are live, and so is the MR unless it is null.
    unsafe {
        let ibv_mw_bind_info { mr, addr, length, .. } = (*bind).bind_info;
        if (*mw).type_ != IBV_MW_TYPE_1 || (mr.is_null() && (addr, length) != (0, 0)) {
            libc::EINVAL
        } else if !mr.is_null() && (*mr).pd != (*mw).pd {
            libc::EPERM
        } else {
            (*(*mw).context).ops.bind_mw.map_or(libc::EOPNOTSUPP, |op| op(qp, mw, bind))
        }
    }
}

/// The next key of the same window: the low byte counts, and wraps.
pub const fn ibv_inc_rkey(rkey: u32) -> u32 {
    rkey & !0xff | rkey.wrapping_add(1) & 0xff
}

/// Reads the device's clock.
pub unsafe fn ibv_query_rt_values_ex(
    context: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    // SAFETY: `context` is open, and `values` is valid for the call.
    unsafe {
        extended_op!(context, query_rt_values).map_or(libc::EOPNOTSUPP, |op| op(context, values))
    }
}

/// Reads a device's attributes. Those that the library does not know come back as zero.
pub unsafe fn ibv_query_device_ex(
    verbs: &Verbs,
    context: *mut ibv_context,
    attr: *mut ibv_device_attr_ex,
) -> c_int {
    // SAFETY: `context` is open and belongs to `verbs`, and `attr` is writable.
    unsafe {
        attr.write(ibv_device_attr_ex::default());
        let extended = extended_op!(context, query_device_ex)
            .map(|op| op(context, core::ptr::null(), attr, size_of::<ibv_device_attr_ex>()));
        match extended {
            None | Some(libc::EOPNOTSUPP | libc::ENOSYS) => {
                (verbs.ibv_query_device)(context, &raw mut (*attr).orig_attr)
            }
            Some(result) => result,
        }
    }
}

/// Reads a port's attributes. Those that the library does not know come back as zero.
pub unsafe fn ibv_query_port(
    verbs: &Verbs,
    context: *mut ibv_context,
    port_num: u8,
    attr: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: `context` is open and belongs to `verbs`, and `attr` is writable.
    unsafe {
        attr.write(ibv_port_attr::default());
        match extended_op!(context, query_port) {
            Some(op) => op(context, port_num, attr, size_of::<ibv_port_attr>()),
            None => (verbs.ibv_query_port)(context, port_num, attr.cast()),
        }
    }
}
