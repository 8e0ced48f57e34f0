//! Carrying out one of the peer's requests from the ring.

use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::rendezvous::Fetcher;
use super::{Link, RnrWait};
use crate::cq::{Cqe, Sink};
use crate::os::Span;
use crate::qp::{MALFORMED, QpCore, ResponderError};
use crate::shm::{AckWord, FRAGMENT, Header, Payload, Record, RxSegment, Slot};

/// How much one turn of a responder may do, in bytes, and what a slot counts as besides its data.
pub(in crate::transport) const BUDGET: u32 = 256 << 10;
pub(in crate::transport) const SLOT_COST: u32 = BUDGET / 64;

#[derive(Default)]
pub(super) struct Responder {
    pub(super) rnr: RnrWait,
    /// How many bytes of the present READ are answered.
    answered: u32,
    fetcher: Fetcher,
}

/// Both ends of a connection, as its responder uses them.
pub(super) struct Ends<'a> {
    pub(super) segment: &'a RxSegment,
    pub(super) ack: &'a mut AckWord,
    /// Absent if the sender is gone. Its last messages are still delivered.
    pub(super) link: Option<&'a mut Link>,
}

impl Responder {
    /// Carries out a slot. Returns its receive's
    /// completion, if there is one, and how many bytes it moved.
    #[inline(always)]
    pub(super) fn execute(
        &mut self,
        core: &mut QpCore,
        Ends { segment, ack, link }: Ends,
        slot: &Slot,
    ) -> Result<(Option<Cqe>, u32), ResponderError> {
        let (ring, header) = (&segment.requests, slot.header());
        if header.payload() == Payload::Eager {
            let bytes = slot.eager_bytes(header, ring).ok_or(MALFORMED)?;
            let len = bytes.len() as u32;
            if !core.matches_tags {
                return Ok((Some(core.receive_whole(header, bytes)?), len));
            }
            let record = Record { total: len, len, ..Record::default() };
            return Ok((core.receive_fragment(header.with(Payload::Bulk), &record, bytes)?, len));
        }
        let (opcode, record) = (header.opcode(), slot.record().ok_or(MALFORMED)?);
        let link = link.ok_or(ResponderError::Refuse(Cause::RemoteFailure));
        let cqe = match (opcode, header.payload()) {
            (IBV_WR_ATOMIC_WRITE, _) => {
                core.check_request(opcode, &record)?;
                core.apply_atomic(opcode, &record).map(|_| None)?
            }
            (IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD, _) => {
                core.check_request(opcode, &record)?;
                return Ok((None, self.answer(core, (link?, segment, ack), opcode, &record)?));
            }
            (_, Payload::Rendezvous) => {
                core.begin_fragment(header, &record)?;
                self.fetcher.fetch(core, (link?, ack), header, &record)?;
                core.end_fragment(header, &record)?
            }
            (_, Payload::None) => {
                return Ok((core.receive_fragment(header, &record, Span::of_bytes(&mut []))?, 0));
            }
            _ => core.receive_fragment(header, &record, record.bytes(ring).ok_or(MALFORMED)?)?,
        };
        Ok((cqe, record.len))
    }

    /// Answers a READ or an atomic, as far as the peer's response ring has room. Returns the length
    /// of the last response.
    fn answer(
        &mut self,
        core: &mut QpCore,
        (link, segment, ack): (&mut Link, &RxSegment, &mut AckWord),
        opcode: ibv_wr_opcode,
        request: &Record,
    ) -> Result<u32, ResponderError> {
        // The last tick frees the ring's pages.
        core.request_ticks();
        link.responses.acknowledge_low(AckWord::from_bits(segment.ack()).responses);
        loop {
            let offset = self.answered;
            let len = request.total.checked_sub(offset).ok_or(MALFORMED)?.min(FRAGMENT);
            // An atomic is carried out only once its response has room.
            let fill = |room: Span| match opcode {
                IBV_WR_RDMA_READ => core.read(request.range(), offset, room),
                _ => core.apply_atomic(opcode, request).map(|before| {
                    room.copy_from(Span::of_bytes(&mut before.to_ne_bytes()));
                }),
            };
            let response = (Header::new(opcode, false, 0), &Record { offset, len, ..*request }, 0);
            if !link.responses.push_bulk(&link.segment.responses, response, fill)? {
                return Err(ResponderError::Wait);
            }
            ack.bump();
            if offset + len == request.total {
                self.answered = 0;
                return Ok(len);
            }
            self.answered += len;
            link.segment.store_ack(*ack);
        }
    }

    /// Decides what becomes of a request that was not carried out. Gives nothing if it is dropped.
    #[cold]
    pub(super) fn judge(
        &mut self,
        core: &mut QpCore,
        Ends { segment, ack, link }: Ends,
        error: ResponderError,
        sink: &Sink,
    ) -> Option<ResponderError> {
        let is_reliable = core.config.qp_type.is_reliable();
        match error {
            ResponderError::NoReceive if is_reliable => {
                let sender = link.map(|link| &link.segment.producer);
                if !self.rnr.is_waiting() {
                    core.counters.rnrs += 1;
                    sender.inspect(|sender| _ = sender.rnrs.fetch_add(1, Relaxed));
                }
                sender.inspect(|sender| sender.is_waiting.store(1, Relaxed));
                let retries = segment.producer.rnr_retry.load(Relaxed);
                let waits = self.rnr.has_retries_left(retries, core.attr.min_rnr_timer);
                Some(if waits { error } else { ResponderError::Refuse(Cause::NoReceive) })
            }
            ResponderError::NoReceive if self.rnr.holds(core, ack.requests, sink) => Some(error),
            ResponderError::Wait | ResponderError::BadReceive(_) => Some(error),
            _ if is_reliable => Some(error),
            _ => {
                self.rnr.note_drop(core, ack.requests);
                None
            }
        }
    }
}
