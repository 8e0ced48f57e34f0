//! Receives: posting them, matching a message with one, and completing it.
//!
//! A reliable request that finds no receive stays at the head of the ring, and this side counts the
//! RNR retries that the sender allows. So it is delivered the moment a receive is posted.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyverbs_proto::transition::state_name;
use anyverbs_proto::{Cause, timer};
use anyverbs_sys::*;

use super::responder::{Halt, NotReady};
use super::stopwatch::Stopwatch;
use super::{Engine, Kind, Qp, RecvQueue};
use crate::device::Cqe;
use crate::error::{Error, Result};
use crate::shm::{Header, Label};

#[inline(always)]
pub(super) fn receive_completion(wr_id: u64, header: Header, byte_len: u32, template: Cqe) -> Cqe {
    let (opcode, wc_flags) = match ibv_wr_opcode(header.opcode.into()) {
        IBV_WR_SEND => (IBV_WC_RECV, 0),
        IBV_WR_SEND_WITH_IMM => (IBV_WC_RECV, IBV_WC_WITH_IMM),
        IBV_WR_SEND_WITH_INV => (IBV_WC_RECV, IBV_WC_WITH_INV),
        _ => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM),
    };
    Cqe {
        wr_id,
        byte_len,
        imm_data: header.imm_data,
        opcode: opcode.0 as u8,
        wc_flags: template.wc_flags | wc_flags as u8,
        solicited: header.solicited,
        ..template
    }
}

impl Qp {
    /// The shared receive queue that it found empty has receives again.
    pub(super) fn resume(&self) {
        self.drive(|engine| {
            engine.state.awaits_srq = false;
            if engine.progress(false) {
                self.node.wake(self.qp_num);
            }
        });
    }
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn post_recv(
        &mut self,
        fill: impl FnOnce(&mut RecvQueue) -> Result<()>,
    ) -> Result<()> {
        if self.qp.kind != Kind::Rc || self.qp.uses_srq || self.state.attr.qp_state == IBV_QPS_RESET
        {
            self.prepare_receives()?;
            if let Some(own) = self.qp.own_srq() {
                let posted = own.add(fill);
                self.follow_receives();
                return posted;
            }
        }
        let posted = fill(&mut self.state.recv_queue);
        self.follow_receives();
        posted
    }

    #[inline(never)]
    fn prepare_receives(&mut self) -> Result<()> {
        let (qp, state) = (self.qp, self.state.attr.qp_state);
        if qp.uses_srq {
            return Err(Error::invalid("the queue pair uses a shared receive queue; post there"));
        }
        if matches!(qp.kind, Kind::XrcSend | Kind::XrcRecv) {
            return Err(Error::invalid(format_args!(
                "{} queue pair has no receive queue",
                qp.kind.name()
            )));
        }
        if state == IBV_QPS_RESET {
            let state = state_name(state);
            return Err(Error::invalid(format_args!(
                "the queue pair is in {state}; move it to Init"
            )));
        }
        // A message that came while there was no receive must not get this one.
        if qp.own_srq().map_or(self.state.recv_queue.len() == 0, |own| own.is_empty()) {
            self.settle();
        }
        self.heed_annexes();
        Ok(())
    }

    #[inline(always)]
    fn follow_receives(&mut self) {
        if self.state.attr.qp_state == IBV_QPS_ERR {
            self.flush_receives(None);
        } else if self.state.responder.not_ready.is_some() {
            self.progress(false);
        }
    }

    /// Makes sure that the oldest receive exists and holds `len` bytes.
    #[inline(always)]
    pub(super) fn match_receive(&mut self, len: u32) -> Result<(), Halt> {
        if self.state.recv_queue.len() == 0 && !self.take_shared_receive() {
            Err(self.not_ready())
        } else if len > self.state.recv_queue.wqe(0).len {
            Err(Halt::BadReceive(Cause::ReceiveTooSmall))
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    pub(super) fn take_shared_receive(&mut self) -> bool {
        let Some(srq) = &self.qp.srq else { return false };
        // A UD queue pair itself takes receives only for packets, which do not wait.
        let waiter = (!self.state.awaits_srq && self.qp.kind != Kind::Ud).then_some(self.qp.qp_num);
        let is_taken = srq.take(&mut self.state.recv_queue, waiter);
        self.state.awaits_srq |= !is_taken;
        is_taken
    }

    #[cold]
    pub(super) fn not_ready(&mut self) -> Halt {
        if self.qp.kind.is_reliable() && self.state.responder.not_ready.is_none() {
            self.state.counters.rnrs += 1;
            self.state.link.iter().for_each(|link| _ = link.inbox.claim.rnrs.fetch_add(1, Relaxed));
        }
        let waits =
            if self.qp.kind.is_reliable() { self.has_retries_left() } else { self.holds_message() };
        if waits { Halt::Wait } else { Halt::Refuse(Cause::NoReceive) }
    }

    /// Notes that the sender has woken us, as it does at each of its ticks. Only that ends a lap of
    /// the RNR retries' time, so the time stands still while either process is paused.
    pub(super) fn note_retry(&mut self) {
        if let Some(NotReady::Timed(time)) = &mut self.state.responder.not_ready {
            time.lap(Instant::now());
        }
    }

    fn has_retries_left(&mut self) -> bool {
        let retries = self.qp.inbox.claim.rnr_retry.load(Relaxed);
        let allowance = timer::rnr_delay(self.state.attr.min_rnr_timer).saturating_mul(retries);
        let begin = || match retries < timer::RNR_RETRY_FOREVER.into() {
            true => NotReady::Timed(Stopwatch::start(Instant::now())),
            false => NotReady::Indefinitely,
        };
        match self.state.responder.not_ready.get_or_insert_with(begin) {
            NotReady::Timed(time) => time.read(Instant::now()) < allowance,
            NotReady::Indefinitely => true,
        }
    }

    /// Completes the oldest receive. `origin` is a datagram's or a frame's, as its record gives it.
    #[inline(always)]
    pub(super) fn complete_receive(&mut self, header: Header, byte_len: u32, origin: u64) {
        let Some(wqe) = self.state.recv_queue.pop() else { return };
        let template = match self.qp.kind.is_datagram() {
            true if self.qp.front().kind == Kind::Raw => Cqe { tags: origin, ..Cqe::default() },
            true => Label::from_bits(origin).origin(),
            false => Cqe { src_qp: self.state.attr.dest_qp_num, ..Cqe::default() },
        };
        self.state.timer.heard = true;
        self.state.count_received(byte_len);
        self.state.responder.unbroken = self.state.responder.unbroken.saturating_add(1);
        self.complete(&self.qp.recv_cq, receive_completion(wqe.wr_id, header, byte_len, template));
    }
}
