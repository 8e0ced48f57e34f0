//! The send queue, as the protocol's requester sees it.

use std::time::{Duration, Instant};

use anyverbs_proto::Cause;
use anyverbs_proto::packet::{Extra, Header, Operation};
use anyverbs_proto::transport::{Request, Responder, SendQueue, TransportParams};
use anyverbs_sys::*;

use super::prefetch::Message;
use crate::cq::Sink;
use crate::os::Span;
use crate::qp::{QpCore, framing, now};
use crate::transport::Stopwatch;
use crate::types::AccessError;
use crate::udp::TxBatch;
use crate::wq::SendWqe;

pub(super) struct Outgoing<'a, 's> {
    pub(super) core: &'a mut QpCore,
    batch: &'a mut TxBatch<'s>,
    /// It may have an ACK pending, which must come before a reply.
    responder: (&'a mut Responder, &'a TransportParams),
    clock: &'a mut Stopwatch,
    now: Option<Duration>,
    pub(super) has_sent: bool,
}

impl<'a, 's> Outgoing<'a, 's> {
    pub(super) fn new(
        core: &'a mut QpCore,
        batch: &'a mut TxBatch<'s>,
        responder: (&'a mut Responder, &'a TransportParams),
        clock: &'a mut Stopwatch,
    ) -> Self {
        Self { core, batch, responder, clock, now: None, has_sent: false }
    }

    /// The memory of the request at `index`, if that is in one piece.
    fn message(&mut self, index: u32) -> Option<Message> {
        let (wqe, data) = self.core.sq.get(index);
        let [only] = *(!wqe.has(IBV_SEND_INLINE)).then(|| wqe.list(data))? else { return None };
        Some(Message { addr: only.addr, total: only.len })
    }
}

pub(in crate::transport) fn extra_of(wqe: &SendWqe) -> Extra {
    match wqe.opcode() {
        IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => {
            Extra::Immediate(u32::from_be(wqe.imm_data))
        }
        IBV_WR_SEND_WITH_INV => Extra::Invalidate(wqe.imm_data),
        _ => Extra::None,
    }
}

impl SendQueue for Outgoing<'_, '_> {
    fn now(&mut self) -> Duration {
        *self.now.get_or_insert_with(|| self.clock.lap(Instant::now()))
    }

    fn request(&mut self, index: u32) -> Option<Request> {
        let wqe = (index < self.core.sq.startable()).then(|| self.core.sq.wqe(index))?;
        let [first, second] = wqe.operands;
        let (operation, word) = match wqe.opcode() {
            _ if wqe.is_local() => return Some(Request::default()),
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => (Operation::Write, 0),
            IBV_WR_RDMA_READ => (Operation::Read, 0),
            IBV_WR_ATOMIC_CMP_AND_SWP => (Operation::CompareSwap, second),
            IBV_WR_ATOMIC_FETCH_AND_ADD => (Operation::FetchAdd, first),
            IBV_WR_ATOMIC_WRITE => (Operation::AtomicWrite, u64::from_be(first)),
            _ => (Operation::Send, 0),
        };
        Some(Request {
            operation: Some(operation),
            len: wqe.len,
            is_fenced: wqe.has(IBV_SEND_FENCE),
            solicited: wqe.has(IBV_SEND_SOLICITED),
            srq_num: wqe.destination,
            remote_addr: wqe.remote_addr,
            rkey: wqe.rkey,
            word,
            compare: if operation == Operation::CompareSwap { first } else { 0 },
            extra: extra_of(wqe),
        })
    }

    fn start(&mut self, index: u32) -> Result<bool, Cause> {
        let wqe = *self.core.sq.wqe(index);
        wqe.check_injected_error()?;
        if wqe.is_local() {
            return self.core.change_window(&wqe).map(|()| true);
        }
        self.core.check_limits(&wqe)?;
        // A bad local key is to leave the peer's memory alone.
        self.core.check_keys(index, if wqe.fetches() { IBV_ACCESS_LOCAL_WRITE } else { 0 })?;
        Ok(true)
    }

    fn note_retry(&mut self) {
        self.core.counters.retransmissions += 1;
    }

    fn take_tokens(&mut self, len: usize) -> bool {
        let QpCore { pacer, attr, config, .. } = self.core;
        let bytes =
            len as u64 + u64::from(framing(&config.nic.fabric, attr.ah_attr.grh.dgid.into(), true));
        // The pacer has another clock than the requester.
        pacer.as_mut().is_none_or(|pacer| pacer.take_tokens(bytes, now()))
    }

    fn transmit(
        &mut self,
        header: &Header,
        index: u32,
        offset: u32,
        len: u32,
    ) -> Result<(), Cause> {
        let (responder, params) = &mut self.responder;
        let carrier = responder.attach_ack(params, header, len);
        if let Some(ack) = responder.take_ack(params) {
            self.batch.push_whole(&ack.header, &ack.payload);
        }
        self.has_sent = true;
        if !header.is_last {
            self.message(index).inspect(|message| message.read_ahead(offset, len));
        }
        self.batch.push(carrier.as_ref().unwrap_or(header), len, |payload| match len {
            0 => Ok(()),
            _ => self.core.gather(index, offset, Span::of_bytes(payload)),
        })
    }

    fn flush(&mut self) {
        self.batch.flush();
    }

    fn place(&mut self, bytes: &mut [u8], offset: u32) -> Result<(), Cause> {
        self.core.note_progress();
        self.message(0).inspect(|message| message.write_ahead(offset, bytes.len() as u32));
        let ((wqe, data), source) = (self.core.sq.get(0), Span::of_bytes(bytes));
        self.core.mrs.scatter(wqe.list(data), offset, source).map_err(AccessError::local)
    }

    fn retire(&mut self) {
        self.core.complete_send(&mut Sink::none());
    }
}
