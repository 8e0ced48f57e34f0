//! A reliable requester's loss recovery: what is in flight, what is lost, and when to send.
//!
//! With the extensions, a packet is lost once a few later ones have arrived, and only that one goes
//! again. A timeout then sends just two probes, since the peer is more often waiting for a core than
//! a packet is lost. With a card, a NAK or a timeout has all go again from the first packet missing.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::congestion::{Backlog, Feedback, Share, Turn};
use super::loss::LossScore;
use super::retry::Retry;
use super::round_trip::RoundTrip;
use super::scoreboard::{Delivered, Run, Scoreboard};
use super::{Congestion, TransportParams, sack};
use crate::Cause;

/// A packet is lost once this many later ones have arrived. Reordering raises that, up to the limit.
const REORDERING: u64 = 3;
const MAX_REORDERING: u64 = 96;
/// How many packets go at first after a timeout without the extensions, or after an RNR NAK.
const RAMP: u64 = 4;
/// The round trip is measured at most once in so many packets.
const TIMING: u64 = 8;
/// For how long a connection that gets no answer keeps its share of the window from the others.
const HOLD: Duration = Duration::from_millis(20);

/// What a timeout has done, until the next answer. Only probes are sent meanwhile.
#[derive(Clone, Copy, PartialEq)]
enum Stall {
    None,
    HoldsShare,
    HasLeftShare,
}

/// The packet whose round trip is being measured. As a rule it is the last of its turn, so all that was in
/// flight is delivered within that time.
struct Timed {
    at: u64,
    /// When its turn ended, and that turn's [`Turn::delivered`].
    left: Option<Duration>,
    delivered: u64,
}

pub(super) struct Recovery {
    scoreboard: Scoreboard,
    /// The first position never sent.
    sent: u64,
    share: Share,
    /// What the controller has yet to be told. That waits for the next turn, to take its lock once.
    feedback: Option<Feedback>,
    /// What the answer in hand has delivered.
    delivered: Delivered,
    retry: Retry,
    stall: Stall,
    /// A limit of its own on the packets in flight. It grows by each that is delivered.
    ramp: u64,
    /// What `sent` was when it last went back.
    gone_back_from: u64,
    /// Whether the peer has the extensions.
    pub(super) is_selective: bool,
    reordering: u64,
    /// The last position that a timeout has sent again.
    probed: Option<u64>,
    timed: Option<Timed>,
    /// Without the extensions, the latest response that came while an earlier one was missing.
    stray: Option<u64>,
    loss: LossScore,
}

/// Sending.
impl Recovery {
    pub(super) fn new(congestion: &Arc<Congestion>, id: u32) -> Self {
        Self {
            scoreboard: Scoreboard::default(),
            sent: 0,
            share: Share::new(Arc::clone(congestion), id),
            feedback: None,
            delivered: Delivered::default(),
            retry: Retry::default(),
            stall: Stall::None,
            ramp: u64::MAX,
            gone_back_from: 0,
            is_selective: false,
            reordering: REORDERING,
            probed: None,
            timed: None,
            stray: None,
            loss: LossScore::default(),
        }
    }

    pub(super) fn retry(&self) -> &Retry {
        &self.retry
    }

    pub(super) fn has_had_heavy_loss(&self) -> bool {
        self.loss.is_high()
    }

    pub(super) fn share(&self) -> &Share {
        &self.share
    }

    pub(super) fn change_path(&mut self, congestion: &Arc<Congestion>) {
        self.share = Share::new(Arc::clone(congestion), self.share.id());
        (self.stall, self.feedback, self.timed) = (Stall::None, None, None);
        self.retry.restart();
        self.go_back(u64::MAX);
    }

    /// The packets that count against the window.
    fn charge(&self) -> u64 {
        if self.stall == Stall::HasLeftShare { 0 } else { self.scoreboard.in_flight() }
    }

    /// Reports to the controller, and runs the timers. Returns whether an answer is overdue.
    pub(super) fn catch_up(&mut self, now: impl FnOnce() -> Duration) -> bool {
        if let Some(feedback) = self.feedback.take() {
            self.share.report(self.charge(), feedback);
        }
        self.retry.deadline().is_some() && self.retry.expire(now())
    }

