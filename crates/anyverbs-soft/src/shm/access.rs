//! How a peer shows that it is touching our memory, so that we can wait for it.
//!
//! The peer enters a lane and then checks the key; the owner withdraws the key and then checks
//! the lanes. One of them sees the other. A lane is no lock: the owner can revoke a turn in it.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

use zerocopy::FromBytes;

const SLOTS: usize = 16;
/// The most ranges that the kernel is given at once.
pub(crate) const BATCH: usize = 16;

/// The low bits of a lane's state. The rest count the turns.
const FREE: u32 = 0;
const HELD: u32 = 1;
/// No access begins, and what is being read is void.
const REVOKED: u32 = 2;
/// Revoked, and the holder is known to store nothing more.
const FENCED: u32 = 3;
const PHASE: u32 = 3;

/// Makes a range's length negative, for which the kernel refuses the whole copy.
const CANCELLED: u64 = 1 << 63;

/// One peer's lanes. Each of its threads that is copying holds one.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct AccessSlots(pub(crate) [AccessSlot; SLOTS]);

#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct AccessSlot {
    state: AtomicU32,
    /// The turn that is giving the kernel a copy, or zero.
    staged: AtomicU32,
    /// The holder's thread id, below its turn.
    thread: AtomicU64,
    target: AtomicU64,
    /// The addresses and lengths that the holder gives the kernel for a copy.
    ranges: [[AtomicU64; 2]; BATCH],
}

/// One stay in a lane.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    lane: usize,
    /// The lane's state until the turn is revoked.
    state: u32,
}

/// What a lane's holder is touching.
#[derive(Clone, Copy)]
pub(crate) struct AccessTarget {
    pub(crate) key: u32,
    pub(crate) qp_num: u32,
    pub(crate) writes: bool,
}

impl AccessSlots {
    /// Takes a free slot for the thread with this id, which then checks the target's key.
    #[inline(always)]
    pub(crate) fn enter(&self, thread: u32, target: AccessTarget) -> Option<Access> {
        // Each QP begins at a slot of its own, so that threads rarely meet.
        let first = target.qp_num as usize % SLOTS;
        let access = self.take(first).or_else(|| self.take_other(first))?;
        let (slot, AccessTarget { key, qp_num, writes }) = (self.slot(access), target);
        // The owner reads these only long after it has withdrawn the key, so no fence is needed.
        slot.target
            .store(u64::from(key) | u64::from(qp_num) << 32 | u64::from(writes) << 63, Relaxed);
        slot.thread.store(u64::from(access.state) << 32 | u64::from(thread), Release);
        compiler_fence(SeqCst);
        Some(access)
    }

    #[inline(always)]
    fn take(&self, index: usize) -> Option<Access> {
        let word = &self.0[index % SLOTS].state;
        let free = word.load(Relaxed) & !PHASE;
        word.compare_exchange(free, free | HELD, SeqCst, Relaxed).ok()?;
        // On x86 the exchange is a full fence already.
        if !cfg!(all(target_arch = "x86_64", not(loom))) {
            fence(SeqCst);
        }
        Some(Access { lane: index, state: free | HELD })
    }

    #[cold]
    fn take_other(&self, first: usize) -> Option<Access> {
        (1..SLOTS).find_map(|step| self.take(first + step))
    }

    #[inline]
    fn slot(&self, turn: Access) -> &AccessSlot {
        &self.0[turn.lane % SLOTS]
    }

    #[inline]
    pub(crate) fn leave(&self, turn: Access) {
        self.slot(turn).state.store((turn.state | PHASE).wrapping_add(1), Release);
    }

    /// The word that a restartable store checks, and the value that lets it go ahead.
    #[inline]
    pub(crate) fn permit(&self, turn: Access) -> (&AtomicU32, u32) {
        (&self.slot(turn).state, turn.state)
    }

    /// Puts ranges where the owner can cancel them, unless the turn is revoked already.
    pub(crate) fn stage(&self, turn: Access, ranges: &[[u64; 2]]) -> Option<&[[AtomicU64; 2]]> {
        let staged = self.slot(turn).ranges.get(..ranges.len())?;
        for (word, &value) in staged.as_flattened().iter().zip(ranges.as_flattened()) {
            word.store(value, Relaxed);
        }
        self.slot(turn).staged.store(turn.state, Release);
        fence(SeqCst);
        (!self.is_revoked(turn)).then_some(staged)
    }

    /// Says that the staged copy has ended, or will not be made.
    pub(crate) fn unstage(&self, turn: Access) {
        self.slot(turn).staged.store(0, Release);
    }

    /// Whether the staged copy was cancelled. A slow owner can do that to a turn after the one
    /// that it revoked.
    pub(crate) fn is_cancelled(&self, turn: Access) -> bool {
        self.slot(turn).ranges[0][1].load(Relaxed) & CANCELLED != 0
    }

    /// Whether what was read in this turn is void.
    #[inline]
    pub(crate) fn is_revoked(&self, turn: Access) -> bool {
        fence(Acquire);
        self.slot(turn).state.load(Relaxed) != turn.state
    }
}

impl AccessSlots {
    /// The index and the state of each access in progress. The caller has withdrawn a key or closed
    /// a segment, which any access that is not listed will see.
    pub(crate) fn in_progress(&self) -> impl Iterator<Item = (usize, u32)> {
        fence(SeqCst);
        self.0.iter().enumerate().filter_map(|(index, slot)| Some((index, slot.holder()?)))
    }
}

/// The owner's side, which names a turn by the state that it began with.
impl AccessSlot {
    /// The turn in progress, unless it is fenced.
    pub(crate) fn holder(&self) -> Option<u32> {
        let state = self.state.load(Acquire);
        (![FREE, FENCED].contains(&(state & PHASE))).then_some(state & !PHASE | HELD)
    }

    pub(crate) fn target(&self) -> AccessTarget {
        let word = self.target.load(Relaxed);
        AccessTarget {
            key: word as u32,
            qp_num: (word >> 32) as u32 & 0xff_ffff,
            writes: word >> 63 != 0,
        }
    }

    /// The id of the thread that has `turn`. There is none until it is about to check a key.
    pub(crate) fn thread(&self, turn: u32) -> Option<u32> {
        let word = self.thread.load(Relaxed);
        (word >> 32 == turn.into()).then_some(word as u32)
    }

    /// Whether the kernel may be copying for `turn`.
    pub(crate) fn is_staged(&self, turn: u32) -> bool {
        self.staged.load(Acquire) == turn
    }

    pub(crate) fn is_revoked(&self, turn: u32) -> bool {
        self.state.load(Relaxed) != turn
    }

    /// Ends a turn's permit, and cancels a copy that has not yet entered the kernel. Returns
    /// whether one is staged.
    pub(crate) fn revoke(&self, turn: u32) -> bool {
        let _ = self.state.compare_exchange(turn, turn & !PHASE | REVOKED, Relaxed, Relaxed);
        fence(SeqCst);
        let is_staged = self.is_staged(turn);
        if is_staged {
            self.ranges[0][1].fetch_or(CANCELLED, SeqCst);
        }
        is_staged
    }

    /// Notes that nobody need wait for a revoked turn.
    pub(crate) fn mark_fenced(&self, turn: u32) {
        let _ =
            self.state.compare_exchange(turn & !PHASE | REVOKED, turn | FENCED, SeqCst, Relaxed);
    }
}
