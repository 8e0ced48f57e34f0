//! Pairing a queue pair's inbox with its peer's, and getting the peer's attention.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::call::Routes;
use super::direct::Reach;
use super::requester::Requester;
use super::responder::Responder;
use super::{Engine, Kind};
use crate::error::Result;
use crate::node::Peer;
use crate::os::Shared;
use crate::shm::{Attention, Extent, Holder, Inbox, Producer, Receipt, is_inbox, to_port};

/// A claim on the peer's inbox: the right to write to it, and where we stand in it.
pub(super) struct Link {
    pub(super) peer: Arc<Peer>,
    pub(super) qp_num: u32,
    /// The inbox's name in the peer's arena.
    pub(super) id: u64,
    pub(super) inbox: Shared<Inbox>,
    /// Our hold on its place there.
    hold: usize,
    pub(super) requests: Producer,
    pub(super) responses: Producer,
    /// Whether our PSN has been found to be the one that the peer expects.
    pub(super) in_sequence: bool,
    /// What `terms.open` was when the path was found to be good, or zero.
    pub(super) epoch: u32,
    /// Whether nothing ruled the short cuts out at that time.
    pub(super) is_plain: bool,
    pub(super) reach: Reach,
    /// Whether we made the inbox, for an annex of the queue pair `qp_num`.
    pub(super) is_call: bool,
    /// Where the requests stood when they were last looked after.
    chased: u32,
}

impl Link {
    /// Maps the inbox called `id`, and claims nothing yet.
    pub(super) fn new(peer: Arc<Peer>, qp_num: u32, id: u64) -> Result<Box<Self>, Cause> {
        Self::map(peer, qp_num, id, false)
    }

    /// Makes an inbox in the commons of the peer's arena, for an annex of `qp_num`.
    pub(super) fn for_call(peer: Arc<Peer>, qp_num: u32) -> Result<Box<Self>, Cause> {
        let (commons, arena) = (&peer.directory.header.commons, &peer.memory.arena);
        let id = commons.take(arena).ok_or(Cause::PeerUnreachable)?;
        Self::map(Arc::clone(&peer), qp_num, id, true).inspect_err(|_| {
            commons.release(arena, id, Holder::Owner);
            commons.release(arena, id, Holder::Caller);
        })
    }

    fn map(peer: Arc<Peer>, qp_num: u32, id: u64, is_call: bool) -> Result<Box<Self>, Cause> {
        let inbox = peer.memory.arena.map(id).map_err(|_| Cause::PeerUnreachable)?;
        let hold = peer.memory.hold_inbox(id).ok_or(Cause::PeerUnreachable)?;
        if !is_call && !is_inbox(&peer.memory.arena, id) {
            peer.memory.release_inbox(hold);
            return Err(Cause::PeerNotReady);
        }
        Ok(Box::new(Self {
            inbox,
            hold,
            peer,
            qp_num,
            id,
            requests: Producer::new(),
            responses: Producer::new(),
            in_sequence: false,
            epoch: 0,
            is_plain: false,
            reach: Reach::default(),
            is_call,
            chased: 0,
        }))
    }

    /// The same for the inbox that a queue pair of `kind` has open.
    pub(super) fn to(peer: Arc<Peer>, qp_num: u32, kind: Kind) -> Result<Box<Self>, Cause> {
        let link = match peer.directory.inbox(qp_num).load(Acquire) {
            _ if peer.has_lost(qp_num) => return Err(Cause::PeerGone),
            0 => return Err(Cause::PeerNotReady),
            id => Self::new(peer, qp_num, id)?,
        };
        match link.inbox.terms.kind.load(Relaxed) {
            _ if !link.inbox.is_open() => Err(Cause::PeerNotReady),
            theirs if theirs != kind as u32 => Err(Cause::PeerOtherType),
            _ => Ok(link),
        }
    }

    /// Checks that the peer is connected to our queue pair `qp_num`.
    pub(super) fn check_mutual(&self, qp_num: u32) -> Result<(), Cause> {
        let is_mutual = self.inbox.terms.peer_qp_num.load(Relaxed) == qp_num;
        if is_mutual { Ok(()) } else { Err(Cause::PeerConnectedElsewhere) }
    }

    #[inline(always)]
    fn listener(&self) -> u32 {
        self.inbox.terms.listener.load(Relaxed)
    }

    /// Wakes a peer that has left requests unread since the last time.
    pub(super) fn chase(&mut self) {
        if !self.requests.is_consumed(self.chased) {
            self.wake();
        }
        self.chased = self.requests.produced();
    }

    /// Whether the path is known to be good.
    #[inline(always)]
    pub(super) fn is_verified(&self) -> bool {
        self.inbox.terms.open.load(Acquire) == self.epoch
    }

