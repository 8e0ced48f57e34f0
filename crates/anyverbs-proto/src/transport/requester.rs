//! The requester: cutting requests into packets, and completing them as their answers come.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_sys::*;

use super::congestion::{Backlog, Turn};
use super::early::Early;
use super::recovery::Recovery;
use super::scoreboard::Run;
use super::throttle::Throttle;
use super::{Congestion, READ_PART, Request, SendQueue, TransportParams, window};
use crate::packet::{Extra, Header, Operation, Service, Syndrome};
use crate::{Cause, Psn};

/// The sending half of a connection. An error from any method is the oldest request's, and ends it.
///
/// Positions count packets from the start of the connection, and requests are numbered likewise.
pub struct Requester {
    origin: Psn,
    /// The number and the first position of the oldest request, and of the one that `sent` is in.
    oldest: (u64, u64),
    newest: (u64, u64),
    /// The first position that is not done with, the first that the peer has not carried out, and
    /// the first never sent. The first two differ while a response is missing.
    acked: u64,
    confirmed: u64,
    sent: u64,
    /// Where each read and atomic in flight ends. For a card, each part of a READ counts.
    fetches: VecDeque<u64>,
    /// The responses that follow one that is missing.
    early: Early,
    /// Whether the peer has asked for a packet that we never had.
    is_out_of_step: bool,
    /// For RC and XRC, and for UC.
    recovery: Recovery,
    throttle: Throttle,
}

impl Requester {
    /// A requester that starts at `psn`. [`Congestion::next_in_turn`] knows it as `id`.
    pub fn new(congestion: &Arc<Congestion>, id: u32, psn: Psn) -> Self {
        Self {
            origin: psn,
            oldest: (0, 0),
            newest: (0, 0),
            acked: 0,
            confirmed: 0,
            sent: 0,
            fetches: VecDeque::new(),
            early: Early::new(congestion),
            is_out_of_step: false,
            recovery: Recovery::new(congestion, id),
            throttle: Throttle::new(congestion),
        }
    }

    /// The number of the first packet that has never been sent.
    pub fn psn(&self) -> Psn {
        self.origin.plus(self.sent)
    }

    /// Whether a request has begun and not completed.
    pub fn is_busy(&self) -> bool {
        self.sent > self.oldest.1
    }

    /// Whether it has packets for which the congestion window has no room.
    pub fn awaits_turn(&self) -> bool {
        self.recovery.share().is_waiting()
    }

    /// Whether there has been a long run of retries with little progress between them.
    pub fn has_had_heavy_loss(&self) -> bool {
        self.recovery.has_had_heavy_loss()
    }

    /// Whether it gives up at the [`deadline`](Self::deadline), unless an answer comes.
    pub fn is_in_last_wait(&self) -> bool {
        self.recovery.retry().is_in_last_wait()
    }

    /// When [`send`](Self::send) is next due, even if nothing else happens.
    pub fn deadline(&self) -> Option<Duration> {
        self.recovery.retry().deadline().or(self.throttle.deadline())
    }

    /// Moves to the controller of another path. What is not acknowledged goes again, with all its
    /// retries.
    pub fn change_path(&mut self, congestion: &Arc<Congestion>) {
        self.recovery.change_path(congestion);
    }

    fn index_of(&self, request: u64) -> u32 {
        (request - self.oldest.0) as u32
    }

    /// The first packet that is not acknowledged, if it is no response.
    fn oldest_packet(&self) -> Run {
        let ((request, first), start) = (self.oldest, self.acked);
        Run { start, end: start + 1, request, first, is_fetch: false }
    }
}

/// Sending.
impl Requester {
    /// Sends what the window allows, and sends again what is overdue. Call it after posting, after
    /// [`receive`](Self::receive), at the [`deadline`](Self::deadline), and when it is
    /// [next in turn](Congestion::next_in_turn). While it has requests, also call it every few
    /// milliseconds: nothing else tells it that the peer has fallen silent on other connections.
    pub fn send(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
    ) -> Result<(), Cause> {
        if params.service == Service::Uc {
            return self.send_unreliable(params, queue);
        } else if self.recovery.catch_up(|| queue.now()) {
            self.time_out(params, queue)?;
        }
        let backlog = match self.take_turn(params, queue) {
            Ok(backlog) => backlog,
            Err((0, cause)) => return Err(cause),
            // Completions are in order, so a failure waits for the requests before it.
            Err(_) => Backlog::None,
        };
        queue.flush();
        self.recovery.end_turn(params, backlog, self.sent > self.acked, || queue.now());
        Ok(())
    }

