//! Putting off a completion queue's event, so that one wake-up serves several completions.

use std::time::Duration;

#[derive(Default)]
pub(super) struct Moderation {
    /// The event comes with this many completions, or this long after the first. Zero is no limit.
    count: u16,
    period: Duration,
    /// How many completions wait for the event.
    held: u16,
    /// Counts events, so that the alarm of an earlier one is ignored.
    round: u32,
}

/// What a completion does to an armed queue.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Notify,
    Hold,
    /// Hold, and ask [`Moderation::expire`] about this round after this long.
    HoldFor(u32, Duration),
}

impl Moderation {
    /// Returns whether completions were being held, whose event is due now.
    pub(super) fn set(&mut self, count: u16, period: Duration) -> bool {
        (self.count, self.period) = (count, period);
        self.expire(self.round)
    }

    #[inline]
    pub(super) fn admit(&mut self) -> Verdict {
        self.held = self.held.saturating_add(1);
        let is_full = if self.count == 0 { self.period.is_zero() } else { self.held >= self.count };
        if is_full {
            self.expire(self.round);
            Verdict::Notify
        } else if self.held == 1 && !self.period.is_zero() {
            Verdict::HoldFor(self.round, self.period)
        } else {
            Verdict::Hold
        }
    }

    /// Ends `round`, and returns whether its event is due.
    pub(super) fn expire(&mut self, round: u32) -> bool {
        let is_due = round == self.round && self.held > 0;
        if is_due {
            (self.held, self.round) = (0, round.wrapping_add(1));
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_comes_with_the_count_or_the_period_but_not_both() {
        let (mut moderation, period) = (Moderation::default(), Duration::from_micros(9));
        assert!(!moderation.set(3, period));
        let verdicts = [(); 4].map(|()| moderation.admit());
        let expected = [
            Verdict::HoldFor(0, period),
            Verdict::Hold,
            Verdict::Notify,
            Verdict::HoldFor(1, period),
        ];
        assert_eq!(verdicts, expected);
        assert!(!moderation.expire(0));
        assert!(moderation.expire(1));
    }
}
