//! The clock of timeouts, which leaves out the time for which this process was suspended.
//!
//! The kernel does not report SIGSTOP, a debugger or the freezer to the process itself. But a QP
//! that waits is ticked at least every 20 ms, so a much longer lap means that it did not run.

use std::time::{Duration, Instant};

const LONGEST_LAP: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(crate) struct Stopwatch {
    total: Duration,
    lap_start: Instant,
    was_late: bool,
}

impl Stopwatch {
    pub(crate) fn start(now: Instant) -> Self {
        Self { total: Duration::ZERO, lap_start: now, was_late: false }
    }

    /// Whether the present lap is too long for a process that has been running.
    pub(crate) fn is_late(&self, now: Instant) -> bool {
        now - self.lap_start > LONGEST_LAP
    }

    /// The total, with the present lap. Late laps in a row come from overload and count in part, so
    /// that every timeout still ends.
    pub(crate) fn read(&self, now: Instant) -> Duration {
        match self.is_late(now) && !self.was_late {
            true => self.total,
            false => self.total + (now - self.lap_start).min(LONGEST_LAP),
        }
    }

    /// Ends a lap, and returns the total.
    pub(crate) fn lap(&mut self, now: Instant) -> Duration {
        (self.total, self.was_late) = (self.read(now), self.is_late(now));
        self.lap_start = now;
        self.total
    }

    /// Ends a lap without counting it.
    pub(crate) fn skip(&mut self, now: Instant) {
        (self.was_late, self.lap_start) = (self.is_late(now), now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The total after laps of so many milliseconds.
    fn total(laps: &[u64]) -> u128 {
        let mut now = Instant::now();
        let mut stopwatch = Stopwatch::start(now);
        for &lap in laps {
            now += Duration::from_millis(lap);
            stopwatch.lap(now);
        }
        stopwatch.read(now).as_millis()
    }

    #[test]
    fn suspensions_do_not_count() {
        assert_eq!(total(&[20, 10_000, 2, 300, 20]), 42);
    }

    #[test]
    fn time_passes_when_every_lap_is_late() {
        assert_eq!(total(&[200; 11]), 500);
    }
}
