//! Classic and extended polling.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::slice;

use anyverbs_sys::*;

use super::boundary::{attempt, is_null, output};
use super::cq::CqObject;
use super::trace::verbs as traced;
use crate::engine::PollState;
use crate::error::{Result, known_bits};
use crate::limits::CHECK;

const POLL: &str = "poll the completion queue";

pub(super) unsafe extern "C" fn poll_cq(
    cq: *mut ibv_cq,
    num_entries: c_int,
    wc: *mut ibv_wc,
) -> c_int {
    let polled = attempt(
        POLL,
        #[inline(always)]
        || {
            // SAFETY: `ibv_poll_cq` takes a live CQ.
            let poller = &*unsafe { CqObject::get("cq", cq)? }.state.poller;
            let array = match wc.cast::<MaybeUninit<ibv_wc>>() {
                // SAFETY: the array has `num_entries` elements, and is ours until the call returns.
                start if num_entries > 0 && !start.is_null() => unsafe {
                    slice::from_raw_parts_mut(start, num_entries as usize)
                },
                _ => empty_array(num_entries)?,
            };
            Ok(poller.poll(array)? as c_int)
        },
    );
    polled.unwrap_or_else(|errno| -errno)
}

/// Checks the arguments of a poll that can return nothing.
#[cold]
fn empty_array<'a>(num_entries: c_int) -> Result<&'a mut [MaybeUninit<ibv_wc>]> {
    CHECK.at_most("num_entries", num_entries, c_int::MAX as u64)?;
    if num_entries > 0 { Err(is_null("wc")) } else { Ok(&mut []) }
}

/// Makes the next completion the current one, if there is one.
#[inline(always)]
fn advance(object: &CqObject, state: &mut PollState) -> c_int {
    let Some(cqe) = object.state.poller.take(state) else { return libc::ENOENT };
    object.state.current.set(*cqe);
    let c = object.c.get();
    // SAFETY: these two fields belong to whoever holds the poller's lock.
    unsafe { ((*c).wr_id, (*c).status) = (cqe.wr_id, cqe.status()) };
    0
}

pub(super) unsafe extern "C" fn start_poll(
    cq: *mut ibv_cq_ex,
    attr: *mut ibv_poll_cq_attr,
) -> c_int {
    let started = attempt(
        POLL,
        #[inline(always)]
        || {
            // SAFETY: the program passes a live `cq` and a readable `attr`, or null. Cards allow a
            // null `attr`.
            let (object, attr) = unsafe { (CqObject::get("cq", cq)?, attr.as_ref()) };
            known_bits("comp_mask", attr.map_or(0, |attr| attr.comp_mask), 0)?;
            let mut state = object.state.poller.state.lock();
            object.state.poller.refill(&mut state)?;
            let result = advance(object, &mut state);
            if result == 0 {
                // `end_poll` unlocks.
                mem::forget(state);
            }
            Ok(result)
        },
    );
    started.unwrap_or_else(|errno| errno)
}

pub(super) unsafe extern "C" fn next_poll(cq: *mut ibv_cq_ex) -> c_int {
    // SAFETY: this follows a successful `start_poll`, which left the poller locked.
    unsafe {
        let object = &*cq.cast::<CqObject>();
        advance(object, &mut *object.state.poller.state.data_ptr())
    }
}

unsafe extern "C" fn end_poll(cq: *mut ibv_cq_ex) {
    // SAFETY: this follows a successful `start_poll`, which left the poller locked.
    unsafe { (&*cq.cast::<CqObject>()).state.poller.state.force_unlock() }
}

unsafe extern "C" fn read_tm_info(cq: *mut ibv_cq_ex, tm_info: *mut ibv_wc_tm_info) {
    // SAFETY: readers run between `start_poll` and `end_poll`, and `tm_info` is null or writable.
    let _ = unsafe {
        output("tm_info", tm_info, (*cq.cast::<CqObject>()).state.current.get().tm_info())
    };
}

/// A queue with its functions filled in. No reader is null, whatever was requested.
pub(super) fn operations(is_traced: bool) -> ibv_cq_ex {
    macro_rules! reader {
        (|$cqe:pat_param| -> $type:ty { $value:expr }) => {{
            unsafe extern "C" fn read(cq: *mut ibv_cq_ex) -> $type {
                // SAFETY: readers are called between `start_poll` and `end_poll`.
                let $cqe = unsafe { &*cq.cast::<CqObject>() }.state.current.get();
                $value
            }
            Some(read)
        }};
    }
    ibv_cq_ex {
        start_poll: Some(if is_traced { traced::ibv_start_poll } else { start_poll }),
        next_poll: Some(if is_traced { traced::ibv_next_poll } else { next_poll }),
        end_poll: Some(end_poll),
        read_opcode: reader!(|cqe| -> ibv_wc_opcode { ibv_wc_opcode(cqe.opcode.into()) }),
        read_vendor_err: reader!(|cqe| -> u32 { cqe.vendor_err() }),
        read_byte_len: reader!(|cqe| -> u32 { cqe.byte_len }),
        read_imm_data: reader!(|cqe| -> __be32 { cqe.imm_data }),
        read_qp_num: reader!(|cqe| -> u32 { cqe.qp_num }),
        read_src_qp: reader!(|cqe| -> u32 { cqe.src_qp }),
        read_wc_flags: reader!(|cqe| -> u32 { cqe.wc_flags.into() }),
        read_completion_ts: reader!(|cqe| -> u64 { cqe.timestamp }),
        read_completion_wallclock_ns: reader!(|cqe| -> u64 { cqe.wallclock }),
        read_sl: reader!(|cqe| -> u8 { cqe.sl }),
        read_slid: reader!(|cqe| -> u32 { cqe.slid.into() }),
        read_dlid_path_bits: reader!(|cqe| -> u8 { cqe.dlid_path_bits }),
        read_cvlan: reader!(|cqe| -> u16 { cqe.frame_tags().0 }),
        read_flow_tag: reader!(|cqe| -> u32 { cqe.frame_tags().1 }),
        read_tm_info: Some(read_tm_info),
        ..Default::default()
    }
}
