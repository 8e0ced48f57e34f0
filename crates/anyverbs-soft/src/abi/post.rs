//! Classic posting, from linked lists of requests.

use std::ffi::c_int;
use std::ptr;

use anyverbs_sys::*;

use super::boundary::{array, is_null, status};
use super::qp::QpObject;
use crate::error::Result;
use crate::memory::Sge;
use crate::os::Span;
use crate::qp::{Local, Poster, SendQueue, SendWqe};

pub(super) const POST_SEND: &str = "post a send request";

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_send_wr,
    bad_wr: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the verb's contract.
    unsafe {
        let errno = status(
            POST_SEND,
            #[inline(always)]
            || {
                QpObject::get("qp", qp)?.state.qp.post_send(
                    #[inline(always)]
                    |poster| {
                        while let Some(request) = wr.as_ref() {
                            if try_shortcut(poster, request).is_none() {
                                let queue = poster.queue();
                                let len = queue.len();
                                enqueue(queue, request).inspect_err(|_| queue.truncate(len))?;
                            }
                            wr = request.next;
                        }
                        Ok(())
                    },
                )
            },
        );
        blame(errno, wr, bad_wr)
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    mut wr: *mut ibv_recv_wr,
    bad_wr: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verb's contract. `Sge` is laid out as `ibv_sge`.
    unsafe {
        let errno = status("post a receive request", || {
            QpObject::get("qp", qp)?.state.qp.post_recv(|queue| {
                while let Some(request) = wr.as_ref() {
                    queue.check_num_sge(request.num_sge)?;
                    let list = array("sg_list", request.sg_list.cast(), request.num_sge as usize)?;
                    queue.post(request.wr_id, list)?;
                    wr = request.next;
                }
                Ok(())
            })
        });
        blame(errno, wr, bad_wr)
    }
}

/// On failure, reports the first request that was not posted.
#[inline]
unsafe fn blame<W>(errno: c_int, wr: *mut W, bad_wr: *mut *mut W) -> c_int {
    if errno != 0 && !bad_wr.is_null() {
        // SAFETY: the verb's contract.
        unsafe { bad_wr.write(wr) };
    }
    errno
}

#[inline(always)]
unsafe fn try_shortcut(poster: &mut Poster, request: &ibv_send_wr) -> Option<()> {
    let &ibv_send_wr { wr_id, opcode, send_flags: flags, .. } = request;
    if request.num_sge != 1 || flags & !SendWqe::FLAGS != 0 {
        return None;
    }
    // SAFETY: as in `enqueue`. Inline bytes are only read.
    unsafe {
        let sge = *request.sg_list.cast::<Sge>().as_ref()?;
        let local = match flags & IBV_SEND_INLINE {
            0 => Local::Registered(sge),
            _ if sge.addr == 0 => return None,
            _ => Local::Inline(Span::new(
                ptr::with_exposed_provenance_mut(sge.addr as usize),
                sge.len as usize,
            )),
        };
        match opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                let imm_data = if opcode == IBV_WR_SEND {
                    None
                } else {
                    Some(request.__bindgen_anon_1.imm_data)
                };
                poster.try_send(wr_id, flags, imm_data, local)
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_READ => {
                let remote = (request.wr.rdma.remote_addr, request.wr.rdma.rkey);
                poster.try_copy(wr_id, flags, opcode, remote, local)
            }
            _ => None,
        }
    }
}

#[inline(never)]
unsafe fn enqueue(queue: &mut SendQueue, request: &ibv_send_wr) -> Result<()> {
    queue.check_num_sge(request.num_sge)?;
    let wqe = queue.begin(request.wr_id, request.opcode, request.send_flags)?;
    // SAFETY: the opcode says which members of the unions are set, and the verb's contract covers
    // the list and the inline bytes. `Sge` is laid out as `ibv_sge`.
    unsafe {
        if matches!(request.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM) {
            wqe.imm_data = request.__bindgen_anon_1.imm_data;
        }
        match request.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {}
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                let atomic = request.wr.atomic;
                (wqe.remote_addr, wqe.rkey) = (atomic.remote_addr, atomic.rkey);
                wqe.operands = [atomic.compare_add, atomic.swap];
            }
            _ => (wqe.remote_addr, wqe.rkey) = (request.wr.rdma.remote_addr, request.wr.rdma.rkey),
        }
        // Cards ignore the flag on a request that carries no data.
        let is_inline = request.send_flags & IBV_SEND_INLINE != 0 && !wqe.fetches();
        let list: &[Sge] = array("sg_list", request.sg_list.cast(), request.num_sge as usize)?;
        if is_inline {
            let piece =
                |sge: &Sge| (ptr::with_exposed_provenance(sge.addr as usize), sge.len as usize);
            copy_inline(queue, list.iter().map(piece))
        } else {
            queue.set_list(list)
        }
    }
}

/// Gives the newest request the bytes of `pieces`.
///
/// # Safety
/// Each piece is null or readable for its length.
#[inline]
pub(super) unsafe fn copy_inline(
    queue: &mut SendQueue,
    pieces: impl Iterator<Item = (*const u8, usize)> + Clone,
) -> Result<()> {
    let len = pieces.clone().fold(0, |sum: usize, (_, len)| sum.saturating_add(len));
    let mut room = queue.set_inline(len)?;
    for (bytes, len) in pieces.filter(|(_, len)| *len > 0) {
        let target;
        (target, room) = room.split_at_mut(len);
        // SAFETY: the caller's promise.
        unsafe {
            match len {
                _ if bytes.is_null() => return Err(is_null("the inline data")),
                // The commonest size need not cost a call.
                8 => bytes.copy_to_nonoverlapping(target.as_mut_ptr(), 8),
                _ => bytes.copy_to_nonoverlapping(target.as_mut_ptr(), len),
            }
        }
    }
    Ok(())
}
