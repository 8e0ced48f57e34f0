//! What the service thread's tick does for a QP: it works for a program that is not polling, wakes
//! a silent peer, and at last gives up on it.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::locked::Locked;
use super::qp::{self, Qp};
use crate::limits::TICK;
use crate::transport::{Occasion, Stall, Stopwatch, Transport};

/// How long the ticks go on after the last work, so that steady traffic never has to start them.
const LINGER: Duration = Duration::from_millis(100);
/// The tick of a QP whose requests have been waiting for longer than that.
const SLOW_TICK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Timer {
    pub(super) is_destroyed: bool,
    /// The QP's count of progress at the last tick, and when that last changed.
    progress: u32,
    last_progress: Option<Instant>,
    /// For how long the send queue has been stalled, and the peer's last sign of life.
    stalled: Option<(Stopwatch, Option<u64>)>,
}

impl Qp {
    /// Returns how soon the next tick is wanted, if at all.
    pub(super) fn tick(&self) -> Option<Duration> {
        // Taking the lock from a thread that is busy with the QP would end its bias.
        if self.hints.is_tended.swap(false, Relaxed) {
            self.hints.deferred.fetch_or(qp::TICK, Relaxed);
            return Some(TICK);
        }
        let Some(mut state) = self.state.try_lock() else { return Some(TICK) };
        // The ACK may have come while this process was suspended.
        if matches!(&state.transport, Transport::Roce(roce) if roce.is_resuming_last_wait()) {
            drop(state);
            self.engine.network.read_all();
            state = self.state.lock();
        }
        Locked::run(self, &mut state, |locked| locked.tick(false))
    }
}

impl Locked<'_> {
    fn has_requests_due(&self) -> bool {
        self.core.sq.startable() > 0
    }

    /// Whether an unreliable message waits for a receive. The ticks keep its time.
    fn holds_message(&mut self) -> bool {
        !self.core.config.qp_type.is_reliable() && self.transport.awaits_receive()
    }

    /// `is_tended` says that the program is polling, and gets somewhere.
    pub(super) fn tick(&mut self, is_tended: bool) -> Option<Duration> {
        self.qp.hints.deferred.fetch_and(!qp::TICK, Relaxed);
        // Read under the lock, so that no request's time can begin before its post.
        let now = Instant::now();
        // This comes first, since the rest wakes the peer again.
        let is_paused = self.has_requests_due() && self.transport.is_peer_paused(self.core);
        if let Transport::Roce(roce) = self.transport {
            roce.request_switch(self.core);
            self.answer(Occasion::Other);
        } else if self.has_requests_due() && !is_tended {
            self.serve_for_program();
            self.kick();
        } else if !self.core.config.qp_type.is_reliable() {
            self.kick();
            self.answer(Occasion::Other);
        }
        if self.holds_message() {
            self.serve(false);
        }
        if self.core.is_strict() && self.has_requests_due() && self.transport.take_rnr() {
            self.core.note_rnr(now);
        }
        let timer = &mut *self.timer;
        if mem::replace(&mut timer.progress, self.core.progress) != self.core.progress
            || timer.last_progress.is_none()
        {
            (timer.last_progress, timer.stalled) = (Some(now), None);
        }
        let is_recent = timer.last_progress.is_some_and(|then| now - then < LINGER);
        // A poller keeps the time over UDP itself, and each tick would take its core for a while.
        if is_recent
            && matches!(self.transport, Transport::Roce(_))
            && self.qp.engine.network.has_poller()
            && self.qp.hints.is_hot_for_send.load(Relaxed)
        {
            return Some(4 * TICK);
        }
        let pause = if is_recent { TICK } else { SLOW_TICK };
        if self.has_requests_due() {
            return Some(self.time_left(now, is_paused).map_or(pause, |left| left.min(pause)));
        }
        self.timer.stalled = None;
        let goes_on = is_recent || self.transport.has_backlog() || self.holds_message();
        if !goes_on {
            self.timer.last_progress = None;
            self.for_each_core(|core| core.is_ticking = false);
            let _ = self.transport.read_ack(self.core);
            self.transport.trim();
        }
        goes_on.then_some(pause)
    }

    /// How long the send queue may still be stalled. Gives up when that time is over.
    fn time_left(&mut self, now: Instant, is_paused: bool) -> Option<Duration> {
        let next_token = self.core.time_to_next_token();
        if let Transport::Roce(roce) = self.transport {
            return roce.time_left().into_iter().chain(next_token).min();
        } else if next_token.is_some() && !self.transport.is_busy(self.core) {
            self.timer.stalled = None;
            return next_token;
        }
        let Stall { cause, timeout, sign_of_life } = self.transport.stall(self.core, is_paused)?;
        self.timer.stalled.take_if(|(_, then)| sign_of_life.is_some() && *then != sign_of_life);
        let (stopwatch, _) =
            self.timer.stalled.get_or_insert((Stopwatch::start(now), sign_of_life));
        if is_paused && self.core.config.qp_type.is_reliable() {
            stopwatch.skip(now);
        }
        let waited = stopwatch.lap(now);
        let left = timeout?.checked_sub(waited).filter(|left| !left.is_zero());
        if left.is_none() {
            let outcome = self.transport.time_out(self.core, cause);
            self.conclude(outcome);
        }
        left
    }
}
