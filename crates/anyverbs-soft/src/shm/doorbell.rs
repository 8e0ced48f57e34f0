//! A set of QPs that have new work. One load shows whether it is empty.

use super::atomic::Ordering::SeqCst;
use super::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::FromBytes;

use super::CachePadded;
use crate::limits::MAX_QP;

const ARMED: u32 = 1;
const DISARMED: u32 = 2;

const WORDS: usize = MAX_QP / 64;
const WORDS_PER_GROUP: usize = WORDS / 64;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Doorbell {
    /// [`ARMED`] while the listener may be asleep, so that ringing is not enough. It is zero until
    /// the first time.
    armed: CachePadded<AtomicU32>,
    /// A bit for each group of `words` that may be non-zero.
    groups: CachePadded<AtomicU64>,
    /// A bit for each queue pair.
    words: [AtomicU64; WORDS],
}

impl Doorbell {
    /// Adds a queue pair. The caller has fenced whatever the listener is to find.
    pub(crate) fn ring(&self, qp_num: u32) {
        let index = qp_num as usize % MAX_QP;
        let word = index / 64;
        for (bits, bit) in
            [(&self.words[word], index % 64), (&*self.groups, word / WORDS_PER_GROUP)]
        {
            if bits.load(SeqCst) & (1 << bit) == 0 {
                bits.fetch_or(1 << bit, SeqCst);
            }
        }
    }

    #[inline]
    pub(crate) fn is_rung(&self) -> bool {
        self.groups.load(SeqCst) != 0
    }

    /// Whether a queue pair is in the set, which the listener has then not emptied since.
    pub(crate) fn holds(&self, qp_num: u32) -> bool {
        let index = qp_num as usize % MAX_QP;
        self.words[index / 64].load(SeqCst) & (1 << (index % 64)) != 0
    }

    /// Empties the set, giving each queue pair's index in its process.
    pub(crate) fn drain(&self, mut each: impl FnMut(usize)) {
        for group in ones(self.groups.swap(0, SeqCst)) {
            for word in (group * WORDS_PER_GROUP..).take(WORDS_PER_GROUP) {
                if self.words[word].load(SeqCst) != 0 {
                    let bits = self.words[word].swap(0, SeqCst);
                    // A writer that found its bit still set has not rung again, so its stores must
                    // be visible now.
                    fence(SeqCst);
                    ones(bits).for_each(|bit| each(word * 64 + bit));
                }
            }
        }
    }

    pub(crate) fn arm(&self) {
        self.armed.store(ARMED, SeqCst);
    }

    /// Returns whether the bell was armed, which makes the caller the one to wake the listener.
    pub(crate) fn disarm(&self) -> bool {
        self.is_armed() && self.armed.swap(DISARMED, SeqCst) == ARMED
    }

    #[inline]
    pub(crate) fn is_armed(&self) -> bool {
        self.armed.load(SeqCst) == ARMED
    }

    #[inline]
    pub(super) fn was_ever_armed(&self) -> bool {
        self.armed.load(SeqCst) != 0
    }
}

fn ones(mut bits: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn each_qp_that_rang_is_drained_once() {
        let bell = Doorbell::new_zeroed();
        let ringers = [0, 63, 64, 255, 256, MAX_QP - 1];
        for index in ringers.iter().chain(&ringers) {
            bell.ring((5 * MAX_QP + index) as u32);
        }
        let mut answered = Vec::new();
        bell.drain(|index| answered.push(index));
        assert_eq!(answered, ringers);
        assert!(!bell.is_rung());
    }
}
