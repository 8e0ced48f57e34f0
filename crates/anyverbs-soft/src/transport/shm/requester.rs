//! Starting the queued requests of a connection, and retiring them as the peer acknowledges them.
//!
//! A one-sided request is carried out from this side if it can be. Everything else, and whatever
//! the key does not allow, goes through the peer's ring to its responder.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::direct::DirectError;
use super::long_sends::{LONG_SEND, LongSends};
use super::{Consumed, Link, Rx, kernel_batch};
use crate::cq::Sink;
use crate::limits::CHUNK;
use crate::os::Span;
use crate::qp::{Failure, QpCore};
use crate::shm::{FRAGMENT, MAX_EAGER, Payload, Record, RxSegment};
use crate::transport::Wait;
use crate::types::{AccessError, Sge, remote_access};
use crate::wq::SendWqe;

/// Up to this length a WRITE with immediate travels with its notification.
const SMALL_WRITE: u32 = 4096;
/// The most that the receiver fetches by rendezvous before it shows progress.
const RENDEZVOUS_FRAGMENT: u32 = 1 << 20;

#[derive(Default)]
pub(super) struct Requester {
    /// How many bytes of the next unsent request are in the peer's ring.
    pub(super) offset: u32,
    /// How many bytes of the oldest request have been copied from this side.
    copied: u32,
    /// How many more may be in this turn. The rest waits, so that no verb blocks for long.
    budget: u32,
    /// How many of the sent requests are READs and atomics.
    pub(super) fetches: u32,
    /// How many bytes of the oldest one's response have come.
    fetched: u32,
    /// What the sent requests wait for.
    pub(super) wait: Wait,
    long_sends: LongSends,
}

/// What became of a request that did not fail.
enum Step {
    /// It was carried out from this side, or needs no ACK.
    Done,
    /// It is wholly in the peer's ring.
    Sent,
    Wait,
}

/// Starting.
impl Requester {
    /// Starts the next requests that have one destination. Returns false if one has to wait.
    /// `allowed` are the access flags of a responder that does not check them itself.
    pub(super) fn start_run(
        &mut self,
        core: &mut QpCore,
        (link, rx): (&mut Link, &Rx),
        allowed: ibv_access_flags,
    ) -> Result<bool, Cause> {
        let destination = core.sq.next_unsent().map_or(0, |wqe| wqe.destination);
        let is_of_run = |wqe: &SendWqe| {
            !wqe.is_local() && wqe.injected_error == 0 && wqe.destination == destination
        };
        let (before, mut is_unpolled) = (link.requests.produced(), false);
        self.budget = if core.config.qp_type.is_reliable() { CHUNK } else { u32::MAX };
        let goes_on = loop {
            if !core.sq.next_unsent().is_some_and(is_of_run) || !core.admit_by_rate() {
                break Ok(true);
            }
            if (self.offset, self.copied) == (0, 0) && kernel_batch::copy(core, link) {
                continue;
            }
            match self.start_next(core, (link, rx), allowed, &mut is_unpolled) {
                Ok(Step::Done) => core.complete_send(&mut Sink::none()),
                Ok(Step::Sent) => {}
                Ok(Step::Wait) => break Ok(false),
                Err(cause) => break Err(cause),
            }
        };
        link.segment.psn.store(core.attr.sq_psn, Relaxed);
        if link.requests.produced() != before {
            link.notify_requests(is_unpolled);
            core.note_progress();
        }
        goes_on
    }

