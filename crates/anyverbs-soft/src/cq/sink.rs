//! Where a poll's completions go: straight to its caller, if nothing has to come before them.

use std::mem::MaybeUninit;
use std::ptr;

use anyverbs_sys::ibv_wc;

use super::{Cq, Cqe};

pub(crate) struct Sink<'a> {
    /// The CQ that is being polled.
    cq: Option<&'a Cq>,
    len: usize,
    capacity: usize,
    target: Target<'a>,
}

enum Target<'a> {
    /// The array of `ibv_poll_cq`.
    Array(&'a mut [MaybeUninit<ibv_wc>]),
    /// The list that `ibv_start_poll` reads from.
    List(&'a mut Vec<Cqe>),
}

impl<'a> Sink<'a> {
    /// For work that is not part of a poll. Every completion is queued in its CQ.
    #[inline(always)]
    pub(crate) fn none() -> Self {
        Self { cq: None, len: 0, capacity: 0, target: Target::Array(&mut []) }
    }

    #[inline(always)]
    pub(crate) fn array(cq: &'a Cq, array: &'a mut [MaybeUninit<ibv_wc>]) -> Self {
        Self { cq: Some(cq), len: 0, capacity: array.len(), target: Target::Array(array) }
    }

    /// `list` is empty, and is not made to grow.
    #[inline(always)]
    pub(crate) fn list(cq: &'a Cq, list: &'a mut Vec<Cqe>) -> Self {
        Self { cq: Some(cq), len: 0, capacity: list.capacity(), target: Target::List(list) }
    }

    /// How many completions it has taken. In an array, that many elements are initialized.
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> usize {
        self.capacity - self.len
    }

    #[inline(always)]
    pub(crate) fn is_poll(&self) -> bool {
        self.cq.is_some()
    }

    #[inline(always)]
    fn polls(&self, cq: &Cq) -> bool {
        self.cq.is_some_and(|polled| ptr::eq(polled, cq))
    }

    /// Whether a completion for `cq` would go to the poll's caller, and so be seen only afterwards.
    #[inline(always)]
    pub(crate) fn takes(&self, cq: &Cq) -> bool {
        self.polls(cq) && self.len < self.capacity && cq.is_bypassable()
    }

    /// Whether this poll of `cq` has all the completions that its caller asked for.
    #[inline(always)]
    pub(crate) fn is_full_of(&self, cq: &Cq) -> bool {
        self.len == self.capacity && self.len > 0 && self.polls(cq)
    }

    /// Whether it has something to return, and no use for a completion of `cq`. The work that would
    /// make one is then left to a later poll, which can write it in place.
    #[inline(always)]
    pub(crate) fn is_done_with(&self, cq: &Cq) -> bool {
        self.len > 0 && (self.len == self.capacity || !self.polls(cq))
    }

    /// Whether the program is polling `cq`, and has nothing left to take from it.
    pub(crate) fn is_idle_poll_of(&self, cq: &Cq) -> bool {
        self.polls(cq) && self.len == 0 && !cq.has_queued()
    }

    /// Adds a completion. There is room for it, and nothing older is queued.
    #[inline(always)]
    pub(crate) fn write(&mut self, cqe: Cqe) {
        match &mut self.target {
            Target::Array(array) => _ = array[self.len].write(cqe.to_wc()),
            Target::List(list) => list.push(cqe),
        }
        self.len += 1;
    }
}
