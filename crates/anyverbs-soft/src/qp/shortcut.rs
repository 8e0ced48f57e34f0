//! The short cuts for small messages: running a request inside the post while nothing holds the
//! send queue, and delivering a message inside the poll.
//!
//! They handle success alone. At the least doubt they decline, having changed nothing that
//! matters, and the message takes the usual way through the requester or the responder.

use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyverbs_proto::Psn;
use anyverbs_sys::*;

use super::direct::CHUNK;
use super::responder::receive_completion;
use super::{Awaiting, Engine, Qp, SendQueue, SendWqe, State};
use crate::device::Cqe;
use crate::memory::{RegionCache, Sge};
use crate::os::Span;
use crate::shm::{Carrier, Header, SHORT};

/// The most messages that one poll takes from one queue pair.
const BURST: usize = 32;

/// A request's data, when it is in one piece.
#[derive(Clone, Copy)]
pub(crate) enum Local<'a> {
    Inline(Span<'a>),
    Registered(Sge),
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
    /// Delivers the short messages at the head of the inbox straight into a poll's results.
    /// Returns false if there was none, and the responder is to see to whatever there is.
    ///
    /// With everything else prepared, it looks `spins` more times for the first.
    #[inline(always)]
    pub(super) fn try_receive(&mut self, mut spins: u32) -> bool {
        let (qp, inbox) = (self.qp, &*self.qp.inbox);
        let State { recv_queue, regions, link, responder, attr, timer, .. } = self.state;
        let (Some((cq, ready)), Some(link)) = (&mut self.poll, link) else { return false };
        let is_plain = attr.qp_state == IBV_QPS_RTS && responder.not_ready.is_none();
        let is_linked = link.id == inbox.claim.claimant.load(Acquire);
        if !(is_plain && is_linked && ptr::eq(*cq, &*qp.recv_cq)) {
            return false;
        }
        let is_reply = qp.awaiting() == Awaiting::Reply;
        // After a reply, looking ahead would take a line from a peer that is about to write it.
        let receives =
            recv_queue.oldest(cq.plain_room(ready).min(if is_reply { 1 } else { BURST }));
        // Receives mostly lie in one region, which is then looked up once.
        let (mut key, mut found) = (0, None);
        let template = Cqe { qp_num: qp.qp_num, src_qp: attr.dest_qp_num, ..Cqe::default() };
        let start = responder.receipt.requests();
        let (mut position, mut acknowledgement) = (start, 0);
        'burst: for wqe in receives {
            if key != wqe.only.key {
                (key, found) = (wqe.only.key, regions.writable(wqe.only.key));
            }
            let Some((iova, region)) = found else { break };
            let Sge { addr, len, .. } = wqe.only;
            let Some(room) = region.get(addr.wrapping_sub(iova) as usize, len.min(SHORT) as usize)
            else {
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
            let len = u32::from(header.short_len);
            let Some(target) = room.get(0, len as usize).filter(|_| header.is_short_send()) else {
                break;
            };
            target.copy_from(slot.payload());
            ready.push(receive_completion(wqe.wr_id, header, len, template));
            inbox.requests.read_ahead(position);
            (position, acknowledgement) = (position.wrapping_add(1), consumed);
        }
        if position == start {
            return false;
        }
        recv_queue.skip(position.wrapping_sub(start));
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
        true
    }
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

    /// Puts a short SEND in the peer's ring, or returns `None`.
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
            local.span(regions, max_inline, 0).filter(|span| span.len() <= SHORT as usize)?;
        let (ring, len) = (&link.inbox.requests, source.len() as u32);
        let slot = link.requests.vacant(ring)?;
        let opcode = if imm_data.is_some() { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND };
        let end = link.requests.produced().wrapping_add(1);
        send_queue.has_room().then_some(())?;

        slot.payload().copy_from(source);
        slot.set_header(Header {
            opcode: opcode.0 as u8,
            carrier: Carrier::Short,
            solicited: flags & IBV_SEND_SOLICITED != 0,
            short_len: len as u8,
            imm_data: imm_data.unwrap_or(0),
        });
        link.requests.publish(ring, 0, responder.receipt.requests());
        send_queue.push_sent(SendWqe { len, end, ..SendWqe::new(wr_id, opcode, flags) });
        link.requests.write_ahead(ring);
        requester.sent += 1;
        attr.sq_psn = Psn::new(attr.sq_psn + 1).get();
        Some(())
    }

    /// Carries out and completes a WRITE or a READ of `local`'s length, or returns `None`.
    #[inline(always)]
    pub(crate) fn try_copy(
        &mut self,
        wr_id: u64,
        flags: ibv_send_flags,
        opcode: ibv_wr_opcode,
        (addr, key): (u64, u32),
        local: Local,
    ) -> Option<()> {
        let qp = self.qp;
        let State { send_queue, regions, link, attr, .. } = self.state;
        let is_free = self.is_open && send_queue.len() == 0 && qp.cap.max_send_wr > 0 && !qp.served;
        let link = link.as_deref_mut().filter(|_| is_free)?;
        let (access, local_access) = match opcode {
            IBV_WR_RDMA_WRITE => (IBV_ACCESS_REMOTE_WRITE, 0),
            _ if attr.max_rd_atomic > 0 => (IBV_ACCESS_REMOTE_READ, IBV_ACCESS_LOCAL_WRITE),
            _ => return None,
        };
        let local = local.span(regions, qp.cap.max_inline_data, local_access)?;
        let len = local.len() as u32;
        if !(link.allows(access) && (1..=CHUNK).contains(&len)) {
            return None;
        }
        link.copy(Sge { addr, len, key }, access, local).ok()?;

        attr.sq_psn = Psn::new(attr.sq_psn).after(len, attr.path_mtu).get();
        if flags & IBV_SEND_SIGNALED != 0 || qp.signal_all {
            let wqe = SendWqe { len, ..SendWqe::new(wr_id, opcode, flags) };
            let cqe = Cqe { qp_num: qp.qp_num, ..wqe.completion() };
            self.state.lost_completion |= !qp.send_cq.push(cqe, None);
        }
        Some(())
    }
}
