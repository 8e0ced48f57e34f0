//! Where requests' buffers wait while the device has them.
//!
//! Each work queue has a ring of slots. Its queue pair fills them and its completion queue empties
//! them, perhaps on another thread. A `wr_id` names a ring and a position in it, and positions
//! never repeat, so a stale or invented completion frees nothing.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;
use std::panic::AssertUnwindSafe;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::memory::Held;
use crate::raw::Parent;
use crate::wr_id::WrId;
use crate::{Buffer, Operation};

/// What the library keeps of a request in flight.
pub(crate) struct Slot {
    pub(crate) user_data: u64,
    pub(crate) held: Held,
    /// For an invalidation, its key.
    pub(crate) len: u32,
    pub(crate) operation: Operation,
    /// How many slots in a row, up to this one, are known to be quiet: their success goes
    /// unreported, and they hold nothing.
    pub(crate) quiet_run: u16,
}

impl Slot {
    /// A request that is not quiet, and whose length is not known yet.
    #[inline(always)]
    pub(crate) fn new(operation: Operation, user_data: u64, held: Held) -> Self {
        Self { user_data, held, len: 0, operation, quiet_run: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        self.quiet_run > 0
    }
}

#[repr(align(64))]
struct Position(AtomicU64);

/// The slots from `head` to `tail` are the consumer's, and the others the producer's.
struct Ring {
    slots: Slots,
    head: Position,
    tail: Position,
}

/// A ring's storage. The consumer and each staging copy it, to spare a step through the `Arc`.
#[derive(Clone, Copy)]
struct Slots {
    first: NonNull<MaybeUninit<Slot>>,
    /// One less than their number, which is a power of two.
    mask: usize,
}

// SAFETY: a slot is touched only by the side that owns it, and `head` and `tail` hand it over.
unsafe impl Send for Slots {}
// SAFETY: as above.
unsafe impl Sync for Slots {}

impl Slots {
    /// Takes the buffers out of the slots from `start` to `end`.
    ///
    /// # Safety
    /// The slots are filled and are the caller's, and count as vacant afterwards.
    #[cold]
    unsafe fn empty(self, start: u64, end: u64) -> Vec<Buffer> {
        // SAFETY: the caller's promise.
        (start..end)
            .flat_map(|position| unsafe { self.slot(position).read() }.held.into_buffers())
            .collect()
    }
    #[inline(always)]
    fn slot(self, position: u64) -> *mut Slot {
        self.first.as_ptr().wrapping_add(position as usize & self.mask).cast()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let Slots { first, mask } = self.slots;
        // SAFETY: these slots are filled, and the producer is dropped only once the device is done.
        // The storage came from a box of this length.
        unsafe {
            self.slots.empty(self.head.0.load(Relaxed), self.tail.0.load(Relaxed));
            drop(Box::from_raw(NonNull::slice_from_raw_parts(first, mask + 1).as_ptr()));
        }
    }
}

/// Makes ring number `index` of a completion queue, whose first request has the position `start`.
pub(crate) fn ring(index: usize, is_receive: bool, depth: u32, start: u64) -> (Producer, Consumer) {
    let storage = Box::leak(Box::<[Slot]>::new_uninit_slice(depth.next_power_of_two() as usize));
    let slots = Slots { mask: storage.len() - 1, first: NonNull::from(storage).cast() };
    let ring = Arc::new(Ring { slots, head: Position(start.into()), tail: Position(start.into()) });
    let id = (index as u64) << 1 | u64::from(is_receive);
    (
        Producer { ring: Arc::clone(&ring), id, depth: depth as usize, limit: depth as usize },
        Consumer { ring, slots, id, head: start },
    )
}

pub(crate) struct Producer {
    ring: Arc<Ring>,
    id: u64,
    depth: usize,
    /// The depth, or 0 while it is sealed.
    limit: usize,
}

impl Producer {
    pub(crate) fn index(&self) -> usize {
        WrId(self.id).ring()
    }

    /// A sealed ring has no room. Any later completion would count its slots as successes.
    pub(crate) fn set_sealed(&mut self, is_sealed: bool) {
        self.limit = if is_sealed { 0 } else { self.depth };
    }

    pub(crate) fn is_sealed(&self) -> bool {
        self.limit != self.depth
    }

    #[inline(always)]
    pub(crate) fn in_flight(&self) -> usize {
        (self.ring.tail.0.load(Relaxed) - self.ring.head.0.load(Acquire)) as usize
    }

    #[inline(always)]
    pub(crate) fn room(&self) -> usize {
        self.limit.saturating_sub(self.in_flight())
    }

    /// Begins to fill `count` slots, if there is room.
    #[inline(always)]
    pub(crate) fn stage(&mut self, count: usize) -> Option<Staging<'_>> {
        let start = self.ring.tail.0.load(Relaxed);
        (count <= self.room()).then(|| Staging {
            tail: &self.ring.tail,
            slots: self.ring.slots,
            id: self.id,
            start,
            next: start,
        })
    }

