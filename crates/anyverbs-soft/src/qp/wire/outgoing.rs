//! The send queue, as the protocol's requester sees it.

use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_proto::packet::{Extra, Header, Operation};
use anyverbs_proto::transport::{Request, SendQueue};
use anyverbs_sys::*;

use crate::memory::Denial;
use crate::net::Outbox;
use crate::os::Span;
use crate::qp::request::gather;
use crate::qp::requester::check;
use crate::qp::{Engine, SendWqe, State, now};

pub(super) struct Outgoing<'a, 'e, 'p> {
    pub(super) engine: &'a mut Engine<'e>,
    outbox: &'a mut Outbox<'p>,
    /// The payload of the response in hand.
    payload: Option<Span<'a>>,
    pub(super) has_sent: bool,
}

impl<'a, 'e, 'p> Outgoing<'a, 'e, 'p> {
    pub(super) fn new(
        engine: &'a mut Engine<'e>,
        outbox: &'a mut Outbox<'p>,
        payload: Option<Span<'a>>,
    ) -> Self {
        Self { engine, outbox, payload, has_sent: false }
    }
}

impl SendWqe {
    pub(super) fn extra(&self) -> Extra {
        match self.opcode() {
            IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => {
                Extra::Immediate(u32::from_be(self.imm_data))
            }
            IBV_WR_SEND_WITH_INV => Extra::Invalidate(self.imm_data),
            _ => Extra::None,
        }
    }
}

impl SendQueue for Outgoing<'_, '_, '_> {
    fn request(&mut self, index: u32) -> Option<Request> {
        let queue = &mut self.engine.state.send_queue;
        let wqe = (index < queue.len()).then(|| queue.wqe(index))?;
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
            extra: wqe.extra(),
        })
    }

    fn start(&mut self, index: u32) -> Result<bool, Cause> {
        let State { send_queue, regions, attr, .. } = self.engine.state;
        let (&mut wqe, data) = send_queue.get(index);
        if attr.qp_state != IBV_QPS_RTS {
            return Ok(false);
        }
        wqe.check_doom()?;
        if wqe.is_local() {
            return self.engine.carry_out_locally(&wqe).map(|()| true);
        }
        check(&wqe, attr)?;
        // A bad local key is to leave the peer's memory alone.
        let access = if wqe.fetches() { IBV_ACCESS_LOCAL_WRITE } else { 0 };
        regions.check(wqe.list(data), access).map_err(Denial::local)?;
        Ok(true)
    }

    fn note_retry(&mut self) {
        self.engine.state.counters.retransmissions += 1;
    }

    fn pay(&mut self, len: usize, _: Duration) -> bool {
        let State { pacer, attr, .. } = self.engine.state;
        let bytes =
            len as u64 + u64::from(self.engine.qp.framing(attr.ah_attr.grh.dgid.into(), true));
        // The pacer has another clock than the requester.
        pacer.as_mut().is_none_or(|pacer| pacer.pay(bytes, now()))
    }

    fn transmit(
        &mut self,
        header: &Header,
        index: u32,
        offset: u32,
        len: u32,
    ) -> Result<(), Cause> {
        let State { send_queue, regions, .. } = self.engine.state;
        let (wqe, data) = send_queue.get(index);
        self.has_sent = true;
        self.outbox.push(header, len, |payload| match len {
            0 => Ok(()),
            _ => gather(wqe, data, regions, offset, Span::of_bytes(payload)).map_err(Denial::local),
        })
    }

    fn place(&mut self, response: &Header, offset: u32) -> Result<(), Cause> {
        let State { send_queue, regions, .. } = self.engine.state;
        let ((wqe, data), word) = (send_queue.get(0), &mut response.word.to_ne_bytes());
        let source = self
            .payload
            .filter(|_| response.operation == Operation::ReadResponse)
            .unwrap_or(Span::of_bytes(word));
        self.engine.moved = true;
        regions.scatter(wqe.list(data), offset, source).map_err(Denial::local)
    }

    fn retire(&mut self) {
        self.engine.retire_oldest();
    }
}
