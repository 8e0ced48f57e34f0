//! Keeping a queue pair's sends to its rate limit.

use std::num::NonZeroU32;
use std::time::Duration;

/// The burst that is allowed unless one is asked for.
const USUAL_BURST: Duration = Duration::from_millis(1);
/// The longest delay whose tokens are kept.
const LONGEST_LAG: Duration = Duration::from_millis(100);

/// A token bucket. Bytes go once their time has passed, counted from any fixed moment.
///
/// Timers are coarse and threads wait for cores, so a send that ran late keeps the tokens of that
/// delay. Idle time adds at most one burst of tokens.
#[derive(Clone, Copy, Debug)]
pub struct Pacer {
    kilobits: NonZeroU32,
    burst: Duration,
    /// The time by which the rate allows all that has been sent.
    busy_until: Duration,
    /// The time that was left over after the last send.
    lag: Duration,
    due: Option<Duration>,
}

impl Pacer {
    /// Paces at `kilobits` a second, with bursts of `burst` bytes. Zero asks for the usual burst.
    pub fn new(kilobits: NonZeroU32, burst: u32) -> Self {
        let zero = Duration::ZERO;
        let pacer = Self { kilobits, burst: USUAL_BURST, busy_until: zero, lag: zero, due: None };
        if burst == 0 { pacer } else { Self { burst: pacer.time_for(burst.into()), ..pacer } }
    }

    fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_nanos(bytes.saturating_mul(8_000_000).div_ceil(self.kilobits.get().into()))
    }

    /// Takes tokens for `bytes`, or returns false if they must wait until [`due`](Self::due).
    pub fn take_tokens(&mut self, bytes: u64, now: Duration) -> bool {
        let cost = self.time_for(bytes);
        let credit = if self.due.is_some() { cost + LONGEST_LAG } else { self.lag };
        self.busy_until = self.busy_until.max(now.saturating_sub(credit.max(self.burst)));
        let end = self.busy_until + cost;
        self.due = (end > now).then_some(end);
        if self.due.is_none() {
            (self.busy_until, self.lag) = (end, now - end);
        }
        self.due.is_none()
    }

    /// Forgets that anything was waiting.
    pub fn restart(&mut self) {
        (self.due, self.lag) = (None, Duration::ZERO);
    }

    /// When the bytes that were last refused may go.
    pub fn due(&self) -> Option<Duration> {
        self.due
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const START: Duration = Duration::from_secs(1000);

    fn pacer(kilobits: u32, burst: u32) -> Pacer {
        Pacer::new(kilobits.try_into().unwrap(), burst)
    }

    #[test]
    fn idle_time_earns_one_burst() {
        let mut pacer = pacer(8, 3000);
        assert_eq!((0..9).filter(|_| pacer.take_tokens(1000, START)).count(), 3);
        assert_eq!(pacer.due(), Some(START + Duration::from_secs(1)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 64, ..Default::default() })]

        #[test]
        fn rate_holds_however_late_the_timer_is(
            kilobits in 100..1_000_000_u32, bytes in 64..100_000_u64, late_micros in 0..20_000_u64,
        ) {
            let (mut pacer, mut now, mut sent) = (pacer(kilobits, 0), START, 0);
            let span = Duration::from_millis(500).max(pacer.time_for(100 * bytes));
            while now < START + span {
                match pacer.take_tokens(bytes, now) {
                    true => sent += bytes,
                    false => now = pacer.due().unwrap() + Duration::from_micros(late_micros),
                }
            }
            let ratio = pacer.time_for(sent).div_duration_f64(now - START);
            prop_assert!((0.94..1.01).contains(&ratio), "{ratio}");
        }
    }
}
