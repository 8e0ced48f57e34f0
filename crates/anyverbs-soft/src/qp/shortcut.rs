//! The short cuts for small messages: running a request inside the post while nothing holds the
//! send queue, and delivering a message inside the poll.
//!
//! They handle success alone. At the least doubt they decline, having changed nothing that
//! matters, and the message takes the usual way through the requester or the responder.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyverbs_proto::Psn;
use anyverbs_sys::*;

use super::direct::LEAST_COST;
use super::receive::receive_completion;
use super::request::PULL_FROM;
use super::{Awaiting, Engine, Qp, SendQueue, SendWqe, State};
use crate::device::Cqe;
use crate::limits::CHUNK;
use crate::memory::{RegionCache, Sge};
use crate::os::Span;
use crate::shm::{Carrier, Header, Producer, Record, Ring, SHORT, Slot};

/// The most messages that one poll takes from one queue pair.
const BURST: usize = 32;

/// A request's data, when it is in one piece.
#[derive(Clone, Copy)]
pub(crate) enum Local<'a> {
    Inline(Span<'a>),
    Registered(Sge),
}

/// A WRITE or a READ of as many bytes as `local` has.
#[derive(Clone, Copy)]
pub(crate) struct OneSided<'a> {
    pub(crate) wr_id: u64,
    pub(crate) flags: ibv_send_flags,
    pub(crate) addr: u64,
    pub(crate) key: u32,
    pub(crate) local: Local<'a>,
}

impl<'a> Local<'a> {
    #[inline(always)]
    fn span(
        self,
        regions: &'a mut RegionCache,
        max_inline: u32,
        access: ibv_access_flags,
    ) -> Option<Span<'a>> {
        match self {
            Self::Inline(span) => {
                (span.len() <= max_inline as usize && access == 0).then_some(span)
            }
            Self::Registered(sge) => regions.span(sge, access).ok(),
        }
    }
}

impl Engine<'_> {
    /// The same as [`Self::try_receive`], for a poll of the send queue's own completion queue. It
    /// takes one message, whose completion is queued.
    #[inline(never)]
    pub(super) fn try_receive_aside(&mut self, spins: u32) -> bool {
        self.try_receive::<false>(spins)
    }

    /// Delivers the short messages at the head of the inbox straight into a poll's results.
    /// Returns false if there was none, and the responder is to see to whatever there is.
    ///
    /// With everything else prepared, it looks `spins` more times for the first.
    #[inline(always)]
    pub(super) fn try_receive<const IS_POLLED: bool>(&mut self, mut spins: u32) -> bool {
        let (qp, inbox) = (self.qp, &*self.qp.inbox);
        let State { recv_queue, regions, link, responder, attr, timer, counters, .. } = self.state;
        let (Some((cq, ready)), Some(link)) = (&mut self.poll, link) else { return false };
        let is_plain = attr.qp_state == IBV_QPS_RTS && responder.not_ready.is_none();
        let is_linked = link.id == inbox.claim.claimant.load(Acquire);
        if !(is_plain && is_linked) {
            return false;
        }
        let is_reply = qp.awaiting() == Awaiting::Reply;
        // After a reply, looking ahead would take a line from a peer that is about to write it.
        let room = if IS_POLLED { cq.plain_room(ready) } else { 1 };
        let (receives, mut aside) =
            (recv_queue.oldest(room.min(if is_reply { 1 } else { BURST })), None);
        // Receives mostly lie in one region, which is then looked up once.
        let (mut key, mut found) = (0, None);
        let template = Cqe { qp_num: qp.public_num, src_qp: attr.dest_qp_num, ..Cqe::default() };
        let start = responder.receipt.requests();
        let (mut position, mut acknowledgement) = (start, 0);
        'burst: for wqe in receives {
            if key != wqe.only.key {
                (key, found) = (wqe.only.key, regions.writable(wqe.only.key));
            }
            let Some((iova, region)) = found else { break };
            let Sge { addr, len, .. } = wqe.only;
            let Some(room) = region.get(addr.wrapping_sub(iova) as usize, len as usize) else {
                break;
            };
            let (slot, consumed) = loop {
                match inbox.requests.peek(position) {
                    Some(found) => break found,
                    None if spins == 0 => break 'burst,
                    None => spins -= 1,
                }
            };
            let header = slot.header();
            let source = if header.is_short_send() {
                slot.payload().get(0, header.short_len.into())
            } else {
                whole_send(&inbox.requests, slot).filter(|_| responder.placed == 0)
            };
            let Some(source) = source.filter(|source| source.len() <= room.len()) else { break };
            let len = source.len() as u32;
            room.copy_from(source);
            counters.received_bytes += u64::from(len);
            let cqe = receive_completion(wqe.wr_id, header, len, template);
            if IS_POLLED {
                ready.push(cqe)
            } else {
                aside = Some(cqe)
            }
            inbox.requests.read_ahead(position);
            (position, acknowledgement) = (position.wrapping_add(1), consumed);
        }
        if position == start {
            return false;
        }
        recv_queue.skip(position.wrapping_sub(start));
        counters.received_messages += u64::from(position.wrapping_sub(start));
        responder.unbroken = responder.unbroken.saturating_add(position.wrapping_sub(start));
        let receipt = responder.receipt.through(position);
        (responder.receipt, timer.heard, self.moved) = (receipt, true, true);
        qp.hints.cursor.store(position, Relaxed);
        let is_acknowledged = link.requests.acknowledge(acknowledgement);
        if is_acknowledged && is_reply {
            // The program will answer, so whatever can wait until it has, does. Without the fence a
            // peer that falls asleep this very instant is left to its tick.
            link.inbox.publish_receipt(receipt);
            link.wake_sender();
            qp.hints.awaiting.store(Awaiting::Retirement as u8, Relaxed);
        } else {
            link.announce_receipt(receipt);
            if qp.awaiting() != Awaiting::Nothing {
                self.catch_up();
            }
        }
        if let Some(cqe) = aside {
            self.complete(&qp.recv_cq, cqe);
            // This poll is for the sends.
            self.catch_up();
        }
        true
    }
}