    /// How many packets may go, as far as this connection is concerned.
    pub(super) fn room(&self) -> u64 {
        let is_held = self.retry.is_paused() || self.stall != Stall::None;
        if is_held { 0 } else { self.ramp.saturating_sub(self.scoreboard.in_flight()) }
    }

    pub(super) fn first_lost(&mut self) -> Option<Run> {
        self.scoreboard.first_lost()
    }

    pub(super) fn begin_turn(&mut self) -> Turn {
        self.share.begin_turn()
    }

    pub(super) fn end_turn(
        &mut self,
        params: &TransportParams,
        backlog: Backlog,
        awaits_answer: bool,
        mut now: impl FnMut() -> Duration,
    ) {
        if let Some(Timed { left: left @ None, .. }) = &mut self.timed {
            *left = Some(now());
        }
        let begins_wait = awaits_answer && self.retry.deadline().is_none();
        self.share.end_turn(self.charge(), backlog, begins_wait);
        if begins_wait {
            self.retry.start(
                params,
                RoundTrip::wait(self.share.round_trip),
                self.share.id(),
                now(),
            );
        }
    }

    pub(super) fn note_sent(&mut self, run: Run, turn: &Turn) {
        let timed = |at| Some(Timed { at, left: None, delivered: turn.delivered });
        let is_due = run.start / TIMING != run.end / TIMING || self.retry.is_backing_off();
        if self.share.round_trip.is_none() {
            // The end of a first burst waits behind the rest, and is the likeliest to be lost.
            self.timed = self.timed.take().or(timed(run.start));
        } else if self.timed.as_ref().map_or(is_due, |timed| timed.left.is_none()) {
            self.timed = timed(run.end - 1);
        }
        self.scoreboard.push(run);
        self.sent = run.end;
    }

    pub(super) fn note_resent(&mut self, run: Run, now: Duration) {
        self.timed.take_if(|timed| (run.start..run.end).contains(&timed.at));
        self.scoreboard.resend(run, self.sent, now);
    }

    /// Returns the probes to send, which pass the window. `oldest` is the first packet that is not
    /// acknowledged.
    pub(super) fn time_out(&mut self, oldest: Run) -> [Option<Run>; 2] {
        let is_lost = self.share.have_others_been_answered();
        let is_long = self.retry.silence() >= HOLD;
        if is_lost && self.stall == Stall::None {
            self.share.report(self.charge(), Feedback { is_congested: true, ..<_>::default() });
        } else if is_long && !is_lost {
            self.share.note_silence();
        }
        let holds_share = !is_lost && !is_long && self.stall != Stall::HasLeftShare;
        self.stall = if holds_share { Stall::HoldsShare } else { Stall::HasLeftShare };
        self.reordering = REORDERING;
        self.loss.note_retry();
        self.scoreboard.restore(oldest);
        let packet =
            |start| self.scoreboard.get(start).map(|run| Run { start, end: start + 1, ..run });
        if !self.is_selective {
            let whole = self.scoreboard.get(oldest.start).filter(|run| run.is_fetch);
            let probe = whole.or(packet(oldest.start));
            self.go_back(RAMP);
            return [probe, None];
        }
        // The answer to the last packet shows which of the others are missing.
        self.probed = self.scoreboard.last();
        let probes = [
            packet(oldest.start),
            self.probed.filter(|&last| last > oldest.start).and_then(packet),
        ];
        self.scoreboard.forget_resends();
        probes
    }

    /// Has all sent again that is not known to have arrived, beginning with `ramp` packets.
    fn go_back(&mut self, ramp: u64) {
        self.scoreboard.lose_before(u64::MAX);
        (self.ramp, self.gone_back_from) = (self.ramp.min(ramp), self.sent);
    }
}

/// Receiving. An answer first delivers packets, then notes its progress, and then shows losses.
impl Recovery {
    pub(super) fn awaits_response(&self, position: u64) -> bool {
        self.scoreboard.get(position).is_some_and(|run| run.is_fetch)
    }

