//! Carrying out one of the peer's requests: the checks, the placing, and the answer.

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::direct::{Miss, apply_atomic, remote_access};
use super::responder::{BUDGET, Halt, MALFORMED, bad_receive, violation};
use super::together::TOGETHER_FROM;
use super::{Engine, State};
use crate::extensions::PROBE_ADDRESS;
use crate::limits::CHUNK;
use crate::memory::{Invalidator, Sge};
use crate::os::Span;
use crate::shm::{Carrier, FRAGMENT, Header, Receipt, Record, Slot};

fn is_probe(opcode: ibv_wr_opcode, record: &Record) -> bool {
    (opcode, record.total, record.len, record.remote_addr)
        == (IBV_WR_RDMA_WRITE, 0, 0, PROBE_ADDRESS)
}

impl Engine<'_> {
    /// Carries out one slot, and returns how many bytes that moved.
    #[inline(always)]
    pub(super) fn execute(&mut self, slot: &Slot) -> Result<u32, Halt> {
        let header = slot.header();
        if !header.is_short_send() {
            let bulk = self.qp.inbox.requests.bulk_area();
            return self.execute_record(header, slot.record().ok_or(MALFORMED)?, bulk);
        }
        let len = header.short_len.into();
        let source = slot.payload().get(0, len as usize).ok_or(MALFORMED)?;
        if let Some(tags) = self.qp.tags() {
            let (header, record) = (Header { carrier: Carrier::Bulk, ..header }, Record::default());
            return self.execute_tagged(tags, header, Record { total: len, len, ..record }, source);
        }
        self.match_receive(len)?;
        self.state
            .regions
            .receive(self.state.recv_queue.oldest_list(), source)
            .map_err(bad_receive)?;
        self.acknowledge_slot();
        self.complete_receive(header, len, 0);
        Ok(0)
    }

    /// Carries out a fragment, from a ring or from a packet. `bulk` is where its bytes may be.
    #[inline(never)]
    pub(super) fn execute_record(
        &mut self,
        header: Header,
        record: Record,
        bulk: Span,
    ) -> Result<u32, Halt> {
        let opcode = ibv_wr_opcode(header.opcode.into());
        self.check_admissible(opcode, &record)?;
        match opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV => {
                if let Some(tags) = self.qp.tags() {
                    return self.execute_tagged(tags, header, record, bulk);
                }
                self.match_receive(record.total)?
            }
            IBV_WR_RDMA_WRITE_WITH_IMM => self.match_receive(0)?,
            IBV_WR_RDMA_WRITE => {}
            IBV_WR_ATOMIC_WRITE => return self.apply(opcode, &record).map(|_| 0),
            IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                return self.answer(opcode, &record);
            }
            _ => return Err(MALFORMED),
        }
        let moved = match header.carrier {
            Carrier::Pull if self.cannot_fetch(&record) => self.take_by_hand(header, &record)?,
            _ => self.place(header, &record, bulk)?,
        };
        let is_last = record.offset + record.len == record.total;
        self.state.responder.placed = if is_last { 0 } else { record.offset + record.len };
        if is_last && opcode == IBV_WR_SEND_WITH_INV {
            self.invalidate(header.imm_data)?;
        }
        self.acknowledge_slot();
        if is_last && opcode != IBV_WR_RDMA_WRITE {
            self.complete_receive(header, record.total, record.remote_addr);
        }
        Ok(moved.min(BUDGET))
    }

    #[cold]
    pub(super) fn invalidate(&mut self, key: u32) -> Result<(), Halt> {
        if let Some(link) = &mut self.state.link {
            link.leave_lane();
        }
        let invalidator = Invalidator::Peer { pd: self.qp.pd, qp_num: self.qp.qp_num };
        self.qp.node.invalidate(key, invalidator).map_err(Halt::BadReceive)
    }

    /// Comes before the completion, on seeing which the program may exit. It also lets the sender
    /// refill the bulk area while we work on the next fragment.
    pub(super) fn acknowledge_slot(&self) {
        if let Some(link) = self.state.link.as_ref().filter(|_| self.is_linked_to_claimant()) {
            link.inbox.publish_receipt(self.state.responder.receipt.next());
        }
    }

    pub(super) fn check_admissible(
        &self,
        opcode: ibv_wr_opcode,
        record: &Record,
    ) -> Result<(), Halt> {
        let (attr, access) = (&self.state.attr, remote_access(opcode));
        if self.qp.kind.is_datagram() {
            self.qp.front().admit_datagram(record)?;
        }
        // The rest of a message whose beginning was dropped is out of place.
        if ![0, self.state.responder.placed].contains(&record.offset) {
            Err(MALFORMED)
        } else if access & !attr.qp_access_flags != 0 && !is_probe(opcode, record) {
            Err(Halt::Violation(Cause::RemoteQpAccess))
        } else if access & !IBV_ACCESS_REMOTE_WRITE != 0 && attr.max_dest_rd_atomic == 0 {
            Err(Halt::Violation(Cause::NoResponderResources))
        } else {
            Ok(())
        }
    }

    /// Puts a fragment of a SEND or a WRITE in its place, and returns how many bytes that moved.
    pub(super) fn place(
        &mut self,
        header: Header,
        record: &Record,
        bulk: Span,
    ) -> Result<u32, Halt> {
        let is_write = remote_access(ibv_wr_opcode(header.opcode.into())) != 0;
        if record.len == 0 || (is_write && header.carrier == Carrier::None) {
            // A message's last packet may be empty.
            return self.state.regions.land().map(|()| 0).map_err(bad_receive);
        }
        let (state, [source, key]) = (&mut *self.state, record.operands);
        let mut fill = |target: Span, done: u32, place: Option<Sge>| {
            let source = Sge {
                addr: source.wrapping_add(done.into()),
                len: target.len() as u32,
                key: key as u32,
            };
            match (header.carrier, &mut state.link) {
                (Carrier::Bulk, _) => {
                    let bulk = bulk.get(source.addr as usize, target.len());
                    bulk.map(|bulk| target.copy_from(bulk)).ok_or(MALFORMED)
                }
                (Carrier::Pull, Some(link)) => {
                    let is_long =
                        |_: &Sge| source.len >= TOGETHER_FROM && link.peer.is_private(source.key);
                    let fetched = match place.filter(is_long) {
                        Some(place) => link.fetch_together(
                            self.qp,
                            &mut state.responder.receipt,
                            source,
                            (place, target),
                        ),
                        None => link.copy(source, 0, target),
                    };
                    fetched.map_err(|miss| match miss {
                        // Every lane was taken, the kernel has begun to refuse, or the sender is
                        // unmapping memory. If that is this memory, the next try finds no key.
                        Miss::Served => Halt::Wait,
                        // Each side names the other's memory as remote.
                        Miss::Failed(Cause::RemoteUnmapped) => Halt::Refuse(Cause::LocalUnmapped),
                        Miss::Failed(Cause::LocalUnmapped) => {
                            Halt::BadReceive(Cause::LocalUnmapped)
                        }
                        Miss::Denied(denial) => Halt::Refuse(denial.local()),
                        _ => Halt::Refuse(Cause::RemoteFailure),
                    })
                }
                (Carrier::Pull, None) => Err(Halt::Refuse(Cause::RemoteFailure)),
                _ => Err(MALFORMED),
            }
        };
        let mut done = 0;
        while done < record.len {
            let (offset, limit) = (record.offset + done, (record.len - done).min(CHUNK));
            // An unreliable message may never go on.
            let is_last = offset + limit == record.total || !self.qp.kind.is_reliable();
            let fill = |target: Span, at, place| fill(target, done + at, place);
            done += if is_write {
                let filled =
                    state.regions.fill_remote(record.range(), (offset, limit), is_last, fill);
                filled.map_err(violation)??;
                limit
            } else {
                let list = state.recv_queue.oldest_list();
                let piece = Sge::piece(list, offset, limit).ok_or(MALFORMED)?;
                let filled = state.regions.fill_receive(list, (offset, piece), is_last, fill);
                filled.map_err(bad_receive)??;
                piece.len
            };
        }
        Ok(record.len)
    }

    /// Carries out an atomic, and returns the word's earlier value.
    pub(super) fn apply(&mut self, opcode: ibv_wr_opcode, request: &Record) -> Result<u64, Halt> {
        const MISALIGNED: Halt = Halt::Violation(Cause::Misaligned);
        let range = Some(request.range())
            .filter(|range| range.len == 8 && range.addr.is_multiple_of(8))
            .ok_or(MISALIGNED)?;
        let apply = |word: Span| apply_atomic(word, range, opcode, request.operands);
        self.state
            .regions
            .remote(range, remote_access(opcode), (0, 8), apply)
            .map_err(violation)?
            .ok_or(MISALIGNED)
    }

    /// Answers a READ or an atomic, as far as the peer's response ring has room.
    fn answer(&mut self, opcode: ibv_wr_opcode, request: &Record) -> Result<u32, Halt> {
        if !self.is_linked_to_claimant() {
            return Err(Halt::Refuse(Cause::RemoteFailure));
        }
        self.watch();
        let taken = Receipt(self.qp.inbox.receipt()).responses();
        loop {
            let (offset, range) = (self.state.responder.answered, request.range());
            let len = range.len.checked_sub(offset).ok_or(MALFORMED)?.min(FRAGMENT);
            let link = self.state.link.as_mut().ok_or(Halt::Wait)?;
            link.responses.acknowledge_low(taken);
            // An atomic is carried out only once its answer has room.
            link.responses.vacant_with_bulk(&link.inbox.responses, len).ok_or(Halt::Wait)?;
            let before =
                (opcode != IBV_WR_RDMA_READ).then(|| self.apply(opcode, request)).transpose()?;

            let State { link: Some(link), regions, responder, .. } = self.state else {
                return Err(Halt::Wait);
            };
            let ring = &link.inbox.responses;
            let (slot, at) = link.responses.vacant_with_bulk(ring, len).ok_or(Halt::Wait)?;
            let target = ring.bulk(at, len).ok_or(MALFORMED)?;
            match before {
                Some(before) => target.copy_from(Span::of_bytes(&mut before.to_ne_bytes())),
                // An empty READ needs no key.
                None if len == 0 => {}
                None => {
                    let read = |source: Span| target.copy_from(source);
                    regions
                        .remote(range, IBV_ACCESS_REMOTE_READ, (offset, len), read)
                        .map_err(violation)?;
                }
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
