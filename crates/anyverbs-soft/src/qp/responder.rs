//! Carrying out the peer's requests: the checks, the placing, and the receive completions.
//!
//! A request that finds no receive stays at the head of the ring, and this side counts the RNR
//! retries that the sender allows. So it is delivered the moment a receive is posted.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Instant;

use anyverbs_proto::transition::state_name;
use anyverbs_proto::{Cause, timer};
use anyverbs_sys::*;

use super::direct::{CHUNK, Miss, apply_atomic, remote_access};
use super::{Engine, RecvQueue};
use crate::device::Cqe;
use crate::error::{Error, Result};
use crate::memory::{Denial, Sge};
use crate::os::Span;
use crate::shm::{Carrier, FRAGMENT, Header, Receipt, Record, Slot};

/// How much one call may do, in bytes, and what a slot counts as besides its data.
const BUDGET: u32 = 256 << 10;
const SLOT_COST: u32 = BUDGET / 64;

#[derive(Default)]
pub(super) struct Responder {
    /// Our progress, as the peer is to learn it.
    pub(super) receipt: Receipt,
    /// The position of the next response in the inbox.
    pub(super) responses_taken: u32,
    /// How many bytes of the present READ are answered.
    answered: u32,
    /// Since when the present request has found no receive.
    pub(super) not_ready: Option<NotReady>,
    /// Whether any request has come.
    pub(super) established: bool,
}

pub(super) enum NotReady {
    Since(Instant),
    /// No clock is read: the sender retries for ever, or has been refused already.
    Indefinitely,
}

/// Why a request was not carried out.
enum Halt {
    /// It can be later.
    Wait,
    /// It is the sender's problem alone.
    Refuse(Cause),
    /// It breaks the connection, and raises an event.
    Violation(Cause),
    /// It breaks the connection through the oldest receive, which fails with this cause.
    BadReceive(Cause),
}

const MALFORMED: Halt = Halt::Violation(Cause::BadRequest);