/// Publishes the vacant slot, whose header is set, with `source` in the bulk area.
#[inline(never)]
fn send_whole(
    producer: &mut Producer,
    ring: &Ring,
    source: Span,
    acknowledgement: u32,
) -> Option<()> {
    let len = source.len() as u32;
    let (slot, at) = producer.vacant_with_bulk(ring, len)?;
    ring.bulk(at, len)?.copy_from(source);
    slot.set_record(&Record { total: len, len, operands: [at.into(), 0], ..Record::default() });
    producer.publish(ring, len, acknowledgement);
    Some(())
}

/// The bytes of a SEND that went that way.
#[cold]
fn whole_send<'a>(ring: &'a Ring, slot: &Slot) -> Option<Span<'a>> {
    let header = slot.header();
    // A shorter one is here only to avoid this short cut: it ends a rendezvous.
    let is_whole = |record: &Record| {
        record.len == record.total && (SHORT + 1..PULL_FROM).contains(&record.len)
    };
    let record = slot.record().filter(is_whole)?;
    let is_in_bulk = header.is_plain_send() && header.carrier == Carrier::Bulk;
    ring.bulk(record.operands[0] as u32, record.len).filter(|_| is_in_bulk)
}

/// Takes the requests of one post, in order.
pub(crate) struct Poster<'a> {
    pub(super) qp: &'a Qp,
    pub(super) state: &'a mut State,
    pub(super) is_open: bool,
}