    /// Advances the next unsent request. Sets `is_unpolled` if the peer is given work that consumes
    /// no receive.
    fn start_next(
        &mut self,
        core: &mut QpCore,
        (link, rx): (&mut Link, &Rx),
        allowed: ibv_access_flags,
        is_unpolled: &mut bool,
    ) -> Result<Step, Cause> {
        let (index, is_reliable) = (core.sq.sent(), core.config.qp_type.is_reliable());
        let wqe = *core.sq.wqe(index);
        let (opcode, access) = (wqe.opcode(), remote_access(wqe.opcode()));
        let notifies = opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        if self.offset == 0 {
            if wqe.has(IBV_SEND_FENCE) && self.fetches > 0 {
                return Ok(Step::Wait);
            }
            core.check_limits(&wqe)?;
            if wqe.len > link.longest {
                return if is_reliable { Err(Cause::MtuMismatch) } else { Ok(Step::Done) };
            } else if access & !allowed != 0 {
                return Err(Cause::RemoteQpAccess);
            }
        }

        // Unless it goes on below, a copy that has begun starts over.
        let (copied, mut has_landed) = (std::mem::take(&mut self.copied), false);
        let is_direct = self.offset == 0 && !core.config.is_served() && link.allows(access);
        if is_direct && !(notifies && wqe.len <= SMALL_WRITE) {
            if index == 0 && (is_reliable || link.requests.is_empty()) {
                match self.carry_out(core, link, copied) {
                    Ok(true) => has_landed = true,
                    Ok(false) => {
                        self.wait = Wait::Poll;
                        core.note_progress();
                        return Ok(Step::Wait);
                    }
                    Err(DirectError::Served | DirectError::Denied(_)) => {}
                    Err(DirectError::Down) => return Ok(Step::Wait),
                    Err(DirectError::Failed(Cause::RemoteUnmapped)) if !is_reliable => {
                        return Ok(Step::Done);
                    }
                    Err(DirectError::Failed(cause)) => return Err(cause),
                }
            } else if is_reliable && link.can_reach(wqe.rkey, opcode) {
                // It must not overtake what the peer has yet to accept.
                return Ok(Step::Wait);
            }
        }
        if has_landed && !notifies {
            core.advance_psn(wqe.len);
            return Ok(Step::Done);
        }

        if wqe.fetches() && self.fetches >= core.attr.max_rd_atomic.into() {
            return Ok(Step::Wait);
        }
        *is_unpolled |= access != 0 && !notifies;
        let (ring, ack) = (&link.segment.requests, rx.consumed.ack.requests);
        let is_sent = if has_landed || wqe.fetches() || opcode == IBV_WR_ATOMIC_WRITE {
            let record = Record { len: wqe.len, operands: wqe.operands, ..record_of(&wqe) };
            link.requests.push_record(ring, wqe.header().with(Payload::None), &record, ack)
        } else if matches!(opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) && wqe.len <= MAX_EAGER {
            let fill = |room: Span| core.gather(index, 0, room);
            link.requests.push_eager(ring, (wqe.header(), wqe.len, ack), fill)?
        } else {
            self.send_fragments(core, (link, rx), &wqe)?
        };
        if !is_sent {
            return Ok(Step::Wait);
        }
        self.offset = 0;
        core.advance_psn(wqe.len);
        if !is_reliable {
            return Ok(Step::Done);
        }
        self.fetches += u32::from(wqe.fetches());
        core.sq.mark_sent(link.requests.produced());
        Ok(Step::Sent)
    }

