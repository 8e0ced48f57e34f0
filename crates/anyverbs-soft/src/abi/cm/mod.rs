//! The entry points of librdmacm. They move queue pairs with the ordinary verbs, on the thread
//! that calls or that takes the event.

mod address;
mod addrinfo;
mod channel;
mod connection;
mod cq;
mod default_context;
mod endpoint;
mod event;
mod id;
mod multicast;
mod options;
mod qp;
mod srq;

use std::ffi::{CStr, c_int};
use std::io;

use anyverbs_sys::CmVerbs;
pub(super) use channel::create_event_channel_on;

use super::boundary::take_last_error;
use crate::error::{Error, Result};

pub(super) static CM: CmVerbs = {
    let mut cm = CmVerbs::UNSUPPORTED;
    cm.rdma_get_devices = default_context::get_devices;
    cm.rdma_free_devices = super::devices::free_list;
    cm.rdma_create_event_channel = channel::create_event_channel;
    cm.rdma_destroy_event_channel = channel::destroy_event_channel;
    cm.rdma_event_str = channel::event_str;
    cm.rdma_get_cm_event = event::get_cm_event;
    cm.rdma_ack_cm_event = event::ack_cm_event;
    cm.rdma_write_cm_event = options::write_cm_event;

    cm.rdma_create_id = id::create_id;
    cm.rdma_destroy_id = id::destroy_id;
    cm.rdma_migrate_id = id::migrate_id;
    cm.rdma_set_option = options::set_option;
    cm.rdma_set_local_ece = options::set_local_ece;
    cm.rdma_get_remote_ece = options::get_remote_ece;
    cm.rdma_create_ep = endpoint::create_ep;
    cm.rdma_destroy_ep = endpoint::destroy_ep;
    cm.rdma_get_request = endpoint::get_request;

    cm.rdma_getaddrinfo = addrinfo::getaddrinfo;
    cm.rdma_freeaddrinfo = addrinfo::freeaddrinfo;
    cm.rdma_resolve_addrinfo = addrinfo::resolve_addrinfo;
    cm.rdma_query_addrinfo = addrinfo::query_addrinfo;
    cm.rdma_bind_addr = address::bind_addr;
    cm.rdma_listen = address::listen;
    cm.rdma_resolve_addr = address::resolve_addr;
    cm.rdma_resolve_route = address::resolve_route;
    cm.rdma_get_src_port = address::get_src_port;
    cm.rdma_get_dst_port = address::get_dst_port;

    cm.rdma_create_qp = qp::create_qp;
    cm.rdma_create_qp_ex = qp::create_qp_ex;
    cm.rdma_destroy_qp = qp::destroy_qp;
    cm.rdma_init_qp_attr = qp::init_qp_attr;
    cm.rdma_create_srq = srq::create_srq;
    cm.rdma_create_srq_ex = srq::create_srq_ex;
    cm.rdma_destroy_srq = srq::destroy_srq;

    cm.rdma_connect = connection::connect;
    cm.rdma_accept = connection::accept;
    cm.rdma_reject = connection::reject;
    cm.rdma_reject_ece = connection::reject_ece;
    cm.rdma_establish = connection::establish;
    cm.rdma_notify = connection::notify;
    cm.rdma_disconnect = connection::disconnect;

    cm.rdma_join_multicast = multicast::join_multicast;
    cm.rdma_join_multicast_ex = multicast::join_multicast_ex;
    cm.rdma_leave_multicast = multicast::leave_multicast;
    cm
};

/// The failure of the verb that was just called, which the error listener has been given already.
fn last_failure() -> Error {
    let (mut error, sentence) = (Error::from(io::Error::last_os_error()), take_last_error());
    if !sentence.is_null() {
        // SAFETY: it is a C string until this thread's next verb.
        error.0.reason = unsafe { CStr::from_ptr(sentence) }.to_string_lossy().into();
    }
    error.routine()
}

/// For a verb that returns 0 on success.
fn done(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(last_failure()) }
}

/// For a verb that returns an object or null.
fn made<T>(object: *mut T) -> Result<*mut T> {
    if object.is_null() { Err(last_failure()) } else { Ok(object) }
}