    /// Sends the lost packets, and then new ones. An error comes with its request's index.
    fn take_turn(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
    ) -> Result<Backlog, (u32, Cause)> {
        let mut turn = None;
        while let room @ 1.. = self.recovery.room() {
            let lost = self.recovery.first_lost();
            let next = match lost {
                Some(run) => queue.request(self.index_of(run.request)).map(|it| (it, run)),
                None => self.next_request(params, queue).map_err(|cause| (0, cause))?,
            };
            let Some((request, mut run)) = next else { break };
            let turn = turn.get_or_insert_with(|| self.recovery.begin_turn());
            let count = match run.is_fetch {
                _ if turn.left == 0 => 0,
                true if lost.is_some() && !self.recovery.is_selective => run.len(),
                true if turn.left < turn.least.min(run.len()) => 0,
                true => turn.left.min((READ_PART / params.mtu).into()),
                false => turn.left.min(room),
            };
            if count == 0 {
                return Ok(if lost.is_some() { Backlog::Lost } else { Backlog::New });
            }
            run.end = run.end.min(run.start + count);
            turn.left = turn.left.saturating_sub(run.len());
            let index = self.index_of(run.request);
            let goes_on = match lost {
                Some(_) => self.resend(params, queue, (&request, run)).map(|()| true),
                None => self.send_new(params, queue, (&request, run), Some(turn)),
            };
            if !goes_on.map_err(|cause| (index, cause))? {
                break;
            }
        }
        Ok(Backlog::None)
    }

    /// The request that has packets never sent, if those need wait for nothing but the window.
    /// Carries out the local requests before it.
    fn next_request(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
    ) -> Result<Option<(Request, Run)>, Cause> {
        loop {
            let ((number, first), index) = (self.newest, self.index_of(self.newest.0));
            let Some(request) = queue.request(index) else { return Ok(None) };
            let Some(operation) = request.operation else {
                if index > 0 || !queue.start(0)? {
                    return Ok(None);
                }
                queue.retire();
                (self.oldest.0, self.newest.0) = (number + 1, number + 1);
                continue;
            };
            let (is_fetch, is_fresh) = (operation.fetches(), first == self.sent);
            let is_counted = is_fetch && (is_fresh || !self.recovery.is_selective);
            let must_wait = self.sent - self.acked >= window::reach(params.mtu)
                || (is_counted && self.fetches.len() >= params.max_rd_atomic.max(1).into())
                || (is_fresh && request.is_fenced && !self.fetches.is_empty());
            let end = first + params.packets(request.len);
            let run = Run { start: self.sent, end, request: number, first, is_fetch };
            return Ok((!must_wait).then_some((request, run)));
        }
    }

    /// Sends `run` for the first time. Returns false if the queue holds any of it back. Without a
    /// turn, nothing is to be acknowledged.
    fn send_new(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
        (request, mut run): (&Request, Run),
        turn: Option<&Turn>,
    ) -> Result<bool, Cause> {
        let index = self.index_of(run.request);
        if run.start == run.first && !queue.start(index)? {
            return Ok(false);
        }
        // The rate limit may end a turn at any packet.
        let interval = turn.map(|turn| if params.is_paced { 1 } else { turn.ack_interval });
        // A program may exit on a completion, so only a plain WRITE leaves its ACK to the next.
        let is_plain_write =
            request.operation == Some(Operation::Write) && request.extra == Extra::None;
        let may_wait = is_plain_write && self.recovery.is_selective;
        let last = turn
            .is_some_and(|turn| !(may_wait && self.is_followed(params, queue, run, turn)))
            .then_some(run.end);
        let asks = |end| Some(end) == last || interval.is_some_and(|it| end & (it - 1) == 0);
        let mut goes_on = Ok(true);
        for packet in request.packets(params, (self.origin, run), asks, self.recovery.is_selective)
        {
            let size = || packet.header.packet_len(packet.len as usize);
            goes_on = match !params.is_paced || queue.take_tokens(size()) {
                true => {
                    queue.transmit(&packet.header, index, packet.offset, packet.len).map(|()| true)
                }
                false => Ok(false),
            };
            if goes_on != Ok(true) {
                break;
            }
            self.sent = packet.end;
        }
        run.end = self.sent;
        if run.len() == 0 {
            return goes_on;
        } else if run.end == run.first + params.packets(request.len) {
            self.newest = (run.request + 1, run.end);
        }
        if run.is_fetch && self.recovery.is_selective && run.start > run.first {
            self.fetches.pop_back();
        }
        self.fetches.extend(run.is_fetch.then_some(run.end));
        if let Some(turn) = turn {
            self.recovery.note_sent(run, turn);
        }
        goes_on
    }