    /// Does the oldest request, a WRITE, a READ or an atomic, from this side, after its first
    /// `copied` bytes. Returns false if the budget ran out first.
    fn carry_out(
        &mut self,
        core: &mut QpCore,
        link: &mut Link,
        mut copied: u32,
    ) -> Result<bool, DirectError> {
        let ((wqe, data), mrs) = (core.sq.get(0), &mut core.mrs);
        let (opcode, access) = (wqe.opcode(), remote_access(wqe.opcode()));
        let range = Sge { addr: wqe.remote_addr, len: wqe.len, key: wqe.rkey };
        let local = |error: AccessError| DirectError::Failed(error.local());
        if wqe.has(IBV_SEND_INLINE) && wqe.len > 0 {
            let bytes = SendWqe::inline_bytes(data, 0).get(0, wqe.len as usize);
            return link
                .copy(range, access, bytes.ok_or(local(AccessError::Bounds))?)
                .map(|()| true);
        }
        let list = wqe.list(data);
        if opcode == IBV_WR_ATOMIC_WRITE {
            return link.atomic(range, opcode, wqe.operands).map(|_| true);
        }
        let local_access = if wqe.fetches() { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        // A bad local key is to leave the peer's memory alone, in whichever entry it is.
        if list.len() > 1 || access == IBV_ACCESS_REMOTE_ATOMIC {
            mrs.check(list, local_access).map_err(local)?;
        }
        if access == IBV_ACCESS_REMOTE_ATOMIC {
            let result = &mut link.atomic(range, opcode, wqe.operands)?.to_ne_bytes();
            return mrs.scatter(list, 0, Span::of_bytes(result)).map(|()| true).map_err(local);
        }
        while let Some(piece) = Sge::piece(list, copied, CHUNK) {
            if self.budget == 0 {
                self.copied = copied;
                return Ok(false);
            }
            let addr = wqe.remote_addr.wrapping_add(copied.into());
            let range = Sge { addr, len: wqe.len - copied, ..range };
            match mrs.span(piece, local_access) {
                Err(AccessError::Indirect) => {
                    let copy = |span: Span, at: u32| {
                        let addr = range.addr.wrapping_add(at.into());
                        link.copy(Sge { addr, len: range.len - at, ..range }, access, span)
                    };
                    let part = (copied, piece.len);
                    mrs.stage(list, local_access, part, copy).map_err(local)??;
                }
                span => link.copy(range, access, span.map_err(local)?)?,
            }
            copied += piece.len;
            self.budget = self.budget.saturating_sub(piece.len);
        }
        Ok(true)
    }

    /// Sends the rest of a message, as far as the ring has room. Returns whether that was all.
    fn send_fragments(
        &mut self,
        core: &mut QpCore,
        (link, rx): (&mut Link, &Rx),
        wqe: &SendWqe,
    ) -> Result<bool, Cause> {
        let (index, ack) = (core.sq.sent(), rx.consumed.ack.requests);
        let may_lend = core.config.qp_type.is_reliable()
            && !core.config.is_served()
            && link.segment.attrs.allows_rendezvous.load(Relaxed) != 0;
        loop {
            let (ring, offset) = (&link.segment.requests, self.offset);
            let lent = if may_lend {
                self.piece_to_lend(core, rx).map_err(AccessError::local)?
            } else {
                None
            };
            let len = lent.map_or((wqe.len - offset).min(FRAGMENT), |piece| piece.len);
            let record = Record { offset, len, ..record_of(wqe) };
            let is_sent = match lent {
                Some(Sge { addr, key, .. }) => {
                    let record = Record { operands: [addr, key.into()], ..record };
                    link.requests.push_record(
                        ring,
                        wqe.header().with(Payload::Rendezvous),
                        &record,
                        ack,
                    )
                }
                None => {
                    let fill = |room: Span| core.gather(index, offset, room);
                    link.requests.push_bulk(ring, (wqe.header(), &record, ack), fill)?
                }
            };
            self.offset += if is_sent { len } else { 0 };
            if !is_sent || self.offset == wqe.len {
                return Ok(is_sent);
            }
        }
    }

    /// The next piece of the message, if the receiver is to fetch it by rendezvous.
    fn piece_to_lend(&mut self, core: &mut QpCore, rx: &Rx) -> Result<Option<Sge>, AccessError> {
        let index = core.sq.sent();
        let (wqe, data) = core.sq.get(index);
        let piece = Sge::piece(wqe.list(data), self.offset, RENDEZVOUS_FRAGMENT);
        let Some(piece) = piece.filter(|piece| piece.len > MAX_EAGER) else { return Ok(None) };
        core.mrs.check(&[piece], 0)?;
        let reads_private = rx.segment().producer.reads_private.load(Relaxed) != 0;
        let kernel_copy_pays = || {
            piece.len >= LONG_SEND && remote_access(wqe.opcode()) == 0 && self.long_sends.begin(wqe)
        };
        Ok(core
            .mrs
            .region(piece.key)?
            .allows_rendezvous(reads_private, kernel_copy_pays)
            .then_some(piece))
    }
}

/// Retiring.
impl Requester {
    /// Completes the requests that are acknowledged.
    #[inline(always)]
    pub(super) fn retire(
        &mut self,
        core: &mut QpCore,
        (link, segment, consumed): (&Link, &RxSegment, &mut Consumed),
        sink: &mut Sink,
    ) -> Result<(), Failure> {
        self.wait = Wait::Ack;
        while !core.complete_plain_sends(link.requests.consumed(), sink) {
            let wqe = &*core.sq.wqe(0);
            if wqe.fetches() {
                if !self.take_response(core, (link, segment, consumed)).map_err(Failure::Send)? {
                    break;
                }
            } else if !link.requests.is_consumed(wqe.end) {
                break;
            } else if wqe.has(SendWqe::TIMED) {
                self.long_sends.end(wqe);
            }
            core.complete_send(sink);
        }
        Ok(())
    }

    /// Places what has come of the oldest request's response. Returns whether that was all.
    #[inline(never)]
    fn take_response(
        &mut self,
        core: &mut QpCore,
        (link, segment, consumed): (&Link, &RxSegment, &mut Consumed),
    ) -> Result<bool, Cause> {
        let (ring, (wqe, data)) = (&segment.responses, core.sq.get(0));
        let (start, len, mut is_whole) = (consumed.responses, wqe.len, false);
        while !is_whole && let Some((slot, _)) = ring.peek(consumed.responses) {
            let is_next = |it: &Record| {
                (it.total, it.offset) == (len, self.fetched) && (it.len > 0 || len == 0)
            };
            let record = slot.record().filter(is_next).ok_or(Cause::BadResponse)?;
            let source = record.bytes(ring).ok_or(Cause::BadResponse)?;
            core.mrs.scatter(wqe.list(data), record.offset, source).map_err(AccessError::local)?;
            is_whole = record.offset + record.len == len;
            self.fetched = if is_whole { 0 } else { record.offset + record.len };
            consumed.responses = consumed.responses.wrapping_add(1);
            consumed.ack.responses = consumed.responses as u16;
            link.segment.store_ack(consumed.ack);
        }
        if start != consumed.responses {
            core.note_progress();
            // The responder may have stopped for lack of room.
            if !is_whole || self.fetches > 1 {
                link.wake();
            }
        }
        self.fetches -= u32::from(is_whole);
        Ok(is_whole)
    }
}

/// A record of none of the request's bytes.
fn record_of(&SendWqe { remote_addr, rkey, len: total, .. }: &SendWqe) -> Record {
    Record { remote_addr, rkey, total, ..Record::default() }
}
