//! The wrappers. Each has the contract of the verb that it wraps.

use std::collections::HashMap;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use anyverbs_proto::fault::Fault;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::Role::{Always, Creates, Destroys, NeedsDevice};
use super::show::{self, Masked, Show};
use super::{Call, tracing_context};
use crate::abi::*;
use crate::device::Context;
use crate::error::{Error, Result};
use crate::os::fork::PerProcess;
use crate::os::unpoisoned;

/// After `=` come the verb itself, its role, the name by which faults know it, and what it returns
/// for an errno. In brackets are an argument as it is to be shown, and what the result adds.
macro_rules! traced {
    ($(
        fn $name:ident($first:ident: $owner:ty $(, $arg:ident: $type:ty $([$shown:expr])?)*)
            -> $result:ty = $verb:path, $role:expr, $family:literal, $fail:expr $(, [$after:expr])?;
    )*) => {$(
        pub(in crate::abi) unsafe extern "C" fn $name($first: $owner $(, $arg: $type)*) -> $result {
            // SAFETY: the verb gets the program's arguments unchanged, and the log reads only what
            // the verb itself may read or has written.
            unsafe {
                let verb = || $verb($first $(, $arg)*);
                let Some(context) = &tracing_context($first) else { return verb() };
                let arguments = || {
                    let each = [$first.show() $(, traced!(@show $arg $($shown)?))*];
                    let named = [stringify!($first) $(, stringify!($arg))*].into_iter().zip(each);
                    let shown = named.filter(|(_, value)| !value.is_empty());
                    shown.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
                };
                let call = Call { context, name: stringify!($name), family: $family, role: $role };
                call.run(arguments, (verb, $fail), traced!(@after $($after)?))
            }
        }
    )*};
    (@show $arg:ident) => { $arg.show() };
    (@show $arg:ident $shown:expr) => { $shown.show() };
    (@after) => { |_| Some(String::new()) };
    (@after $after:expr) => { $after };
}

fn null<T>(_: c_int) -> *mut T {
    null_mut()
}

fn errno(errno: c_int) -> c_int {
    errno
}

/// # Safety
/// `bad` is null or writable.
unsafe fn blame<W>(first: *mut W, bad: *mut *mut W) -> impl FnOnce(c_int) -> c_int {
    // SAFETY: the caller passes a writable `bad`, or null.
    move |errno| unsafe { post::blame(errno, first, bad) }
}

