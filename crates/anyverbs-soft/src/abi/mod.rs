//! The C entry points. They check pointers, translate structures, and keep panics from C.
//!
//! Each function may assume what its verb's man page requires: its pointers are null or valid, and
//! an object is used only between its creation and its destruction, when it is called *live*. The
//! helpers in `boundary` and `object` refuse a null pointer.
#![allow(unsafe_code)]

mod address;
mod boundary;
mod cm;
mod context;
mod cq;
mod device_memory;
mod devices;
mod domain;
mod flow;
mod foreign;
mod library;
mod mr;
mod object;
mod poll;
mod post;
mod post_ex;
mod qp;
mod query;
mod send_list;
mod srq;
mod trace;
mod unsupported;
mod window;
mod xrc;

use anyverbs_sys::Verbs;
use trace::verbs as traced;

use crate::extensions::Extensions;

/// `soft0`'s stand-ins for the functions that libibverbs exports.
pub static VERBS: Verbs = {
    let mut verbs = Verbs::UNSUPPORTED;
    verbs.ibv_get_device_list = devices::get_device_list;
    verbs.ibv_free_device_list = devices::free_list;
    verbs.ibv_get_device_name = devices::get_device_name;
    verbs.ibv_get_device_guid = devices::get_device_guid;
    verbs.ibv_open_device = context::open_device;
    verbs.ibv_close_device = traced::ibv_close_device;
    verbs.ibv_get_async_event = traced::ibv_get_async_event;
    verbs.ibv_ack_async_event = context::ack_async_event;
    verbs.ibv_fork_init = context::fork_init;
    verbs.ibv_is_fork_initialized = context::is_fork_initialized;

    verbs.ibv_query_device = traced::ibv_query_device;
    verbs.ibv_query_port = traced::ibv_query_port_compat;
    verbs.ibv_query_port_speed = query::port_speed;
    verbs.ibv_query_gid = traced::ibv_query_gid;
    verbs._ibv_query_gid_ex = traced::ibv_query_gid_ex;
    verbs._ibv_query_gid_table = query::gid_table;
    verbs.ibv_query_pkey = traced::ibv_query_pkey;
    verbs.ibv_get_pkey_index = query::pkey_index;

    verbs.ibv_alloc_pd = traced::ibv_alloc_pd;
    verbs.ibv_dealloc_pd = traced::ibv_dealloc_pd;
    verbs.ibv_reg_mr = traced::ibv_reg_mr;
    verbs.ibv_reg_mr_iova = traced::ibv_reg_mr_iova;
    verbs.ibv_reg_mr_iova2 = traced::ibv_reg_mr_iova2;
    verbs.ibv_reg_mr_ex = traced::ibv_reg_mr_ex;
    verbs.ibv_reg_buf_mr = traced::ibv_reg_buf_mr;
    verbs.ibv_reg_dmabuf_mr = traced::ibv_reg_dmabuf_mr;
    verbs.ibv_rereg_mr = traced::ibv_rereg_mr;
    verbs.ibv_dereg_mr = traced::ibv_dereg_mr;
    verbs.ibv_alloc_buf = library::alloc_buf;
    verbs.ibv_free_buf = library::free_buf;

    verbs.ibv_create_comp_channel = traced::ibv_create_comp_channel;
    verbs.ibv_destroy_comp_channel = traced::ibv_destroy_comp_channel;
    verbs.ibv_create_cq = traced::ibv_create_cq;
    verbs.ibv_resize_cq = traced::ibv_resize_cq;
    verbs.ibv_destroy_cq = traced::ibv_destroy_cq;
    verbs.ibv_get_cq_event = traced::ibv_get_cq_event;
    verbs.ibv_ack_cq_events = cq::ack_cq_events;

    verbs.ibv_create_qp = traced::ibv_create_qp;
    verbs.ibv_qp_to_qp_ex = qp::qp_to_qp_ex;
    verbs.ibv_modify_qp = traced::ibv_modify_qp;
    verbs.ibv_query_qp = traced::ibv_query_qp;
    verbs.ibv_query_qp_data_in_order = query::data_in_order;
    verbs.ibv_destroy_qp = traced::ibv_destroy_qp;

    verbs.ibv_create_srq = traced::ibv_create_srq;
    verbs.ibv_modify_srq = traced::ibv_modify_srq;
    verbs.ibv_query_srq = srq::query_srq;
    verbs.ibv_destroy_srq = traced::ibv_destroy_srq;

    verbs.ibv_create_ah = traced::ibv_create_ah;
    verbs.ibv_init_ah_from_wc = address::init_ah_from_wc;
    verbs.ibv_create_ah_from_wc = traced::ibv_create_ah_from_wc;
    verbs.ibv_destroy_ah = traced::ibv_destroy_ah;
    verbs.ibv_attach_mcast = traced::ibv_attach_mcast;
    verbs.ibv_detach_mcast = traced::ibv_detach_mcast;
    verbs
};

/// What `soft0` offers beyond [`VERBS`].
pub static EXTENSIONS: Extensions = Extensions {
    take_last_error: boundary::take_last_error,
    set_error_listener: boundary::set_error_listener,
    max_inline_data: crate::limits::QP.max_inline_data,
    device_count: devices::count,
    has_device: |device| devices::index_of(device).is_some(),
    open_device_with: context::open_device_with,
    dropped_packets: context::dropped_packets,
    inject_faults: trace::inject_faults,
    query_counters: trace::query_counters,
    trim_receives: qp::trim_receives,
    remote_peer: crate::device::Device::remote_peer,
    reg_copied_mr: foreign::reg_copied_mr,
    prepare_wait: cq::prepare_wait,
    cm: &cm::CM,
    create_event_channel_on: cm::create_event_channel_on,
};