impl Poster<'_> {
    /// The usual way. Later requests must not overtake this one, so the shortcut closes.
    #[inline(always)]
    pub(crate) fn queue(&mut self) -> &mut SendQueue {
        self.is_open = false;
        &mut self.state.send_queue
    }

    /// Puts a SEND that is too short to lend in the peer's ring, or returns `None`.
    #[inline(always)]
    pub(crate) fn try_send(
        &mut self,
        wr_id: u64,
        flags: ibv_send_flags,
        imm_data: Option<u32>,
        local: Local,
    ) -> Option<()> {
        let max_inline = self.qp.cap.max_inline_data;
        let State { send_queue, regions, link, requester, responder, attr, .. } = self.state;
        let link = link.as_deref_mut().filter(|_| self.is_open)?;
        let source =
            local.span(regions, max_inline, 0).filter(|span| span.len() < PULL_FROM as usize)?;
        let (ring, len) = (&link.inbox.requests, source.len() as u32);
        let slot = link.requests.vacant(ring)?;
        let opcode = if imm_data.is_some() { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND };
        let end = link.requests.produced().wrapping_add(1);
        send_queue.has_room().then_some(())?;

        let header = Header {
            opcode: opcode.0 as u8,
            carrier: Carrier::Short,
            solicited: flags & IBV_SEND_SOLICITED != 0,
            short_len: len as u8,
            imm_data: imm_data.unwrap_or(0),
        };
        if len <= SHORT {
            slot.payload().copy_from(source);
            slot.set_header(header);
            link.requests.publish(ring, 0, responder.receipt.requests());
        } else {
            slot.set_header(Header { carrier: Carrier::Bulk, ..header });
            send_whole(&mut link.requests, ring, source, responder.receipt.requests())?;
        }
        send_queue.push_sent(SendWqe { len, end, ..SendWqe::new(wr_id, opcode, flags) });
        link.requests.write_ahead(ring);
        requester.sent += 1;
        attr.sq_psn = Psn::new(attr.sq_psn).after(len, attr.path_mtu).get();
        Some(())
    }

    /// Carries out and completes a WRITE or a READ, or returns `None`.
    #[inline(always)]
    pub(crate) fn try_copy(&mut self, opcode: ibv_wr_opcode, request: OneSided) -> Option<()> {
        let OneSided { wr_id, flags, addr, key, local } = request;
        let (access, local_access) = self.copy_access(opcode)?;
        let State { regions, link, .. } = self.state;
        let local = local.span(regions, self.qp.cap.max_inline_data, local_access)?;
        let len = Some(local.len() as u32).filter(|len| (1..=CHUNK).contains(len))?;
        link.as_mut()?.copy(Sge { addr, len, key }, access, local).ok()?;
        self.complete(SendWqe { len, ..SendWqe::new(wr_id, opcode, flags) });
        Some(())
    }

    /// The same for a list of them, as far as they lie in one region of library memory and none is
    /// signaled. The key is checked once for all. Returns the mark of the last that is done.
    #[inline(always)]
    pub(crate) fn try_copies<'r, Mark>(
        &mut self,
        opcode: ibv_wr_opcode,
        first: OneSided,
        requests: impl Iterator<Item = (OneSided<'r>, Mark)>,
    ) -> Option<Mark> {
        let (access, local_access) = self.copy_access(opcode)?;
        let State { regions, link, attr, .. } = self.state;
        let (max_inline, mtu) = (self.qp.cap.max_inline_data, attr.path_mtu);
        let signal_all = self.qp.signal_all;
        // They count all but the last, which is completed as if it were alone.
        let (mut psn, mut count, mut bytes) = (Psn::new(attr.sq_psn), 0, 0);
        let range = Sge { addr: first.addr, len: 0, key: first.key };
        let (wr_id, flags, len, mark) =
            link.as_mut()?.with_region(range, access, |region, iova, copier| {
                let (mut last, mut cost) = (None, 0);
                for (OneSided { wr_id, flags, addr, key, local }, mark) in requests {
                    let Some(local) = local.span(regions, max_inline, local_access) else { break };
                    let len = local.len() as u32;
                    let remote = region.get(addr.wrapping_sub(iova) as usize, local.len());
                    let fits = key == first.key && len > 0 && len.max(LEAST_COST) <= CHUNK - cost;
                    let Some(remote) = remote.filter(|_| fits) else { break };
                    if !copier.copy(local, remote) {
                        break;
                    }
                    cost += len.max(LEAST_COST);
                    if let Some((_, _, len, _)) = last.replace((wr_id, flags, len, mark)) {
                        (psn, count, bytes) = (psn.after(len, mtu), count + 1, bytes + len);
                    }
                    if flags & IBV_SEND_SIGNALED != 0 || signal_all {
                        break;
                    }
                }
                (last, cost)
            })??;
        attr.sq_psn = psn.get();
        self.state.count_sent(count, bytes.into());
        self.complete(SendWqe { len, ..SendWqe::new(wr_id, opcode, flags) });
        Some(mark)
    }

    /// What a WRITE or a READ needs of the peer's memory and of ours, if it may go ahead.
    #[inline(always)]
    fn copy_access(&self, opcode: ibv_wr_opcode) -> Option<(ibv_access_flags, ibv_access_flags)> {
        let both = match opcode {
            IBV_WR_RDMA_WRITE => (IBV_ACCESS_REMOTE_WRITE, 0),
            _ if self.state.attr.max_rd_atomic == 0 => return None,
            _ => (IBV_ACCESS_REMOTE_READ, IBV_ACCESS_LOCAL_WRITE),
        };
        (self.is_free() && self.state.link.as_ref()?.allows(both.0)).then_some(both)
    }

    /// Carries out and completes an atomic on library memory, or returns `None`.
    #[inline(always)]
    pub(crate) fn try_atomic(
        &mut self,
        wqe: SendWqe,
        (addr, key): (u64, u32),
        result: Sge,
    ) -> Option<()> {
        let is_free = self.is_free() && self.state.attr.max_rd_atomic > 0 && result.len == 8;
        let State { regions, link, .. } = self.state;
        let link =
            link.as_deref_mut().filter(|it| is_free && it.allows(IBV_ACCESS_REMOTE_ATOMIC))?;
        let result = regions.span(result, IBV_ACCESS_LOCAL_WRITE).ok()?;
        let before = link.atomic(Sge { addr, len: 8, key }, wqe.opcode(), wqe.operands).ok()?;
        result.copy_from(Span::of_bytes(&mut before.to_ne_bytes()));
        self.complete(wqe);
        Some(())
    }

    /// Whether a one-sided request would overtake nothing, and is ours to carry out.
    #[inline(always)]
    fn is_free(&self) -> bool {
        let Self { qp, state, is_open } = self;
        *is_open && state.send_queue.len() == 0 && qp.cap.max_send_wr > 0 && !qp.served
    }

    #[inline(always)]
    fn complete(&mut self, wqe: SendWqe) {
        let Self { qp, state, .. } = self;
        state.attr.sq_psn = Psn::new(state.attr.sq_psn).after(wqe.len, state.attr.path_mtu).get();
        state.count_sent(1, wqe.len.into());
        if wqe.has(IBV_SEND_SIGNALED) || qp.signal_all {
            let cqe = Cqe { qp_num: qp.qp_num, ..wqe.completion() };
            state.lost_completion |= !qp.send_cq.push(cqe, None);
        }
    }
}
