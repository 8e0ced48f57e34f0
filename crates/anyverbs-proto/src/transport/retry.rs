//! A requester's timers: when to send again, and when to give up.

use std::time::Duration;

use super::TransportParams;
use crate::{Cause, timer};

const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// After this many go-backs without progress, only timeouts retry, so that retries can run out.
const QUICK_RETRIES: u8 = 7;

#[derive(Default)]
pub(super) struct Retry {
    /// When to send again unless an answer comes, and how long a wait that ends.
    wait: Option<(Duration, Duration)>,
    /// Whether the retries run out with that wait.
    is_last_wait: bool,
    /// The waits that have ended since the last progress. Only they count towards the timeout, and
    /// not time in which this process was stopped.
    silence: Duration,
    /// Timeouts since a round trip was measured or a packet known to be lost. Progress alone does
    /// not clear them: if waits are shorter than the round trip, none could ever be measured.
    backoff: u32,
    /// Nothing is sent before this time.
    pause: Option<Duration>,
    rnr_retries: u8,
    quick_retries: u8,
}

impl Retry {
    pub(super) fn deadline(&self) -> Option<Duration> {
        self.pause.or(self.wait.map(|(at, _)| at))
    }

    pub(super) fn is_in_last_wait(&self) -> bool {
        self.wait.is_some() && self.is_last_wait
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pause.is_some()
    }

    pub(super) fn is_backing_off(&self) -> bool {
        self.backoff > 0
    }

    pub(super) fn silence(&self) -> Duration {
        self.silence
    }

    /// Ends the pause and the wait, if they are over. Returns whether the wait is.
    pub(super) fn expire(&mut self, now: Duration) -> bool {
        self.pause.take_if(|until| *until <= now);
        let Some((_, waited)) = self.wait.take_if(|(at, _)| *at <= now) else { return false };
        (self.silence, self.backoff) = (self.silence + waited, self.backoff.saturating_add(1));
        true
    }

    /// Starts a wait for an answer that takes up to `usual`, on the connection `id`.
    pub(super) fn start(
        &mut self,
        params: &TransportParams,
        usual: Duration,
        id: u32,
        now: Duration,
    ) {
        let left =
            params.total_timeout.map_or(Duration::MAX, |all| all.saturating_sub(self.silence));
        let wait = usual.max(SHORTEST_WAIT).saturating_mul(1 << self.backoff.min(20));
        let mut wait = wait.min(params.timeout.max(SHORTEST_WAIT));
        if self.backoff > 0 {
            // If many connections retried in step, the same ones would find each queue full.
            let scatter = id.wrapping_add(self.backoff << 16).wrapping_mul(0x9e37_79b9) >> 24;
            wait -= wait / 1024 * scatter;
        }
        let wait = wait.min(left);
        (self.wait, self.is_last_wait) = (Some((now + wait, wait)), wait == left);
    }

    pub(super) fn end_backoff(&mut self) {
        self.backoff = 0;
    }

    /// Packets have been delivered. `is_oldest` says that the oldest was among them.
    pub(super) fn note_progress(&mut self, is_oldest: bool) {
        (self.wait, self.silence) = (None, Duration::ZERO);
        if is_oldest {
            (self.rnr_retries, self.quick_retries) = (0, 0);
        }
    }

    /// Whether to go back without waiting for a timeout.
    pub(super) fn take_quick_retry(&mut self) -> bool {
        let is_allowed = self.quick_retries < QUICK_RETRIES;
        if is_allowed {
            (self.quick_retries, self.wait, self.backoff) = (self.quick_retries + 1, None, 0);
        }
        is_allowed
    }

    /// Pauses for the time that an RNR NAK's `code` asks for.
    pub(super) fn wait_for_receive(
        &mut self,
        params: &TransportParams,
        code: u8,
        now: Duration,
    ) -> Result<(), Cause> {
        if params.rnr_retry != timer::RNR_RETRY_FOREVER {
            if self.rnr_retries >= params.rnr_retry {
                return Err(Cause::NoReceive);
            }
            self.rnr_retries += 1;
        }
        (self.wait, self.silence, self.quick_retries) = (None, Duration::ZERO, 0);
        self.pause = Some(now + timer::rnr_delay(code));
        Ok(())
    }

    /// Gives a new path all the retries.
    pub(super) fn restart(&mut self) {
        *self = Self { pause: self.pause, rnr_retries: self.rnr_retries, ..Self::default() };
    }
}
