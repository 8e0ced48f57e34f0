//! Pairing a queue pair's inbox with its peer's, and getting the peer's attention.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::Engine;
use super::direct::Reach;
use super::requester::Requester;
use super::responder::Responder;
use crate::error::Result;
use crate::node::Peer;
use crate::os::Shared;
use crate::shm::{Attention, Inbox, Producer, Receipt};

/// A claim on the peer's inbox: the right to write to it, and where we stand in it.
pub(super) struct Link {
    pub(super) peer: Arc<Peer>,
    pub(super) qp_num: u32,
    /// The inbox's offset in the peer's arena, which no later inbox will have.
    pub(super) id: u64,
    pub(super) inbox: Shared<Inbox>,
    pub(super) requests: Producer,
    pub(super) responses: Producer,
    /// Whether our PSN has been found to be the one that the peer expects.
    pub(super) in_sequence: bool,
    pub(super) reach: Reach,
}

impl Link {
    #[inline(always)]
    pub(super) fn is_up(&self) -> bool {
        self.inbox.is_open() && !self.peer.is_gone()
    }

    pub(super) fn wake(&self) {
        self.peer.wake(self.qp_num);
    }

    /// Has the requests just published noticed. `unpolled` says that they consume no receive, so
    /// that the peer's program has no reason to be polling.
    #[inline(always)]
    pub(super) fn announce_requests(&self, unpolled: bool) {
        fence(SeqCst);
        let attention = self.inbox.attention();
        let bell = self.peer.directory.bell(self.inbox.terms.recv_cq.load(Relaxed));
        if attention != Attention::Polled {
            bell.ring(self.qp_num);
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
        // Touching an inbox after its owner freed it brings pages back.
        if !self.inbox.is_open() {
            self.inbox.discard(|inbox| inbox);
        }
    }
}

impl Engine<'_> {
    /// Takes a fresh inbox that expects `psn`, and lists it. On failure nothing has changed.
    pub(super) fn open_inbox(&mut self, attr: &ibv_qp_attr, psn: u32) -> Result<()> {
        let qp = self.qp;
        let extent = qp.node.arena.allocate(size_of::<Inbox>())?;
        let old = self.state.extent.is_some().then(|| qp.inbox.terms.open.swap(0, Release));
        if let Err(errno) = qp.inbox.remap(std::os::fd::AsFd::as_fd(extent.file()), extent.offset) {
            old.inspect(|&open| qp.inbox.terms.open.store(open, Release));
            return Err(errno.into());
        }
        self.state.attr = *attr;
        self.state.responder = Responder::default();
        self.forget_hints();
        let terms = &qp.inbox.terms;
        terms.peer_qp_num.store(attr.dest_qp_num, Relaxed);
        terms.pd.store(qp.pd, Relaxed);
        terms.pulls.store((!qp.served).into(), Relaxed);
        terms.send_cq.store(qp.send_cq.index, Relaxed);
        terms.recv_cq.store(qp.recv_cq.index, Relaxed);
        qp.inbox.psn.store(psn, Relaxed);
        self.state.attention = Attention::Parked;
        qp.inbox.set_attention(Attention::Parked);
        self.publish_terms();
        terms.open.store(1, Release);
        qp.node.directory.inbox(qp.qp_num).store(extent.offset, Release);
        self.state.extent = Some(extent);
        Ok(())
    }

    /// Tells the peer of the attributes that can change during a connection.
    pub(super) fn publish_terms(&mut self) {
        let attr = &self.state.attr;
        // The first request to reach a queue pair in ReadyToReceive raises an event, so it is
        // served.
        let established = attr.qp_state != IBV_QPS_RTR || self.state.responder.established;
        let access = match attr.max_dest_rd_atomic {
            _ if self.qp.served || !established => 0,
            0 => attr.qp_access_flags & IBV_ACCESS_REMOTE_WRITE,
            _ => attr.qp_access_flags,
        };
        self.qp.inbox.terms.direct_access.store(access, Relaxed);
        if let Some(link) = &self.state.link {
            link.inbox.claim.rnr_retry.store(attr.rnr_retry.into(), Relaxed);
        }
    }

    fn forget_hints(&self) {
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
        if let Some(_extent) = self.state.extent.take() {
            self.state.attr.rq_psn = qp.inbox.psn.load(Relaxed);
            qp.node.directory.inbox(qp.qp_num).store(0, Relaxed);
            qp.inbox.terms.open.store(0, Release);
            // A peer that is stuck even so can only write to memory that is still open to it.
            let _ = qp.node.shut_out(|target| target.qp_num == qp.qp_num);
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
        let peer = self.find_peer()?;
        if peer.is_gone() {
            return Err(Cause::PeerGone);
        }
        let id = peer.directory.inbox(qp_num).load(Acquire);
        let is_old = self.state.link.as_ref().is_some_and(|link| link.id == id);
        // What went to an earlier inbox will never be acknowledged, so it has to time out.
        if id == 0 || is_old || self.state.requester.is_busy() {
            return Err(Cause::PeerNotReady);
        }
        let link = Box::new(Link {
            inbox: peer.arena.map(id).map_err(|_| Cause::PeerUnreachable)?,
            peer,
            qp_num,
            id,
            requests: Producer::new(),
            responses: Producer::new(),
            in_sequence: false,
            reach: Reach::default(),
        });
        if !link.inbox.is_open() {
            return Err(Cause::PeerNotReady);
        }
        if link.inbox.terms.peer_qp_num.load(Relaxed) != qp.qp_num {
            return Err(Cause::PeerConnectedElsewhere);
        }

        // If either side was reset, the other's inbox is spent, and its owner has to replace it.
        if ![0, id].contains(&qp.inbox.claim.claimant.load(Acquire)) {
            let (attr, psn) = (self.state.attr, qp.inbox.psn.load(Relaxed));
            self.open_inbox(&attr, psn).map_err(|_| Cause::PeerNotReady)?;
            self.state.link = None;
        }
        let ours = self.state.extent.as_ref().ok_or(Cause::PeerNotReady)?.offset;
        if link.inbox.claim.claimant.load(Acquire) != 0 {
            link.wake();
            return Err(Cause::PeerNotReady);
        }
        link.inbox.publish_receipt(self.state.responder.receipt);
        link.inbox.claim.claimant.store(ours, Release);
        self.state.link = Some(link);
        self.publish_terms();
        Ok(())
    }

    fn find_peer(&mut self) -> Result<Arc<Peer>, Cause> {
        if self.state.peer.is_none() && self.state.is_local {
            let node = &self.qp.node;
            match node.peers.find(node, self.state.attr.dest_qp_num, Duration::ZERO) {
                Err(Errno::AGAIN) => return Err(Cause::PeerSilent),
                found => self.state.peer = found.ok(),
            }
        }
        self.state.peer.clone().ok_or(Cause::PeerUnreachable)
    }
}
