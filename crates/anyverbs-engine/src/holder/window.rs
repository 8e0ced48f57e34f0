//! How many bytes a rail may have in flight.
//!
//! The window holds what the rail moves in a few milliseconds beyond two round trips. So each rail
//! takes bytes in proportion to its speed, and a slow one does not hold up the end of a transfer.

use std::time::Duration;

const LEAST: usize = 32 << 10;
const FIRST: usize = 128 << 10;
const MOST: usize = 64 << 20;
const QUEUEING: Duration = Duration::from_millis(4);
/// One late slice may have been the fault of the scheduler, so a slow rail is tried again.
const SLOW_FOR: Duration = Duration::from_secs(1);
const MAX_SLICE: usize = 512 << 10;

pub(super) struct Window {
    size: usize,
    in_flight: usize,
    least_latency: Duration,
}

impl Window {
    pub(super) fn new(round_trip: Duration) -> Self {
        Self { size: FIRST, in_flight: 0, least_latency: round_trip }
    }

    pub(super) fn has_room(&self) -> bool {
        self.in_flight < self.size
    }

    /// The rail with the lowest gets the next slice: the emptiest, and of those one that has not
    /// proved slow lately. `unused` is the time since its last slice.
    pub(super) fn load(&self, unused: Duration) -> (usize, bool) {
        (self.in_flight * 256 / self.size, self.size < FIRST && unused < SLOW_FOR)
    }

    /// A power of two, so that pages stay whole.
    pub(super) fn slice_len(&self) -> usize {
        MAX_SLICE.min(1 << (self.size / 4).ilog2()).max(LEAST / 2)
    }

    pub(super) fn posted(&mut self, len: usize) {
        self.in_flight += len;
    }

    pub(super) fn completed(&mut self, len: usize, latency: Duration) {
        self.least_latency = self.least_latency.min(latency);
        // Such a rail never fills its window, but is better off with longer slices.
        let is_quick = (self.slice_len()..MAX_SLICE).contains(&len) && latency < QUEUEING / 16;
        if latency > 2 * self.least_latency + QUEUEING {
            self.size = self.size.saturating_sub(len / 2).max(LEAST);
        } else if self.in_flight >= self.size / 2 || is_quick {
            self.size = (self.size + len).min(MOST);
        }
        self.in_flight -= len;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Runs a link for two seconds. Returns the share of its rate that was used, and its longest
    /// latency in the second half.
    fn run(bytes_per_second: f64, round_trip: Duration) -> (f64, Duration) {
        let (mut window, mut slices) = (Window::new(round_trip), VecDeque::new());
        let (mut now, mut free_at, mut moved, mut worst) = (0.0_f64, 0.0_f64, 0, Duration::ZERO);
        while now < 2.0 {
            while window.has_room() {
                let len = window.slice_len();
                window.posted(len);
                free_at = free_at.max(now) + len as f64 / bytes_per_second;
                slices.push_back((len, now, free_at + round_trip.as_secs_f64()));
            }
            let (len, posted, done) = slices.pop_front().unwrap();
            let latency = Duration::from_secs_f64(done - posted);
            window.completed(len, latency);
            now = done;
            if now > 1.0 {
                (moved, worst) = (moved + len, worst.max(latency));
            }
        }
        (moved as f64 / bytes_per_second, worst)
    }

    #[test]
    fn slow_rail_is_passed_over_only_for_a_while() {
        let (mut slow, fresh) = (Window::new(Duration::ZERO), Window::new(Duration::ZERO));
        slow.posted(LEAST);
        slow.completed(LEAST, 2 * QUEUEING);
        assert!(slow.load(Duration::ZERO) > fresh.load(Duration::ZERO));
        assert_eq!(slow.load(SLOW_FOR), fresh.load(Duration::ZERO));
    }

    #[test]
    fn it_fills_any_link_with_a_short_queue() {
        for (rate, micros) in [(12e6, 50), (125e6, 50), (125e6, 40_000), (50e9, 5), (3e9, 5000)] {
            let round_trip = Duration::from_micros(micros);
            let (share, worst) = run(rate, round_trip);
            assert!(share > 0.97, "{share} of {rate} B/s");
            assert!(worst < 3 * (2 * round_trip + QUEUEING), "{worst:?} at {rate} B/s");
        }
    }
}