#[inline(always)]
pub(super) fn receive_completion(wr_id: u64, header: Header, byte_len: u32, template: Cqe) -> Cqe {
    let opcode = ibv_wr_opcode(header.opcode.into());
    let wc_opcode =
        if opcode == IBV_WR_RDMA_WRITE_WITH_IMM { IBV_WC_RECV_RDMA_WITH_IMM } else { IBV_WC_RECV };
    Cqe {
        wr_id,
        byte_len,
        imm_data: header.imm_data,

        opcode: wc_opcode.0 as u8,
        wc_flags: if opcode == IBV_WR_SEND { 0 } else { IBV_WC_WITH_IMM as u8 },
        solicited: header.solicited,
        ..template
    }
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn post_recv(
        &mut self,
        fill: impl FnOnce(&mut RecvQueue) -> Result<()>,
    ) -> Result<()> {
        let state = self.state.attr.qp_state;
        if state == IBV_QPS_RESET {
            let state = state_name(state);
            return Err(Error::invalid(format_args!(
                "the queue pair is in {state}; move it to Init"
            )));
        }
        let posted = fill(&mut self.state.recv_queue);
        if state == IBV_QPS_ERR {
            self.flush_receives(None);
        } else if self.state.responder.not_ready.is_some() {
            self.progress(false);
        }
        posted
    }

    /// Carries out the requests in the inbox, as far as the budget goes. Returns whether it ran
    /// out.
    #[inline(always)]
    pub(super) fn respond(&mut self) -> bool {
        let inbox = &*self.qp.inbox;
        if !self.qp.has_mail() {
            return false;
        }
        let is_linked = self.is_linked_to_claimant()
            || (self.ensure_link().is_ok() && self.is_linked_to_claimant());
        let before = self.state.responder.receipt;
        let (mut spent, mut halt) = (0, None);
        while spent < BUDGET
            && let Some((slot, acknowledgement)) =
                inbox.requests.peek(self.state.responder.receipt.requests())
        {
            if is_linked {
                self.acknowledge(acknowledgement);
            }
            if self.state.attr.qp_state != IBV_QPS_RTS && !self.accept_outside_rts() {
                return false;
            }
            match self.execute(slot) {
                Ok(len) => spent = spent.saturating_add(len + SLOT_COST),
                Err(reason) => {
                    halt = Some(reason);
                    break;
                }
            }
            let responder = &mut self.state.responder;
            responder.receipt = responder.receipt.next();
            responder.not_ready = None;
        }
        self.qp.hints.cursor.store(self.state.responder.receipt.requests(), Relaxed);
        if let Some(link) = &mut self.state.link {
            link.leave_lane();
        }
        if let Some(Halt::Refuse(cause) | Halt::Violation(cause) | Halt::BadReceive(cause)) = halt {
            let refusal = match (&halt, cause) {
                (Some(Halt::BadReceive(_)), Cause::ReceiveTooSmall) => Cause::RemoteReceiveTooSmall,
                (Some(Halt::BadReceive(_)), _) => Cause::RemoteReceiveUnusable,
                _ => cause,
            };
            self.state.responder.receipt.refuse(refusal as u8);
        }
        if self.state.responder.receipt != before {
            self.moved = true;
            if let Some(link) = self.state.link.as_ref().filter(|_| is_linked) {
                link.announce_receipt(self.state.responder.receipt);
            }
        }
        if let Some(halt) = halt {
            self.stop(halt);
        }
        spent >= BUDGET
    }

    /// Whether our link leads to whoever wrote to the inbox. If that queue pair is gone, its last
    /// messages are still delivered.
    #[inline(always)]
    fn is_linked_to_claimant(&self) -> bool {
        let claimant = self.qp.inbox.claim.claimant.load(Acquire);
        self.state.link.as_ref().is_some_and(|link| link.id == claimant)
    }

    #[cold]
    fn accept_outside_rts(&mut self) -> bool {
        if self.state.attr.qp_state == IBV_QPS_RTR && !self.state.responder.established {
            self.state.responder.established = true;
            self.publish_terms();
            self.raise(IBV_EVENT_COMM_EST);
        }
        self.state.attr.qp_state != IBV_QPS_ERR
    }

    #[cold]
    fn stop(&mut self, halt: Halt) {
        match halt {
            Halt::Wait => {}
            Halt::Refuse(_) => {
                self.state.responder.not_ready = Some(NotReady::Indefinitely);
                self.qp.hints.halted.store(true, Relaxed);
            }
            Halt::Violation(cause) => {
                self.fail_as_responder(None);
                let is_access = cause.status() == IBV_WC_REM_ACCESS_ERR;
                self.raise(if is_access { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR });
            }
            Halt::BadReceive(cause) => self.fail_as_responder(Some(cause)),
        }
    }

    fn fail_as_responder(&mut self, receive: Option<Cause>) {
        // What the peer has acknowledged did succeed, and must not be flushed.
        self.read_receipt();
        self.enter_error(None, receive);
    }

    /// Carries out one slot, and returns how many bytes that moved.
    #[inline(always)]
    fn execute(&mut self, slot: &Slot) -> Result<u32, Halt> {
        let header = slot.header();
        if !header.is_short_send() {
            return self.execute_record(header, slot.record().ok_or(MALFORMED)?);
        }
        let len = header.short_len.into();
        let source = slot.payload().get(0, len as usize).ok_or(MALFORMED)?;
        self.match_receive(len)?;
        let placed = self.state.regions.scatter(self.state.recv_queue.oldest_list(), 0, source);
        placed.map_err(|denial| Halt::BadReceive(denial.local()))?;
        self.acknowledge_slot();
        self.complete_receive(header, len);
        Ok(0)
    }

    #[inline(never)]
    fn execute_record(&mut self, header: Header, record: Record) -> Result<u32, Halt> {
        let opcode = ibv_wr_opcode(header.opcode.into());
        self.check_qp_access(remote_access(opcode))?;
        match opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => self.match_receive(record.total)?,
            IBV_WR_RDMA_WRITE_WITH_IMM => self.match_receive(0)?,
            IBV_WR_RDMA_WRITE => {}
            IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                return self.answer(opcode, &record);
            }
            _ => return Err(MALFORMED),
        }
        let moved = self.place(header, &record)?;
        self.acknowledge_slot();
        if opcode != IBV_WR_RDMA_WRITE && record.offset + record.len == record.total {
            self.complete_receive(header, record.total);
        }
        Ok(moved.min(BUDGET))
    }

    /// Comes before the completion, on seeing which the program may exit. It also lets the sender
    /// refill the bulk area while we work on the next fragment.
    fn acknowledge_slot(&self) {
        if let Some(link) = self.state.link.as_ref().filter(|_| self.is_linked_to_claimant()) {
            link.inbox.publish_receipt(self.state.responder.receipt.next());
        }
    }

    fn check_qp_access(&self, access: ibv_access_flags) -> Result<(), Halt> {
        let attr = &self.state.attr;
        if access & !attr.qp_access_flags != 0 {
            Err(Halt::Violation(Cause::RemoteQpAccess))
        } else if access & !IBV_ACCESS_REMOTE_WRITE != 0 && attr.max_dest_rd_atomic == 0 {
            Err(Halt::Violation(Cause::NoResponderResources))
        } else {
            Ok(())
        }
    }

    /// Makes sure that the oldest receive exists and holds `len` bytes.
    #[inline(always)]
    fn match_receive(&mut self, len: u32) -> Result<(), Halt> {
        if self.state.recv_queue.len() == 0 {
            Err(self.not_ready())
        } else if len > self.state.recv_queue.wqe(0).len {
            Err(Halt::BadReceive(Cause::ReceiveTooSmall))
        } else {
            Ok(())
        }
    }

    #[cold]
    fn not_ready(&mut self) -> Halt {
        let retries = self.qp.inbox.claim.rnr_retry.load(Relaxed);
        let allowance = timer::rnr_delay(self.state.attr.min_rnr_timer).saturating_mul(retries);
        let begin = || match retries < timer::RNR_RETRY_FOREVER.into() {
            true => NotReady::Since(Instant::now()),
            false => NotReady::Indefinitely,
        };
        match self.state.responder.not_ready.get_or_insert_with(begin) {
            NotReady::Since(since) if since.elapsed() >= allowance => {
                Halt::Refuse(Cause::NoReceive)
            }
            _ => Halt::Wait,
        }
    }

    #[inline(always)]
    fn complete_receive(&mut self, header: Header, byte_len: u32) {
        let Some(wqe) = self.state.recv_queue.pop() else { return };
        let template = Cqe { src_qp: self.state.attr.dest_qp_num, ..Cqe::default() };
        let cqe = receive_completion(wqe.wr_id, header, byte_len, template);
        self.state.timer.heard = true;
        self.complete(&self.qp.recv_cq, cqe);
    }

    /// Puts a fragment of a SEND or a WRITE in its place, and returns how many bytes that moved.
    fn place(&mut self, header: Header, record: &Record) -> Result<u32, Halt> {
        let is_write = remote_access(ibv_wr_opcode(header.opcode.into())) != 0;
        if record.len == 0 || (is_write && header.carrier == Carrier::None) {
            return Ok(0);
        }
        let state = &mut *self.state;
        let range = [Sge { addr: record.remote_addr, len: record.total, key: record.rkey }];
        let (list, access, denied): (&[Sge], _, fn(Denial) -> Halt) = if is_write {
            let denied = |denial: Denial| Halt::Violation(denial.remote());
            state.regions.span(range[0], IBV_ACCESS_REMOTE_WRITE).map_err(denied)?;
            (&range, IBV_ACCESS_REMOTE_WRITE, denied)
        } else {
            let denied = |denial: Denial| Halt::BadReceive(denial.local());
            (state.recv_queue.oldest_list(), IBV_ACCESS_LOCAL_WRITE, denied)
        };

        let [source, key] = record.operands;
        let mut done = 0;
        while done < record.len {
            let limit = (record.len - done).min(CHUNK);
            let piece = Sge::piece(list, record.offset + done, limit).ok_or(MALFORMED)?;
            let target = state.regions.span(piece, access).map_err(denied)?;
            let source = source.wrapping_add(done.into());
            match (header.carrier, &mut state.link) {
                (Carrier::Bulk, _) => {
                    target.copy_from(
                        self.qp.inbox.requests.bulk(source as u32, piece.len).ok_or(MALFORMED)?,
                    );
                }
                (Carrier::Pull, Some(link)) => {
                    let source = Sge { addr: source, len: piece.len, key: key as u32 };
                    link.copy(source, 0, target).map_err(|miss| match miss {
                        Miss::Denied(denial) => Halt::Refuse(denial.local()),
                        _ => Halt::Refuse(Cause::RemoteFailure),
                    })?;
                }
                (Carrier::Pull, None) => return Err(Halt::Refuse(Cause::RemoteFailure)),
                _ => return Err(MALFORMED),
            }
            done += piece.len;
        }
        Ok(record.len)
    }

    /// Answers a READ or an atomic, as far as the peer's response ring has room.
    fn answer(&mut self, opcode: ibv_wr_opcode, request: &Record) -> Result<u32, Halt> {
        if !self.is_linked_to_claimant() {
            return Err(Halt::Refuse(Cause::RemoteFailure));
        }
        self.watch();
        let state = &mut *self.state;
        let link = state.link.as_mut().ok_or(Halt::Wait)?;
        let range = Sge { addr: request.remote_addr, len: request.total, key: request.rkey };
        let is_read = opcode == IBV_WR_RDMA_READ;
        if !is_read && (range.len != 8 || !range.addr.is_multiple_of(8)) {
            return Err(Halt::Violation(Cause::Misaligned));
        }
        // An empty READ needs no key.
        let region = match range.len {
            0 => Span::of_bytes(&mut []),
            _ => state
                .regions
                .span(range, remote_access(opcode))
                .map_err(|denial| Halt::Violation(denial.remote()))?,
        };
        let (responder, ring) = (&mut state.responder, &link.inbox.responses);
        link.responses.acknowledge_low(Receipt(self.qp.inbox.receipt()).responses());
        loop {
            let offset = responder.answered;
            let len = range.len.checked_sub(offset).ok_or(MALFORMED)?.min(FRAGMENT);
            let slot = link.responses.vacant(ring).ok_or(Halt::Wait)?;
            let at = link.responses.vacant_bulk(len).ok_or(Halt::Wait)?;
            let target = ring.bulk(at, len).ok_or(MALFORMED)?;
            if is_read {
                target.copy_from(region.get(offset as usize, len as usize).ok_or(MALFORMED)?);
            } else {
                let before = apply_atomic(region, opcode, request.operands);
                let before = before.ok_or(Halt::Violation(Cause::Misaligned))?;
                target.copy_from(Span::of_bytes(&mut before.to_ne_bytes()));
            }
            slot.set_record(&Record { offset, len, operands: [at.into(), 0], ..*request });
            link.responses.publish(ring, len, 0);
            responder.receipt.pulse();
            if offset + len == range.len {
                responder.answered = 0;
                return Ok(len);
            }
            responder.answered += len;
            link.inbox.publish_receipt(responder.receipt);
        }
    }
}