    /// Whether another message follows `run` in this turn, so that one ACK can answer both.
    fn is_followed(
        &self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
        run: Run,
        turn: &Turn,
    ) -> bool {
        let is_message =
            |next: Request| !next.is_fenced && next.operation.is_some_and(|it| !it.fetches());
        turn.left > 0
            && self.recovery.room() > run.len()
            && run.end - self.acked < window::reach(params.mtu)
            && queue.request(self.index_of(run.request) + 1).is_some_and(is_message)
    }

    /// It takes no tokens, or a peer that waits for a core would lower our rate.
    fn resend(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
        (request, run): (&Request, Run),
    ) -> Result<(), Cause> {
        let asks = |end| end == run.end || end % 16 == 0;
        for packet in request.packets(params, (self.origin, run), asks, self.recovery.is_selective)
        {
            queue.transmit(
                &packet.header,
                self.index_of(run.request),
                packet.offset,
                packet.len,
            )?;
            queue.note_retry();
        }
        self.recovery.note_resent(run, queue.now());
        Ok(())
    }

    /// A request completes once it is sent.
    fn send_unreliable(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
    ) -> Result<(), Cause> {
        while let Some((request, run)) = self.next_request(params, queue)?
            && self.throttle.may_send(queue.now())
            && self.send_new(params, queue, (&request, Run { end: run.start + 1, ..run }), None)?
        {
            self.throttle.note_sent(
                self.origin.plus(run.start),
                request.len.min(params.mtu),
                queue.now(),
            );
            self.confirmed = self.sent;
            self.advance(params, queue);
        }
        Ok(())
    }

    fn time_out(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
    ) -> Result<(), Cause> {
        if params.total_timeout.is_some_and(|limit| self.recovery.retry().silence() >= limit) {
            return Err(match self.acked > 0 || self.recovery.share().has_peer_ever_answered() {
                _ if self.is_out_of_step => Cause::PsnMismatch,
                true => Cause::PeerFellSilent,
                false => Cause::NoAnswer,
            });
        }
        for probe in self.recovery.time_out(self.oldest_packet()).into_iter().flatten() {
            let index = self.index_of(probe.request);
            let sent = queue.request(index).map(|it| self.resend(params, queue, (&it, probe)));
            sent.filter(|_| index == 0).transpose()?;
        }
        Ok(())
    }
}

/// Receiving.
impl Requester {
    /// Takes a response, a CNP or a credit. Returns false if it is stale or unexpected.
    pub fn receive(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
        header: &Header,
        payload: &mut [u8],
    ) -> Result<bool, Cause> {
        if header.operation == Operation::Cnp {
            self.take_cnp(header);
            return Ok(true);
        }
        self.recovery.is_selective |= header.is_extended();
        let at = self.acked + u64::from(header.psn.since(self.origin.plus(self.acked)));
        let is_ack = header.operation == Operation::Ack;
        if at >= self.sent || !header.operation.is_response() {
            // A NAK for the next packet to send is only late. An ACK of the packet before our first
            // is how a card announces its credits.
            let is_credit = header.syndrome.is_ack() && header.psn.plus(1) == self.origin;
            self.is_out_of_step |= is_ack && self.acked == 0 && at > self.sent && !is_credit;
            return Ok(false);
        }
        let (before, is_nak) = (self.acked, is_ack && !header.syndrome.is_ack());
        let upto = at + u64::from(is_ack && !is_nak);
        if upto > self.confirmed.max(self.acked) {
            self.confirmed = upto;
            self.recovery.deliver(self.acked..upto, false);
            self.advance(params, queue);
        }
        let is_in_order = self.acked >= upto;
        if is_ack {
            self.recovery.deliver_listed(at, payload);
        } else if self.take_response(params, queue, (header, payload), at)? {
            self.recovery.deliver(at..at + 1, true);
        }
        self.recovery.note_progress(before..self.acked, || queue.now());
        self.is_out_of_step &= self.acked == 0;
        match (header.syndrome, header.syndrome.rnr_timer()) {
            _ if !is_nak => self.recovery.take_arrival(at, is_in_order),
            _ if !payload.is_empty() => self.recovery.take_sack(at, payload),
            (_, Some(timer)) if is_in_order => {
                self.recovery.take_rnr_nak(params, (self.oldest_packet(), timer), queue.now())?
            }
            (Syndrome::SEQUENCE, _) | (_, Some(_)) => self.recovery.take_sequence_nak(),
            // The NAK is for a later request. The oldest has yet to get its response, or time out.
            _ if !is_in_order => {}
            _ => return Err(cause_of(header)),
        }
        Ok(true)
    }

