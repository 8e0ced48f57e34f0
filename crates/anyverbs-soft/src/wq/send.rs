//! The send queue.

use std::ops::{Deref, DerefMut};

use anyverbs_proto::limits::Checker;
use anyverbs_sys::*;
use zerocopy::IntoBytes;

use super::wqe::Queued;
use super::{Data, SendRequest, SendWqe, WorkQueue, copy_list};
use crate::error::{Error, Result, known_bits};
use crate::limits::LEAST_INLINE;
use crate::os::{Allocator, Span};
use crate::types::{QpType, Sge};

/// A request is built by [`begin`](Self::begin), and then given a list or inline bytes.
///
/// From the oldest, it holds the requests that are [sent](Self::sent), those that wait to be, and
/// those that were posted in SQD and so are not [startable](Self::startable).
pub(crate) struct SendQueue {
    queue: WorkQueue<SendWqe>,
    sent: u32,
    suspended: u32,
    max_inline_data: u32,
    qp_type: QpType,
    /// How many of the device's own requests it holds. Each makes it deeper by one.
    internal: u32,
    max_internal: u32,
    /// How many slots are taken by requests that have left it. Each makes it shallower by one.
    reserved: u32,
}

impl SendQueue {
    pub(crate) fn new(
        qp_type: QpType,
        cap: &ibv_qp_cap,
        max_internal: u32,
        allocator: Option<&Allocator>,
    ) -> Result<Self> {
        let ibv_qp_cap { max_send_wr, max_send_sge, max_inline_data, .. } = *cap;
        let slots = max_send_wr + max_internal;
        let room =
            if max_internal == 0 { max_inline_data } else { max_inline_data.max(LEAST_INLINE) };
        let queue = WorkQueue::allocate(slots, max_send_sge.max(1), room, allocator)?;
        let queue = WorkQueue { depth: max_send_wr, ..queue };
        Ok(Self {
            queue,
            sent: 0,
            suspended: 0,
            qp_type,
            max_inline_data,
            internal: 0,
            max_internal,
            reserved: 0,
        })
    }

    pub(crate) fn reserve_slots(&mut self, count: u32) {
        let depth = self.depth + self.reserved;
        self.reserved = count.min(depth - self.len);
        self.depth = depth - self.reserved;
    }

    pub(crate) fn has_internal_room(&self, count: u32) -> bool {
        self.internal + count <= self.max_internal
    }

    /// Adds a request of the device's own. `data` is no longer than the least inline length.
    pub(crate) fn push_internal(&mut self, mut wqe: SendWqe, data: &[u8]) {
        (self.internal, self.depth) = (self.internal + 1, self.depth + 1);
        wqe.flags |= (SendWqe::INTERNAL | IBV_SEND_SIGNALED) as u8;
        *self.queue.wqe(self.len) = wqe;
        self.queue.len += 1;
        self.queue.get(self.len - 1).1.as_mut_bytes()[..data.len()].copy_from_slice(data);
    }

    /// Notes that such a request has left.
    pub(crate) fn forget_internal(&mut self) {
        (self.internal, self.depth) = (self.internal - 1, self.depth - 1);
    }

    #[inline(always)]
    pub(crate) fn begin(
        &mut self,
        wr_id: u64,
        opcode: ibv_wr_opcode,
        flags: ibv_send_flags,
    ) -> Result<&mut SendWqe> {
        known_bits("send_flags", flags, SendWqe::FLAGS)?;
        if self.qp_type.opcodes().unbounded_shr(opcode.0) & 1 == 0 {
            let (opcode, qp_type) = (opcode.0, self.qp_type.name());
            return Err(Error::invalid(format_args!(
                "opcode is {opcode}, which {qp_type} queue pair does not take"
            )));
        }
        self.queue.push(SendWqe::new(wr_id, opcode, flags), "max_send_wr")
    }

