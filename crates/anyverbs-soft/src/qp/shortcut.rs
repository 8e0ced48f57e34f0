//! Running a small request inside the post, without queueing it first.
//!
//! This is open only while nothing holds the send queue. It handles success alone: at the least
//! doubt it declines, having changed nothing that matters, and the request takes the usual way.

use anyverbs_proto::Psn;
use anyverbs_sys::*;

use super::direct::CHUNK;
use super::{Engine, SendQueue, SendWqe, State};
use crate::memory::{RegionCache, Sge};
use crate::os::Span;
use crate::shm::{Carrier, Header, SHORT};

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

/// Takes the requests of one post, in order.
pub(crate) struct Poster<'e, 'a> {
    pub(super) engine: &'e mut Engine<'a>,
    pub(super) is_open: bool,
}

impl Poster<'_, '_> {
    /// The usual way. Later requests must not overtake this one, so the shortcut closes.
    #[inline(always)]
    pub(crate) fn queue(&mut self) -> &mut SendQueue {
        self.is_open = false;
        &mut self.engine.state.send_queue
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
        let max_inline = self.engine.qp.cap.max_inline_data;
        let State { send_queue, regions, link, requester, responder, attr, .. } = self.engine.state;
        let link = link.as_deref_mut().filter(|_| self.is_open)?;
        let source =
            local.span(regions, max_inline, 0).filter(|span| span.len() <= SHORT as usize)?;
        let (ring, len) = (&link.inbox.requests, source.len() as u32);
        let slot = link.requests.vacant(ring)?;
        let opcode = if imm_data.is_some() { IBV_WR_SEND_WITH_IMM } else { IBV_WR_SEND };
        let end = link.requests.produced().wrapping_add(1);
        send_queue.push_sent(SendWqe { len, end, ..SendWqe::new(wr_id, opcode, flags) })?;

        slot.payload().copy_from(source);
        slot.set_header(Header {
            opcode: opcode.0 as u8,
            carrier: Carrier::Short,
            solicited: flags & IBV_SEND_SOLICITED != 0,
            short_len: len as u8,
            imm_data: imm_data.unwrap_or(0),
        });
        link.requests.publish(ring, 0, responder.receipt.requests());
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
        let qp = self.engine.qp;
        let State { send_queue, regions, link, attr, .. } = self.engine.state;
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
            self.engine.complete(&qp.send_cq, wqe.completion());
        }
        Some(())
    }
}
