//! The send queue and the receive queue, which never leave their process.

use std::ops::{Deref, DerefMut};

use anyverbs_proto::limits::Count;
use anyverbs_sys::*;
use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use crate::device::Cqe;
use crate::error::{Error, Result, known_bits};
use crate::limits::CHECK;
use crate::memory::Sge;

/// Requests in order of posting. Each has `stride` entries of `data` for its list or inline bytes.
pub(crate) struct WorkQueue<W> {
    wqes: Box<[W]>,
    data: Box<[Sge]>,
    stride: usize,
    depth: u32,
    max_sge: u32,
    head: u32,
    len: u32,
}

impl<W: FromZeros + Copy> WorkQueue<W> {
    /// Zeroed memory takes no room until it is used.
    fn allocate(depth: u32, max_sge: u32, inline: u32) -> Result<Self> {
        let slots = depth.next_power_of_two() as usize;
        let stride = (max_sge as usize).max((inline as usize).div_ceil(size_of::<Sge>()));
        let wqes = <[W]>::new_box_zeroed_with_elems(slots).map_err(|_| Errno::NOMEM)?;
        let data = <[Sge]>::new_box_zeroed_with_elems(slots * stride).map_err(|_| Errno::NOMEM)?;
        Ok(Self { wqes, data, stride, depth, max_sge, head: 0, len: 0 })
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> u32 {
        self.len
    }

    #[inline(always)]
    fn slot(&self, index: u32) -> usize {
        self.head.wrapping_add(index) as usize & (self.wqes.len() - 1)
    }

    /// The request `index` places behind the oldest.
    #[inline(always)]
    pub(super) fn wqe(&mut self, index: u32) -> &mut W {
        &mut self.wqes[self.slot(index)]
    }

    /// The same, with its data.
    #[inline(always)]
    pub(super) fn get(&mut self, index: u32) -> (&mut W, &mut [Sge]) {
        let slot = self.slot(index);
        (&mut self.wqes[slot], &mut self.data[slot * self.stride..][..self.stride])
    }

    #[inline(always)]
    fn push(&mut self, wqe: W, limit: &str) -> Result<&mut W> {
        if self.len == self.depth {
            return Err(self.full(limit));
        }
        self.len += 1;
        let slot = self.wqe(self.len - 1);
        *slot = wqe;
        Ok(slot)
    }

    #[cold]
    fn full(&self, limit: &str) -> Error {
        let depth = self.depth;
        Error::new(
            Errno::NOMEM,
            format_args!("the queue is full, as {limit} is {depth}; poll first"),
        )
    }

    #[inline(always)]
    pub(super) fn pop(&mut self) -> Option<W> {
        let wqe = *self.oldest(1).first()?;
        self.skip(1);
        Some(wqe)
    }

    /// At most `limit` of the oldest requests: as many as lie side by side.
    #[inline(always)]
    pub(super) fn oldest(&self, limit: usize) -> &[W] {
        let run = &self.wqes[self.slot(0)..];
        &run[..run.len().min(limit).min(self.len as usize)]
    }

    /// Drops the `count` oldest requests.
    #[inline(always)]
    pub(super) fn skip(&mut self, count: u32) {
        self.len -= count;
        // Starting over keeps a deep queue that is little used in a few cache lines.
        self.head = if self.len == 0 { 0 } else { self.head.wrapping_add(count) };
    }

    /// Drops all but the oldest `len` requests.
    pub(crate) fn truncate(&mut self, len: u32) {
        self.len = self.len.min(len);
    }

    pub(crate) fn clear(&mut self) {
        (self.head, self.len) = (0, 0);
    }

    /// Checks a list's length before the list is read.
    #[inline(always)]
    pub(crate) fn check_num_sge(&self, num_sge: impl Count) -> Result<()> {
        Ok(anyverbs_proto::limits::Checker("the queue pair").at_most(
            "num_sge",
            num_sge,
            self.max_sge,
        )?)
    }
}

/// Copies a list, and returns the sum of its lengths, saturated.
#[inline(always)]
fn copy_list(target: &mut [Sge], list: &[Sge]) -> u32 {
    if let ([target, ..], [only]) = (&mut *target, list) {
        *target = *only;
        return only.len;
    }
    target[..list.len()].copy_from_slice(list);
    list.iter().fold(0, |sum, sge| sum.saturating_add(sge.len))
}

#[derive(Clone, Copy, Default, FromZeros)]
pub(crate) struct SendWqe {
    pub(crate) wr_id: u64,
    pub(crate) remote_addr: u64,
    /// What an atomic compares with or adds, and what it swaps in.
    pub(crate) operands: [u64; 2],
    pub(crate) rkey: u32,
    pub(crate) imm_data: u32,
    pub(super) len: u32,
    /// The position in the peer's ring just after this request.
    pub(super) end: u32,
    pub(super) opcode: u8,
    pub(super) flags: u8,
    pub(super) num_sge: u8,
}

impl SendWqe {
    /// The flags that a request may have.
    pub(crate) const FLAGS: ibv_send_flags =
        IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;

