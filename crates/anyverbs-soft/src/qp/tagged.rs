//! Receiving on a tag-matching shared receive queue.
//!
//! A message's first fragment holds its headers, and decides which receive it takes. For a
//! rendezvous, the device puts a READ and the closing SEND in the queue pair's own send queue.

use std::sync::Arc;

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use zerocopy::byteorder::network_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{MALFORMED, QpCore, ResponderError, receive_completion};
use crate::cq::{Cqe, Sink};
use crate::limits::{MAX_RENDEZVOUS_HEADER, MAX_TAG_SGE};
use crate::os::Span;
use crate::shm::{Header, Payload, Record};
use crate::types::Sge;
use crate::wq::{SendWqe, Taken};

/// `ibv_tmh`, and the `ibv_rvh` that follows it in a rendezvous request.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Head {
    opcode: u8,
    reserved: [u8; 3],
    app_ctx: U32,
    tag: U64,
    va: U64,
    rkey: U32,
    len: U32,
}

const TMH: u32 = size_of::<ibv_tmh>() as u32;

/// What becomes of the message that is arriving.
#[derive(Clone, Copy)]
pub(super) struct TaggedMessage {
    /// Which of its bytes go to the receive.
    kept: (u32, u32),
    completion: Cqe,
}

impl TaggedMessage {
    fn has_matched(&self) -> bool {
        u32::from(self.completion.wc_flags) & IBV_WC_TM_MATCH != 0
    }
}

fn completion(opcode: ibv_wc_opcode, wc_flags: ibv_wc_flags) -> Cqe {
    Cqe { opcode: opcode.0 as u8, wc_flags: wc_flags as u8, ..Cqe::default() }
}

/// What a message's first fragment leads to.
enum Beginning {
    Placed(TaggedMessage),
    /// It is a rendezvous request, whose data the device now reads. This is its first completion.
    Rendezvous(Cqe),
}

impl QpCore {
    /// Carries out a fragment of a SEND.
    #[cold]
    pub(super) fn receive_tagged(
        &mut self,
        header: Header,
        record: &Record,
        bytes: Span,
    ) -> Result<Option<Cqe>, ResponderError> {
        let is_send =
            matches!(header.opcode(), IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV);
        if !is_send
            || header.payload() != Payload::Bulk
            || (record.offset == 0 && self.rq.len() > 0)
        {
            return Err(MALFORMED);
        }
        if record.offset == 0 {
            let mut head = Head::new_zeroed();
            Span::of_bytes(head.as_mut_bytes()).copy_from(bytes);
            match self.begin_tagged(&head, record)? {
                Beginning::Placed(message) => self.tagged = Some(message),
                Beginning::Rendezvous(cqe) => return Ok(Some(self.end_tagged(header, cqe))),
            }
        }
        let TaggedMessage { kept: (start, end), completion } = self.tagged.ok_or(MALFORMED)?;
        let kept = |position: u32| position.clamp(start, end) - start;
        let (offset, next) = (kept(record.offset), kept(record.offset + record.len));
        let part = Record { offset, len: next - offset, total: kept(record.total), ..*record };
        self.match_receive(part.total)?;
        let skipped = start.saturating_sub(record.offset).min(record.len) as usize;
        self.place_bytes(header, &part, bytes.get(skipped, part.len as usize).ok_or(MALFORMED)?)?;
        let is_last = self.note_placed(header, record)?;
        Ok(is_last.then(|| self.end_tagged(header, Cqe { byte_len: next, ..completion })))
    }

    /// Takes a receive for a message.
    fn begin_tagged(&mut self, head: &Head, record: &Record) -> Result<Beginning, ResponderError> {
        let srq = self.config.srq.as_ref().map(Arc::clone).ok_or(MALFORMED)?;
        let tags = srq.tags.as_ref().ok_or(MALFORMED)?;
        let opcode = ibv_tmh_op(head.opcode.into());
        let is_tagged = record.len >= TMH && matches!(opcode, IBV_TMH_EAGER | IBV_TMH_RNDV);
        let whole =
            |opcode| TaggedMessage { kept: (0, u32::MAX), completion: completion(opcode, 0) };
        let tag = match tags.take(is_tagged.then_some(head.tag.get()), || self.take_from_srq()) {
            Taken::Nothing => return Err(ResponderError::NoReceive),
            Taken::Ordinary if is_tagged => return Ok(Beginning::Placed(whole(IBV_WC_TM_RECV))),
            Taken::Ordinary => return Ok(Beginning::Placed(whole(IBV_WC_TM_NO_TAG))),
            Taken::Tag(tag) => tag,
        };
        self.rq.post(tag.wr_id, tag.list()).map_err(|_| MALFORMED)?;
        let matched = |flags| Cqe {
            tags: head.tag.get(),
            src_qp: head.app_ctx.get(),
            ..completion(IBV_WC_TM_RECV, IBV_WC_TM_MATCH | flags)
        };
        let (completion, room) = (matched(IBV_WC_TM_DATA_VALID), self.rq.wqe(0).len);
        if opcode == IBV_TMH_EAGER {
            return Ok(Beginning::Placed(TaggedMessage { kept: (TMH, u32::MAX), completion }));
        }
        let is_whole = record.len == record.total
            && (size_of::<Head>() as u32..=MAX_RENDEZVOUS_HEADER).contains(&record.len);
        if !(is_whole && head.len.get() <= room && self.fetch(head)) {
            let completion = Cqe { failure: Some(Cause::RendezvousLeft), ..completion };
            return Ok(Beginning::Placed(TaggedMessage { kept: (0, room), completion }));
        }
        Ok(Beginning::Rendezvous(Cqe { byte_len: head.len.get(), ..matched(0) }))
    }

