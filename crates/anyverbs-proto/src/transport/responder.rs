//! The responder: carrying out requests once each and in order, and acknowledging them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyverbs_sys::*;

use super::early::Early;
use super::loss::LossScore;
use super::message::{MAX_MESSAGE, Message};
use super::responses::{self, MAX_FETCHES, Responses};
use super::{Congestion, Refusal, Target, TransportParams, sack};
use crate::packet::{Header, Operation, Service, Syndrome};
use crate::{Cause, Psn};

/// PSNs from this far ahead are behind.
const HALF: u32 = 1 << 23;

/// An acknowledgement to send.
pub struct Ack {
    /// It covers every packet that has been carried out.
    pub header: Header,
    /// Empty, unless it is a SACK.
    pub payload: Vec<u8>,
}

/// The receiving half of a connection.
pub struct Responder {
    origin: Psn,
    /// That of the packet that it expects, counted from `origin`.
    position: u64,
    msn: u32,
    message: Message,
    /// Since a NAK or a refusal: how far ahead the latest packet was. None is kept meanwhile.
    ahead: Option<u32>,
    ack_pending: bool,
    /// Whether a message has ended since the last packet that asked for an ACK.
    is_ack_owed: bool,
    /// Whether the peer has the extensions.
    is_selective: bool,
    /// Requests that wait for an earlier one, or for the responses to that.
    early: Early,
    responses: Responses,
    atomics: VecDeque<(Psn, u64)>,
    /// Of the responses to READs.
    loss: LossScore,
}

impl Responder {
    /// A responder that expects `psn`.
    pub fn new(congestion: &Arc<Congestion>, psn: Psn) -> Self {
        Self {
            origin: psn,
            position: 0,
            msn: 0,
            message: Message::default(),
            ahead: None,
            ack_pending: false,
            is_ack_owed: false,
            is_selective: false,
            early: Early::new(congestion),
            responses: Responses::default(),
            atomics: VecDeque::new(),
            loss: LossScore::default(),
        }
    }

    /// The number of the packet that it expects.
    pub fn psn(&self) -> Psn {
        self.origin.plus(self.position)
    }

    /// Whether an ACK is pending for [`take_ack`](Self::take_ack). None may overtake a response.
    pub fn ack_pending(&self) -> bool {
        self.ack_pending && self.responses.is_empty()
    }

    /// Whether there has been a long run of READs that were asked for again.
    pub fn has_had_heavy_loss(&self) -> bool {
        self.loss.is_high()
    }

    /// When [`resume`](Self::resume) is due, if responses are waiting.
    pub fn deadline(&self) -> Option<Duration> {
        self.responses.paused_until
    }

    /// Makes an unsolicited ACK pending, so that the peer gets a packet from us.
    pub fn schedule_ack(&mut self) {
        self.ack_pending = true;
    }

    /// An ACK of all that has been carried out.
    pub fn plain_ack(&self, params: &TransportParams) -> Header {
        responses::response(params, Operation::Ack, self.psn().plus(Psn::MAX.into()), self.msn)
    }

    /// The pending ACK. Send it soon.
    pub fn take_ack(&mut self, params: &TransportParams) -> Option<Ack> {
        self.ack_pending().then(|| self.ack_pending = false)?;
        if self.early.is_empty() || !self.is_selective || self.ahead.is_some() {
            return Some(Ack { header: self.plain_ack(params), payload: Vec::new() });
        }
        Some(Ack {
            header: Header {
                syndrome: Syndrome::SEQUENCE,
                detail: Header::EXTENDED,
                ..responses::response(params, Operation::Ack, self.psn(), self.msn)
            },
            payload: sack::encode(self.position, self.early.ranges()),
        })
    }

    /// The same before it ends, when a message that has not asked needs its ACK too.
    pub fn take_last_ack(&mut self, params: &TransportParams) -> Option<Ack> {
        self.ack_pending |= std::mem::take(&mut self.is_ack_owed);
        self.take_ack(params)
    }

    /// Has `request`, which has `len` bytes of payload, carry the pending ACK if it can.
    pub fn attach_ack(
        &mut self,
        params: &TransportParams,
        request: &Header,
        len: u32,
    ) -> Option<Header> {
        let is_plain = self.ack_pending() && self.is_selective && self.early.is_empty();
        (is_plain && request.detail == Header::EXTENDED && len < params.mtu - 4).then(|| {
            self.ack_pending = false;
            let acked = self.psn().plus(Psn::MAX.into()).get();
            Header { detail: Header::ACKNOWLEDGES, acked, ..*request }
        })
    }

