//! Contexts and asynchronous events.

use std::ffi::c_int;
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use super::boundary::{input, is_null, minus_one, output, pointer, status};
use super::cq::CqObject;
use super::object::Object;
use super::qp::QpObject;
use super::srq::SrqObject;
use super::trace::{self, verbs as traced};
use super::{
    cq, device_memory, devices, domain, library, mr, poll, post, qp, query, srq, unsupported, xrc,
};
use crate::device::Context;
use crate::error::{Error, Result};
use crate::extensions::Options;

type ContextObject = Object<verbs_context, Arc<Context>>;

/// # Safety
/// `context` is null, or one of ours that lives for `'a`.
pub(super) unsafe fn context_of<'a>(context: *mut ibv_context) -> Result<&'a Arc<Context>> {
    // SAFETY: our contexts end a `verbs_context`, which begins an object.
    Ok(&unsafe { ContextObject::get("context", outer(context)) }?.state)
}

/// The same, for the verbs that also work on a context inherited through `fork`.
pub(super) unsafe fn any_context<'a>(context: *mut ibv_context) -> Result<&'a Arc<Context>> {
    // SAFETY: our contexts end a `verbs_context`, which begins an object.
    Ok(&unsafe { ContextObject::any("context", outer(context)) }?.state)
}

fn outer(context: *mut ibv_context) -> *mut verbs_context {
    if context.is_null() {
        return ptr::null_mut();
    }
    context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
}

pub(super) extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    match devices::index_of(device) {
        Some(index) => open_device_with(index, &Options::default()),
        None => {
            pointer("open the device", || Err(Error::invalid("it is not from the device list")))
        }
    }
}

pub(super) fn open_device_with(index: u8, options: &Options) -> *mut ibv_context {
    let name = anyverbs_proto::device::name(index);
    pointer(&format!("open {name}"), || {
        let state = Context::open(index, options)?;
        traced::check_opening(&state).inspect_err(|_| state.close())?;
        let mut ops = ibv_context_ops {
            _compat_query_device: Some(traced::ibv_query_device),
            _compat_query_port: Some(traced::ibv_query_port_compat),
            poll_cq: Some(poll::poll_cq),
            req_notify_cq: Some(cq::req_notify_cq),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            post_srq_recv: Some(post::post_srq_recv),
            alloc_mw: Some(traced::ibv_alloc_mw),
            bind_mw: Some(traced::ibv_bind_mw),
            dealloc_mw: Some(traced::ibv_dealloc_mw),
            ..Default::default()
        };
        if state.settings.traces_verbs() {
            trace::start();
            ops.poll_cq = Some(traced::ibv_poll_cq);
            ops.req_notify_cq = Some(traced::ibv_req_notify_cq);
            ops.post_send = Some(traced::ibv_post_send);
            ops.post_recv = Some(traced::ibv_post_recv);
            ops.post_srq_recv = Some(traced::ibv_post_srq_recv);
        }
        let context = ibv_context {
            device: devices::device(index),
            ops,
            // There is no kernel to command, but programs duplicate this and expect that to work.
            cmd_fd: state.events.fd(),
            async_fd: state.events.fd(),
            num_comp_vectors: 1,
            abi_compat: ptr::without_provenance_mut(VERBS_ABI_IS_EXTENDED),
            ..Default::default()
        };
        let outer = verbs_context {
            query_port: Some(traced::ibv_query_port),
            query_device_ex: Some(traced::ibv_query_device_ex),
            query_rt_values: Some(query::rt_values),
            create_cq_ex: Some(traced::ibv_create_cq_ex),
            create_qp_ex: Some(traced::ibv_create_qp_ex),
            modify_cq: Some(cq::modify_cq),
            create_srq_ex: Some(traced::ibv_create_srq_ex),
            post_srq_ops: Some(traced::ibv_post_srq_ops),
            modify_qp_rate_limit: Some(qp::modify_qp_rate_limit),
            ibv_create_flow: Some(traced::ibv_create_flow),
            ibv_destroy_flow: Some(traced::ibv_destroy_flow),
            get_srq_num: Some(srq::get_srq_num),
            open_xrcd: Some(traced::ibv_open_xrcd),
            close_xrcd: Some(traced::ibv_close_xrcd),
            open_qp: Some(xrc::open_qp),
            alloc_td: Some(domain::alloc_td),
            dealloc_td: Some(domain::dealloc_td),
            alloc_parent_domain: Some(domain::alloc_parent_domain),
            reg_mr_ex: Some(traced::ibv_reg_mr_ex),
            alloc_null_mr: Some(mr::alloc_null_mr),
            advise_mr: Some(mr::advise_mr),
            alloc_dm: Some(traced::ibv_alloc_dm),
            free_dm: Some(traced::ibv_free_dm),
            reg_dm_mr: Some(device_memory::reg_dm_mr),
            alloc_buf: Some(library::alloc_buf),
            free_buf: Some(library::free_buf),
            sz: size_of::<verbs_context>(),
            context,
            ..unsupported::operations()
        };
        let logs = state.settings.logs;
        let opened =
            Object::create(outer, state).wrapping_byte_add(offset_of!(verbs_context, context));
        if logs {
            crate::error::say(format_args!("ibv_open_device(device={name}) = {opened:p}"));
        }
        Ok(opened.cast())
    })
}

