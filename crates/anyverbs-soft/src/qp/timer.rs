//! What the service thread's tick does for a queue pair: it stands in for a program that is not
//! polling, chases a silent peer, and at last gives up on it.
//!
//! In shared memory a peer's process is known to be alive, so the time for which it is paused does
//! not count. Nor does the time for which this process is.

use std::mem;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_proto::{Cause, timer};
use anyverbs_sys::IBV_QPS_RTS;

use super::stopwatch::Stopwatch;
use super::{Engine, Kind, Qp};

/// How long the ticks go on after the last work, so that steady traffic never has to start them.
const LINGER: Duration = Duration::from_millis(100);
/// The tick of a queue pair whose requests have been waiting for longer than that.
const SLOW_TICK: Duration = Duration::from_millis(20);
/// A live peer is given at least this long, because unlike a card it has to wait for a core.
pub(super) const LEAST_SILENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Timer {
    is_watched: bool,
    /// Whether, since the last tick, any request has advanced, and whether the program has polled.
    pub(super) moved: bool,
    pub(super) polled: bool,
    /// Whether a message has come since the last post.
    pub(super) heard: bool,
    last_moved: Option<Instant>,
    /// For how long the peer has shown no sign of life, and its receipt before that.
    silence: Option<(Stopwatch, u64)>,
    /// Whether the peer's process had yet to answer the handshake at the last tick.
    awaited_handshake: bool,
}

impl Qp {
    pub(crate) const TICK: Duration = Duration::from_millis(2);

    /// Returns how soon the next tick is wanted, if at all.
    pub(crate) fn tick(&self) -> Option<Duration> {
        let Some(mut state) = self.state.try_lock() else { return Some(Self::TICK) };
        // The acknowledgement may have come while this process was suspended.
        if state.wire.as_ref().is_some_and(|wire| wire.is_resuming_last_wait()) {
            drop(state);
            self.node.settle_network();
            state = self.state.lock();
        }
        // Read under the lock, so that no request's time can begin before its post.
        Engine::run(self, &mut state, None, |engine| engine.tick(Instant::now()))
    }
}