    /// Fills one slot and publishes it. If there is no room, the slot is dropped.
    pub(crate) fn put(&mut self, slot: Slot) -> Option<WrId> {
        let mut staging = self.stage(1)?;
        let wr_id = staging.wr_id();
        // SAFETY: one slot was staged.
        unsafe { staging.push(slot) };
        staging.publish();
        Some(wr_id)
    }

    /// Takes back the newest `count` slots.
    ///
    /// # Safety
    /// The device did not accept their requests, so no completion can name them.
    #[cold]
    pub(crate) unsafe fn retract(&mut self, count: usize) -> Vec<Buffer> {
        let end = self.ring.tail.0.fetch_sub(count as u64, Relaxed);
        // SAFETY: the slots are filled, and the consumer has no cause to take them.
        unsafe { self.ring.slots.empty(end - count as u64, end) }
    }

    /// Something that keeps the buffers in flight allocated.
    pub(crate) fn share(&self) -> Parent {
        Arc::new(AssertUnwindSafe(Arc::clone(&self.ring)))
    }
}

/// Slots that the consumer cannot see yet. Dropping it drops them.
pub(crate) struct Staging<'a> {
    tail: &'a Position,
    slots: Slots,
    id: u64,
    start: u64,
    next: u64,
}

impl Staging<'_> {
    /// The `wr_id` of the next slot.
    #[inline(always)]
    pub(crate) fn wr_id(&self) -> WrId {
        WrId::in_ring(self.id, self.next)
    }

    /// # Safety
    /// Fewer slots have been pushed than were staged.
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, slot: Slot) {
        // SAFETY: `stage` found this slot vacant.
        unsafe { self.slots.slot(self.next).write(slot) };
        self.next += 1;
    }

    /// Must come before the device is told, since the requests may complete at once.
    #[inline(always)]
    pub(crate) fn publish(self) {
        self.tail.0.store(self.next, Release);
        std::mem::forget(self);
    }

    #[inline(always)]
    pub(crate) fn abandon(&mut self) -> Vec<Buffer> {
        // SAFETY: these slots are filled, and were never published.
        unsafe { self.slots.empty(self.start, std::mem::replace(&mut self.next, self.start)) }
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.abandon();
    }
}

pub(crate) struct Consumer {
    ring: Arc<Ring>,
    slots: Slots,
    id: u64,
    head: u64,
}

impl Consumer {
    /// The position that the next request would get.
    pub(crate) fn end(&self) -> u64 {
        self.ring.tail.0.load(Acquire)
    }

    pub(crate) fn has(&self, request: WrId) -> bool {
        request.after(self.head) < self.end() - self.head
    }

    /// The requests in flight, oldest first, and whether each is quiet. The caller has the queue
    /// pair to itself, so none is retracted meanwhile.
    pub(crate) fn in_flight(&self) -> Vec<(WrId, bool)> {
        // SAFETY: the slots lie between `head` and `tail`.
        let is_quiet = |at| unsafe { (*self.slots.slot(at)).is_quiet() };
        (self.head..self.end()).map(|at| (WrId::in_ring(self.id, at), is_quiet(at))).collect()
    }

    /// If the request `done` is in flight, takes the oldest slot, and says whether that is its own.
    /// Quiet slots before its own are passed over.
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
        // SAFETY: the slots up to `own` lie between `head` and `tail`, and each is taken once.
        let slot = unsafe {
            if before > 0 {
                if before <= (*self.slots.slot(own - 1)).quiet_run.into() {
                    head = own;
                }
                while head != own && (*self.slots.slot(head)).is_quiet() {
                    head += 1;
                }
            }
            // Read whole, the slot would be copied through the stack three times.
            let &Slot { user_data, ref held, len, operation, quiet_run } = &*self.slots.slot(head);
            Slot { user_data, held: ptr::read(held), len, operation, quiet_run }
        };
        self.head = head + 1;
        self.ring.head.0.store(self.head, Release);
        Some((slot, head == own))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post(producer: &mut Producer, user_data: u64) -> WrId {
        producer.put(Slot::new(Operation::Send, user_data, Held::Nothing)).unwrap()
    }

    #[test]
    fn phantom_completion_frees_nothing() {
        // The position in a `wr_id` wraps between the second request and the third.
        let (mut producer, mut consumer) = ring(5, false, 4, (1 << 40) - 2);
        let ids = [0, 1, 2].map(|user_data| post(&mut producer, user_data));
        let mut take = |id| consumer.take_through(id).map(|(slot, own)| (slot.user_data, own));
        assert_eq!(take(ids[0]), Some((0, true)));
        assert_eq!(take(ids[0]), None, "a repeated completion");
        assert_eq!(
            take(WrId(ids[2].0 + (1 << WrId::RING_BITS))),
            None,
            "one that was never posted"
        );
        assert_eq!([take(ids[2]), take(ids[2])], [Some((1, false)), Some((2, true))]);
    }
}
