//! The measured round trip, which retries follow rather than the queue pair's timeout.

use std::time::Duration;

/// The wait for an answer before any has come.
const FIRST_WAIT: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(super) struct RoundTrip {
    pub(super) least: Duration,
    mean: Duration,
    deviation: Duration,
}

impl RoundTrip {
    /// The estimate after one more sample.
    pub(super) fn after(before: Option<Self>, sample: Duration) -> Self {
        let first = Self { least: sample, mean: sample, deviation: sample / 2 };
        before.map_or(first, |Self { least, mean, deviation }| Self {
            least: least.min(sample),
            mean: (mean * 7 + sample) / 8,
            deviation: (deviation * 3 + mean.abs_diff(sample)) / 4,
        })
    }

    /// How long an answer can take without being overdue.
    pub(super) fn wait(estimate: Option<Self>) -> Duration {
        estimate.map_or(FIRST_WAIT, |it| it.mean + (it.deviation * 4).max(it.mean / 4))
    }
}