    /// Takes the oldest receive out of its queue, and adds what is known of it to `template`.
    fn end_tagged(&mut self, header: Header, template: Cqe) -> Cqe {
        self.tagged = None;
        let wr_id = self.consume_receive(template.byte_len);
        let Cqe { imm_data, wc_flags, solicited, .. } = receive_completion(wr_id, header, 0, 0);
        Cqe { wr_id, imm_data, solicited, wc_flags: template.wc_flags | wc_flags, ..template }
    }

    /// Queues the two requests that fill the oldest receive, unless the queue pair cannot.
    fn fetch(&mut self, head: &Head) -> bool {
        let can_read = matches!(self.attr.qp_state, IBV_QPS_RTS | IBV_QPS_SQD)
            && self.attr.max_rd_atomic > 0
            && self.config.srq.as_ref().is_some_and(|srq| srq.pd == self.config.pd);
        if !can_read || !self.sq.has_internal_room(2) {
            return false;
        }
        let (mut list, mut left) = ([Sge::new_zeroed(); MAX_TAG_SGE], head.len.get());
        let room = self.rq.oldest_list();
        for (entry, sge) in list.iter_mut().zip(room) {
            *entry = Sge { len: sge.len.min(left), ..*sge };
            left -= entry.len;
        }
        let read = SendWqe {
            remote_addr: head.va.get(),
            rkey: head.rkey.get(),
            len: head.len.get(),
            num_sge: room.len() as u8,
            ..SendWqe::new(self.rq.wqe(0).wr_id, IBV_WR_RDMA_READ, 0)
        };
        self.sq.push_internal(read, list.as_mut_bytes());
        let mut fin = SendWqe { len: TMH, ..SendWqe::new(0, IBV_WR_SEND, IBV_SEND_FENCE) };
        fin.flags |= IBV_SEND_INLINE as u8;
        self.sq.push_internal(fin, Head { opcode: IBV_TMH_FIN.0 as u8, ..*head }.as_bytes());
        if self.attr.qp_state == IBV_QPS_SQD {
            self.sq.suspend(2);
        }
        true
    }

    /// Ends one of those requests, which has left the queue.
    #[cold]
    pub(super) fn end_internal(&mut self, wqe: &SendWqe, failure: Option<Cause>) {
        self.sq.forget_internal();
        if wqe.fetches() {
            let flags = if failure.is_none() { IBV_WC_TM_DATA_VALID } else { 0 };
            let cqe =
                Cqe { wr_id: wqe.wr_id, byte_len: wqe.len, ..completion(IBV_WC_TM_RECV, flags) };
            self.complete_receive(Cqe { failure, ..cqe }, &mut Sink::none());
        }
    }

    /// A message will never end. Returns whether it holds a tagged buffer.
    pub(super) fn abandon_message(&mut self) -> bool {
        self.placed = 0;
        let (Some(message), Some(tags)) = (self.tagged.take(), self.config.tags()) else {
            return false;
        };
        if !message.has_matched() && message.completion.opcode == IBV_WC_TM_RECV.0 as u8 {
            tags.forget_unexpected();
        }
        message.has_matched()
    }

    /// Flushes the tagged buffers that it has taken, since Reset would otherwise lose them.
    pub(super) fn return_tagged_buffers(&mut self) {
        if self.abandon_message() {
            self.flush_receives(None);
        }
        while let Some(wqe) = self.sq.pop() {
            if wqe.has(SendWqe::INTERNAL) {
                self.end_internal(&wqe, Some(Cause::Flushed));
            }
        }
    }
}
