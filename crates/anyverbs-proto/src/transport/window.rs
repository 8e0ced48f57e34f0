//! How much a requester may have in flight, and how long it waits before it sends again.
//!
//! RoCE expects a lossless fabric, and UDP has no flow control. So the window grows and shrinks as
//! TCP's does, and retries follow the measured round trip rather than the queue pair's timeout.

use std::time::Duration;

/// The window after a timeout, and the least after a loss, in packets.
const PROBE: u32 = 4;
const FLOOR: u32 = 16;
/// The window at the start, in bytes.
const INITIAL: u32 = 64 << 10;
/// The wait for an answer before any has come, and the shortest ever.
const FIRST_WAIT: Duration = Duration::from_millis(20);
const SHORTEST_WAIT: Duration = Duration::from_millis(1);

pub(super) struct Window {
    /// In packets.
    size: u32,
    limit: u32,
    /// Up to here the size doubles with each round trip.
    threshold: u32,
    /// Beyond that, packets acknowledged towards the next step.
    credit: u32,
    /// The smoothed round trip and its deviation.
    round_trip: Option<(Duration, Duration)>,
    /// Timeouts since a round trip was measured or a packet known to be lost. Progress alone does
    /// not clear them: if waits are shorter than the round trip, none could ever be measured.
    backoff: u32,
    /// Whether there has been a timeout since the last progress.
    is_stalled: bool,
}

impl Window {
    pub(super) fn new(limit: u32, mtu: u32) -> Self {
        let limit = (limit / mtu).max(FLOOR);
        let size = (INITIAL / mtu).min(limit);
        Self {
            size,
            limit,
            threshold: limit,
            credit: 0,
            round_trip: None,
            backoff: 0,
            is_stalled: false,
        }
    }

    pub(super) fn size(&self) -> u64 {
        self.size.into()
    }

    /// How many responses to ask for at once, so that the next request overlaps them.
    pub(super) fn part(&self) -> u64 {
        (self.size.max(FLOOR) / 2).into()
    }

    pub(super) fn limit(&self) -> u32 {
        self.limit
    }

    pub(super) fn grow(&mut self, packets: u32) {
        self.is_stalled = false;
        if self.size < self.threshold {
            self.size = (self.size + packets).min(self.threshold);
        } else {
            self.credit += packets;
            let steps = self.credit / self.size;
            self.credit %= self.size;
            self.size = (self.size + steps * PROBE).min(self.limit);
        }
    }

    pub(super) fn halve(&mut self) {
        self.threshold = (self.size / 2).max(FLOOR);
        (self.size, self.credit, self.backoff) = (self.size.min(self.threshold), 0, 0);
    }

    /// Sends just a few packets until one is answered. A peer that waits for a core is silent too,
    /// so the window regrows quickly.
    pub(super) fn collapse(&mut self) {
        self.threshold = self.threshold.min(self.size.max(self.threshold * 3 / 4)).max(FLOOR);
        self.size = PROBE;
    }

    pub(super) fn back_off(&mut self) {
        if !std::mem::replace(&mut self.is_stalled, true) {
            self.collapse();
        }
        self.backoff += 1;
    }

    pub(super) fn forget_path(&mut self) {
        (self.round_trip, self.backoff) = (None, 0);
    }

    pub(super) fn measure(&mut self, sample: Duration) {
        self.backoff = 0;
        self.round_trip =
            Some(self.round_trip.map_or((sample, sample / 2), |(mean, deviation)| {
                ((mean * 7 + sample) / 8, (deviation * 3 + mean.abs_diff(sample)) / 4)
            }));
    }

    /// How long to wait for the next answer, at most `longest`.
    pub(super) fn wait(&self, longest: Duration) -> Duration {
        let usual = self.round_trip.map_or(FIRST_WAIT, |(mean, deviation)| mean + deviation * 4);
        usual
            .max(SHORTEST_WAIT)
            .saturating_mul(1 << self.backoff.min(20))
            .min(longest.max(SHORTEST_WAIT))
    }
}
