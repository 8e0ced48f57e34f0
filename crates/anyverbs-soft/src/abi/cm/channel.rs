//! Event channels, and the names of events.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use anyverbs_sys::*;

use super::default_context::{Contexts, DefaultContext};
use crate::abi::boundary::{pointer, status};
use crate::abi::object::Object;
use crate::cm::Channel;
use crate::error::Result;
use crate::nic::EventQueue;

pub(super) type ChannelObject = Object<rdma_event_channel, ChannelState>;

pub(super) struct ChannelState {
    pub(super) contexts: Contexts,
    pub(super) queue: Channel,
}

const CREATE: &str = "create an event channel";

pub(super) fn create(contexts: Contexts) -> Result<*mut rdma_event_channel> {
    let queue = Arc::new(EventQueue::new()?);
    let c = rdma_event_channel { fd: queue.fd() };
    Ok(ChannelObject::create(c, ChannelState { contexts, queue }))
}

pub(super) extern "C" fn create_event_channel() -> *mut rdma_event_channel {
    pointer(CREATE, || create(DefaultContext::standard()?))
}

pub(in crate::abi) unsafe extern "C" fn create_event_channel_on(
    context: *mut ibv_context,
) -> *mut rdma_event_channel {
    // SAFETY: the program passes a live `context`, or null.
    pointer(CREATE, || create([unsafe { DefaultContext::on(context)? }].into()))
}

pub(super) unsafe extern "C" fn destroy_event_channel(channel: *mut rdma_event_channel) {
    // SAFETY: the program passes a live `channel`, or null.
    status("destroy the event channel", || unsafe {
        ChannelObject::destroy("channel", channel, |_| Ok(()))
    });
}

pub(super) extern "C" fn event_str(event: rdma_cm_event_type) -> *const c_char {
    const NAMES: [&CStr; 20] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
        c"RDMA_CM_EVENT_ADDRINFO_RESOLVED",
        c"RDMA_CM_EVENT_ADDRINFO_ERROR",
        c"RDMA_CM_EVENT_USER",
        c"RDMA_CM_EVENT_INTERNAL",
    ];
    NAMES.get(event.0 as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr()
}
