//! The responder's rules: matching a message with a receive, checking it, and placing its bytes.
//!
//! A transport gives whole messages or fragments, from a ring or from packets. It gets back the
//! completion, which it reports once it has acknowledged the message.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyverbs_proto::Cause;
use anyverbs_proto::transition::state_name;
use anyverbs_sys::*;

use super::{Failure, QpCore};
use crate::cq::Cqe;
use crate::error::{Error, Result};
use crate::extensions::PROBE_ADDRESS;
use crate::limits::CHUNK;
use crate::mr::{Invalidator, Region};
use crate::nic::Origin;
use crate::os::Span;
use crate::shm::{DatagramHeader, Header, Payload, Record, to_port};
use crate::types::{AccessError, QpType, Sge, remote_access};

/// Why a request was not carried out. An unreliable responder drops it for a refusal or a
/// violation.
#[derive(Clone, Copy)]
pub(crate) enum ResponderError {
    /// No receive is posted. The transport decides whether the request waits for one.
    NoReceive,
    /// It can be carried out later.
    Wait,
    /// It fails at the sender alone.
    Refuse(Cause),
    /// It breaks the connection, and raises an event.
    Violation(Cause),
    /// It breaks the connection through the oldest receive, which fails with this cause.
    BadReceive(Cause),
}

pub(crate) const MALFORMED: ResponderError = ResponderError::Violation(Cause::BadRequest);

impl ResponderError {
    /// What the requester is to learn, unless it is to try again.
    pub(crate) fn nak(self) -> Option<Cause> {
        Some(match self {
            Self::NoReceive | Self::Wait => return None,
            Self::Refuse(cause) | Self::Violation(cause) => cause,
            Self::BadReceive(Cause::ReceiveTooSmall) => Cause::RemoteReceiveTooSmall,
            Self::BadReceive(Cause::WindowKey) => Cause::RemoteInvalidation,
            Self::BadReceive(_) => Cause::RemoteReceiveUnusable,
        })
    }

    /// What becomes of this side.
    pub(crate) fn failure(self) -> Option<Failure> {
        match self {
            Self::Violation(cause) => Some(Failure::Violation(cause)),
            Self::BadReceive(cause) => Some(Failure::Receive(cause)),
            _ => None,
        }
    }

    fn violation(error: AccessError) -> Self {
        Self::Violation(error.remote())
    }

    fn bad_receive(error: AccessError) -> Self {
        Self::BadReceive(error.local())
    }
}

/// The completion of a receive that the message with `header` has taken.
#[inline(always)]
pub(crate) fn receive_completion(wr_id: u64, header: Header, byte_len: u32, src_qp: u32) -> Cqe {
    let (opcode, wc_flags) = match header.opcode() {
        IBV_WR_SEND_WITH_IMM => (IBV_WC_RECV, IBV_WC_WITH_IMM),
        _ if header.payload() == Payload::Eager => (IBV_WC_RECV, 0),
        IBV_WR_SEND_WITH_INV => (IBV_WC_RECV, IBV_WC_WITH_INV),
        IBV_WR_RDMA_WRITE_WITH_IMM => (IBV_WC_RECV_RDMA_WITH_IMM, IBV_WC_WITH_IMM),
        _ => (IBV_WC_RECV, 0),
    };
    Cqe {
        wr_id,
        byte_len,
        src_qp,
        imm_data: header.imm_data(),
        opcode: opcode.0 as u8,
        wc_flags: wc_flags as u8,
        solicited: header.is_solicited(),
        ..Cqe::default()
    }
}

fn is_probe(opcode: ibv_wr_opcode, record: &Record) -> bool {
    (opcode, record.total, record.len, record.remote_addr)
        == (IBV_WR_RDMA_WRITE, 0, 0, PROBE_ADDRESS)
}

impl QpCore {
    /// Checks that the program may post to the QP's own receive queue.
    pub(crate) fn check_post_recv(&self) -> Result<()> {
        let (qp_type, state) = (self.config.qp_type, self.attr.qp_state);
        if self.config.srq.is_some() {
            Err(Error::invalid("the queue pair uses a shared receive queue; post there"))
        } else if matches!(qp_type, QpType::XrcSend | QpType::XrcRecv) {
            Err(Error::invalid(format_args!("{} queue pair has no receive queue", qp_type.name())))
        } else if state == IBV_QPS_RESET {
            let state = state_name(state);
            Err(Error::invalid(format_args!("the queue pair is in {state}; move it to Init")))
        } else {
            Ok(())
        }
    }

