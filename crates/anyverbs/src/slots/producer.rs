//! The queue pair's side of a ring.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::AssertUnwindSafe;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Head, Ring, Slot, Slots, State, Template};
use crate::memory::Held;
use crate::raw::Parent;
use crate::wr_id::WrId;
use crate::{Buffer, Operation};

pub(crate) struct Producer {
    ring: Arc<Ring>,
    slots: Slots,
    id: u64,
    tail: u64,
    /// The slots from here to `tail` are quiet.
    quiet_from: u64,
    /// The consumer's progress when it last had no kept slot left to requeue.
    reclaimed: Head,
    depth: usize,
    /// The depth, or 0 while it is sealed.
    limit: usize,
}

impl Producer {
    pub(super) fn new(ring: Arc<Ring>, id: u64, depth: u32, tail: u64) -> Self {
        let (slots, depth) = (ring.slots, depth as usize);
        let reclaimed = Head { position: tail as u32, kept: 0 };
        Self { ring, slots, id, tail, quiet_from: tail, reclaimed, depth, limit: depth }
    }

    pub(crate) fn index(&self) -> usize {
        WrId(self.id).ring()
    }

    /// A sealed ring has no room. Any later completion would count its slots as successes.
    pub(crate) fn set_sealed(&mut self, is_sealed: bool) {
        self.limit = if is_sealed { 0 } else { self.depth };
    }

    #[inline(always)]
    pub(crate) fn is_sealed(&self) -> bool {
        self.limit != self.depth
    }

    #[inline(always)]
    fn head(&self) -> Head {
        Head::from_word(self.ring.head.0.load(Acquire))
    }

    #[inline(always)]
    fn since(&self, head: Head) -> usize {
        (self.tail as u32).wrapping_sub(head.position) as usize
    }

    #[inline(always)]
    pub(crate) fn in_flight(&self) -> usize {
        self.since(self.head())
    }

    /// Kept slots take room, as those in flight do.
    #[inline(always)]
    pub(crate) fn room(&self) -> usize {
        let head = self.head();
        let kept = head.kept.wrapping_sub(self.reclaimed.kept) as usize;
        self.limit.saturating_sub(self.since(head) + kept)
    }

    /// Lets [`stage`](Self::stage) use the slots that have completed, and says whether that worked.
    /// It does not if any is kept.
    #[inline(always)]
    pub(crate) fn reclaim(&mut self) -> bool {
        let head = self.head();
        let has_none_kept = head.kept == self.reclaimed.kept;
        if has_none_kept {
            self.reclaimed.position = head.position;
        }
        has_none_kept
    }

    /// How many slots have not been [reclaimed](Self::reclaim).
    #[inline(always)]
    pub(crate) fn in_use(&self) -> usize {
        self.since(self.reclaimed)
    }

    /// Begins to fill `count` slots, if that many have been reclaimed.
    #[inline(always)]
    pub(crate) fn stage(&mut self, count: usize) -> Option<(Staging<'_>, Filler<'_>)> {
        if self.in_use().checked_add(count).is_none_or(|sum| sum > self.limit) {
            return None;
        }
        let Self { slots, id, tail, quiet_from, .. } = *self;
        let wr_id = WrId::in_ring(id, tail);
        let filler =
            Filler { slots, wr_id, start: tail, next: tail, quiet_from, ring: PhantomData };
        Some((Staging { producer: self, count }, filler))
    }

    /// Fills one slot and publishes it. If there is no room, the slot is dropped.
    pub(crate) fn put(&mut self, slot: Slot) -> Option<WrId> {
        self.reclaim();
        let (staging, mut filler) = self.stage(1)?;
        let wr_id = filler.wr_id();
        // SAFETY: one slot was staged.
        unsafe { filler.push(slot) };
        staging.publish(filler);
        Some(wr_id)
    }

    /// Fills slots from a template and publishes them, if enough have been reclaimed. Returns the
    /// first's `wr_id`.
    #[inline(always)]
    pub(crate) fn put_all(&mut self, template: &Template) -> Option<WrId> {
        let (source, quiet_from) = template.parts();
        let (start, count) = (self.tail, source.len());
        if count == 0 || self.in_use() + count > self.limit {
            return None;
        }
        let (slots, end) = (self.slots, start + count as u64);
        let before_wrap = count.min(slots.mask + 1 - slots.index(start));
        // SAFETY: `count` slots from `start` on are vacant. Neither they nor the template's hold
        // memory, so nothing is leaked or owned twice.
        unsafe {
            slots.slot(start).copy_from_nonoverlapping(source.as_ptr(), before_wrap);
            if before_wrap < count {
                slots
                    .slot(0)
                    .copy_from_nonoverlapping(source[before_wrap..].as_ptr(), count - before_wrap);
            }
            if quiet_from == 0 {
                (*slots.slot(end - 1)).quiet_before = (end - 1 - self.quiet_from) as u16;
            } else {
                self.quiet_from = start + quiet_from as u64;
            }
        }
        self.tail = end;
        self.ring.tail.0.store(end, Release);
        Some(WrId::in_ring(self.id, start))
    }

    /// Puts the kept slots in flight again, in their order, and returns the first's new `wr_id` and
    /// their number. In a full ring each stays where it is. Otherwise `moved` is told the index
    /// that each leaves, and the one that it moves to.
    #[inline(always)]
    pub(crate) fn requeue(&mut self, moved: impl FnMut(usize, usize)) -> (WrId, usize) {
        let (head, first) = (self.head(), WrId::in_ring(self.id, self.tail));
        let kept = head.kept.wrapping_sub(self.reclaimed.kept);
        let completed = head.position.wrapping_sub(self.reclaimed.position);
        if kept == completed && self.in_use() > self.slots.mask {
            self.tail += u64::from(kept);
        } else if kept > 0 {
            self.move_kept(completed, moved);
        }
        (self.reclaimed, self.quiet_from) = (head, self.tail);
        self.ring.tail.0.store(self.tail, Release);
        (first, kept as usize)
    }

