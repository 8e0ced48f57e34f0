//! How long a poll waits before its first look for an expected reply.
//!
//! The peer has prefetched the reply's slot for writing. A look that comes before its store takes
//! the cache line back, which costs the reply a second transfer. A late look costs only its delay.

use std::hint;

/// A few hundred nanoseconds.
const LONGEST: u32 = 1024;
/// What an early look adds, where any other takes off one. So about one in nine is early. With more
/// than twice this step, each side's delay lengthens the other's.
const STEP: u32 = 8;
/// A reply that this many looks have missed is too slow for a transfer to matter.
const SLOW: usize = 8;

/// In turns of an empty loop. A `pause` instruction is too coarse, at 20 to 60 ns.
#[derive(Default)]
pub(super) struct ReplyDelay(u32);

impl ReplyDelay {
    #[inline(always)]
    pub(super) fn wait(&self) {
        (0..self.0).for_each(|_| hint::black_box(()));
    }

    /// Learns from a reply that was found after `misses` looks in vain.
    #[inline(always)]
    pub(super) fn learn(&mut self, misses: usize) {
        let was_early = (1..SLOW).contains(&misses);
        self.0 = if was_early { (self.0 + STEP).min(LONGEST) } else { self.0.saturating_sub(1) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a conversation whose replies take `turns`, where a look in vain takes 64.
    fn converse(delay: &mut ReplyDelay, turns: u32) {
        (0..2000).for_each(|_| delay.learn(turns.saturating_sub(delay.0).div_ceil(64) as usize));
    }

    #[test]
    fn delay_follows_the_time_that_replies_take() {
        let mut delay = ReplyDelay::default();
        for turns in [200, 500, 900, 100, 0] {
            converse(&mut delay, turns);
            assert!(delay.0.abs_diff(turns) <= STEP, "{} for {turns}", delay.0);
        }
    }

    #[test]
    fn slow_replies_are_not_waited_for() {
        let mut delay = ReplyDelay(LONGEST);
        converse(&mut delay, 5000);
        assert_eq!(delay.0, 0);
    }

    #[test]
    fn delay_has_a_limit() {
        let mut delay = ReplyDelay::default();
        (0..2000).for_each(|_| delay.learn(1));
        assert_eq!(delay.0, LONGEST);
    }
}
