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
    // SAFETY: the caller's contract; every provider has this operation.
    unsafe { (*(*qp).context).ops.post_send.unwrap_unchecked()(qp, wr, bad_wr) }
}

/// Posts a list of receive requests.
#[inline]
pub unsafe fn ibv_post_recv(
    qp: *mut ibv_qp,
    wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the caller's contract; every provider has this operation.
    unsafe { (*(*qp).context).ops.post_recv.unwrap_unchecked()(qp, wr, bad_wr) }
}

/// Takes up to `num_entries` completions.
#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc) -> c_int {
    // SAFETY: the caller's contract; every provider has this operation.
    unsafe { (*(*cq).context).ops.poll_cq.unwrap_unchecked()(cq, num_entries, wc) }
}

/// Asks for an event on the queue's channel at its next completion.
#[inline]
pub unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller's contract; every provider has this operation.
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
    // SAFETY: the caller's contract.
    unsafe { extended_op!(context, create_cq_ex).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Creates a queue pair from extended attributes.
pub unsafe fn ibv_create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the caller's contract.
    unsafe { extended_op!(context, create_qp_ex).map_or_else(unsupported, |op| op(context, attr)) }
}

/// Reads the device's clock.
pub unsafe fn ibv_query_rt_values_ex(
    context: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    // SAFETY: the caller's contract.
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
    // SAFETY: the caller's contract.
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
    // SAFETY: the caller's contract.
    unsafe {
        attr.write(ibv_port_attr::default());
        match extended_op!(context, query_port) {
            Some(op) => op(context, port_num, attr, size_of::<ibv_port_attr>()),
            None => (verbs.ibv_query_port)(context, port_num, attr.cast()),
        }
    }
}