    /// Has UC wait for no credits, since the peer is known to be a card.
    pub fn do_without_credits(&mut self) {
        self.throttle.credits.turn_off();
    }

    /// Takes a CNP, or a credit for UC.
    pub fn take_cnp(&mut self, header: &Header) {
        if header.is_extended() {
            self.throttle.credits.take(header);
        } else if self.is_busy() {
            self.recovery.note_congestion();
        }
    }

    /// Completes the requests that the peer has carried out, as far as no response is missing.
    fn advance(&mut self, params: &TransportParams, queue: &mut impl SendQueue) {
        while self.acked < self.confirmed
            && let Some(request) = queue.request(0)
            && !request.operation.is_some_and(Operation::fetches)
        {
            let end = self.oldest.1 + params.packets(request.len);
            self.reach(queue, self.confirmed.min(end), end);
        }
    }

    /// Moves to `acked`, in the oldest request, which ends at `end`.
    fn reach(&mut self, queue: &mut impl SendQueue, acked: u64, end: u64) {
        self.acked = acked;
        if acked == end {
            queue.retire();
            self.oldest = (self.oldest.0 + 1, end);
        }
        while self.fetches.front().is_some_and(|end| *end <= acked) {
            self.fetches.pop_front();
        }
    }

    /// Places the response for position `at`, or keeps it for later. Returns false if it does neither.
    fn take_response(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
        (header, payload): (&Header, &mut [u8]),
        at: u64,
    ) -> Result<bool, Cause> {
        if at > self.acked {
            return Ok(self.recovery.is_selective
                && self.recovery.awaits_response(at)
                && self.early.keep(at, header, payload));
        }
        self.place(params, queue, header, payload)?;
        while let Some((header, mut payload)) = self.early.take(self.acked) {
            self.place(params, queue, &header, &mut payload)?;
        }
        Ok(true)
    }

    fn place(
        &mut self,
        params: &TransportParams,
        queue: &mut impl SendQueue,
        header: &Header,
        payload: &mut [u8],
    ) -> Result<(), Cause> {
        let request = queue.request(0).ok_or(Cause::BadResponse)?;
        let offset = (self.acked - self.oldest.1) as u32 * params.mtu;
        match (request.operation, header.operation) {
            (Some(Operation::Read), Operation::ReadResponse)
                if payload.len() == (request.len - offset).min(params.mtu) as usize =>
            {
                queue.place(payload, offset)?
            }
            (Some(Operation::CompareSwap | Operation::FetchAdd), Operation::AtomicAck) => {
                queue.place(&mut header.word.to_ne_bytes(), 0)?
            }
            (Some(Operation::AtomicWrite), Operation::ReadResponse) if payload.is_empty() => {}
            _ => return Err(Cause::BadResponse),
        }
        self.reach(queue, self.acked + 1, self.oldest.1 + params.packets(request.len));
        self.advance(params, queue);
        Ok(())
    }
}

/// The cause that a fatal NAK gives, or else the usual one for its syndrome.
fn cause_of(nak: &Header) -> Cause {
    let (status, usual) = match nak.syndrome {
        Syndrome::INVALID_REQUEST => (IBV_WC_REM_INV_REQ_ERR, Cause::InvalidToPeer),
        Syndrome::ACCESS => (IBV_WC_REM_ACCESS_ERR, Cause::DeniedByPeer),
        Syndrome::OPERATION => (IBV_WC_REM_OP_ERR, Cause::FailedAtPeer),
        _ => return Cause::BadResponse,
    };
    Cause::from_code(nak.detail.into()).filter(|exact| exact.status() == status).unwrap_or(usual)
}
