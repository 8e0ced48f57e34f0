//! The C entry points. They check pointers, translate structures, and keep panics from C.
//!
//! Every function here has the contract of the verb that it implements: its pointers are null or
//! what the man page says, and objects are used only between their creation and destruction.
#![allow(unsafe_code)]

mod boundary;
mod context;
mod cq;
mod memory;
mod object;
mod poll;
mod post;
mod post_ex;
mod qp;
mod query;

use anyverbs_sys::{Extensions, Verbs};

/// `soft0`'s stand-ins for the functions that libibverbs exports.
pub static VERBS: Verbs = {
    let mut verbs = Verbs::UNSUPPORTED;
    verbs.ibv_get_device_list = context::get_device_list;
    verbs.ibv_free_device_list = context::free_device_list;
    verbs.ibv_get_device_name = context::get_device_name;
    verbs.ibv_get_device_guid = context::get_device_guid;
    verbs.ibv_open_device = context::open_device;
    verbs.ibv_close_device = context::close_device;
    verbs.ibv_get_async_event = context::get_async_event;
    verbs.ibv_ack_async_event = context::ack_async_event;
    verbs.ibv_fork_init = context::fork_init;
    verbs.ibv_is_fork_initialized = context::is_fork_initialized;

    verbs.ibv_query_device = query::device;
    verbs.ibv_query_port = query::port_compat;
    verbs.ibv_query_gid = query::gid;
    verbs._ibv_query_gid_ex = query::gid_ex;
    verbs._ibv_query_gid_table = query::gid_table;
    verbs.ibv_query_pkey = query::pkey;
    verbs.ibv_get_pkey_index = query::pkey_index;

    verbs.ibv_alloc_pd = memory::alloc_pd;
    verbs.ibv_dealloc_pd = memory::dealloc_pd;
    verbs.ibv_reg_mr = memory::reg_mr;
    verbs.ibv_reg_mr_iova = memory::reg_mr_iova;
    verbs.ibv_reg_mr_iova2 = memory::reg_mr_iova2;
    verbs.ibv_dereg_mr = memory::dereg_mr;
    verbs.ibv_alloc_buf = memory::alloc_buf;
    verbs.ibv_free_buf = memory::free_buf;
    verbs.ibv_reg_buf_mr = memory::reg_buf_mr;

    verbs.ibv_create_comp_channel = cq::create_comp_channel;
    verbs.ibv_destroy_comp_channel = cq::destroy_comp_channel;
    verbs.ibv_create_cq = cq::create_cq;
    verbs.ibv_destroy_cq = cq::destroy_cq;
    verbs.ibv_get_cq_event = cq::get_cq_event;
    verbs.ibv_ack_cq_events = cq::ack_cq_events;

    verbs.ibv_create_qp = qp::create_qp;
    verbs.ibv_qp_to_qp_ex = qp::qp_to_qp_ex;
    verbs.ibv_modify_qp = qp::modify_qp;
    verbs.ibv_query_qp = qp::query_qp;
    verbs.ibv_destroy_qp = qp::destroy_qp;
    verbs
};

/// What `soft0` offers beyond [`VERBS`].
pub static EXTENSIONS: Extensions = {
    let mut extensions = Extensions::NONE;
    extensions.take_last_error = Some(boundary::take_last_error);
    extensions.max_inline_data = Some(crate::limits::QP.max_inline_data);
    extensions.set_served = Some(context::set_served);
    extensions.reports_causes = true;
    extensions.prefers_classic = true;
    extensions
};
