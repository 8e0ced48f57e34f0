//! The completion queue's side of a ring.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::{Head, Ring, Slot, Slots};
use crate::wr_id::WrId;

pub(crate) struct Consumer {
    ring: Arc<Ring>,
    slots: Slots,
    id: u64,
    head: u64,
    kept: u32,
}

impl Consumer {
    pub(super) fn new(ring: Arc<Ring>, id: u64, head: u64) -> Self {
        Self { slots: ring.slots, ring, id, head, kept: 0 }
    }

    /// The position that the next request would get.
    #[inline(always)]
    pub(crate) fn end(&self) -> u64 {
        self.ring.tail.0.load(Acquire)
    }

    pub(crate) fn has(&self, request: WrId) -> bool {
        request.after(self.head) < self.end() - self.head
    }

    /// The requests in flight, oldest first, and whether each is quiet. The caller has the queue
    /// pair to itself, so none is retracted meanwhile.
    pub(crate) fn in_flight(&self) -> Vec<(WrId, bool)> {
        // SAFETY: the slots between `head` and `tail` are the consumer's.
        let is_quiet = |at| unsafe { (*self.slots.slot(at)).is_quiet() };
        (self.head..self.end()).map(|at| (WrId::in_ring(self.id, at), is_quiet(at))).collect()
    }

    /// If the request `done` is in flight, takes the oldest slot, and says whether that is its own.
    /// Quiet slots before its own are skipped.
    ///
    /// The caller knows that the device is done with that request, and so with all before it.
    #[inline(always)]
    pub(crate) fn take_through(&mut self, done: WrId) -> Option<(Slot, bool)> {
        let mut head = self.head;
        let before = done.after(head);
        if before >= self.end() - head {
            return None;
        }
        let own = head + before;
        // SAFETY: the slots up to `own` lie between `head` and `tail`, so they are the consumer's.
        let slot = unsafe {
            if before <= (*self.slots.slot(own)).quiet_before.into() {
                head = own;
            }
            while head != own && (*self.slots.slot(head)).is_quiet() {
                head += 1;
            }
            (*self.slots.slot(head)).take()
        };
        self.publish(head + 1);
        Some((slot, head == own))
    }

    /// If `oldest` is the oldest request in flight, returns a way to read the slots in place, and
    /// how many are in flight.
    #[inline(always)]
    pub(crate) fn read_from(&self, oldest: WrId) -> Option<(Reader, usize)> {
        let in_flight = (self.end() - self.head) as usize;
        let is_oldest = oldest == WrId::in_ring(self.id, self.head) && in_flight > 0;
        is_oldest.then_some((Reader(self.slots), in_flight))
    }

    /// Keeps the oldest `count` slots.
    ///
    /// # Safety
    /// That many are in flight, the device is done with them, and none is borrowed.
    #[inline(always)]
    pub(crate) unsafe fn keep(&mut self, count: usize) {
        self.kept = self.kept.wrapping_add(count as u32);
        self.publish(self.head + count as u64);
    }

    #[inline(always)]
    fn publish(&mut self, head: u64) {
        self.head = head;
        self.ring.head.0.store(Head { position: head as u32, kept: self.kept }.to_word(), Release);
    }
}

/// Reads slots without taking them.
#[derive(Clone, Copy)]
pub(crate) struct Reader(Slots);

impl Reader {
    /// One of no ring.
    pub(crate) const NONE: Self = Self(Slots { first: NonNull::dangling(), mask: 0 });

    /// # Safety
    /// The request is in flight in this ring, and stays so for as long as the slot is borrowed.
    #[inline(always)]
    pub(crate) unsafe fn slot<'a>(self, request: WrId) -> &'a Slot {
        // SAFETY: the slot lies between `head` and `tail`, so the producer does not write it.
        unsafe { &*self.0.slot(request.place(self.0.mask + 1) as u64) }
    }
}
