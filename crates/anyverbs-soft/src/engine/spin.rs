//! Telling a program that spins on an armed CQ from one that is about to sleep.
//!
//! UCX's progress loop arms its CQ on every round, and may never sleep. Waking the service thread
//! for such a program's packets would only take a core from it or from its peer.

use std::time::{Duration, Instant};

/// So many polls in a row that find no packet, within this time, are spinning.
const POLLS: u32 = 64;
const WITHIN: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct SpinDetector {
    polls: u32,
    since: Option<Instant>,
}

impl SpinDetector {
    /// A program that sleeps polls a few times for each event, so its count never gets far.
    pub(super) fn note_packets(&mut self) {
        self.polls = 0;
    }

    /// Counts a poll of an armed CQ, and now and then says whether the program is spinning.
    pub(super) fn note_armed_poll(&mut self) -> Option<bool> {
        self.polls += 1;
        match self.polls {
            // Not the first, which follows every event.
            4 => self.since = Some(Instant::now()),
            POLLS => {
                self.polls = 0;
                return self.since.map(|since| since.elapsed() < WITHIN);
            }
            _ => {}
        }
        None
    }
}