    /// Frees the pages of the posted receives that are one piece of library memory. The oldest
    /// stays if a message has begun to fill it, or if the transport `is_delivering` one.
    pub(crate) fn trim_receives(&mut self, is_delivering: bool) {
        for index in u32::from(self.placed > 0 || is_delivering)..self.rq.len() {
            let sge = self.rq.wqe(index).only;
            if self.mrs.region(sge.key).is_ok_and(Region::is_in_arena) {
                self.mrs.receive_span(sge).into_iter().for_each(Span::discard);
            }
        }
    }

    /// Raises the event for the first request in RTR. Returns whether this is that one.
    pub(crate) fn note_request(&mut self) -> bool {
        let is_first = self.attr.qp_state == IBV_QPS_RTR && !self.is_established;
        if is_first {
            self.is_established = true;
            self.raise(IBV_EVENT_COMM_EST);
        }
        is_first
    }

    /// Raises the event for a request that broke a rule.
    pub(crate) fn report_violation(&mut self, cause: Cause) {
        self.counters.last_error = cause as u32;
        let is_access = cause.status() == IBV_WC_REM_ACCESS_ERR;
        self.raise(if is_access { IBV_EVENT_QP_ACCESS_ERR } else { IBV_EVENT_QP_REQ_ERR });
    }

    /// Makes sure that the oldest receive exists and holds `len` bytes.
    #[inline(always)]
    pub(super) fn match_receive(&mut self, len: u32) -> Result<(), ResponderError> {
        if self.rq.len() == 0 && !self.take_from_srq() {
            Err(ResponderError::NoReceive)
        } else if len > self.rq.wqe(0).len {
            Err(ResponderError::BadReceive(Cause::ReceiveTooSmall))
        } else {
            Ok(())
        }
    }

    #[inline(always)]
    pub(super) fn take_from_srq(&mut self) -> bool {
        let Some(srq) = &self.config.srq else { return false };
        srq.take(&mut self.rq, self.config.qp_num, &mut self.awaits_srq)
    }

    /// Takes the oldest receive out of its queue, for a message of `len` bytes.
    #[inline(always)]
    pub(super) fn consume_receive(&mut self, len: u32) -> u64 {
        let wr_id = self.rq.wqe(0).wr_id;
        self.rq.skip(1);
        self.counters.received_messages += 1;
        self.counters.received_bytes += u64::from(len);
        wr_id
    }

    /// Places a whole SEND in the oldest receive, if that is one piece of a cached MR. The QP
    /// matches no tags.
    #[inline(always)]
    pub(crate) fn receive_in_place(&mut self, header: Header, bytes: Span) -> Option<Cqe> {
        let len = bytes.len() as u32;
        self.match_receive(len).ok()?;
        self.mrs.receive_span(Sge { len, ..self.rq.wqe(0).only })?.copy_from(bytes);
        Some(self.end_whole(header, len))
    }

    /// The same for any receive.
    #[inline(always)]
    pub(crate) fn receive_whole(
        &mut self,
        header: Header,
        bytes: Span,
    ) -> Result<Cqe, ResponderError> {
        match self.receive_in_place(header, bytes) {
            Some(cqe) => Ok(cqe),
            None => self.receive_scattered(header, bytes),
        }
    }

    #[inline(never)]
    fn receive_scattered(&mut self, header: Header, bytes: Span) -> Result<Cqe, ResponderError> {
        self.match_receive(bytes.len() as u32)?;
        self.mrs.receive(self.rq.oldest_list(), bytes).map_err(ResponderError::bad_receive)?;
        Ok(self.end_whole(header, bytes.len() as u32))
    }

    #[inline(always)]
    fn end_whole(&mut self, header: Header, len: u32) -> Cqe {
        let cqe = receive_completion(self.consume_receive(len), header, len, self.attr.dest_qp_num);
        Cqe { qp_num: self.public_num, ..cqe }
    }

