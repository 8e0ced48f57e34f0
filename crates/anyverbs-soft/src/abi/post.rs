//! Classic posting, from linked lists of requests.

use std::ffi::c_int;

use anyverbs_sys::*;

use super::boundary::{array, status};
use super::qp::QpObject;
use super::send_list::LinkedList;
use super::srq::{SrqObject, SrqState};
use crate::error::{Error, Result, known_bits};
use crate::limits::{CHECK, MAX_TAG_SGE};
use crate::types::Sge;
use crate::wq::{Change, RecvQueue, Tag, Tags};

pub(super) const POST_SEND: &str = "post a send request";
const POST_RECV: &str = "post a receive request";

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: `ibv_post_send` takes a live QP, a valid list, and a place for the failed request.
    unsafe {
        let mut list = LinkedList::new(wr);
        let errno = status(
            POST_SEND,
            #[inline(always)]
            || QpObject::get("qp", qp)?.state.qp.post_send(&mut list),
        );
        blame(errno, list.rest(), bad_wr)
    }
}

/// The fast path calls nothing, and so saves no registers. It leaves the rest of the list, and all
/// errors, to [`post_other_receives`].
pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: `ibv_post_recv` takes a live QP, a valid list, and a place for the failed request.
    unsafe {
        let Some(object) = QpObject::usable(qp) else { return post_other_receives(qp, wr, bad_wr) };
        object.state.qp.try_post_recv(
            #[inline(always)]
            |queue| wr = add_plain_receives(queue, wr),
        );
        if wr.is_null() { 0 } else { post_other_receives(qp, wr, bad_wr) }
    }
}

#[inline(never)]
unsafe extern "C" fn post_other_receives(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: these are the arguments of `ibv_post_recv`, less the requests that were added.
    unsafe {
        let errno = status(POST_RECV, || {
            QpObject::get("qp", qp)?.state.qp.post_recv(|queue| add_receives(queue, &mut wr))
        });
        blame(errno, wr, bad_wr)
    }
}

/// It is split as [`post_recv`] is.
pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    mut wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: `ibv_post_srq_recv` takes a live SRQ, a valid list, and a place for the failed
    // request.
    unsafe {
        let Some(object) = SrqObject::usable(srq) else {
            return post_other_srq_receives(srq, wr, bad_wr);
        };
        object.state.srq.try_post(
            #[inline(always)]
            |queue| wr = add_plain_receives(queue, wr),
        );
        if wr.is_null() { 0 } else { post_other_srq_receives(srq, wr, bad_wr) }
    }
}

#[inline(never)]
unsafe extern "C" fn post_other_srq_receives(
    srq: *mut ibv_srq,
    mut wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: these are the arguments of `ibv_post_srq_recv`, less the requests that were added.
    unsafe {
        let errno = status(POST_RECV, || {
            let SrqState { srq, context, .. } = &SrqObject::get("srq", srq)?.state;
            context.device.engine.post_srq_recv(srq, |queue| add_receives(queue, &mut wr))
        });
        blame(errno, wr, bad_wr)
    }
}

pub(super) unsafe extern "C" fn post_srq_ops(
    srq: *mut ibv_srq,
    mut op: *mut ibv_ops_wr,
    bad_op: *mut *mut ibv_ops_wr,
) -> c_int {
    // SAFETY: the program passes a live `srq`, a writable list and a writable `bad_op`, or null.
    unsafe {
        let errno = status("change the tag list", || {
            let SrqState { srq, context, .. } = &SrqObject::get("srq", srq)?.state;
            let tags =
                srq.tags.as_ref().ok_or_else(|| Error::invalid("srq does not match tags"))?;
            let changed = change_tags(tags, &mut op);
            context.device.engine.resume_all(srq);
            changed
        });
        blame(errno, op, bad_op)
    }
}

/// Leaves `op` at the first operation that was not carried out.
unsafe fn change_tags(tags: &Tags, op: &mut *mut ibv_ops_wr) -> Result<()> {
    // SAFETY: `op` is a writable element of the program's list, or null at its end.
    while let Some(ibv_ops_wr { wr_id, next, opcode, flags, tm }) = unsafe { op.as_mut() } {
        let (flags, add) = (flags.cast_unsigned(), &tm.add);
        known_bits("flags", flags, IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC)?;
        let change = match *opcode {
            IBV_WR_TAG_ADD => {
                CHECK.at_most("num_sge", add.num_sge, MAX_TAG_SGE as u64)?;
                // SAFETY: the list is null or has `num_sge` entries, and `Sge` is laid out as
                // `ibv_sge`.
                let list = unsafe { array("sg_list", add.sg_list.cast(), add.num_sge as usize)? };
                Change::Add(Tag::new(add.recv_wr_id, (add.tag, add.mask), list))
            }
            IBV_WR_TAG_DEL => Change::Delete(tm.handle),
            IBV_WR_TAG_SYNC => Change::Sync,
            other => {
                return Err(Error::invalid(format_args!(
                    "opcode is {}, which is unknown",
                    other.0
                )));
            }
        };
        let reported = (flags & IBV_OPS_TM_SYNC != 0).then_some(tm.unexpected_cnt);
        let handle = tags.change(change, reported, (*wr_id, flags & IBV_OPS_SIGNALED != 0))?;
        if *opcode == IBV_WR_TAG_ADD {
            tm.handle = handle;
        }
        *op = *next;
    }
    Ok(())
}

/// Adds the leading requests that have one entry, while there is room. Returns the next.
///
/// # Safety
/// `wr` is null or begins a valid list.
#[inline(always)]
unsafe fn add_plain_receives(queue: &mut RecvQueue, mut wr: *mut ibv_recv_wr) -> *mut ibv_recv_wr {
    // SAFETY: the list is valid, and `Sge` is laid out as `ibv_sge`.
    unsafe {
        while let Some(request) = wr.as_ref().filter(|request| request.num_sge == 1)
            && let Some(&only) = request.sg_list.cast::<Sge>().as_ref()
            && queue.try_post_one(request.wr_id, only)
        {
            wr = request.next;
        }
    }
    wr
}

/// Leaves `wr` at the first request that was not added.
///
/// # Safety
/// `wr` is null or begins a valid list.
unsafe fn add_receives(queue: &mut RecvQueue, wr: &mut *mut ibv_recv_wr) -> Result<()> {
    loop {
        // SAFETY: the list is valid, and `Sge` is laid out as `ibv_sge`.
        unsafe {
            *wr = add_plain_receives(queue, *wr);
            let Some(request) = wr.as_ref() else { return Ok(()) };
            queue.check_num_sge(request.num_sge)?;
            let list = array("sg_list", request.sg_list.cast(), request.num_sge as usize)?;
            queue.post(request.wr_id, list)?;
            *wr = request.next;
        }
    }
}

/// On failure, reports the first request that was not posted.
#[inline]
pub(super) unsafe fn blame<W>(errno: c_int, wr: *mut W, bad_wr: *mut *mut W) -> c_int {
    if errno != 0 && !bad_wr.is_null() {
        // SAFETY: the program passes a writable `bad_wr`, which is not null here.
        unsafe { bad_wr.write(wr) };
    }
    errno
}