pub(super) unsafe extern "C" fn close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the program passes a live `context`, or null.
    minus_one("close the device", || unsafe {
        let Some(object) = ContextObject::own("context", outer(context))? else { return Ok(()) };
        let has_leftovers = !object.state.objects.is_empty();
        object.state.close();
        if !has_leftovers {
            return ContextObject::destroy("context", outer(context), |_| Ok(()));
        }
        // Their C structures point to this one.
        ContextObject::close(outer(context).cast());
        Ok(())
    })
}

pub(super) unsafe extern "C" fn dropped_packets(context: *mut ibv_context) -> u64 {
    // SAFETY: the program passes a live `context`, or null.
    unsafe { any_context(context) }.map_or(0, |context| context.sockets.dropped.load(Relaxed))
}

/// Whether an event that this device raises has a pointer for its element, and not a port's number.
fn names_object(kind: ibv_event_type) -> bool {
    matches!(
        kind,
        IBV_EVENT_CQ_ERR
            | IBV_EVENT_SRQ_LIMIT_REACHED
            | IBV_EVENT_QP_FATAL
            | IBV_EVENT_QP_REQ_ERR
            | IBV_EVENT_QP_ACCESS_ERR
            | IBV_EVENT_COMM_EST
            | IBV_EVENT_SQ_DRAINED
            | IBV_EVENT_PATH_MIG
            | IBV_EVENT_PATH_MIG_ERR
            | IBV_EVENT_QP_LAST_WQE_REACHED
    )
}

pub(super) unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    minus_one("get an asynchronous event", || {
        // SAFETY: the program passes a live `context`, or null. The clone outlasts a close by
        // another thread.
        let context = Arc::clone(unsafe { context_of(context)? });
        if event.is_null() {
            return Err(is_null("event"));
        }
        let (source, event_type) = context.events.pop()?;
        let mut value = ibv_async_event { event_type, ..Default::default() };
        if names_object(event_type) {
            // The union's pointers coincide.
            value.element.qp = source.handle();
        } else {
            value.element.port_num = source.handle::<()>().addr() as c_int;
        }
        // SAFETY: the program passes a writable `event`, or null.
        unsafe { output("event", event, value) }
    })
}

pub(super) unsafe extern "C" fn ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the event came from `get_async_event`, and its object waits for this call.
    status("acknowledge an event", || unsafe {
        let event = input("event", event)?;
        let source = Arc::clone(match event.event_type {
            kind if !names_object(kind) => return Ok(()),
            IBV_EVENT_CQ_ERR => &CqObject::get("cq", event.element.cq)?.state.poller.cq.source,
            IBV_EVENT_SRQ_LIMIT_REACHED => {
                &SrqObject::get("srq", event.element.srq)?.state.srq.source
            }
            _ => &QpObject::get("qp", event.element.qp)?.state.qp.config.source,
        });
        source.acknowledge(1);
        Ok(())
    });
}

/// Nothing is pinned, so a fork needs no preparation.
pub(super) extern "C" fn fork_init() -> c_int {
    0
}

pub(super) extern "C" fn is_fork_initialized() -> ibv_fork_status {
    IBV_FORK_UNNEEDED
}
