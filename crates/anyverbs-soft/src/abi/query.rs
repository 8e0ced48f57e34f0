//! The verbs that read the device's attributes.

use std::ffi::c_int;
use std::mem::offset_of;

use anyverbs_sys::*;
use rustix::io::Errno;

use super::boundary::{attempt, input, minus_one, output, output_sized, status};
use super::context::any_context;
use crate::cq::Cq;
use crate::device::Context;
use crate::error::{Error, Result, known_bits};
use crate::limits::CHECK;
use crate::nic::{Gid, attributes};

pub(super) fn check_port(context: &Context, port_num: impl Into<u32>) -> Result<()> {
    Ok(CHECK.within("port_num", port_num.into(), 1..=context.fabric.ports().into())?)
}

pub(super) unsafe extern "C" fn device(
    context: *mut ibv_context,
    attr: *mut ibv_device_attr,
) -> c_int {
    // SAFETY: the classic attributes begin the extended ones.
    unsafe { device_ex(context, std::ptr::null(), attr.cast(), size_of::<ibv_device_attr>()) }
}

pub(super) unsafe extern "C" fn device_ex(
    context: *mut ibv_context,
    request: *const ibv_query_device_ex_input,
    attr: *mut ibv_device_attr_ex,
    attr_size: usize,
) -> c_int {
    // SAFETY: the program passes a live `context`, a readable `request` and `attr_size` writable
    // bytes, or null.
    status("query the device", || unsafe {
        let fabric = &any_context(context)?.fabric;
        known_bits("comp_mask", request.as_ref().map_or(0, |request| request.comp_mask), 0)?;
        output_sized("attr", attr, attr_size, attributes::device(fabric))
    })
}

pub(super) unsafe extern "C" fn port_compat(
    context: *mut ibv_context,
    port_num: u8,
    attr: *mut _compat_ibv_port_attr,
) -> c_int {
    // SAFETY: the oldest form of the structure ends here.
    unsafe { port(context, port_num, attr.cast(), offset_of!(ibv_port_attr, port_cap_flags2)) }
}

pub(super) unsafe extern "C" fn port(
    context: *mut ibv_context,
    port_num: u8,
    attr: *mut ibv_port_attr,
    attr_size: usize,
) -> c_int {
    // SAFETY: the program passes a live `context` and `attr_size` writable bytes, or null.
    status("query a port", || unsafe {
        let context = any_context(context)?;
        check_port(context, port_num)?;
        output_sized("port_attr", attr, attr_size, attributes::query_port(context, port_num))
    })
}

pub(super) unsafe extern "C" fn port_speed(
    context: *mut ibv_context,
    port_num: u32,
    speed: *mut u64,
) -> c_int {
    // SAFETY: the program passes a live `context` and a writable `speed`, or null.
    status("query a port", || unsafe {
        check_port(any_context(context)?, port_num)?;
        output("speed", speed, attributes::PORT_SPEED)
    })
}

/// Only a message's last byte is sure to land last, which is less than this verb can promise.
pub(super) extern "C" fn data_in_order(_: *mut ibv_qp, _: ibv_wr_opcode, _: u32) -> c_int {
    0
}

/// `None` stands for an entry whose address has been removed.
fn gid_entry(context: &Context, port_num: u32, index: i64) -> Result<Option<ibv_gid_entry>> {
    check_port(context, port_num)?;
    let (gids, number) = (context.gids.current(), port_num as u8);
    let port = gids.port(number);
    CHECK.at_most("the GID index", index, port.table_len() as u64 - 1)?;
    Ok(port.gid(index as u8).map(|gid| describe(context, number, (index as u8, gid))))
}

fn describe(context: &Context, port: u8, (index, gid): (u8, &Gid)) -> ibv_gid_entry {
    let is_infiniband = context.fabric.is_infiniband;
    ibv_gid_entry {
        gid: gid.address.into(),
        gid_index: index.into(),
        port_num: port.into(),
        gid_type: if is_infiniband { IBV_GID_TYPE_IB.0 } else { IBV_GID_TYPE_ROCE_V2.0 },
        ndev_ifindex: if is_infiniband { 0 } else { gid.interface },
    }
}

