//! The slots that hold requests' buffers while the device uses them.
//!
//! Each work queue has a ring of slots. Its queue pair fills them and its completion queue empties
//! them, perhaps on another thread. A `wr_id` names a ring and a position in it, and positions
//! never repeat, so a stale or invented completion frees nothing.
//!
//! The consumer may also *keep* a completed receive: it passes the slot and leaves the buffers in
//! it. The producer then *requeues* that slot under a new position.
//!
//! ```text
//!  reclaimed              head                  tail
//!      | completed: kept or | in flight:          | vacant:
//!      | taken (producer's) | (consumer's)        | (producer's)
//! ```
#![allow(unsafe_code)]

mod consumer;
mod producer;
mod template;

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(crate) use consumer::{Consumer, Reader};
pub(crate) use producer::{Filler, Producer};
pub(crate) use template::Template;

use crate::Operation;
use crate::memory::Held;

/// What the library records of a request in flight.
pub(crate) struct Slot {
    pub(crate) user_data: u64,
    /// [`Held::Nothing`] in a slot that is vacant or quiet.
    pub(crate) held: Held,
    /// For an invalidation, its key.
    pub(crate) len: u32,
    pub(crate) operation: Operation,
    state: State,
    /// At least this many slots directly before this one are quiet.
    quiet_before: u16,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Reported,
    /// The program gets no completion if the request succeeds.
    Quiet,
    /// The request has been moved out.
    Taken,
}

impl Slot {
    /// A request that is not quiet, and whose length is not known yet.
    #[inline(always)]
    pub(crate) fn new(operation: Operation, user_data: u64, held: Held) -> Self {
        Self { user_data, held, len: 0, operation, state: State::Reported, quiet_before: 0 }
    }

    #[inline(always)]
    pub(crate) fn is_quiet(&self) -> bool {
        self.state == State::Quiet
    }

    /// Moves the request out, field by field: moved whole, it is copied through the stack.
    #[inline(always)]
    fn take(&mut self) -> Self {
        let held = std::mem::replace(&mut self.held, Held::Nothing);
        Self { held, state: std::mem::replace(&mut self.state, State::Taken), ..*self }
    }
}

/// The consumer's progress. It is one word, so that the producer reads both halves of one moment.
#[derive(Clone, Copy)]
struct Head {
    /// The low bits of the oldest position in flight.
    position: u32,
    /// How many slots have been kept, wrapping.
    kept: u32,
}

impl Head {
    #[inline(always)]
    fn from_word(word: u64) -> Self {
        Self { position: word as u32, kept: (word >> 32) as u32 }
    }

    #[inline(always)]
    fn to_word(self) -> u64 {
        u64::from(self.kept) << 32 | u64::from(self.position)
    }
}

#[repr(align(64))]
struct CachePadded(AtomicU64);

struct Ring {
    slots: Slots,
    /// A [`Head`].
    head: CachePadded,
    tail: CachePadded,
}

/// A ring's storage, all of it initialized. Each side has a copy, to save a load through the `Arc`.
#[derive(Clone, Copy)]
struct Slots {
    first: NonNull<Slot>,
    /// One less than their number, which is a power of two.
    mask: usize,
}

// SAFETY: a `Slot` is `Send`, and `head` and `tail` pass each one between the sides with
// release and acquire.
unsafe impl Send for Slots {}
// SAFETY: a slot is written only through `&mut` to the side that owns it.
unsafe impl Sync for Slots {}

impl Slots {
    #[inline(always)]
    fn index(self, position: u64) -> usize {
        position as usize & self.mask
    }

    #[inline(always)]
    fn slot(self, position: u64) -> *mut Slot {
        self.first.as_ptr().wrapping_add(self.index(position))
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let Slots { first, mask } = self.slots;
        // SAFETY: the storage came from a box of this length. The device is done with the buffers,
        // since a queue pair keeps its rings until it is destroyed.
        drop(unsafe { Box::from_raw(NonNull::slice_from_raw_parts(first, mask + 1).as_ptr()) });
    }
}

/// Makes ring number `index` of a completion queue, whose first request has the position `start`.
pub(crate) fn ring(index: usize, is_receive: bool, depth: u32, start: u64) -> (Producer, Consumer) {
    let vacant = |_| Slot::new(Operation::Send, 0, Held::Nothing);
    let storage = Box::leak((0..depth.next_power_of_two()).map(vacant).collect::<Box<[_]>>());
    let slots = Slots { mask: storage.len() - 1, first: NonNull::from(storage).cast() };
    let head = CachePadded(Head { position: start as u32, kept: 0 }.to_word().into());
    let ring = Arc::new(Ring { slots, head, tail: CachePadded(start.into()) });
    let id = (index as u64) << 1 | u64::from(is_receive);
    (Producer::new(Arc::clone(&ring), id, depth, start), Consumer::new(ring, id, start))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wr_id::WrId;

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

    /// Every order of posting, taking, keeping and requeueing, against a model.
    #[test]
    fn kept_slots_come_back_once_and_in_order() {
        const STEPS: u32 = 8;
        for (depth, script) in
            [2, 3].into_iter().flat_map(|it| (0..1 << (2 * STEPS)).map(move |n| (it, n)))
        {
            let (mut producer, mut consumer) = ring(0, true, depth, (1 << 40) - 3);
            let (mut in_flight, mut kept) = (Vec::new(), Vec::new());
            let mut old = Vec::new();
            for step in 0..STEPS {
                let action = script >> (2 * step) & 3;
                if action < 2 {
                    let requeued = producer.requeue(|_, _| {});
                    assert_eq!(requeued.1, kept.len());
                    in_flight.append(&mut kept);
                }
                if action == 0 {
                    let slot = Slot::new(Operation::Receive, step.into(), Held::Nothing);
                    let has_room = in_flight.len() < depth as usize;
                    assert_eq!(producer.put(slot).is_some(), has_room);
                    in_flight.extend(has_room.then_some(u64::from(step)));
                } else if action > 1 && !in_flight.is_empty() {
                    let (wr_id, user_data) = (consumer.in_flight()[0].0, in_flight.remove(0));
                    if action == 2 {
                        assert_eq!(consumer.take_through(wr_id).unwrap().0.user_data, user_data);
                    } else {
                        let (reader, _) = consumer.read_from(wr_id).unwrap();
                        // SAFETY: the request is in flight until it is kept, and there is no
                        // device.
                        unsafe {
                            assert_eq!(reader.slot(wr_id).user_data, user_data);
                            consumer.keep(1);
                        }
                        kept.push(user_data);
                    }
                    old.push(wr_id);
                }
                assert_eq!(producer.room(), depth as usize - in_flight.len() - kept.len());
                assert!(
                    old.iter().all(|&it| !consumer.has(it) && consumer.read_from(it).is_none())
                );
            }
        }
    }
}
