//! Waiting for a device without starving its thread, and without waiting for ever.

use std::thread;
use std::time::{Duration, Instant};

pub(crate) struct Deadline {
    since: Instant,
    limit: Duration,
}

impl Deadline {
    /// For something that must happen, however loaded the machine is.
    pub(crate) const LONG: Duration = Duration::from_secs(20);
    /// A poller's own work is done by then, and a peer that does not poll has been woken.
    const SPIN: Duration = Duration::from_micros(150);

    pub(crate) fn new(limit: Duration) -> Self {
        Self { since: Instant::now(), limit }
    }

    /// Sleeps briefly once spinning is over. Returns false after the deadline.
    pub(crate) fn wait(&self) -> bool {
        let waited = self.since.elapsed();
        if waited > Self::SPIN {
            thread::sleep(waited / 16);
        }
        waited < self.limit
    }
}