    /// The same for a datagram or a frame, after checking its address and keys.
    #[inline(always)]
    pub(crate) fn receive_datagram(
        &mut self,
        header: Header,
        record: &Record,
        bytes: Span,
    ) -> Result<Cqe, ResponderError> {
        if self.config.qp_type == QpType::Raw && self.path.to_port != to_port::DOWN {
            let cqe = self.receive_whole(header, bytes)?;
            return Ok(Cqe { tags: record.remote_addr, src_qp: 0, ..cqe });
        }
        let datagram = DatagramHeader::from_bits(record.remote_addr);
        let admitted = self.path.admit(datagram.pkey, datagram.to_port, datagram.slid != 0);
        if admitted.is_err() || record.rkey != self.attr.qkey {
            self.count_wrong_key(admitted);
            return Err(MALFORMED);
        }
        let cqe = self.receive_whole(header, bytes)?;
        let Origin { src_qp, slid, sl, dlid_path_bits, has_grh } = datagram.into();
        let wc_flags = cqe.wc_flags | if has_grh { IBV_WC_GRH as u8 } else { 0 };
        Ok(Cqe { src_qp, slid, sl, dlid_path_bits, wc_flags, ..cqe })
    }

    #[cold]
    fn count_wrong_key(&self, admitted: Result<(), Cause>) {
        let violations = self.config.nic.host.directory.violations(self.path.port);
        match admitted {
            Ok(()) => _ = violations.qkey.fetch_add(1, Relaxed),
            Err(Cause::PeerOtherPartition) => _ = violations.pkey.fetch_add(1, Relaxed),
            Err(_) => {}
        }
    }

    /// Checks a request against the QP's attributes, and against the message in progress.
    pub(crate) fn check_request(
        &self,
        opcode: ibv_wr_opcode,
        record: &Record,
    ) -> Result<(), ResponderError> {
        let (attr, access) = (&self.attr, remote_access(opcode));
        // The rest of a message whose beginning was dropped is out of place.
        if ![0, self.placed].contains(&record.offset) {
            Err(MALFORMED)
        } else if access & !attr.qp_access_flags != 0 && !is_probe(opcode, record) {
            Err(ResponderError::Violation(Cause::RemoteQpAccess))
        } else if access & !IBV_ACCESS_REMOTE_WRITE != 0 && attr.max_dest_rd_atomic == 0 {
            Err(ResponderError::Violation(Cause::NoResponderResources))
        } else {
            Ok(())
        }
    }

    /// Carries out a fragment of a SEND or a WRITE whose `bytes` are at hand. Gives a completion if
    /// that ends a message which takes a receive.
    pub(crate) fn receive_fragment(
        &mut self,
        header: Header,
        record: &Record,
        bytes: Span,
    ) -> Result<Option<Cqe>, ResponderError> {
        if self.matches_tags && remote_access(header.opcode()) == 0 {
            self.check_request(header.opcode(), record)?;
            return self.receive_tagged(header, record, bytes);
        }
        self.begin_fragment(header, record)?;
        self.place_bytes(header, record, bytes)?;
        self.end_fragment(header, record)
    }

    /// The first of three steps, for a transport that has its own way of getting the bytes.
    pub(crate) fn begin_fragment(
        &mut self,
        header: Header,
        record: &Record,
    ) -> Result<(), ResponderError> {
        self.check_request(header.opcode(), record)?;
        match header.opcode() {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV if !self.matches_tags => {
                self.match_receive(record.total)
            }
            IBV_WR_RDMA_WRITE_WITH_IMM => self.match_receive(0),
            IBV_WR_RDMA_WRITE => Ok(()),
            _ => Err(MALFORMED),
        }
    }

    pub(crate) fn place_bytes(
        &mut self,
        header: Header,
        record: &Record,
        bytes: Span,
    ) -> Result<(), ResponderError> {
        self.place(header, record, |target, at, _| {
            let source = bytes.get(at as usize, target.len()).ok_or(MALFORMED)?;
            target.copy_from(source);
            Ok(())
        })
    }