    pub(super) fn doubt(&mut self) {
        (self.epoch, self.is_plain) = (0, false);
    }

    #[inline(always)]
    pub(super) fn is_up(&self) -> bool {
        self.inbox.is_open() && !self.peer.is_gone()
    }

    pub(super) fn wake(&self) {
        self.peer.wake(self.listener());
    }

    /// Has the requests just published noticed. `unpolled` says that they consume no receive, so
    /// that the peer's program has no reason to be polling.
    #[inline(always)]
    pub(super) fn announce_requests(&self, unpolled: bool) {
        fence(SeqCst);
        let attention = self.inbox.attention();
        let bell = self.peer.directory.bell(self.inbox.terms.recv_cq.load(Relaxed));
        if attention != Attention::Polled {
            bell.ring(self.listener());
        }
        if unpolled || attention == Attention::Asleep || bell.is_armed() {
            self.wake();
        }
    }

    /// Publishes a receipt, and wakes the peer if it sleeps.
    #[inline(always)]
    pub(super) fn announce_receipt(&self, receipt: Receipt) {
        self.inbox.publish_receipt(receipt);
        fence(SeqCst);
        self.wake_sender();
    }

    #[inline(always)]
    pub(super) fn wake_sender(&self) {
        let bell = self.peer.directory.bell(self.inbox.terms.send_cq.load(Relaxed));
        if self.inbox.attention() == Attention::Asleep || bell.is_armed() {
            self.wake();
        }
    }

    /// Frees the pages of rings that carried bulk data and are empty now.
    pub(super) fn trim(&mut self) {
        if self.requests.rewind_bulk() {
            self.inbox.discard(|inbox| &inbox.requests);
        }
        if self.responses.rewind_bulk() {
            self.inbox.discard(|inbox| &inbox.responses);
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.leave_lane();
        if self.is_call {
            self.inbox.call.has_ended.store(1, SeqCst);
            self.peer.wake(self.qp_num);
        }
        // Touching an inbox after its owner freed it brings pages back.
        if !self.inbox.is_open() {
            self.inbox.discard(|inbox| inbox);
        }
        let Peer { memory, directory, .. } = &*self.peer;
        // In this order, since the peer releases the slots that a dead caller still holds.
        memory.release_inbox(self.hold);
        if self.is_call {
            directory.header.commons.release(&memory.arena, self.id, Holder::Caller);
        }
    }
}

impl Engine<'_> {
    /// Takes a fresh inbox that expects `psn`, and lists it. On failure nothing has changed.
    pub(super) fn open_inbox(&mut self, attr: &ibv_qp_attr, psn: u32) -> Result<()> {
        let qp = self.qp;
        let extent = qp.node.arena.allocate_inbox()?;
        let old = self.state.extent.is_some().then(|| qp.inbox.terms.open.swap(0, Release));
        self.install_inbox(extent, attr, psn).map(drop).inspect_err(|_| {
            old.inspect(|&open| qp.inbox.terms.open.store(open, Release));
        })
    }

    /// Makes `extent` the inbox, and returns the earlier one as it is.
    pub(super) fn install_inbox(
        &mut self,
        extent: Extent,
        attr: &ibv_qp_attr,
        psn: u32,
    ) -> Result<Option<Extent>> {
        let qp = self.qp;
        extent.file().remap(&qp.inbox, extent.name)?;
        self.state.attr = *attr;
        self.state.responder = Responder::default();
        self.forget_hints();
        let terms = &qp.inbox.terms;
        terms.peer_qp_num.store(attr.dest_qp_num, Relaxed);
        terms.pd.store(qp.pd, Relaxed);
        // A message's tag must be read before it is known where the message goes.
        terms.pulls.store((!qp.served && qp.tags().is_none()).into(), Relaxed);
        terms.send_cq.store(qp.send_cq.index, Relaxed);
        terms.recv_cq.store(qp.recv_cq.index, Relaxed);
        terms.kind.store(qp.kind as u32, Relaxed);
        terms.domain.store(qp.domain, Relaxed);
        terms.listener.store(qp.qp_num, Relaxed);
        qp.inbox.psn.store(psn, Relaxed);
        self.state.attention = Attention::Parked;
        qp.inbox.set_attention(Attention::Parked);
        self.publish_terms();
        terms.open.store(1, Release);
        qp.node.directory.inbox(qp.qp_num).store(extent.name, Release);
        Ok(self.state.extent.replace(extent))
    }

