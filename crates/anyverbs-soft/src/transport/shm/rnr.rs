//! How long a request that finds no receive waits for one (receiver not ready, RNR).
//!
//! It stays at the head of the ring, so it is delivered the moment a receive is posted. For a
//! reliable request, this side counts the time of the RNR retries that the sender allows.
//!
//! A card drops an unreliable message at once, but a card never waits for a core. So that a stream
//! survives its receiver's being descheduled, its messages wait for a while too.

use std::time::{Duration, Instant};

use anyverbs_proto::timer;

use crate::cq::Sink;
use crate::qp::QpCore;
use crate::transport::stopwatch::Stopwatch;

/// So many unreliable messages in a row without a loss are a stream.
const STREAM: u64 = 32;
/// How long a stream's message waits, while the program has completions to poll.
const STREAM_TIMEOUT: Duration = Duration::from_millis(400);

#[derive(Default)]
pub(in crate::transport) struct RnrWait {
    /// Present while a request waits. It has no stopwatch if it may wait for ever.
    waiting: Option<Option<Stopwatch>>,
    /// The ring's position after the last message that was dropped.
    last_drop: u32,
    /// Whether a stream has been under way since.
    is_stream: bool,
}

impl RnrWait {
    #[inline(always)]
    pub(in crate::transport) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// The request at the head of the ring is done with.
    #[inline(always)]
    pub(in crate::transport) fn end(&mut self) {
        if self.waiting.is_some() {
            self.waiting = None;
        }
    }

    /// Whether a reliable request may go on waiting.
    pub(super) fn has_retries_left(&mut self, retries: u32, min_rnr_timer: u8) -> bool {
        let is_timed = retries < timer::RNR_RETRY_FOREVER.into();
        let stopwatch =
            self.waiting.get_or_insert_with(|| is_timed.then(|| Stopwatch::start(Instant::now())));
        let timeout = timer::rnr_delay(min_rnr_timer).saturating_mul(retries);
        stopwatch.is_none_or(|stopwatch| stopwatch.read(Instant::now()) < timeout)
    }

    /// Notes that the sender has woken us, as it does at each of its ticks. Only that ends a lap of
    /// the retries' time, so the time stands still while either process is paused.
    pub(super) fn note_retry(&mut self) {
        if let Some(Some(stopwatch)) = &mut self.waiting {
            stopwatch.lap(Instant::now());
        }
    }

    /// Whether the unreliable message at `position` is to wait. The QP's ticks keep its time.
    #[cold]
    pub(in crate::transport) fn holds(
        &mut self,
        core: &mut QpCore,
        position: u32,
        sink: &Sink,
    ) -> bool {
        self.is_stream |= u64::from(position.wrapping_sub(self.last_drop)) >= STREAM;
        if !self.is_stream || sink.is_idle_poll_of(&core.config.recv_cq) {
            return false;
        }
        let now = Instant::now();
        core.request_ticks();
        let stopwatch = self.waiting.get_or_insert(Some(Stopwatch::start(now)));
        stopwatch.as_mut().is_some_and(|stopwatch| stopwatch.lap(now) < STREAM_TIMEOUT)
    }

    /// Notes that the unreliable message at `position` is dropped.
    #[cold]
    pub(in crate::transport) fn note_drop(&mut self, core: &mut QpCore, position: u32) {
        (self.last_drop, self.is_stream) = (position.wrapping_add(1), false);
        core.placed = 0;
        core.counters.drops += 1;
    }
}
