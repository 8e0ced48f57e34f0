//! The responses to READs and atomics that have yet to leave.
//!
//! A `soft0` asks only for what its window allows, and is answered at once. A card asks for a whole
//! READ, of up to 2 GiB, which is answered in slices at a [`Pace`].

use std::collections::VecDeque;
use std::time::Duration;

use super::pace::Pace;
use super::{READ_PART, TransportParams};
use crate::packet::{Header, Operation, Syndrome};
use crate::{Cause, Psn};

/// How many requests can wait for responses, and how many atomics' results are kept for their
/// duplicates: as many as can be in flight.
pub(super) const MAX_FETCHES: usize = 255;

/// A READ of up to this many bytes is not paced. `max_rd_atomic` bounds a burst of them.
const SHORT_READ: u32 = 64 << 10;

/// Why a [`Target`] does not carry out a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// No receive is posted.
    NotReady,
    /// The outcome is not known yet. No response is sent, so the requester retries.
    Busy,
    /// It breaks the connection, and the NAK carries this cause.
    Fatal(Cause),
}

/// The memory and the receives that requests act on, and the way to the peer.
pub trait Target {
    /// The time, which only the responses to a long READ need.
    fn now(&mut self) -> Duration;
    /// Takes a packet's payload, which lies at `offset` in a SEND or a WRITE. Every packet of a
    /// WRITE is given the first one's address, key and length.
    fn accept(&mut self, header: &Header, payload: &mut [u8], offset: u32) -> Result<(), Refusal>;
    /// Carries out an atomic of any kind, and returns the word's earlier value.
    fn atomic(&mut self, header: &Header) -> Result<u64, Refusal>;
    /// Sends `response` with the `len` bytes at `offset` in what `request` asks for.
    fn read(
        &mut self,
        request: &Header,
        response: &Header,
        offset: u32,
        len: u32,
    ) -> Result<(), Refusal>;
    /// Sends a packet without payload.
    fn transmit(&mut self, header: &Header);
}

pub(super) struct Pending {
    /// For an atomic, `word` is its result.
    pub(super) request: Header,
    pub(super) is_duplicate: bool,
    /// How many of its responses have left.
    pub(super) sent: u64,
}

#[derive(Default)]
pub(super) struct Responses {
    /// In the order of their PSNs.
    pending: VecDeque<Pending>,
    pub(super) pace: Pace,
    pub(super) paused_until: Option<Duration>,
}

impl Responses {
    pub(super) fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// A requester that asks again goes back, and will also ask for all that follows.
    pub(super) fn push(&mut self, params: &TransportParams, request: Header, is_duplicate: bool) {
        self.pending.retain(|earlier| {
            (count(params, &earlier.request)..1 << 23)
                .contains(&request.psn.since(earlier.request.psn).into())
        });
        if self.pending.len() < MAX_FETCHES {
            self.pending.push_back(Pending { request, is_duplicate, sent: 0 });
        }
    }

    /// Sends what the pace allows. A READ that is refused is given up, and returned with the reason.
    pub(super) fn send(
        &mut self,
        (params, msn): (&TransportParams, u32),
        target: &mut impl Target,
    ) -> Result<(), (Pending, Refusal)> {
        self.paused_until = None;
        while let Some(mut pending) = self.pending.pop_front() {
            let (request, total) = (&pending.request, count(params, &pending.request));
            let is_paced = request.len > if request.is_extended() { READ_PART } else { SHORT_READ };
            let now = if is_paced { target.now() } else { Duration::ZERO };
            while pending.sent < total {
                if is_paced && let Some(until) = self.pace.pause(now) {
                    self.paused_until = Some(until);
                    self.pending.push_front(pending);
                    return Ok(());
                }
                match respond((params, msn), target, request, pending.sent) {
                    Ok(len) if is_paced => self.pace.note_sent(len, now),
                    Ok(_) => {}
                    Err(refusal) => return Err((pending, refusal)),
                }
                pending.sent += 1;
            }
        }
        Ok(())
    }
}

/// How many responses a request has.
pub(super) fn count(params: &TransportParams, request: &Header) -> u64 {
    if request.operation == Operation::Read { params.packets(request.len) } else { 1 }
}

pub(super) fn response(
    params: &TransportParams,
    operation: Operation,
    psn: Psn,
    msn: u32,
) -> Header {
    Header { syndrome: Syndrome::ACK, msn, ..params.header(operation, psn) }
}

/// Sends the `nth` response to `request`, and returns the length of its payload.
fn respond(
    (params, msn): (&TransportParams, u32),
    target: &mut impl Target,
    request: &Header,
    nth: u64,
) -> Result<u32, Refusal> {
    let header = |operation| response(params, operation, request.psn.plus(nth), msn);
    match request.operation {
        Operation::Read => {
            let count = count(params, request);
            let (is_first, is_last) = (nth == 0, nth + 1 == count);
            let detail = params.detail(request.is_extended(), nth, count);
            let offset = nth as u32 * params.mtu;
            let len = (request.len - offset).min(params.mtu);
            let response = Header { is_first, is_last, detail, ..header(Operation::ReadResponse) };
            return target.read(request, &response, offset, len).map(|()| len);
        }
        Operation::AtomicWrite => target.transmit(&header(Operation::ReadResponse)),
        _ => target.transmit(&Header { word: request.word, ..header(Operation::AtomicAck) }),
    }
    Ok(0)
}
