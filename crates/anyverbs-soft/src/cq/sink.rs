//! Where a poll's completions go: straight to its caller, if nothing has to come before them.

use std::mem::MaybeUninit;
use std::ptr;

use anyverbs_sys::ibv_wc;

use super::{Cq, Cqe};

/// From this length, an array spreads the cost of a poll well enough.
const LONG_ARRAY: usize = 16;

pub(crate) struct Sink<'a> {
    /// The CQ that is being polled, or null. It is only compared.
    cq: *const Cq,
    /// How many completions it has taken, and how many it can.
    len: usize,
    capacity: usize,
    /// The array of `ibv_poll_cq`, which is filled first.
    array: &'a mut [MaybeUninit<ibv_wc>],
    /// The poller's list, for the next polls.
    rest: Option<&'a mut Vec<Cqe>>,
}

impl<'a> Sink<'a> {
    /// For work that is not part of a poll. Every completion is queued in its CQ.
    #[inline(always)]
    pub(crate) fn none() -> Self {
        Self { cq: ptr::null(), len: 0, capacity: 0, array: &mut [], rest: None }
    }

    /// `rest` is empty, and has room for as many completions as `cq`.
    #[inline(always)]
    pub(crate) fn new(
        cq: &Cq,
        array: &'a mut [MaybeUninit<ibv_wc>],
        rest: &'a mut Vec<Cqe>,
    ) -> Self {
        Self { cq, len: 0, capacity: rest.capacity(), array, rest: Some(rest) }
    }

    /// How many elements of the array it has written.
    #[inline(always)]
    pub(crate) fn written(&self) -> usize {
        self.len.min(self.array.len())
    }

    #[inline(always)]
    pub(crate) fn is_poll(&self) -> bool {
        !self.cq.is_null()
    }

    #[inline(always)]
    pub(crate) fn is_poll_of(&self, cq: &Cq) -> bool {
        ptr::eq(self.cq, cq)
    }

    /// Whether a completion for `cq` would bypass its queue, and so be seen only after this poll.
    #[inline(always)]
    pub(crate) fn takes(&self, cq: &Cq) -> bool {
        self.is_poll_of(cq) && self.len < self.capacity && cq.is_bypassable()
    }

    /// Whether it has something to return, and would not take a completion for `cq`. The work that
    /// would make one is then left to a later poll.
    #[inline(always)]
    pub(crate) fn is_done_with(&self, cq: &Cq) -> bool {
        self.len > 0 && (self.len == self.capacity || !self.is_poll_of(cq))
    }

    /// Whether the program is polling `cq`, and has nothing left to take from it.
    pub(crate) fn is_idle_poll_of(&self, cq: &Cq) -> bool {
        self.is_poll_of(cq) && self.len == 0 && !cq.has_queued()
    }

    /// Adds a completion that it [takes](Self::takes).
    #[inline(always)]
    pub(crate) fn write(&mut self, cqe: Cqe) {
        match (self.array.get_mut(self.len), &mut self.rest) {
            (Some(wc), _) => _ = wc.write(cqe.to_wc()),
            (None, Some(rest)) => rest.push(cqe),
            (None, None) => {}
        }
        self.len += 1;
    }

    /// Whether the last completion has filled a long array. More are then cheaper in the next poll,
    /// which writes them only once.
    #[inline(always)]
    pub(crate) fn has_filled_array(&self) -> bool {
        self.len == self.array.len() && self.len >= LONG_ARRAY
    }
}