    /// Takes a card's CNP, which slows down the responses that are being sent.
    pub fn take_cnp(&mut self, now: Duration) {
        if !self.responses.is_empty() {
            self.responses.pace.slow_down(now);
        }
    }

    /// Takes a request. Returns false if it is of no use: it is a duplicate, cannot be kept, or found
    /// no receive. An error ends the connection, and the requester has been told.
    pub fn receive(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        header: &Header,
        payload: &mut [u8],
    ) -> Result<bool, Cause> {
        if header.operation.is_response() {
            return Ok(false);
        } else if params.service == Service::Uc {
            return Ok(self.receive_unreliable(params, target, header, payload));
        }
        self.is_selective |= header.is_extended();
        let (is_taken, is_waiting) = match header.psn.since(self.psn()) {
            0 if self.responses.is_empty() => {
                (self.execute(params, target, header, payload)?, false)
            }
            ahead @ ..HALF => {
                return Ok(self.receive_early(params, target, (header, payload), ahead));
            }
            _ => (false, self.repeat(params, header, target.now())),
        };
        if is_waiting || (is_taken && !(self.responses.is_empty() && self.early.is_empty())) {
            self.go_on(params, target)?;
        }
        Ok(is_taken)
    }

    /// Sends the next slice of the responses, at the [`deadline`](Self::deadline).
    pub fn resume(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
    ) -> Result<(), Cause> {
        let now = target.now();
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return Ok(());
        }
        self.responses.pace.speed_up(now);
        self.go_on(params, target)
    }

    /// Sends responses, and carries out the requests that have waited, as far as it can.
    fn go_on(&mut self, params: &TransportParams, target: &mut impl Target) -> Result<(), Cause> {
        loop {
            match self.responses.send((params, self.msn), target) {
                Ok(()) if !self.responses.is_empty() => return Ok(()),
                Ok(()) => {}
                // One that can no longer be answered may be very old. If some responses have left,
                // the rest will be asked for as a duplicate.
                Err((read, refusal))
                    if read.is_duplicate || (refusal == Refusal::Busy && read.sent > 0) =>
                {
                    continue;
                }
                // A requester ignores a NAK for a response that it already has.
                Err((read, refusal)) => {
                    self.position -= responses::count(params, &read.request) - read.sent;
                    self.msn = self.msn.wrapping_sub(1) & Psn::MAX;
                    return self.refuse(params, target, refusal);
                }
            }
            let Some((header, mut payload)) = self.early.take(self.position) else { break };
            if !self.execute(params, target, &header, &mut payload)? {
                return Ok(());
            }
        }
        if self.is_selective {
            self.ack_pending |= !self.early.is_empty();
        } else if !self.early.is_empty() {
            self.early.clear();
            self.nak(params, target, Syndrome::SEQUENCE, None);
        }
        Ok(())
    }

    fn receive_early(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        (header, payload): (&Header, &[u8]),
        ahead: u32,
    ) -> bool {
        let is_answering = !self.responses.is_empty();
        if is_answering || (self.is_selective && self.ahead.is_none()) {
            self.ack_pending |= self.is_selective;
            let is_kept = ahead <= sack::MAX_AHEAD
                && payload.len() <= params.mtu as usize
                && self.early.keep(self.position + u64::from(ahead), header, payload);
            // With nothing kept there is no SACK, so a NAK must say where the gap is.
            if is_answering || !self.early.is_empty() {
                return is_kept;
            }
        }
        // One NAK is enough, unless the requester has started over and lost the packet again.
        if self.ahead.is_none_or(|earlier| ahead < earlier) {
            self.nak(params, target, Syndrome::SEQUENCE, None);
        }
        self.ahead = Some(ahead);
        false
    }

    /// Has a duplicate answered. Returns whether that takes responses.
    fn repeat(&mut self, params: &TransportParams, header: &Header, now: Duration) -> bool {
        let request = match header.operation {
            Operation::Send | Operation::Write => {
                self.ack_pending = true;
                None
            }
            Operation::Read => Some(*header).filter(|read| {
                read.len <= MAX_MESSAGE
                    && params.packets(read.len) <= self.psn().since(read.psn).into()
            }),
            _ => {
                let known = self.atomics.iter().find(|(psn, _)| *psn == header.psn);
                known.map(|&(_, word)| Header { word, ..*header })
            }
        };
        if request.is_some_and(|it| it.operation == Operation::Read) {
            self.loss.note_retry();
            self.responses.pace.slow_down(now);
        }
        request.map(|request| self.responses.push(params, request, true)).is_some()
    }

    /// A message may start at any PSN, and a lost packet loses its message.
    fn receive_unreliable(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        header: &Header,
        payload: &mut [u8],
    ) -> bool {
        if header.is_first {
            (self.origin, self.position, self.message) = (header.psn, 0, Message::default());
        }
        let ahead = header.psn.since(self.psn());
        let is_taken = ahead == 0 && self.accept(params, target, header, payload).is_ok();
        if !is_taken && ahead < HALF {
            self.message = Message::default();
        }
        (self.ack_pending, self.is_ack_owed) = (false, false);
        is_taken
    }

    /// Carries out the expected request, or refuses it. Its responses are left to be sent.
    fn execute(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        header: &Header,
        payload: &mut [u8],
    ) -> Result<bool, Cause> {
        let done = match header.operation.fetches() {
            true => self.fetch(params, target, header),
            false => self.accept(params, target, header, payload),
        };
        self.ahead = None;
        done.map(|()| true).or_else(|refusal| self.refuse(params, target, refusal).map(|()| false))
    }

    fn refuse(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        refusal: Refusal,
    ) -> Result<(), Cause> {
        match refusal {
            Refusal::NotReady => {
                self.nak(params, target, Syndrome::not_ready(params.min_rnr_timer), None)
            }
            Refusal::Busy => self.ahead = Some(0),
            Refusal::Fatal(cause) => {
                let syndrome = match cause.status() {
                    IBV_WC_REM_ACCESS_ERR => Syndrome::ACCESS,
                    IBV_WC_REM_INV_REQ_ERR => Syndrome::INVALID_REQUEST,
                    _ => Syndrome::OPERATION,
                };
                self.nak(params, target, syndrome, Some(cause));
                return Err(cause);
            }
        }
        Ok(())
    }

    /// Sends a NAK for the expected packet, which acknowledges all before it.
    fn nak(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        syndrome: Syndrome,
        cause: Option<Cause>,
    ) {
        (self.ack_pending, self.ahead) = (false, Some(0));
        let nak = responses::response(params, Operation::Ack, self.psn(), self.msn);
        let detail = cause.filter(|_| params.offers_extensions).map_or(nak.detail, |it| it as u8);
        target.transmit(&Header { syndrome, detail, ..nak });
    }

    /// Takes a READ or an atomic.
    fn fetch(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        header: &Header,
    ) -> Result<(), Refusal> {
        if self.message.is_arriving()
            || header.len > MAX_MESSAGE
            || (header.operation == Operation::AtomicWrite && header.len != 8)
        {
            return Err(Refusal::Fatal(Cause::BadRequest));
        }
        let (mut request, count) = (*header, responses::count(params, header));
        if header.operation == Operation::Read {
            self.loss.note_progress(count as u32);
        } else {
            request.word = target.atomic(header)?;
            self.atomics.truncate(MAX_FETCHES - 1);
            self.atomics.push_front((header.psn, request.word));
        }
        self.responses.push(params, request, false);
        (self.position, self.msn) = (self.position + count, (self.msn + 1) & Psn::MAX);
        // A response acknowledges all before it.
        self.ack_pending = false;
        Ok(())
    }

    /// Takes a packet of a SEND or a WRITE.
    #[inline]
    fn accept(
        &mut self,
        params: &TransportParams,
        target: &mut impl Target,
        header: &Header,
        payload: &mut [u8],
    ) -> Result<(), Refusal> {
        self.message.accept(params, target, header, payload)?;
        self.msn = (self.msn + u32::from(header.is_last)) & Psn::MAX;
        self.position += 1;
        self.ack_pending |= header.ack_request;
        self.is_ack_owed = !header.ack_request && (self.is_ack_owed || header.is_last);
        Ok(())
    }
}
