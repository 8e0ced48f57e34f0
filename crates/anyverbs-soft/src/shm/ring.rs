//! A single-producer ring of two-line slots, with a bulk area for what does not fit a slot.
//!
//! A slot's stamp says that it is ready, so a short message moves just one cache line. The ring
//! holds no index: the consumer's progress comes back in an [`AckWord`](super::AckWord).

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Relaxed, Release};

use zerocopy::FromBytes;

use super::record::{Header, Payload, Record};
use crate::os::{Span, prefetch};

const SLOTS: u32 = 256;
const BULK: u32 = 256 << 10;
/// How many slots ahead the producer of a stream takes lines from the consumer.
const AHEAD: u32 = 16;

/// The payload that fits in a slot.
pub(crate) const SLOT_PAYLOAD: u32 = 112;
/// How much of that lies in its first cache line.
const FIRST_LINE: u32 = 48;
/// The longest eager SEND. A longer one is faster by rendezvous, which takes one copy, not two.
pub(crate) const MAX_EAGER: u32 = 2047;
/// The most that one slot takes of the bulk area. Both sides copy at once, a fragment apart.
pub(crate) const FRAGMENT: u32 = 32 << 10;

#[derive(FromBytes)]
#[repr(C, align(4096))]
pub(crate) struct Ring {
    slots: [Slot; SLOTS as usize],
    bulk: [AtomicU64; BULK as usize / 8],
}

#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct Slot {
    /// The stamp, and above it an acknowledgement for the opposite direction.
    seal: AtomicU64,
    pub(super) header: AtomicU64,
    pub(super) body: [AtomicU64; SLOT_PAYLOAD as usize / 8],
}

/// Differs from the previous lap's, and from a fresh slot's zero.
#[inline]
fn stamp(position: u32) -> u32 {
    position | 1 << 31
}

impl Ring {
    #[inline]
    fn slot(&self, position: u32) -> &Slot {
        &self.slots[(position % SLOTS) as usize]
    }

    /// The slot at `position` and the acknowledgement that it carries, once it is published.
    #[inline]
    pub(crate) fn peek(&self, position: u32) -> Option<(&Slot, u32)> {
        let slot = self.slot(position);
        let seal = slot.seal.load(Acquire);
        (seal as u32 == stamp(position)).then_some((slot, (seal >> 32) as u32))
    }

    /// Whether the slot at `position` is published. Both of its lines are fetched at once.
    #[inline(always)]
    pub(crate) fn is_ready(&self, position: u32) -> bool {
        prefetch::for_reading(self.slot(position).second_line());
        self.peek(position).is_some()
    }

    #[inline]
    pub(crate) fn bulk(&self, at: u32, len: u32) -> Option<Span<'_>> {
        Span::of_words(&self.bulk).get(at as usize, len as usize)
    }
}

impl Slot {
    #[inline]
    pub(super) fn payload(&self) -> Span<'_> {
        Span::of_words(&self.body)
    }

    #[inline(always)]
    fn second_line(&self) -> &AtomicU64 {
        &self.body[FIRST_LINE as usize / 8]
    }

    /// Prefetches, for writing, the lines that an eager message of `len` bytes takes here.
    #[inline(always)]
    fn expect(&self, len: u32) {
        prefetch::for_writing(self);
        if (FIRST_LINE + 1..=SLOT_PAYLOAD).contains(&len) {
            prefetch::for_writing(self.second_line());
        }
    }
}

/// The producer's private view of a ring. All positions count up and wrap.
pub(crate) struct Producer {
    produced: u32,
    consumed: u32,
    bulk_produced: u32,
    /// The length of the last eager message, which the next is expected to have.
    last_len: u32,
    /// Where the bulk area stood before each slot was filled.
    bulk_before: [u32; SLOTS as usize],
}

impl Producer {
    pub(crate) fn new() -> Self {
        Self { produced: 0, consumed: 0, bulk_produced: 0, last_len: 0, bulk_before: [0; _] }
    }

    #[inline]
    pub(crate) fn produced(&self) -> u32 {
        self.produced
    }

    #[inline]
    pub(crate) fn consumed(&self) -> u32 {
        self.consumed
    }

