//! The device list, contexts and asynchronous events.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use super::boundary::{input, is_null, minus_one, output, pointer, status};
use super::cq::CqObject;
use super::object::Object;
use super::qp::QpObject;
use super::{cq, poll, post, qp, query};
use crate::DEVICE_NAME;
use crate::device::Context;
use crate::device::attributes::{self, c_string};
use crate::error::{Error, Result};

type ContextObject = Object<verbs_context, Arc<Context>>;

static DEVICE: ibv_device = ibv_device {
    _ops: _ibv_device_ops { _dummy1: None, _dummy2: None },
    node_type: IBV_NODE_CA,
    transport_type: IBV_TRANSPORT_IB,
    name: c_string(DEVICE_NAME),
    dev_name: c_string(DEVICE_NAME),
    dev_path: [0; _],
    ibdev_path: [0; _],
};

fn device() -> *mut ibv_device {
    (&raw const DEVICE).cast_mut()
}

/// # Safety
/// `context` is null, or one of ours that lives for `'a`.
pub(super) unsafe fn context_of<'a>(context: *mut ibv_context) -> Result<&'a Arc<Context>> {
    if context.is_null() {
        return Err(is_null("context"));
    }
    // SAFETY: our contexts end a `verbs_context`, which begins an object.
    Ok(&unsafe { ContextObject::get("context", outer(context)) }?.state)
}

fn outer(context: *mut ibv_context) -> *mut verbs_context {
    context.wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
}

pub(super) unsafe extern "C" fn get_device_list(num_devices: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: the count is optional.
    let _ = unsafe { output("num_devices", num_devices, 1) };
    Box::into_raw(Box::new([device(), ptr::null_mut()])).cast()
}

pub(super) unsafe extern "C" fn free_device_list(list: *mut *mut ibv_device) {
    if !list.is_null() {
        // SAFETY: the list came from `get_device_list`.
        drop(unsafe { Box::from_raw(list.cast::<[*mut ibv_device; 2]>()) });
    }
}

pub(super) extern "C" fn get_device_name(_: *mut ibv_device) -> *const c_char {
    DEVICE.name.as_ptr()
}

pub(super) extern "C" fn get_device_guid(_: *mut ibv_device) -> __be64 {
    attributes::guid()
}

pub(super) extern "C" fn open_device(requested: *mut ibv_device) -> *mut ibv_context {
    pointer("open soft0", || {
        if requested != device() {
            return Err(Error::invalid("the device is not from its device list"));
        }
        let state = Context::open()?;
        let context = ibv_context {
            device: device(),
            ops: ibv_context_ops {
                _compat_query_device: Some(query::device),
                _compat_query_port: Some(query::port_compat),
                poll_cq: Some(poll::poll_cq),
                req_notify_cq: Some(cq::req_notify_cq),
                post_send: Some(post::post_send),
                post_recv: Some(post::post_recv),
                ..Default::default()
            },
            cmd_fd: -1,
            async_fd: state.events.fd(),
            num_comp_vectors: 1,
            abi_compat: ptr::without_provenance_mut(VERBS_ABI_IS_EXTENDED),
            ..Default::default()
        };
        let outer = verbs_context {
            query_port: Some(query::port),
            query_device_ex: Some(query::device_ex),
            query_rt_values: Some(query::rt_values),
            create_cq_ex: Some(cq::create_cq_ex),
            create_qp_ex: Some(qp::create_qp_ex),
            sz: size_of::<verbs_context>(),
            context,
            ..Default::default()
        };
        Ok(Object::create(outer, state)
            .wrapping_byte_add(offset_of!(verbs_context, context))
            .cast())
    })
}

pub(super) unsafe extern "C" fn close_device(context: *mut ibv_context) -> c_int {
    // SAFETY: the verb's contract.
    minus_one("close soft0", || unsafe {
        context_of(context)?.close();
        ContextObject::destroy(outer(context));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn set_served(context: *mut ibv_context, served: bool) {
    // SAFETY: the extension's contract.
    if let Ok(context) = unsafe { context_of(context) } {
        context.served.store(served, Relaxed);
    }
}

pub(super) unsafe extern "C" fn get_async_event(
    context: *mut ibv_context,
    event: *mut ibv_async_event,
) -> c_int {
    minus_one("get an asynchronous event", || {
        // SAFETY: the verb's contract.
        let context = unsafe { context_of(context)? };
        if event.is_null() {
            return Err(is_null("event"));
        }
        let (source, event_type) = context.events.pop()?;
        let mut value = ibv_async_event { event_type, ..Default::default() };
        // The union's pointers coincide.
        value.element.qp = source.handle.load(Relaxed).cast();
        // SAFETY: the verb's contract.
        unsafe { output("event", event, value) }
    })
}

pub(super) unsafe extern "C" fn ack_async_event(event: *mut ibv_async_event) {
    // SAFETY: the event came from `get_async_event`, and its object waits for this call.
    status("acknowledge an event", || unsafe {
        let event = input("event", event)?;
        let source = Arc::clone(match event.event_type {
            IBV_EVENT_CQ_ERR => &CqObject::get("cq", event.element.cq)?.state.cq.source,
            _ => &QpObject::get("qp", event.element.qp)?.state.qp.source,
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