    /// A request without data. The opcode and the flags have been checked.
    #[inline(always)]
    pub(super) fn new(wr_id: u64, opcode: ibv_wr_opcode, flags: ibv_send_flags) -> Self {
        Self {
            wr_id,
            opcode: opcode.0 as u8,
            flags: (flags & !IBV_SEND_INLINE) as u8,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(super) fn opcode(&self) -> ibv_wr_opcode {
        ibv_wr_opcode(self.opcode.into())
    }

    #[inline(always)]
    pub(super) fn has(&self, flag: ibv_send_flags) -> bool {
        u32::from(self.flags) & flag != 0
    }

    /// Whether the peer answers with data.
    #[inline(always)]
    pub(crate) fn fetches(&self) -> bool {
        self.opcode >= IBV_WR_RDMA_READ.0 as u8
    }

    #[inline(always)]
    pub(super) fn list<'a>(&self, data: &'a [Sge]) -> &'a [Sge] {
        &data[..self.num_sge.into()]
    }

    #[inline(always)]
    pub(super) fn completion(&self) -> Cqe {
        let opcode = match self.opcode() {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RDMA_WRITE,
            IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
            IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
            IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
            _ => IBV_WC_SEND,
        };
        Cqe { wr_id: self.wr_id, opcode: opcode.0 as u8, byte_len: self.len, ..Cqe::default() }
    }
}

/// A request is built by [`begin`](Self::begin), and then given a list or inline bytes.
pub(crate) struct SendQueue {
    queue: WorkQueue<SendWqe>,
    max_inline_data: u32,
}

impl SendQueue {
    pub(crate) fn new(cap: &ibv_qp_cap) -> Result<Self> {
        let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = *cap;
        Ok(Self {
            queue: WorkQueue::allocate(max_send_wr, max_send_sge, max_inline_data)?,
            max_inline_data,
        })
    }

    #[inline(always)]
    pub(crate) fn begin(
        &mut self,
        wr_id: u64,
        opcode: ibv_wr_opcode,
        flags: ibv_send_flags,
    ) -> Result<&mut SendWqe> {
        known_bits("send_flags", flags, SendWqe::FLAGS)?;
        CHECK.at_most("opcode", opcode.0, IBV_WR_ATOMIC_FETCH_AND_ADD.0)?;
        self.queue.push(SendWqe::new(wr_id, opcode, flags), "max_send_wr")
    }

    #[inline(always)]
    pub(super) fn has_room(&self) -> bool {
        self.len < self.depth
    }

    /// Adds a request whose data is sent already. The queue has room.
    #[inline(always)]
    pub(super) fn push_sent(&mut self, wqe: SendWqe) {
        *self.queue.wqe(self.len) = wqe;
        self.len += 1;
    }