    #[inline(always)]
    pub(crate) fn qp_type(&self) -> QpType {
        self.qp_type
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> u32 {
        self.depth - self.len
    }

    /// How many of the oldest requests are wholly in the peer's ring.
    #[inline(always)]
    pub(crate) fn sent(&self) -> u32 {
        self.sent
    }

    /// How many of the oldest requests ought to be advancing.
    #[inline(always)]
    pub(crate) fn startable(&self) -> u32 {
        self.len - self.suspended
    }

    /// Keeps the newest `count` requests, too, from starting until [`Self::resume`].
    pub(crate) fn suspend(&mut self, count: u32) {
        self.suspended += count;
    }

    pub(crate) fn resume(&mut self) {
        self.suspended = 0;
    }

    #[inline(always)]
    pub(crate) fn has_unsent(&self) -> bool {
        self.sent < self.startable()
    }

    pub(crate) fn next_unsent(&self) -> Option<&SendWqe> {
        self.has_unsent().then(|| &self.wqes[self.slot(self.sent)])
    }

    /// Notes that the next request is in the peer's ring, up to the position `end`.
    pub(crate) fn mark_sent(&mut self, end: u32) {
        self.queue.wqe(self.sent).end = end;
        self.sent += 1;
    }

    /// Adds a SEND that is in the peer's ring already, as are all earlier requests. It sets only
    /// the fields that completing it reads. The queue has room.
    #[inline(always)]
    pub(crate) fn push_sent(&mut self, wr_id: u64, is_signaled: bool, len: u32, end: u32) {
        let wqe = self.queue.wqe(self.len);
        (wqe.wr_id, wqe.len, wqe.end) = (wr_id, len, end);
        let flags = if is_signaled { IBV_SEND_SIGNALED as u8 } else { 0 };
        (wqe.opcode, wqe.flags, wqe.num_sge, wqe.injected_error) =
            (IBV_WR_SEND.0 as u8, flags, 0, 0);
        wqe.is_plain_send = true;
        (self.queue.len, self.sent) = (self.len + 1, self.sent + 1);
    }

    /// Drops the oldest request, which is startable.
    #[inline(always)]
    pub(crate) fn drop_front(&mut self) {
        self.queue.skip(1);
        self.sent = self.sent.saturating_sub(1);
    }

    pub(crate) fn pop(&mut self) -> Option<SendWqe> {
        let wqe = *self.front()?;
        self.drop_front();
        self.suspended = self.suspended.min(self.len);
        Some(wqe)
    }

    #[inline(always)]
    pub(crate) fn clear(&mut self) {
        self.queue.clear();
        (self.sent, self.suspended) = (0, 0);
    }

    /// The oldest request, for a queue in which a batch was built.
    #[inline(always)]
    pub(crate) fn front_request(&mut self) -> Option<impl SendRequest> {
        let (wqe, data) = (self.len > 0).then(|| self.queue.get(0))?;
        let data = match (wqe.has(IBV_SEND_INLINE), wqe.num_sge) {
            (true, _) => {
                Span::of_bytes(data.as_mut_bytes()).get(0, wqe.len as usize).map(Data::Inline)
            }
            (false, 1) => data.first().copied().map(Data::Registered),
            _ => None,
        };
        Some(Queued { wqe, data })
    }

    #[inline(always)]
    pub(crate) fn newest(&mut self) -> Result<(&mut SendWqe, &mut [Sge])> {
        let index = self.queue.len.checked_sub(1);
        Ok(self
            .queue
            .get(index.ok_or_else(|| Error::invalid("a setter was called before any operation"))?))
    }

    #[inline(always)]
    pub(crate) fn set_list(&mut self, list: &[Sge]) -> Result<()> {
        self.check_num_sge(list.len())?;
        let (wqe, data) = self.newest()?;
        // Cards ignore the data of a request that takes none.
        if wqe.is_local() || wqe.opcode() == IBV_WR_ATOMIC_WRITE {
            return Ok(());
        }
        wqe.flags &= !IBV_SEND_INLINE as u8;
        (wqe.num_sge, wqe.len) = (list.len() as u8, copy_list(data, list));
        Ok(())
    }

    /// Makes the request inline, and returns the room for its `len` bytes.
    #[inline(always)]
    pub(crate) fn set_inline(&mut self, len: usize) -> Result<&mut [u8]> {
        let limit = self.max_inline_data;
        Checker("the queue pair").at_most("the inline length", len, limit)?;
        let (wqe, data) = self.newest()?;
        if wqe.fetches() || wqe.is_local() || wqe.opcode() == IBV_WR_ATOMIC_WRITE {
            return Err(Error::invalid("only a send or a write can be inline"));
        }
        wqe.flags |= IBV_SEND_INLINE as u8;
        (wqe.num_sge, wqe.len) = (0, len as u32);
        Ok(&mut data.as_mut_bytes()[..len])
    }

    /// Moves all the requests of `batch`, which has the same sizes, or none.
    #[inline(always)]
    pub(crate) fn append(&mut self, batch: &mut Self) -> Result<()> {
        if self.len == 0 && self.reserved == 0 {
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