impl Engine<'_> {
    /// Whether the send queue holds requests that ought to be advancing.
    #[inline]
    pub(super) fn has_requests_due(&self) -> bool {
        self.state.send_queue.len() > 0
            && (self.state.attr.qp_state == IBV_QPS_RTS || self.state.requester.is_busy())
    }

    /// Starts the ticks.
    #[inline]
    pub(super) fn watch(&mut self) {
        if !self.state.timer.is_watched {
            self.start_ticks();
        }
    }

    #[cold]
    fn start_ticks(&mut self) {
        if let Some(qp) = self.qp.node.qp(self.qp.qp_num) {
            self.state.timer.is_watched = true;
            self.state.timer.moved = true;
            self.qp.node.service.watch(qp);
        }
    }

    fn tick(&mut self, now: Instant) -> Option<Duration> {
        let polled = mem::take(&mut self.state.timer.polled);
        let is_tended = polled && self.state.timer.moved;
        // This comes first, since the rest wakes the peer again.
        let is_paused = self.has_requests_due() && self.is_peer_paused();
        if self.state.wire.is_some() {
            self.summon_peer();
            self.send_packets(true);
            self.update_awaiting();
        } else if self.has_requests_due() && !is_tended {
            self.stand_in();
            self.chase_peer();
        } else if !self.qp.kind.is_reliable() {
            self.chase_receivers();
        }
        if self.is_holding_message() {
            self.serve();
        }
        let timer = &mut self.state.timer;
        if mem::take(&mut timer.moved) | mem::take(&mut self.moved) {
            (timer.last_moved, timer.silence) = (Some(now), None);
        }
        let is_recent = timer.last_moved.is_some_and(|moved| now - moved < LINGER);
        // A poller keeps a wire's time itself, and each tick would take its core for a while.
        if is_recent
            && self.state.wire.is_some()
            && self.qp.node.net.has_poller()
            && self.qp.hints.hot_for_send.load(Relaxed)
        {
            return Some(4 * Qp::TICK);
        }
        let pause = if is_recent { Qp::TICK } else { SLOW_TICK };
        if self.has_requests_due() {
            return Some(self.time_left(now, is_paused).map_or(pause, |left| left.min(pause)));
        }
        (self.state.timer.silence, self.state.timer.awaited_handshake) = (None, false);
        let goes_on = is_recent || self.state.has_backlog() || self.is_holding_message();
        if !goes_on {
            self.state.timer.is_watched = false;
            self.read_receipt();
            self.state.routes.forget_ended();
            self.state.links().for_each(|link| link.trim());
        }
        goes_on.then_some(pause)
    }

    /// Whether the requests wait only for a process on this host to run. One that runs and cannot
    /// answer, for lack of memory for example, is not waited for.
    fn is_peer_paused(&mut self) -> bool {
        let (kind, receiver) = (self.qp.kind, self.awaited_receiver());
        match (self.state.requester.obstacle, &self.state.peer) {
            _ if self.state.wire.is_some() => false,
            // Its service thread has not taken our last wake-up.
            (Some(Cause::PeerSilent), Some(peer)) if matches!(kind, Kind::Rc | Kind::Uc) => {
                peer.directory.service.holds(receiver)
            }
            // It has not answered the handshake.
            (Some(Cause::PeerSilent), _) => true,
            (Some(_), _) => false,
            // With a link to us, it would change its receipt at each wake-up.
            _ if kind.is_reliable() && self.is_linked_to_claimant() => {
                self.state.requester.is_busy()
            }
            _ => self.state.link_to(receiver).is_some_and(|link| {
                link.peer.directory.service.holds(link.inbox.terms.listener.load(Relaxed))
            }),
        }
    }

    /// Why a reliable queue pair's requests do not advance.
    fn obstacle(&mut self) -> Cause {
        let obstacle = self.state.requester.obstacle;
        let awaits_handshake = obstacle == Some(Cause::PeerSilent) && self.state.peer.is_none();
        let has_died = mem::replace(&mut self.state.timer.awaited_handshake, awaits_handshake)
            && obstacle == Some(Cause::PeerUnreachable)
            && !self.qp.node.is_neighbour(self.state.attr.dest_qp_num);
        if has_died { Cause::PeerGone } else { obstacle.unwrap_or(Cause::PeerSilent) }
    }

    /// Wakes a peer that has left requests unacknowledged.
    pub(super) fn chase_peer(&mut self) {
        if !self.qp.kind.is_reliable() {
            self.chase_receivers();
        } else if self.state.requester.is_busy() && self.state.wire.is_none() {
            self.state.requester.obstacle = self.ensure_link().err();
            match (self.state.requester.obstacle, &self.state.link) {
                (None, Some(link)) => link.wake(),
                _ => self.give_up_if_hopeless(),
            }
        }
    }

    /// Fails at once if the peer is dead, since no retry could succeed.
    #[cold]
    pub(super) fn give_up_if_hopeless(&mut self) {
        if self.state.requester.obstacle == Some(Cause::PeerGone) && self.state.attr.timeout != 0 {
            self.give_up(Cause::PeerGone);
        }
    }

    fn give_up(&mut self, cause: Cause) {
        // The peer's last act may have been to acknowledge, or to refuse.
        self.read_receipt();
        if !self.qp.kind.is_reliable() {
            self.stop_waiting();
        } else if self.has_requests_due() && self.fail_over(cause) {
            self.start_requests();
        } else if self.has_requests_due() {
            self.enter_error(Some(cause), None);
        }
        self.update_awaiting();
    }

    /// How much of the retries' time is left. Gives up when there is none.
    fn time_left(&mut self, now: Instant, is_paused: bool) -> Option<Duration> {
        let held = self.state.pace_left();
        if let Some(wire) = &self.state.wire {
            return wire.time_left().into_iter().chain(held).min();
        } else if held.is_some() && !self.state.requester.is_busy() {
            self.state.timer.silence = None;
            return held;
        }
        let is_reliable = self.qp.kind.is_reliable();
        let receipt = if is_reliable { self.qp.hints.receipt.load(Relaxed) } else { 0 };
        let silence = &mut self.state.timer.silence;
        // The receipt changes over a broken path too, where no sign of life could arrive.
        let has_path = matches!(self.state.requester.obstacle, None | Some(Cause::PeerSilent));
        silence.take_if(|(_, then)| has_path && *then != receipt);
        let (stopwatch, _) = silence.get_or_insert((Stopwatch::start(now), receipt));
        if is_reliable && is_paused {
            stopwatch.skip(now);
        }
        let waited = stopwatch.lap(now);
        let attr = &self.state.attr;
        let retries =
            timer::ack_timeout(attr.timeout).map(|each| each * (u32::from(attr.retry_cnt) + 1));
        let cause = if is_reliable { self.obstacle() } else { Cause::PeerSilent };
        let allowance = match cause {
            _ if !is_reliable => self.sender_patience(is_paused),
            Cause::PeerGone => retries.and(Some(Duration::ZERO))?,
            Cause::PeerSilent => retries?.max(LEAST_SILENCE),
            _ => retries?,
        };
        let left = allowance.checked_sub(waited).filter(|left| !left.is_zero());
        if left.is_none() {
            self.give_up(cause);
        }
        left
    }
}