    #[inline(always)]
    fn newest(&mut self) -> Result<(&mut SendWqe, &mut [Sge])> {
        let index = self.queue.len.checked_sub(1);
        Ok(self
            .queue
            .get(index.ok_or_else(|| Error::invalid("data was set before any operation"))?))
    }

    #[inline(always)]
    pub(crate) fn set_list(&mut self, list: &[Sge]) -> Result<()> {
        self.check_num_sge(list.len())?;
        let (wqe, data) = self.newest()?;
        wqe.flags &= !IBV_SEND_INLINE as u8;
        (wqe.num_sge, wqe.len) = (list.len() as u8, copy_list(data, list));
        Ok(())
    }

    /// Makes the request inline, and returns the room for its `len` bytes.
    #[inline(always)]
    pub(crate) fn set_inline(&mut self, len: usize) -> Result<&mut [u8]> {
        let limit = self.max_inline_data;
        anyverbs_proto::limits::Checker("the queue pair").at_most(
            "the inline length",
            len,
            limit,
        )?;
        let (wqe, data) = self.newest()?;
        if wqe.fetches() {
            return Err(Error::invalid("a read or an atomic cannot be inline"));
        }
        wqe.flags |= IBV_SEND_INLINE as u8;
        (wqe.num_sge, wqe.len) = (0, len as u32);
        Ok(&mut data.as_mut_bytes()[..len])
    }

    /// Moves all the requests of `batch`, which has the same sizes, or none.
    #[inline(always)]
    pub(crate) fn append(&mut self, batch: &mut Self) -> Result<()> {
        if self.len == 0 {
            std::mem::swap(&mut self.queue, &mut batch.queue);
            return Ok(());
        }
        if batch.len > self.depth - self.len {
            return Err(self.full("max_send_wr"));
        }
        for index in 0..batch.len {
            let (wqe, data) = batch.get(index);
            let inline = if wqe.has(IBV_SEND_INLINE) { wqe.len as usize } else { 0 };
            let used = inline.div_ceil(size_of::<Sge>()) + usize::from(wqe.num_sge);
            self.queue.push(*wqe, "max_send_wr")?;
            copy_list(self.newest()?.1, &data[..used]);
        }
        Ok(())
    }
}

impl Deref for SendQueue {
    type Target = WorkQueue<SendWqe>;

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl DerefMut for SendQueue {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.queue
    }
}

#[derive(Clone, Copy, FromZeros)]
pub(crate) struct RecvWqe {
    pub(super) wr_id: u64,
    pub(super) len: u32,
    num_sge: u32,
    /// The list, if it has one entry. Otherwise it is zero, and no region has that key.
    pub(super) only: Sge,
}

pub(crate) type RecvQueue = WorkQueue<RecvWqe>;

impl RecvQueue {
    pub(super) fn new(cap: &ibv_qp_cap) -> Result<Self> {
        Self::allocate(cap.max_recv_wr, cap.max_recv_sge, 0)
    }

    #[inline(always)]
    pub(crate) fn post(&mut self, wr_id: u64, list: &[Sge]) -> Result<()> {
        self.check_num_sge(list.len())?;
        if let [only] = *list {
            self.push(RecvWqe { wr_id, len: only.len, num_sge: 1, only }, "max_recv_wr")?;
        } else {
            self.push(
                RecvWqe { wr_id, num_sge: list.len() as u32, ..RecvWqe::new_zeroed() },
                "max_recv_wr",
            )?;
            let (wqe, data) = self.get(self.len - 1);
            wqe.len = copy_list(data, list);
        }
        Ok(())
    }

    pub(super) fn oldest_list(&mut self) -> &[Sge] {
        match self.get(0) {
            (RecvWqe { num_sge: 1, only, .. }, _) => std::slice::from_ref(only),
            (wqe, data) => &data[..wqe.num_sge as usize],
        }
    }
}
