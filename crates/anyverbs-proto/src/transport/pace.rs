//! A rate for packets that no answer clocks: UC to a card, and the responses to a card's READ.

use std::time::Duration;

/// What may be sent at once, as a time at the rate. Timers are no finer.
const BURST: Duration = Duration::from_millis(2);
/// Rates are in bytes a microsecond, which are MB/s.
const FIRST_RATE: u64 = 500;
const MAX_RATE: u64 = 4000;
/// A small packet takes as much of the receiver's socket buffer as one of this many bytes.
const LEAST_COST: u32 = 1024;

pub(super) struct Pace {
    rate: u64,
    /// The time by which the rate allows the packets so far.
    busy_until: Duration,
    /// When the rate was last halved.
    halved: Option<Duration>,
}

impl Default for Pace {
    fn default() -> Self {
        Self { rate: FIRST_RATE, busy_until: Duration::ZERO, halved: None }
    }
}

impl Pace {
    /// When to go on, if a whole burst has been sent.
    pub(super) fn pause(&self, now: Duration) -> Option<Duration> {
        (self.busy_until >= now + BURST).then(|| self.busy_until - BURST / 2)
    }

    pub(super) fn note_sent(&mut self, len: u32, now: Duration) {
        let nanoseconds = u64::from(len.max(LEAST_COST)) * 1000 / self.rate;
        self.busy_until = self.busy_until.max(now) + Duration::from_nanos(nanoseconds);
    }

    /// The rate has held packets back, and nothing was lost.
    pub(super) fn speed_up(&mut self, now: Duration) {
        if self.halved.is_none_or(|then| now >= then + BURST) {
            self.rate = (self.rate + self.rate / 32 + 1).min(MAX_RATE);
        }
    }

    /// Halves the rate, at most once for each burst.
    pub(super) fn slow_down(&mut self, now: Duration) {
        if self.halved.is_none_or(|then| now >= then + BURST) {
            (self.rate, self.halved) = (self.rate.div_ceil(2), Some(now));
        }
    }
}
