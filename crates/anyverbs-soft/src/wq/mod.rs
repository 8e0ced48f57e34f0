//! Send queues, receive queues and shared receive queues, which never leave their process.

mod recv;
mod request;
mod send;
mod srq;
mod tags;
mod wqe;

use anyverbs_proto::limits::{Checker, Count};
pub(crate) use recv::RecvQueue;
pub(crate) use request::{Data, Destination, SendList, SendRequest};
use rustix::io::Errno;
pub(crate) use send::SendQueue;
pub(crate) use srq::Srq;
pub(crate) use tags::{Change, Tag, Tags, Taken};
pub(crate) use wqe::SendWqe;
use zerocopy::FromZeros;

use crate::error::{Error, Result};
use crate::os::{Allocator, Block};
use crate::types::Sge;

/// Requests in order of posting. Each has `stride` entries of `data` for its list or inline bytes.
pub(crate) struct WorkQueue<W: Copy> {
    wqes: Block<W>,
    data: Block<Sge>,
    stride: usize,
    depth: u32,
    max_sge: u32,
    head: u32,
    len: u32,
}

impl<W: FromZeros + Copy> WorkQueue<W> {
    fn allocate(
        depth: u32,
        max_sge: u32,
        inline: u32,
        allocator: Option<&Allocator>,
    ) -> Result<Self> {
        let slots = depth.next_power_of_two() as usize;
        let stride = (max_sge as usize).max((inline as usize).div_ceil(size_of::<Sge>()));
        let allocator = allocator.filter(|_| depth > 0);
        let (wqes, data) =
            (Block::zeroed(slots, allocator)?, Block::zeroed(slots * stride, allocator)?);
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
    pub(crate) fn wqe(&mut self, index: u32) -> &mut W {
        self.wqes.wrapping(self.head.wrapping_add(index))
    }

    /// The same, with its data.
    #[inline(always)]
    pub(crate) fn get(&mut self, index: u32) -> (&mut W, &mut [Sge]) {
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
    pub(crate) fn pop(&mut self) -> Option<W> {
        let wqe = *self.front()?;
        self.skip(1);
        Some(wqe)
    }

    #[inline(always)]
    pub(crate) fn front(&self) -> Option<&W> {
        (self.len > 0).then(|| &self.wqes[self.slot(0)])
    }

    /// Drops the `count` oldest requests.
    #[inline(always)]
    pub(crate) fn skip(&mut self, count: u32) {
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
        Ok(Checker("the queue").at_most("num_sge", num_sge, self.max_sge)?)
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