    /// Has `fill` give a fragment's bytes, in parts. It is told each part's offset in the fragment,
    /// and the part's address and key if the peer may help to fill it.
    pub(crate) fn place(
        &mut self,
        header: Header,
        record: &Record,
        mut fill: impl FnMut(Span, u32, Option<Sge>) -> Result<(), ResponderError>,
    ) -> Result<(), ResponderError> {
        let is_write = remote_access(header.opcode()) != 0;
        if record.len == 0 || (is_write && header.payload() == Payload::None) {
            // A message's last packet may be empty.
            return self.mrs.flush_staged().map_err(ResponderError::bad_receive);
        }
        let mut done = 0;
        while done < record.len {
            let (offset, limit) = (record.offset + done, (record.len - done).min(CHUNK));
            // An unreliable message may never go on.
            let is_last = offset + limit == record.total || !self.config.qp_type.is_reliable();
            let fill = |target: Span, at, place| fill(target, done + at, place);
            done += if is_write {
                let filled = self.mrs.fill_remote(record.range(), (offset, limit), is_last, fill);
                filled.map_err(ResponderError::violation)??;
                limit
            } else {
                let list = self.rq.oldest_list();
                let piece = Sge::piece(list, offset, limit).ok_or(MALFORMED)?;
                let filled = self.mrs.fill_receive(list, (offset, piece), is_last, fill);
                filled.map_err(ResponderError::bad_receive)??;
                piece.len
            };
        }
        Ok(())
    }

    pub(crate) fn end_fragment(
        &mut self,
        header: Header,
        record: &Record,
    ) -> Result<Option<Cqe>, ResponderError> {
        if !self.note_placed(header, record)? || header.opcode() == IBV_WR_RDMA_WRITE {
            return Ok(None);
        }
        let wr_id = self.consume_receive(record.total);
        Ok(Some(receive_completion(wr_id, header, record.total, self.attr.dest_qp_num)))
    }

    /// Returns whether the fragment ends its message, and then invalidates the key that it names.
    pub(super) fn note_placed(
        &mut self,
        header: Header,
        record: &Record,
    ) -> Result<bool, ResponderError> {
        let is_last = record.offset + record.len == record.total;
        self.placed = if is_last { 0 } else { record.offset + record.len };
        if is_last && header.opcode() == IBV_WR_SEND_WITH_INV {
            let invalidator = Invalidator::Peer { pd: self.config.pd, qp_num: self.config.qp_num };
            let invalidated = self.config.nic.memory.invalidate(header.imm_data(), invalidator);
            invalidated.map_err(ResponderError::BadReceive)?;
        }
        Ok(is_last)
    }

    /// Carries out an atomic, and returns the word's earlier value.
    pub(crate) fn apply_atomic(
        &mut self,
        opcode: ibv_wr_opcode,
        request: &Record,
    ) -> Result<u64, ResponderError> {
        const MISALIGNED: ResponderError = ResponderError::Violation(Cause::Misaligned);
        let (range, [first, second]) = (request.range(), request.operands);
        if range.len != 8 || !range.addr.is_multiple_of(8) {
            return Err(MISALIGNED);
        }
        let apply = |target: Span| {
            target.as_word().map(|word| match opcode {
                IBV_WR_ATOMIC_FETCH_AND_ADD => word.fetch_add(first, SeqCst),
                IBV_WR_ATOMIC_WRITE => word.swap(first, SeqCst),
                _ => word.compare_exchange(first, second, SeqCst, SeqCst).unwrap_or_else(|it| it),
            })
        };
        let applied = self.mrs.remote(range, remote_access(opcode), (0, 8), apply);
        applied.map_err(ResponderError::violation)?.ok_or(MISALIGNED)
    }

    /// Fills `target` with the bytes at `offset` in the `range` of a READ.
    pub(crate) fn read(
        &mut self,
        range: Sge,
        offset: u32,
        target: Span,
    ) -> Result<(), ResponderError> {
        // An empty READ needs no key.
        if target.len() == 0 {
            return Ok(());
        }
        let (part, copy) = ((offset, target.len() as u32), |source: Span| target.copy_from(source));
        self.mrs
            .remote(range, IBV_ACCESS_REMOTE_READ, part, copy)
            .map_err(ResponderError::violation)
    }
}