traced! {
    fn ibv_close_device(context: *mut ibv_context) -> c_int
        = context::close_device, Always, "", |_| -1;
    fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr [()]) -> c_int
        = query::device, NeedsDevice, "ibv_query_device", errno;
    fn ibv_query_device_ex(
        context: *mut ibv_context, input: *const ibv_query_device_ex_input [()],
        attr: *mut ibv_device_attr_ex [()], size: usize [()]
    ) -> c_int = query::device_ex, NeedsDevice, "ibv_query_device", errno;
    fn ibv_query_port(
        context: *mut ibv_context, port_num: u8, attr: *mut ibv_port_attr [()], size: usize [()]
    ) -> c_int = query::port, NeedsDevice, "ibv_query_port", errno;
    fn ibv_query_port_compat(
        context: *mut ibv_context, port_num: u8, attr: *mut _compat_ibv_port_attr [()]
    ) -> c_int = query::port_compat, NeedsDevice, "ibv_query_port", errno;
    fn ibv_query_gid(context: *mut ibv_context, port_num: u8, index: c_int, gid: *mut ibv_gid [()])
        -> c_int = query::gid, NeedsDevice, "ibv_query_gid", |_| -1, [|_| show::output(gid.cast_const())];
    fn ibv_query_gid_ex(
        context: *mut ibv_context, port_num: u32, index: u32, entry: *mut ibv_gid_entry [()],
        flags: u32, size: usize [()]
    ) -> c_int = query::gid_ex, NeedsDevice, "ibv_query_gid", errno,
        [|_| show::output(&raw const (*entry).gid)];
    fn ibv_query_pkey(
        context: *mut ibv_context, port_num: u8, index: c_int, pkey: *mut __be16 [()]
    ) -> c_int = query::pkey, NeedsDevice, "", |_| -1;
    fn ibv_get_async_event(context: *mut ibv_context, event: *mut ibv_async_event [()]) -> c_int
        = context::get_async_event, Always, "", |_| -1, [|_| show::output((*event).event_type.0)];

    fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd
        = domain::alloc_pd, Creates("ibv_pd"), "ibv_alloc_pd", null;
    fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int
        = domain::dealloc_pd, Destroys(pd.addr()), "ibv_dealloc_pd", errno;
    fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: c_int) -> *mut ibv_mr
        = mr::reg_mr, Creates("ibv_mr"), "ibv_reg_mr", null, [|mr| show::output(mr)];
    fn ibv_reg_mr_iova(pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_int)
        -> *mut ibv_mr = mr::reg_mr_iova, Creates("ibv_mr"), "ibv_reg_mr", null, [|mr| show::output(mr)];
    fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd, addr: *mut c_void, length: usize, iova: u64, access: c_uint
    ) -> *mut ibv_mr = mr::reg_mr_iova2, Creates("ibv_mr"), "ibv_reg_mr", null, [|mr| show::output(mr)];
    fn ibv_reg_mr_ex(pd: *mut ibv_pd, attr: *mut ibv_mr_init_attr [attr.cast::<c_void>()])
        -> *mut ibv_mr = mr::reg_mr_ex, Creates("ibv_mr"), "ibv_reg_mr", null, [|mr| show::output(mr)];
    fn ibv_reg_buf_mr(
        pd: *mut ibv_pd, buf: *mut ibv_buf [()], addr: *mut c_void, length: usize, access: c_int
    ) -> *mut ibv_mr = mr::reg_buf_mr, Creates("ibv_mr"), "ibv_reg_mr", null, [|mr| show::output(mr)];
    fn ibv_reg_dmabuf_mr(
        pd: *mut ibv_pd, offset: u64, length: usize, iova: u64, fd: c_int, access: c_int
    ) -> *mut ibv_mr
        = foreign::reg_dmabuf_mr, Creates("ibv_mr"), "ibv_reg_mr", null, [|mr| show::output(mr)];
    fn ibv_rereg_mr(
        mr: *mut ibv_mr, flags: c_int, pd: *mut ibv_pd, addr: *mut c_void, length: usize,
        access: c_int
    ) -> c_int = mr::rereg_mr, NeedsDevice, "", |_| IBV_REREG_MR_ERR_INPUT.0;
    fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int = mr::dereg_mr, Destroys(mr.addr()), "ibv_dereg_mr", errno;
    fn ibv_alloc_mw(pd: *mut ibv_pd, type_: ibv_mw_type [type_.0]) -> *mut ibv_mw
        = window::alloc_mw, Creates("ibv_mw"), "ibv_alloc_mw", null;
    fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, bind: *mut ibv_mw_bind [bind.cast::<c_void>()])
        -> c_int = window::bind_mw, Always, "", errno;
    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> c_int = window::dealloc_mw, Destroys(mw.addr()), "", errno;
    fn ibv_alloc_dm(context: *mut ibv_context, attr: *mut ibv_alloc_dm_attr [attr.cast::<c_void>()])
        -> *mut ibv_dm = device_memory::alloc_dm, Creates("ibv_dm"), "", null;
    fn ibv_free_dm(dm: *mut ibv_dm) -> c_int = device_memory::free_dm, Destroys(dm.addr()), "", errno;

    fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel
        = cq::create_comp_channel, Creates("ibv_comp_channel"), "ibv_create_comp_channel", null;
    fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int
        = cq::destroy_comp_channel, Destroys(channel.addr()), "", errno;
    fn ibv_create_cq(
        context: *mut ibv_context, cqe: c_int, cq_context: *mut c_void,
        channel: *mut ibv_comp_channel, comp_vector: c_int
    ) -> *mut ibv_cq = cq::create_cq, Creates("ibv_cq"), "ibv_create_cq", null;
    fn ibv_create_cq_ex(context: *mut ibv_context, attr: *mut ibv_cq_init_attr_ex) -> *mut ibv_cq_ex
        = cq::create_cq_ex, Creates("ibv_cq"), "ibv_create_cq", null;
    fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int
        = cq::resize_cq, NeedsDevice, "ibv_resize_cq", errno;
    fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int
        = cq::destroy_cq, Destroys(cq.addr()), "ibv_destroy_cq", errno;
    fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int
        = cq::req_notify_cq, Always, "ibv_req_notify_cq", errno;
    fn ibv_get_cq_event(
        channel: *mut ibv_comp_channel, cq: *mut *mut ibv_cq [()], context: *mut *mut c_void [()]
    ) -> c_int = cq::get_cq_event, Always, "", |_| -1, [|_| show::output(*cq)];
    fn ibv_poll_cq(cq: *mut ibv_cq, num_entries: c_int, wc: *mut ibv_wc [()]) -> c_int
        = poll::poll_cq, Always, "ibv_poll_cq", |errno: c_int| -errno,
        [|count| show::polled(wc, count)];
    fn ibv_start_poll(cq: *mut ibv_cq_ex, attr: *mut ibv_poll_cq_attr [()]) -> c_int
        = poll::start_poll, Always, "ibv_poll_cq", errno, [|result| show::current(cq, result)];
    fn ibv_next_poll(cq: *mut ibv_cq_ex) -> c_int
        = poll::next_poll, Always, "", errno, [|result| show::current(cq, result)];

    fn ibv_create_qp(pd: *mut ibv_pd, attr: *mut ibv_qp_init_attr) -> *mut ibv_qp
        = qp::create_qp, Creates("ibv_qp"), "ibv_create_qp", null, [|qp| show::output(qp)];
    fn ibv_create_qp_ex(
        context: *mut ibv_context, attr: *mut ibv_qp_init_attr_ex [attr.cast::<ibv_qp_init_attr>()]
    ) -> *mut ibv_qp
        = qp::create_qp_ex, Creates("ibv_qp"), "ibv_create_qp", null, [|qp| show::output(qp)];
    fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr [Masked(attr, mask)], mask: c_int [()])
        -> c_int = qp::modify_qp, NeedsDevice, "ibv_modify_qp", errno;
    fn ibv_query_qp(
        qp: *mut ibv_qp, attr: *mut ibv_qp_attr [()], mask: c_int [()],
        init_attr: *mut ibv_qp_init_attr [()]
    ) -> c_int = qp::query_qp, NeedsDevice, "ibv_query_qp", errno, [|_| show::output(Masked(attr, mask))];
    fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int
        = qp::destroy_qp, Destroys(qp.addr()), "ibv_destroy_qp", errno;
    fn ibv_post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr [()])
        -> c_int = post::post_send, Always, "ibv_post_send", blame(wr, bad);
    fn ibv_wr_complete(qp: *mut ibv_qp_ex) -> c_int
        = post_ex::complete, Always, "ibv_post_send", |errno| { post_ex::abort(qp); errno };
    fn ibv_post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr [()])
        -> c_int = post::post_recv, Always, "ibv_post_recv", blame(wr, bad);

    fn ibv_create_srq(pd: *mut ibv_pd, attr: *mut ibv_srq_init_attr) -> *mut ibv_srq
        = srq::create_srq, Creates("ibv_srq"), "ibv_create_srq", null;
    fn ibv_create_srq_ex(
        context: *mut ibv_context, attr: *mut ibv_srq_init_attr_ex [attr.cast::<ibv_srq_init_attr>()]
    ) -> *mut ibv_srq = srq::create_srq_ex, Creates("ibv_srq"), "ibv_create_srq", null;
    fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> c_int
        = srq::modify_srq, NeedsDevice, "ibv_modify_srq", errno;
    fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int
        = srq::destroy_srq, Destroys(srq.addr()), "ibv_destroy_srq", errno;
    fn ibv_post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr [()])
        -> c_int = post::post_srq_recv, Always, "ibv_post_srq_recv", blame(wr, bad);
    fn ibv_post_srq_ops(
        srq: *mut ibv_srq, op: *mut ibv_ops_wr [op.cast::<c_void>()], bad: *mut *mut ibv_ops_wr [()]
    ) -> c_int = post::post_srq_ops, Always, "", blame(op, bad);

    fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah
        = address::create_ah, Creates("ibv_ah"), "ibv_create_ah", null;
    fn ibv_create_ah_from_wc(
        pd: *mut ibv_pd, wc: *mut ibv_wc [()], grh: *mut ibv_grh [()], port_num: u8
    ) -> *mut ibv_ah = address::create_ah_from_wc, Creates("ibv_ah"), "ibv_create_ah", null;
    fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int
        = address::destroy_ah, Destroys(ah.addr()), "ibv_destroy_ah", errno;
    fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int
        = address::attach_mcast, NeedsDevice, "ibv_attach_mcast", errno;
    fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, lid: u16) -> c_int
        = address::detach_mcast, Always, "", errno;
    fn ibv_create_flow(qp: *mut ibv_qp, attr: *mut ibv_flow_attr [attr.cast::<c_void>()])
        -> *mut ibv_flow = flow::create_flow, Creates("ibv_flow"), "ibv_create_flow", null;
    fn ibv_destroy_flow(flow: *mut ibv_flow) -> c_int
        = flow::destroy_flow, Destroys(flow.addr()), "", errno;
    fn ibv_open_xrcd(context: *mut ibv_context, attr: *mut ibv_xrcd_init_attr [attr.cast::<c_void>()])
        -> *mut ibv_xrcd = xrc::open_xrcd, Creates("ibv_xrcd"), "", null;
    fn ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> c_int = xrc::close_xrcd, Destroys(xrcd.addr()), "", errno;
}

/// Counts an opening, which no context could, and fails it if a fault asks for that.
pub(in crate::abi) fn check_opening(context: &Context) -> Result<()> {
    /// By the device and the fault.
    type Counts = HashMap<(u8, u64, i32), u64>;
    static OPENINGS: PerProcess<Mutex<Counts>> = PerProcess::new();
    let device = context.fabric.port_map.device;
    for fault in &context.settings.faults {
        if let Fault::Call("ibv_open_device", nth, errno) = *fault {
            let mut openings = unpoisoned(OPENINGS.get().lock());
            if *openings.entry((device, nth, errno)).and_modify(|count| *count += 1).or_insert(1)
                == nth
            {
                return Err(Error::new(Errno::from_raw_os_error(errno), "a fault asked for it"));
            }
        }
    }
    Ok(())
}
