//! The linked list of `ibv_post_send`, as the device reads it.

use std::ptr;

use anyverbs_sys::*;

use super::address::AhObject;
use super::boundary::{array, is_null};
use super::window;
use crate::error::{Error, Result};
use crate::os::Span;
use crate::types::{QpType, Sge};
use crate::wq::{Data, Destination, SendList, SendQueue, SendRequest, SendWqe};

/// The requests that have yet to be taken.
pub(super) struct LinkedList(*mut ibv_send_wr);

/// One request of a [`LinkedList`].
struct Request<'a>(&'a ibv_send_wr);

impl LinkedList {
    /// # Safety
    /// `first` is null or begins a list that `ibv_post_send` may be given, and that outlives this.
    #[inline(always)]
    pub(super) unsafe fn new(first: *mut ibv_send_wr) -> Self {
        Self(first)
    }

    #[inline(always)]
    pub(super) fn rest(&self) -> *mut ibv_send_wr {
        self.0
    }

    #[inline(always)]
    fn first(&self) -> Option<&ibv_send_wr> {
        // SAFETY: `new` was given a valid list, and this is one of its requests or its end.
        unsafe { self.0.as_ref() }
    }
}

impl SendList for LinkedList {
    #[inline(always)]
    fn front(&mut self) -> Option<impl SendRequest> {
        self.first().map(Request)
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.0 = self.first().map_or(ptr::null_mut(), |request| request.next);
    }

    #[inline(always)]
    fn may_begin(&self, _: &SendQueue) -> bool {
        true
    }

    fn enqueue(&mut self, queue: &mut SendQueue) -> Result<()> {
        while let Some(request) = self.first() {
            let len = queue.len();
            // SAFETY: `new` was given a valid list.
            unsafe { enqueue(queue, request) }.inspect_err(|_| queue.truncate(len))?;
            self.advance();
        }
        Ok(())
    }
}

impl SendRequest for Request<'_> {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.0.wr_id
    }

    #[inline(always)]
    fn opcode(&self) -> ibv_wr_opcode {
        self.0.opcode
    }

    #[inline(always)]
    fn flags(&self) -> ibv_send_flags {
        self.0.send_flags
    }

    #[inline(always)]
    fn imm_data(&self) -> u32 {
        // SAFETY: this is read only for an opcode that sets this member of the union.
        unsafe { self.0.__bindgen_anon_1.imm_data }
    }

    #[inline(always)]
    fn remote(&self) -> (u64, u32) {
        // SAFETY: this is read only for a one-sided opcode, which says which member is set.
        unsafe {
            match self.0.opcode {
                IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    (self.0.wr.atomic.remote_addr, self.0.wr.atomic.rkey)
                }
                _ => (self.0.wr.rdma.remote_addr, self.0.wr.rdma.rkey),
            }
        }
    }

    #[inline(always)]
    fn operands(&self) -> [u64; 2] {
        match self.0.opcode {
            // SAFETY: these opcodes set this member of the union.
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => unsafe {
                [self.0.wr.atomic.compare_add, self.0.wr.atomic.swap]
            },
            _ => [0; 2],
        }
    }

    #[inline(always)]
    fn data(&self) -> Option<Data<'_>> {
        if self.0.num_sge != 1 || self.flags() & !SendWqe::FLAGS != 0 {
            return None;
        }
        // SAFETY: the list has one entry, and `Sge` is laid out as `ibv_sge`.
        let sge = *unsafe { self.0.sg_list.cast::<Sge>().as_ref() }?;
        let start = ptr::with_exposed_provenance_mut::<u8>(sge.addr as usize);
        match self.flags() & IBV_SEND_INLINE {
            0 => Some(Data::Registered(sge)),
            _ if start.is_null() => None,
            // SAFETY: inline bytes are readable until the post returns, and are only read.
            _ => Some(Data::Inline(unsafe { Span::new(start, sge.len as usize) })),
        }
    }

    #[inline(always)]
    fn destination(&self) -> Option<Destination> {
        // SAFETY: this is read only on a UD QP, whose requests set `wr.ud`.
        let (ud, ah) = unsafe { (self.0.wr.ud, AhObject::own("", self.0.wr.ud.ah).ok()??) };
        Some(Destination { address: ah.state.address, qp_num: ud.remote_qpn, qkey: ud.remote_qkey })
    }
}

/// # Safety
/// `request` is one that `ibv_post_send` may be given for the QP of `queue`.
unsafe fn enqueue(queue: &mut SendQueue, request: &ibv_send_wr) -> Result<()> {
    queue.check_num_sge(request.num_sge)?;
    let qp_type = queue.qp_type();
    let wqe = queue.begin(request.wr_id, request.opcode, request.send_flags)?;
    // SAFETY: the opcode says which members of the unions are set, and the list and the inline
    // bytes are null or readable. `Sge` is laid out as `ibv_sge`.
    unsafe {
        // The key to invalidate shares its place.
        if matches!(
            request.opcode,
            IBV_WR_SEND_WITH_IMM
                | IBV_WR_RDMA_WRITE_WITH_IMM
                | IBV_WR_SEND_WITH_INV
                | IBV_WR_LOCAL_INV
        ) {
            wqe.imm_data = request.__bindgen_anon_1.imm_data;
        }
        if qp_type == QpType::XrcSend && !wqe.is_local() {
            wqe.destination = request.qp_type.xrc.remote_srqn;
        }
        match request.opcode {
            _ if qp_type == QpType::Ud => {
                let ud = request.wr.ud;
                let address = AhObject::get("wr.ud.ah", ud.ah)?.state.address;
                wqe.set_destination(Destination {
                    address,
                    qp_num: ud.remote_qpn,
                    qkey: ud.remote_qkey,
                });
            }
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV => {}
            IBV_WR_LOCAL_INV => return Ok(()),
            IBV_WR_BIND_MW => {
                let bind = &request.__bindgen_anon_2.bind_mw;
                return window::binding(bind.mw, IBV_MW_TYPE_2, bind.rkey, &bind.bind_info)
                    .map(|it| wqe.set_binding(it));
            }
            IBV_WR_ATOMIC_WRITE => {
                return Err(Error::invalid(
                    "an atomic write is posted only by ibv_wr_atomic_write",
                ));
            }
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
        // SAFETY: a piece that is not null is readable for `len` bytes, and `target` is that long.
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