    /// Tells the peer of the attributes that can change during a connection.
    pub(super) fn publish_terms(&mut self) {
        let attr = &self.state.attr;
        // The first request to reach a queue pair in ReadyToReceive raises an event, so it is
        // served.
        let established = attr.qp_state != IBV_QPS_RTR || self.state.responder.established;
        let access = match attr.max_dest_rd_atomic {
            0 => attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE,
            _ => attr.qp_access_flags,
        };
        let terms = &self.qp.inbox.terms;
        terms.access.store(access, Relaxed);
        terms.direct_access.store(if self.qp.served || !established { 0 } else { access }, Relaxed);
        terms.min_rnr_timer.store(attr.min_rnr_timer.into(), Relaxed);
        self.qp.hints.qkey.store(attr.qkey, Relaxed);
        if let Some(link) = &self.state.link {
            link.inbox.claim.rnr_retry.store(attr.rnr_retry.into(), Relaxed);
        }
        self.publish_path();
    }

    pub(super) fn forget_hints(&self) {
        let hints = &self.qp.hints;
        hints.cursor.store(0, Relaxed);
        hints.halted.store(false, Relaxed);
        hints.receipt.store(0, Relaxed);
    }

    /// Closes the inbox, and waits until the peer touches nothing on this queue pair's behalf.
    pub(super) fn disconnect(&mut self) {
        let qp = self.qp;
        self.state.link = None;
        self.state.peer = None;
        self.state.contact = None;
        self.state.routes = Routes::default();
        self.close_wire();
        self.state.regions.abandon();
        if let Some(_extent) = self.state.extent.take() {
            self.state.attr.rq_psn = qp.inbox.psn.load(Relaxed);
            self.state.counters.rnrs += u64::from(qp.inbox.claim.rnrs.load(Relaxed));
            qp.node.directory.inbox(qp.qp_num).store(0, Relaxed);
            qp.inbox.terms.open.store(0, Release);
            if qp.kind.takes_calls() {
                self.close_annexes();
            }
            qp.node.shut_out(|target| target.qp_num == qp.called_num());
            let _ = qp.inbox.remap_blank();
        }
        self.state.requester = Requester::default();
        self.state.responder = Responder::default();
        self.forget_hints();
    }

    /// Makes sure that there is a live link, or says why there is none yet.
    #[inline(always)]
    pub(super) fn ensure_link(&mut self) -> Result<(), Cause> {
        match &self.state.link {
            Some(link) if link.is_up() => Ok(()),
            _ => self.relink(),
        }
    }

    #[cold]
    fn relink(&mut self) -> Result<(), Cause> {
        let (qp, qp_num) = (self.qp, self.state.attr.dest_qp_num);
        let link = match (qp.kind, &self.state.link) {
            (_, Some(link)) if link.peer.is_gone() => return Err(Cause::PeerGone),
            // What went to an earlier inbox will never be acknowledged, so it has to time out.
            _ if self.state.requester.is_busy() => return Err(Cause::PeerNotReady),
            (Kind::Rc | Kind::Uc, _) => Link::to(self.find_peer()?, qp_num, qp.kind)?,
            (Kind::XrcAnnex, None) => return self.link_to_caller(),
            _ => return Err(Cause::PeerNotReady),
        };
        link.check_mutual(qp.qp_num)?;

        // If either side was reset, the other's inbox is spent, and its owner has to replace it.
        if ![0, link.id].contains(&qp.inbox.claim.claimant.load(Acquire)) {
            let (attr, psn) = (self.state.attr, qp.inbox.psn.load(Relaxed));
            self.open_inbox(&attr, psn).map_err(|_| Cause::PeerNotReady)?;
            self.state.link = None;
        }
        if link.inbox.claim.claimant.load(Acquire) != 0 {
            link.wake();
            return Err(Cause::PeerSilent);
        }
        self.claim(link)
    }

    pub(super) fn claim(&mut self, link: Box<Link>) -> Result<(), Cause> {
        let ours = self.state.extent.as_ref().ok_or(Cause::PeerNotReady)?.name;
        link.inbox.publish_receipt(self.state.responder.receipt);
        link.inbox.claim.reaches.store(link.peer.reachable_pid().is_some().into(), Relaxed);
        link.inbox.claim.claimant.store(ours, Release);
        self.state.link = Some(link);
        self.publish_terms();
        Ok(())
    }

    /// Whether any of its paths stays on this host.
    fn may_be_here(&self) -> bool {
        self.qp.path().to_port != to_port::ELSEWHERE
            || self.state.attr.alt_port_num != 0
            || self.qp.annex.is_some()
    }

    pub(super) fn find_peer(&mut self) -> Result<Arc<Peer>, Cause> {
        if self.state.peer.is_none() && self.state.extent.is_some() && self.may_be_here() {
            let node = &self.qp.node;
            match node.peers.find(node, self.state.attr.dest_qp_num, Duration::ZERO) {
                Err(Errno::AGAIN) => return Err(Cause::PeerSilent),
                found => self.state.peer = found.ok(),
            }
        }
        self.state.peer.clone().ok_or(Cause::PeerUnreachable)
    }
}