    #[inline]
    fn in_flight(&self) -> u32 {
        self.produced.wrapping_sub(self.consumed)
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.in_flight() == 0
    }

    /// Whether the consumer is done with every slot before `position`.
    #[inline]
    pub(crate) fn is_consumed(&self, position: u32) -> bool {
        self.produced.wrapping_sub(position) >= self.in_flight()
    }

    /// Notes the consumer's progress. Returns false, and ignores it, if it is stale or impossible.
    #[inline]
    pub(crate) fn acknowledge(&mut self, consumed: u32) -> bool {
        let advances = self.produced.wrapping_sub(consumed) < self.in_flight();
        if advances {
            self.consumed = consumed;
        }
        advances
    }

    /// The same, from the low bits of the consumer's position.
    pub(crate) fn acknowledge_low(&mut self, consumed: u16) {
        let step = consumed.wrapping_sub(self.consumed as u16);
        self.acknowledge(self.consumed.wrapping_add(step.into()));
    }

    /// The slot to fill next, unless the ring is full.
    #[inline]
    fn vacant<'r>(&self, ring: &'r Ring) -> Option<&'r Slot> {
        (self.in_flight() < SLOTS).then(|| ring.slot(self.produced))
    }

    /// Takes a later slot's line, if the consumer is so far behind that it will not take it back.
    #[inline]
    pub(crate) fn write_ahead(&self, ring: &Ring) {
        if (2 * AHEAD..SLOTS - AHEAD).contains(&self.in_flight()) {
            ring.slot(self.produced.wrapping_add(AHEAD)).expect(self.last_len);
        }
    }

    /// Takes the lines of the next message from the consumer. In a conversation they then travel
    /// while the reply is being made, not after that.
    #[inline(always)]
    pub(crate) fn expect_push(&self, ring: &Ring) {
        ring.slot(self.produced).expect(self.last_len);
        if self.last_len > SLOT_PAYLOAD {
            self.expect_bulk(ring);
        }
    }

    #[inline(never)]
    fn expect_bulk(&self, ring: &Ring) {
        if let Some(at) = self.vacant_bulk(self.last_len) {
            let words = &ring.bulk[at as usize / 8..][..self.last_len.div_ceil(8) as usize];
            words.iter().step_by(8).for_each(|word| prefetch::for_writing(word));
        }
    }

    /// Where `len` bytes, at most a fragment, can go in the bulk area, unless it is full.
    #[inline]
    fn vacant_bulk(&self, len: u32) -> Option<u32> {
        let oldest = match self.in_flight() {
            0 => self.bulk_produced,
            _ => self.bulk_before[(self.consumed % SLOTS) as usize],
        };
        let end = self.bulk_end(len);
        (end.wrapping_sub(oldest) <= BULK)
            .then(|| end.wrapping_sub(len.next_multiple_of(64)) % BULK)
    }

    /// Whether a fragment of `len` bytes would find room.
    #[inline]
    pub(crate) fn has_room(&self, len: u32) -> bool {
        self.in_flight() < SLOTS && self.vacant_bulk(len).is_some()
    }

    /// Publishes a whole SEND of at most [`MAX_EAGER`] bytes, which `fill` gives. `ack` is for the
    /// opposite direction. Returns false if the ring is full.
    #[inline(always)]
    pub(crate) fn push_eager<E>(
        &mut self,
        ring: &Ring,
        (header, len, ack): (Header, u32, u32),
        fill: impl FnOnce(Span) -> Result<(), E>,
    ) -> Result<bool, E> {
        let Some(slot) = self.vacant(ring) else { return Ok(false) };
        self.last_len = len;
        if let Some(room) = slot.payload().get(0, len as usize) {
            fill(room)?;
            slot.set_eager_header(header, len);
            self.publish(ring, 0, ack);
            return Ok(true);
        }
        let Some((at, room)) = self.bulk_room(ring, len) else { return Ok(false) };
        fill(room)?;
        slot.body[0].store(at.into(), Relaxed);
        slot.set_eager_header(header, len);
        self.publish(ring, len, ack);
        Ok(true)
    }

    /// Publishes a fragment, whose bytes `fill` gives. Returns false if the ring is full.
    #[inline(always)]
    pub(crate) fn push_bulk<E>(
        &mut self,
        ring: &Ring,
        (header, record, ack): (Header, &Record, u32),
        fill: impl FnOnce(Span) -> Result<(), E>,
    ) -> Result<bool, E> {
        let Some((slot, (at, room))) = self.vacant(ring).zip(self.bulk_room(ring, record.len))
        else {
            return Ok(false);
        };
        fill(room)?;
        slot.set_record(
            header.with(Payload::Bulk),
            &Record { operands: [at.into(), 0], ..*record },
        );
        self.publish(ring, record.len, ack);
        Ok(true)
    }

    /// Publishes a record that has no bytes in the ring. Returns false if the ring is full.
    pub(crate) fn push_record(
        &mut self,
        ring: &Ring,
        header: Header,
        record: &Record,
        ack: u32,
    ) -> bool {
        let Some(slot) = self.vacant(ring) else { return false };
        slot.set_record(header, record);
        self.publish(ring, 0, ack);
        true
    }

    #[inline(always)]
    fn bulk_room<'r>(&self, ring: &'r Ring, len: u32) -> Option<(u32, Span<'r>)> {
        let at = self.vacant_bulk(len)?;
        Some((at, ring.bulk(at, len)?))
    }

    /// A fragment takes whole cache lines, and skips the area's end rather than wrap around it.
    #[inline]
    fn bulk_end(&self, len: u32) -> u32 {
        let (len, before_end) = (len.next_multiple_of(64), BULK - self.bulk_produced % BULK);
        self.bulk_produced.wrapping_add(if len > before_end { before_end + len } else { len })
    }

    /// Hands the vacant slot, and the `bulk` bytes that go with it, to the consumer.
    #[inline(always)]
    fn publish(&mut self, ring: &Ring, bulk: u32, ack: u32) {
        let seal = u64::from(stamp(self.produced)) | u64::from(ack) << 32;
        ring.slot(self.produced).seal.store(seal, Release);
        self.bulk_before[(self.produced % SLOTS) as usize] = self.bulk_produced;
        if bulk > 0 {
            self.bulk_produced = self.bulk_end(bulk);
        }
        self.produced = self.produced.wrapping_add(1);
    }

    /// Starts the bulk area afresh if the ring is empty. Returns whether it had been used.
    pub(crate) fn rewind_bulk(&mut self) -> bool {
        self.is_empty() && std::mem::take(&mut self.bulk_produced) != 0
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::FromZeros;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 64, ..Default::default() })]

        #[test]
        fn fragments_in_flight_never_overlap(
            steps in prop::collection::vec(prop::option::weighted(0.6, 1..=FRAGMENT), 0..600),
        ) {
            let ring = Ring::new_box_zeroed().unwrap();
            let start = u32::MAX - 100;
            let mut producer = Producer {
                produced: start,
                consumed: start,
                bulk_produced: 0_u32.wrapping_sub(BULK),
                ..Producer::new()
            };
            let (mut cursor, mut in_flight) = (start, VecDeque::<(u32, u32)>::new());
            for step in steps {
                match step.map(|len| (producer.vacant_bulk(len), len)) {
                    Some((Some(at), len)) => {
                        prop_assert!(ring.bulk(at, len).is_some());
                        prop_assert!(in_flight.iter().all(|&(a, b)| at + len <= a || b <= at));
                        producer.publish(&ring, len, 0);
                        in_flight.push_back((at, at + len));
                    }
                    Some((None, _)) => prop_assert!(in_flight.len() > 4, "full too early"),
                    None => {
                        prop_assert_eq!(ring.peek(cursor).is_some(), !in_flight.is_empty());
                        if in_flight.pop_front().is_some() {
                            cursor = cursor.wrapping_add(1);
                            prop_assert!(producer.acknowledge(cursor));
                        }
                    }
                }
            }
        }
    }

    #[test]
    fn acknowledgement_of_what_was_never_sent_is_ignored() {
        let (ring, mut producer) = (Ring::new_box_zeroed().unwrap(), Producer::new());
        producer.publish(&ring, 0, 0);
        for forged in [0, 2, u32::MAX] {
            assert!(!producer.acknowledge(forged));
        }
        assert!(!producer.is_consumed(1));
    }
}
