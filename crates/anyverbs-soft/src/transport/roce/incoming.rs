//! The QP as the protocol's responder sees it. A packet becomes the fragment that a ring would
//! bring.

use std::time::Duration;

use anyverbs_proto::packet::{Extra, Header, Operation};
use anyverbs_proto::transport::{Refusal, Target};
use anyverbs_sys::*;

use super::prefetch::Message;
use super::xrc::{FindSrq, XrcResponder};
use crate::cq::Sink;
use crate::os::Span;
use crate::qp::{Failure, QpCore, ResponderError, now};
use crate::shm::{self, Payload, Record};
use crate::types::QpType;
use crate::udp::TxBatch;

pub(super) struct Incoming<'a, 's> {
    pub(super) core: &'a mut QpCore,
    pub(super) batch: &'a mut TxBatch<'s>,
    pub(super) xrc: (&'a mut XrcResponder, FindSrq<'a>),
    /// What a refused request does to this side.
    pub(super) failure: Option<Failure>,
}

pub(in crate::transport) fn fragment_header(header: &Header) -> shm::Header {
    let (opcode, imm_data) = match (header.operation, header.extra) {
        (Operation::Write, Extra::Immediate(word)) => (IBV_WR_RDMA_WRITE_WITH_IMM, word.to_be()),
        (Operation::Write, _) => (IBV_WR_RDMA_WRITE, 0),
        (_, Extra::Immediate(word)) => (IBV_WR_SEND_WITH_IMM, word.to_be()),
        (_, Extra::Invalidate(key)) => (IBV_WR_SEND_WITH_INV, key),
        (_, Extra::None) => (IBV_WR_SEND, 0),
    };
    shm::Header::new(opcode, header.solicited, imm_data).with(Payload::Bulk)
}

/// The header of a request that brings no bytes.
fn bare_header(opcode: ibv_wr_opcode) -> shm::Header {
    shm::Header::new(opcode, false, 0).with(Payload::None)
}

fn record(header: &Header, total: u32) -> Record {
    Record { remote_addr: header.remote_addr, rkey: header.rkey, total, ..Record::default() }
}

/// The `len` bytes at `offset` in a one-sided request, as a request of their own.
fn part(header: &Header, offset: u32, len: u32) -> Record {
    Record {
        remote_addr: header.remote_addr.wrapping_add(offset.into()),
        len,
        ..record(header, len)
    }
}

impl Incoming<'_, '_> {
    /// Has `work` done by whoever holds the memory that `header` is for.
    fn respond<T>(
        &mut self,
        header: &Header,
        work: impl FnOnce(&mut QpCore, &mut TxBatch) -> Result<T, ResponderError>,
    ) -> Result<T, Refusal> {
        let work = |core: &mut QpCore| work(core, self.batch);
        let done = match self.core.config.qp_type {
            QpType::XrcRecv => self.xrc.0.respond(self.core, (header.srq_num, self.xrc.1), work),
            _ => work(self.core),
        };
        done.map_err(|error| {
            self.failure = error.failure();
            // The requester does the waiting.
            let is_rnr = matches!(error, ResponderError::NoReceive)
                && self.core.config.qp_type.is_reliable();
            self.core.counters.rnrs += u64::from(is_rnr);
            error.nak().map_or(Refusal::NotReady, Refusal::Fatal)
        })
    }

    /// Whether `header` is for an SRQ of another process.
    fn is_relayed(&self, header: &Header) -> bool {
        let config = &self.core.config;
        config.qp_type == QpType::XrcRecv && !config.nic.host.owns(header.srq_num)
    }
}

impl Target for Incoming<'_, '_> {
    fn now(&mut self) -> Duration {
        now()
    }

    fn accept(&mut self, header: &Header, payload: &mut [u8], offset: u32) -> Result<(), Refusal> {
        let (len, payload) = (payload.len() as u32, Span::of_bytes(payload));
        // All that is known of a SEND's length is whether there is more.
        let total = match header.operation {
            Operation::Write => header.len,
            _ => offset + len + u32::from(!header.is_last),
        };
        let (fragment, whole) = (fragment_header(header), record(header, total));
        if !self.is_relayed(header) {
            return self.respond(header, |core, _| {
                core.placed = offset;
                let cqe =
                    core.receive_fragment(fragment, &Record { offset, len, ..whole }, payload)?;
                if let Some(cqe) = cqe {
                    core.complete_receive(cqe, &mut Sink::none());
                } else if header.operation == Operation::Write {
                    Message { addr: header.remote_addr, total }.write_ahead(offset, len);
                }
                Ok(())
            });
        }
        // Each packet is a WRITE of its own, since the channel that begins one may not last.
        let write = (
            bare_header(IBV_WR_RDMA_WRITE).with(Payload::Bulk),
            part(header, offset, len),
            payload,
        );
        let notice =
            (fragment.with(Payload::None), Record { len: total, ..whole }, Span::of_bytes(&mut []));
        let fragments: &[_] = match (header.operation, header.extra) {
            (Operation::Write, Extra::None) => &[write],
            (Operation::Write, _) => &[write, notice],
            _ => &[(fragment, Record { offset, len, ..whole }, payload)],
        };
        self.xrc.0.relay(self.core, header, fragments, None).map(drop)
    }

    fn atomic(&mut self, header: &Header) -> Result<u64, Refusal> {
        let (opcode, operands) = match header.operation {
            Operation::CompareSwap => (IBV_WR_ATOMIC_CMP_AND_SWP, [header.compare, header.word]),
            Operation::FetchAdd => (IBV_WR_ATOMIC_FETCH_AND_ADD, [header.word, 0]),
            _ => (IBV_WR_ATOMIC_WRITE, [header.word.to_be(), 0]),
        };
        let request = Record { operands, ..record(header, 8) };
        if self.is_relayed(header) {
            let fragment = (bare_header(opcode), request, Span::of_bytes(&mut []));
            return self.xrc.0.relay(self.core, header, &[fragment], None);
        }
        self.respond(header, |core, _| {
            core.check_request(opcode, &request)?;
            core.apply_atomic(opcode, &request)
        })
    }

    fn read(
        &mut self,
        request: &Header,
        response: &Header,
        offset: u32,
        len: u32,
    ) -> Result<(), Refusal> {
        if self.is_relayed(request) {
            let fragment = (
                bare_header(IBV_WR_RDMA_READ),
                part(request, offset, len),
                Span::of_bytes(&mut []),
            );
            let packet = Header { psn: response.psn, ..*request };
            return self.batch.push(response, len, |payload| {
                self.xrc
                    .0
                    .relay(self.core, &packet, &[fragment], Some(Span::of_bytes(payload)))
                    .map(drop)
            });
        }
        let whole = record(request, request.len);
        self.respond(request, |core, batch| {
            core.check_request(IBV_WR_RDMA_READ, &whole)?;
            batch.push(response, len, |payload| {
                core.read(whole.range(), offset, Span::of_bytes(payload))
            })?;
            Message { addr: request.remote_addr, total: request.len }.read_ahead(offset, len);
            Ok(())
        })
    }

    fn transmit(&mut self, header: &Header) {
        self.batch.push_bare(header);
    }
}