pub(super) unsafe extern "C" fn gid(
    context: *mut ibv_context,
    port_num: u8,
    index: c_int,
    gid: *mut ibv_gid,
) -> c_int {
    // SAFETY: the program passes a live `context` and a writable `gid`, or null.
    minus_one("query a GID", || unsafe {
        let entry = gid_entry(any_context(context)?, port_num.into(), index.into())?;
        output("gid", gid, entry.unwrap_or_default().gid)
    })
}

fn check_entry_request(flags: u32, entry_size: usize) -> Result<()> {
    known_bits("flags", flags, 0)?;
    Ok(CHECK.within("entry_size", entry_size, size_of::<ibv_gid_entry>() as u64..=4096)?)
}

pub(super) unsafe extern "C" fn gid_ex(
    context: *mut ibv_context,
    port_num: u32,
    index: u32,
    entry: *mut ibv_gid_entry,
    flags: u32,
    entry_size: usize,
) -> c_int {
    // SAFETY: the program passes a live `context` and `entry_size` writable bytes, or null.
    status("query a GID", || unsafe {
        check_entry_request(flags, entry_size)?;
        let value = gid_entry(any_context(context)?, port_num, index.into())?;
        let value =
            value.ok_or_else(|| Error::new(Errno::NODATA, "the entry is empty").routine())?;
        output_sized("entry", entry, entry_size, value)
    })
}

pub(super) unsafe extern "C" fn gid_table(
    context: *mut ibv_context,
    entries: *mut ibv_gid_entry,
    max_entries: usize,
    flags: u32,
    entry_size: usize,
) -> isize {
    // SAFETY: the program passes a live `context` and room for `max_entries` of `entry_size` bytes,
    // or null. No more than that many are written.
    let count = attempt("query the GID table", || unsafe {
        let context = any_context(context)?;
        let gids = context.gids.current();
        let all = gids.ports().flat_map(|(number, port)| port.gids().map(move |gid| (number, gid)));
        let count = all.clone().count();
        check_entry_request(flags, entry_size)?;
        CHECK.within("max_entries", max_entries, count as u64..=u64::MAX)?;
        for (place, (port, gid)) in all.enumerate() {
            let entry = describe(context, port, gid);
            let target = entries.wrapping_byte_add(place * entry_size);
            output_sized("entries", target, entry_size, entry)?;
        }
        Ok(count as isize)
    });
    count.unwrap_or_else(|errno| -errno as isize)
}

pub(super) unsafe extern "C" fn pkey(
    context: *mut ibv_context,
    port_num: u8,
    index: c_int,
    pkey: *mut __be16,
) -> c_int {
    // SAFETY: the program passes a live `context` and a writable `pkey`, or null.
    minus_one("query a partition key", || unsafe {
        let context = any_context(context)?;
        check_port(context, port_num)?;
        CHECK.at_most("the key index", index, context.fabric.pkeys.len() as u64 - 1)?;
        output("pkey", pkey, context.fabric.pkeys[index as usize].to_be())
    })
}

pub(super) unsafe extern "C" fn pkey_index(
    context: *mut ibv_context,
    port_num: u8,
    pkey: __be16,
) -> c_int {
    let index = attempt("find a partition key", || {
        // SAFETY: the program passes a live `context`, or null.
        let (context, pkey) = (unsafe { any_context(context)? }, u16::from_be(pkey));
        check_port(context, port_num)?;
        let index = context.fabric.pkeys.iter().position(|&own| own == pkey);
        index.ok_or_else(|| {
            Error::new(Errno::NOENT, format_args!("the port has no key {pkey:#06x}"))
        })
    });
    index.map_or(-1, |index| index as c_int)
}

pub(super) unsafe extern "C" fn rt_values(
    _: *mut ibv_context,
    values: *mut ibv_values_ex,
) -> c_int {
    // SAFETY: the program passes a writable `values`, or null.
    status("read the device's clock", || unsafe {
        let mut result = *input("values", values)?;
        known_bits("comp_mask", result.comp_mask, IBV_VALUES_MASK_RAW_CLOCK)?;
        // Cards put the whole count of ticks here.
        result.raw_clock.tv_sec = 0;
        result.raw_clock.tv_nsec = crate::os::nanoseconds(Cq::CLOCK).cast_signed();
        output("values", values, result)
    })
}