    /// Takes the responses among `positions` as delivered, or else the other packets.
    pub(super) fn deliver(&mut self, positions: Range<u64>, is_fetch: bool) {
        self.scoreboard.deliver(positions, is_fetch, &mut self.delivered);
    }

    /// Delivers the packets that a SACK for the position `missing` lists.
    pub(super) fn deliver_listed(&mut self, missing: u64, sack: &[u8]) {
        sack::decode(missing, self.sent, sack).for_each(|range| self.deliver(range, false));
    }

    /// `acked` is the positions that the answer has finished, in order.
    pub(super) fn note_progress(&mut self, acked: Range<u64>, mut now: impl FnMut() -> Duration) {
        let (delivered, feedback) =
            (std::mem::take(&mut self.delivered), self.feedback.get_or_insert_default());
        self.stall = Stall::None;
        if delivered.packets == 0 && acked.is_empty() {
            return;
        }
        feedback.delivered += delivered.packets;
        if let Some(Timed { left: Some(left), delivered: before, .. }) =
            self.timed.take_if(|timed| self.scoreboard.get(timed.at).is_none())
        {
            feedback.round_trip = Some((now().saturating_sub(left), before));
            self.retry.end_backoff();
        }
        // An answer that is too quick for the second packet is one to the first.
        let least = || self.share.round_trip.map_or(Duration::ZERO, |it| it.least);
        let is_too_quick = |resent| resent > now().saturating_sub(least() / 2);
        if delivered.resent.is_some_and(is_too_quick) && acked.start >= self.gone_back_from {
            self.reordering = (2 * self.reordering).min(MAX_REORDERING);
            (feedback.was_reordered, feedback.has_lost) = (true, false);
        }
        self.ramp = self.ramp.saturating_add(delivered.packets);
        self.retry.note_progress(!acked.is_empty());
        if !acked.is_empty() {
            self.loss.note_progress((acked.end - acked.start) as u32);
            self.stray = None;
        }
    }

    /// Finds the losses that an ACK or a response for the position `at` shows.
    pub(super) fn take_arrival(&mut self, at: u64, is_in_order: bool) {
        if is_in_order {
        } else if self.is_selective {
            self.detect_losses(|nth| (at + 1).checked_sub(nth));
        } else if self.stray.replace(at).is_none_or(|earlier| at < earlier) {
            // At the first gap in the responses, and whenever they start over with it still there.
            self.take_sequence_nak();
        }
    }

    pub(super) fn take_sack(&mut self, missing: u64, sack: &[u8]) {
        let sent = self.sent;
        self.detect_losses(|nth| sack::nth_last(sack::decode(missing, sent, sack), nth));
    }

    /// `nth_last` gives the position of the packet that is so far from the last that has arrived.
    fn detect_losses(&mut self, nth_last: impl Fn(u64) -> Option<u64>) {
        // Nothing that left before a probe is still on its way.
        let probed = self.probed.filter(|&probed| nth_last(1) >= Some(probed));
        let evidence = nth_last(self.reordering).max(probed);
        if let Some(lost @ 1..) = evidence.map(|evidence| self.scoreboard.lose_before(evidence)) {
            self.retry.end_backoff();
            let feedback = self.feedback.get_or_insert_default();
            // A full queue drops packets in a row.
            (feedback.has_lost, feedback.is_congested) = (true, feedback.is_congested || lost > 2);
        }
    }

    pub(super) fn take_sequence_nak(&mut self) {
        if self.retry.take_quick_retry() {
            self.loss.note_retry();
            self.go_back(u64::MAX);
            self.note_congestion();
        }
    }

    /// The packet `oldest` has found no receive. A duplicate RNR NAK does not restart the pause.
    pub(super) fn take_rnr_nak(
        &mut self,
        params: &TransportParams,
        (oldest, timer): (Run, u8),
        now: Duration,
    ) -> Result<(), Cause> {
        if !self.retry.is_paused() {
            self.retry.wait_for_receive(params, timer, now)?;
            self.scoreboard.restore(oldest);
            self.go_back(RAMP);
        }
        Ok(())
    }

    pub(super) fn note_congestion(&mut self) {
        self.feedback.get_or_insert_default().is_congested = true;
    }
}
