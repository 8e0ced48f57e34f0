//! The C entry points. They check pointers, translate structures, and keep panics from C.
//!
//! Every function here has the contract of the verb that it implements: its pointers are null or
//! what the man page says, and objects are used only between their creation and destruction.
#![allow(unsafe_code)]

mod address;
mod boundary;
mod cm;
mod context;
mod cq;
mod device_memory;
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
mod unsupported;
mod watch;
mod window;
mod xrc;

use anyverbs_sys::Verbs;
use watch::verbs as watched;

use crate::extensions::Extensions;

/// `soft0`'s stand-ins for the functions that libibverbs exports.
pub static VERBS: Verbs = {
    let mut verbs = Verbs::UNSUPPORTED;
    verbs.ibv_get_device_list = context::get_device_list;
    verbs.ibv_free_device_list = context::free_device_list;
    verbs.ibv_get_device_name = context::get_device_name;
    verbs.ibv_get_device_guid = context::get_device_guid;
    verbs.ibv_open_device = context::open_device;
    verbs.ibv_close_device = watched::ibv_close_device;
    verbs.ibv_get_async_event = watched::ibv_get_async_event;
    verbs.ibv_ack_async_event = context::ack_async_event;
    verbs.ibv_fork_init = context::fork_init;
    verbs.ibv_is_fork_initialized = context::is_fork_initialized;

    verbs.ibv_query_device = watched::ibv_query_device;
    verbs.ibv_query_port = watched::ibv_query_port_compat;
    verbs.ibv_query_port_speed = query::port_speed;
    verbs.ibv_query_gid = watched::ibv_query_gid;
    verbs._ibv_query_gid_ex = watched::ibv_query_gid_ex;
    verbs._ibv_query_gid_table = query::gid_table;
    verbs.ibv_query_pkey = watched::ibv_query_pkey;
    verbs.ibv_get_pkey_index = query::pkey_index;

    verbs.ibv_alloc_pd = watched::ibv_alloc_pd;
    verbs.ibv_dealloc_pd = watched::ibv_dealloc_pd;
    verbs.ibv_reg_mr = watched::ibv_reg_mr;
    verbs.ibv_reg_mr_iova = watched::ibv_reg_mr_iova;
    verbs.ibv_reg_mr_iova2 = watched::ibv_reg_mr_iova2;
    verbs.ibv_reg_mr_ex = watched::ibv_reg_mr_ex;
    verbs.ibv_reg_buf_mr = watched::ibv_reg_buf_mr;
    verbs.ibv_reg_dmabuf_mr = watched::ibv_reg_dmabuf_mr;
    verbs.ibv_rereg_mr = watched::ibv_rereg_mr;
    verbs.ibv_dereg_mr = watched::ibv_dereg_mr;
    verbs.ibv_alloc_buf = library::alloc_buf;
    verbs.ibv_free_buf = library::free_buf;

    verbs.ibv_create_comp_channel = watched::ibv_create_comp_channel;
    verbs.ibv_destroy_comp_channel = watched::ibv_destroy_comp_channel;
    verbs.ibv_create_cq = watched::ibv_create_cq;
    verbs.ibv_resize_cq = watched::ibv_resize_cq;
    verbs.ibv_destroy_cq = watched::ibv_destroy_cq;
    verbs.ibv_get_cq_event = watched::ibv_get_cq_event;
    verbs.ibv_ack_cq_events = cq::ack_cq_events;

    verbs.ibv_create_qp = watched::ibv_create_qp;
    verbs.ibv_qp_to_qp_ex = qp::qp_to_qp_ex;
    verbs.ibv_modify_qp = watched::ibv_modify_qp;
    verbs.ibv_query_qp = watched::ibv_query_qp;
    verbs.ibv_query_qp_data_in_order = query::data_in_order;
    verbs.ibv_destroy_qp = watched::ibv_destroy_qp;

    verbs.ibv_create_srq = watched::ibv_create_srq;
    verbs.ibv_modify_srq = watched::ibv_modify_srq;
    verbs.ibv_query_srq = srq::query_srq;
    verbs.ibv_destroy_srq = watched::ibv_destroy_srq;

    verbs.ibv_create_ah = watched::ibv_create_ah;
    verbs.ibv_init_ah_from_wc = address::init_ah_from_wc;
    verbs.ibv_create_ah_from_wc = watched::ibv_create_ah_from_wc;
    verbs.ibv_destroy_ah = watched::ibv_destroy_ah;
    verbs.ibv_attach_mcast = watched::ibv_attach_mcast;
    verbs.ibv_detach_mcast = watched::ibv_detach_mcast;
    verbs
};

/// What `soft0` offers beyond [`VERBS`].
pub static EXTENSIONS: Extensions = Extensions {
    take_last_error: boundary::take_last_error,
    set_error_listener: boundary::set_error_listener,
    max_inline_data: crate::limits::QP.max_inline_data,
    open_device_with: context::open_device_with,
    dropped_packets: context::dropped_packets,
    inject_faults: watch::inject_faults,
    query_counters: watch::query_counters,
    reg_copied_mr: foreign::reg_copied_mr,
    prepare_wait: cq::prepare_wait,
    cm: &cm::CM,
    create_event_channel_on: cm::create_event_channel_on,
};
