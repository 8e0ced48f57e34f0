//! The random numbers behind packet faults. Each QP has its own sequence, which depends only on the
//! seed and on how many QPs its context made before it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// SplitMix64's step and its mixing.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

pub(crate) struct Rng {
    state: AtomicU64,
    /// How many faults were injected for the QP.
    pub(crate) hits: AtomicU64,
}

impl Rng {
    pub(crate) fn new(seed: u64, ordinal: u64) -> Self {
        Self { state: mix(mix(seed) ^ ordinal).into(), hits: 0.into() }
    }

    pub(super) fn random(&self) -> u64 {
        mix(self.state.fetch_add(STEP, Relaxed).wrapping_add(STEP))
    }

    /// Returns true in this `share` of calls.
    pub(super) fn hits(&self, share: f64) -> bool {
        let is_hit = ((self.random() >> 11) as f64) < share * (1_u64 << 53) as f64;
        self.hits.fetch_add(is_hit.into(), Relaxed);
        is_hit
    }
}