    #[inline(never)]
    fn move_kept(&mut self, completed: u32, mut moved: impl FnMut(usize, usize)) {
        let (slots, start) = (self.slots, u64::from(self.reclaimed.position));
        for from in start..start + u64::from(completed) {
            // SAFETY: the consumer has passed the slot at `from`. `tail` is at most one lap ahead
            // of it, so the slot there is the same one, or vacant.
            unsafe {
                if (*slots.slot(from)).state != State::Taken {
                    ptr::swap(slots.slot(from), slots.slot(self.tail));
                    moved(slots.index(from), slots.index(self.tail));
                    self.tail += 1;
                }
            }
        }
    }

    /// Takes back the newest `count` slots.
    ///
    /// # Safety
    /// They are published, and the device did not accept their requests, so no completion can name
    /// them.
    #[cold]
    pub(crate) unsafe fn retract(&mut self, count: usize) -> Vec<Buffer> {
        let end = self.tail;
        self.tail -= count as u64;
        self.quiet_from = self.tail;
        self.ring.tail.0.store(self.tail, Relaxed);
        // SAFETY: the consumer touches only slots that a completion names.
        unsafe { empty(self.slots, self.tail, end) }
    }

    #[cold]
    #[inline(never)]
    fn unstage(&mut self, count: usize) -> Vec<Buffer> {
        // SAFETY: `stage` found these slots vacant, and they were never published.
        unsafe { empty(self.slots, self.tail, self.tail + count as u64) }
    }

    /// Something that keeps the buffers in flight allocated.
    pub(crate) fn share(&self) -> Parent {
        Arc::new(AssertUnwindSafe(Arc::clone(&self.ring)))
    }
}

/// Takes the buffers out of the slots from `start` to `end`.
///
/// # Safety
/// Neither the consumer nor the device uses those slots.
#[cold]
unsafe fn empty(slots: Slots, start: u64, end: u64) -> Vec<Buffer> {
    // SAFETY: every slot is initialized, and nothing else refers to these.
    let held: Vec<_> = (start..end).map(|at| unsafe { (*slots.slot(at)).take().held }).collect();
    held.into_iter().flat_map(Held::into_buffers).collect()
}

/// Slots that the consumer cannot see yet. Dropping it drops their buffers.
pub(crate) struct Staging<'a> {
    producer: &'a mut Producer,
    count: usize,
}

impl Staging<'_> {
    /// Must come before the device is told, since the requests may complete at once. `filler` is
    /// the one that was made with this.
    #[inline(always)]
    pub(crate) fn publish(self, filler: Filler) {
        let mut this = ManuallyDrop::new(self);
        let producer = &mut *this.producer;
        (producer.tail, producer.quiet_from) = (filler.next, filler.quiet_from);
        producer.ring.tail.0.store(filler.next, Release);
    }

    /// Takes the buffers back out.
    #[inline(always)]
    pub(crate) fn abandon(self) -> Vec<Buffer> {
        let this = &mut *ManuallyDrop::new(self);
        this.producer.unstage(this.count)
    }
}

impl Drop for Staging<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.producer.unstage(self.count);
    }
}

/// Writes the slots of a [`Staging`]. It is apart from that, and has no destructor, because a value
/// that must be dropped on a panic does not stay in registers.
pub(crate) struct Filler<'a> {
    slots: Slots,
    wr_id: WrId,
    start: u64,
    next: u64,
    quiet_from: u64,
    ring: PhantomData<&'a mut Producer>,
}

impl Filler<'_> {
    /// The `wr_id` of the next slot.
    #[inline(always)]
    pub(crate) fn wr_id(&self) -> WrId {
        self.wr_id
    }

    /// # Safety
    /// Fewer slots have been pushed than were staged, and the staging has not been given up.
    #[inline(always)]
    pub(crate) unsafe fn push(&mut self, slot: Slot) {
        let slot = Slot { quiet_before: self.quiet_run(), ..slot };
        // SAFETY: `stage` found this slot vacant, so it holds nothing to drop.
        unsafe { self.slots.slot(self.next).write(slot) };
        self.step();
        self.quiet_from = self.next;
    }

    /// Pushes a request that holds nothing, and gives no completion if it succeeds. `is_signaled`
    /// is a hint that lets its CQE pass the quiet slots before it in one step.
    ///
    /// # Safety
    /// Fewer slots have been pushed than were staged, and the staging has not been given up.
    #[inline(always)]
    pub(crate) unsafe fn push_quiet(
        &mut self,
        operation: Operation,
        user_data: u64,
        is_signaled: bool,
    ) {
        // SAFETY: `stage` found this slot vacant, so the consumer does not use it.
        let slot = unsafe { &mut *self.slots.slot(self.next) };
        (slot.user_data, slot.operation, slot.state) = (user_data, operation, State::Quiet);
        slot.quiet_before = if is_signaled { self.quiet_run() } else { 0 };
        self.step();
    }

    /// Truncation only makes it smaller, which costs the consumer a scan.
    #[inline(always)]
    fn quiet_run(&self) -> u16 {
        (self.next - self.quiet_from) as u16
    }

    /// Whether every slot so far is quiet.
    #[inline(always)]
    pub(crate) fn is_all_quiet(&self) -> bool {
        self.quiet_from <= self.start
    }

    #[inline(always)]
    fn step(&mut self) {
        (self.next, self.wr_id) = (self.next + 1, self.wr_id.plus(1));
    }
}
