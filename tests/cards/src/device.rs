//! Listing, opening and querying the cards.

use std::ffi::{c_char, c_int};
use std::mem::offset_of;
use std::ptr::null_mut;
use std::sync::OnceLock;

use anyverbs_soft::EXTENSIONS;
use anyverbs_soft::extensions::Options;
use anyverbs_sys::*;

use crate::card::{CARDS, Card};
use crate::driver::Driver;
use crate::routes::GID_TABLE_LEN;
use crate::{Functions, cq, qp, refuse};

/// The operations of a context as `soft0` opens it.
static SOFT: OnceLock<Functions<verbs_context>> = OnceLock::new();

pub(crate) fn soft() -> &'static verbs_context {
    &SOFT.get().expect("a context has been opened").0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device {
    // SAFETY: `count` is null or writable.
    unsafe { count.as_mut() }.into_iter().for_each(|count| *count = CARDS.len() as c_int);
    let list = CARDS.iter().map(Card::as_device).chain([null_mut()]);
    Box::into_raw(list.collect::<Box<[_]>>()).cast()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    // SAFETY: the list is a box of this length.
    drop(unsafe { Box::from_raw(std::ptr::slice_from_raw_parts_mut(list, CARDS.len() + 1)) });
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
    // SAFETY: the device is a card's.
    unsafe { (*device).name.as_ptr() }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    // SAFETY: the device is a card's, and a context of `soft0` ends a `verbs_context`.
    let (card, outer) = unsafe {
        let card = &*device.cast::<Card>();
        let options = Options { is_infiniband: Some(card.is("ib")), ..Default::default() };
        let context = (EXTENSIONS.open_device_with)(0, &options);
        if context.is_null() {
            return context;
        }
        (card, &mut *context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>())
    };
    SOFT.get_or_init(|| Functions(*outer));
    outer.context.device = device;
    outer.query_device_ex = Some(query_device_ex);
    outer.query_port = Some(query_port);
    // The tables in providers/bnxt_re/main.c:94, providers/irdma/umain.c:87 and their like.
    let driver = card.driver;
    let lacks = |drivers: &[Driver]| drivers.contains(&driver);
    outer.create_cq_ex = Some(cq::create_cq_ex as _)
        .filter(|_| card.is("cq_ex") || !lacks(&[Driver::BnxtRe, Driver::Erdma]));
    outer.create_qp_ex = Some(qp::create_qp_ex as _)
        .filter(|_| !lacks(&[Driver::Irdma, Driver::Iwarp, Driver::Erdma]));
    let ops = &mut outer.context.ops;
    if lacks(&[Driver::BnxtRe, Driver::Erdma, Driver::Hns, Driver::Efa]) && !card.is("windows") {
        ops.alloc_mw = Some(alloc_no_window);
    }
    ops.poll_cq = Some(cq::poll_cq);
    ops.post_send = Some(qp::post_send);
    ops.post_recv = Some(qp::post_recv);
    ops.post_srq_recv = Some(qp::post_srq_recv);
    &raw mut outer.context
}

/// libibverbs/dummy_ops.c puts this in place of a missing operation.
extern "C" fn alloc_no_window(_: *mut ibv_pd, _: ibv_mw_type) -> *mut ibv_mw {
    refuse(libc::EOPNOTSUPP)
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    input: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    assert_eq!(size, size_of::<ibv_device_attr_ex>());
    // SAFETY: the context is open, and `attr` is writable.
    let (result, card, attr) = unsafe {
        (soft().query_device_ex.unwrap()(context, input, attr, size), Card::of(context), &mut *attr)
    };
    card.driver.describe(attr);
    if card.is("rebranded") {
        attr.orig_attr.vendor_id = 0x02_00_01;
    }
    if card.is("small_mr") {
        attr.orig_attr.max_mr_size = 1 << 20;
    }
    result
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    attr: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    // SAFETY: the context is open, and `attr` is writable.
    let (result, card, attr) = unsafe {
        (soft().query_port.unwrap()(context, port, attr, size), Card::of(context), &mut *attr)
    };
    if card.is("down") {
        attr.state = IBV_PORT_DOWN;
    }
    if card.is("grh") {
        attr.flags = IBV_QPF_GRH_REQUIRED;
    }
    if !card.is("ib") {
        attr.gid_tbl_len = GID_TABLE_LEN;
    }
    // Linux's `efa_query_port` sets none.
    if card.driver == Driver::Efa {
        attr.link_layer = IBV_LINK_LAYER_UNSPECIFIED as u8;
    }
    result
}
