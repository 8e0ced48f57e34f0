//! How a peer shows that it is touching our memory, so that we can wait for it.
//!
//! The peer enters a lane and then checks the key; the owner withdraws the key and then checks
//! the lanes. One of them sees the other. A lane is no lock: the owner can revoke a turn in it.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence, fence};

use zerocopy::FromBytes;

const LANES: usize = 16;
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
pub(crate) struct Lanes(pub(crate) [Lane; LANES]);

#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct Lane {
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
pub(crate) struct Turn {
    lane: usize,
    /// The lane's state until the turn is revoked.
    state: u32,
}

/// What a lane's holder is touching.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub(crate) key: u32,
    pub(crate) qp_num: u32,
    pub(crate) writes: bool,
}

impl Lanes {
    /// Enters the first free lane from `hint` on, for the thread with this id.
    #[inline]
    pub(crate) fn enter(&self, hint: u32, thread: u32) -> Option<Turn> {
        (0..LANES).map(|step| (hint as usize + step) % LANES).find_map(|index| {
            let lane = &self.0[index];
            let free = lane.state.load(Relaxed) & !PHASE;
            let state = free | HELD;
            lane.state.compare_exchange(free, state, SeqCst, Relaxed).ok()?;
            // On x86 the exchange is a full fence already.
            if !cfg!(target_arch = "x86_64") {
                fence(SeqCst);
            }
            lane.thread.store(u64::from(state) << 32 | u64::from(thread), Relaxed);
            Some(Turn { lane: index, state })
        })
    }

    #[inline]
    fn lane(&self, turn: Turn) -> &Lane {
        &self.0[turn.lane % LANES]
    }

    #[inline]
    pub(crate) fn leave(&self, turn: Turn) {
        self.lane(turn).state.store((turn.state | PHASE).wrapping_add(1), Release);
    }

    /// Names the target, before its key is checked. The owner reads it, and the thread's id, only
    /// long after it has withdrawn the key, so no fence is needed.
    #[inline]
    pub(crate) fn aim(&self, turn: Turn, Target { key, qp_num, writes }: Target) {
        let word = u64::from(key) | u64::from(qp_num) << 32 | u64::from(writes) << 63;
        self.lane(turn).target.store(word, Relaxed);
        compiler_fence(SeqCst);
    }

    /// The word that a restartable store checks, and the value that lets it go ahead.
    #[inline]
    pub(crate) fn permit(&self, turn: Turn) -> (&AtomicU32, u32) {
        (&self.lane(turn).state, turn.state)
    }

    /// Puts ranges where the owner can cancel them, unless the turn is revoked already.
    pub(crate) fn stage(&self, turn: Turn, ranges: &[[u64; 2]]) -> Option<&[[AtomicU64; 2]]> {
        let staged = self.lane(turn).ranges.get(..ranges.len())?;
        for (word, &value) in staged.as_flattened().iter().zip(ranges.as_flattened()) {
            word.store(value, Relaxed);
        }
        self.lane(turn).staged.store(turn.state, Release);
        fence(SeqCst);
        (!self.is_revoked(turn)).then_some(staged)
    }

    /// Says that the staged copy has ended, or will not be made.
    pub(crate) fn unstage(&self, turn: Turn) {
        self.lane(turn).staged.store(0, Release);
    }

    /// Whether the staged copy was cancelled. A slow owner can do that to a turn after the one
    /// that it revoked.
    pub(crate) fn is_cancelled(&self, turn: Turn) -> bool {
        self.lane(turn).ranges[0][1].load(Relaxed) & CANCELLED != 0
    }

    /// Whether what was read in this turn is void.
    #[inline]
    pub(crate) fn is_revoked(&self, turn: Turn) -> bool {
        fence(Acquire);
        self.lane(turn).state.load(Relaxed) != turn.state
    }
}

/// The owner's side, which names a turn by the state that it began with.
impl Lane {
    /// The turn in progress, unless it is fenced.
    pub(crate) fn holder(&self) -> Option<u32> {
        let state = self.state.load(Acquire);
        (![FREE, FENCED].contains(&(state & PHASE))).then_some(state & !PHASE | HELD)
    }

    pub(crate) fn target(&self) -> Target {
        let word = self.target.load(Relaxed);
        Target {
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
