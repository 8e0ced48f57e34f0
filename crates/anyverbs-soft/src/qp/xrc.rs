//! XRC: one send queue pair reaching the shared receive queues of many processes.
//!
//! The sender [calls](super::call) each shared receive queue directly, so no message passes through
//! the process that made the receive queue pair, its *target*. The target only publishes its rules,
//! which the sender applies.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::call::Route;
use super::link::Link;
use super::{Engine, Kind, Qp};
use crate::error::{Error, Result};
use crate::node::{Node, Peer};
use crate::shm::{Inbox, XrcTarget};

/// How long opening a target waits for the process that made it.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(2);

/// The sender's side.
impl Engine<'_> {
    /// Makes the link lead to the shared receive queue `srq_num`. Returns false if that must wait.
    pub(super) fn reach_srq(&mut self, srq_num: u32) -> Result<bool, Cause> {
        let reached = self.reach_target().and_then(|()| self.switch_to(srq_num));
        let obstacle = reached.err().filter(|cause| cause.status() == IBV_WC_RETRY_EXC_ERR);
        self.state.requester.obstacle = obstacle;
        if obstacle.is_some() { Ok(false) } else { reached }
    }

    fn reach_target(&mut self) -> Result<(), Cause> {
        if !self
            .state
            .routes
            .target
            .as_ref()
            .is_some_and(|target| target.inbox.is_open() && !target.peer.has_lost(target.qp_num))
        {
            let target = Link::to(self.find_peer()?, self.state.attr.dest_qp_num, Kind::XrcRecv)?;
            target.check_mutual(self.qp.qp_num)?;
            self.state.routes.target = Some(target);
            self.publish_path();
        }
        if self.state.routes.target.as_ref().is_some_and(|target| !target.is_verified()) {
            self.verify_path()?;
            self.state.routes.target.iter().for_each(|target| {
                target.inbox.claim.claimant.store(1, SeqCst);
                target.wake();
            });
        }
        Ok(())
    }

    /// Requests complete in order, so the link changes only while none is in flight.
    fn switch_to(&mut self, srq_num: u32) -> Result<bool, Cause> {
        match &self.state.link {
            Some(link) if link.qp_num == srq_num && link.is_up() => return Ok(true),
            Some(link) if self.state.requester.is_busy() => {
                return if link.is_up() { Ok(false) } else { self.ensure_link().map(|()| false) };
            }
            _ => {}
        }
        let route = self.state.routes.calls.remove(&srq_num).filter(|route| route.link.is_up());
        let (link, extent, responder) = match route {
            Some(Route { link, way_back: Some((extent, responder)) }) => {
                extent
                    .file()
                    .remap(&self.qp.inbox, extent.name)
                    .map_err(|_| Cause::PeerUnreachable)?;
                self.qp.inbox.set_attention(self.state.attention);
                self.forget_hints();
                (
                    link,
                    self.state.extent.replace(extent),
                    mem::replace(&mut self.state.responder, responder),
                )
            }
            _ => {
                let front = self.find_srq(srq_num)?;
                let fresh =
                    self.qp.node.arena.allocate_inbox().map_err(|_| Cause::PeerUnreachable)?;
                let link = self.call(&front, |inbox| self.introduce(inbox, fresh.name))?;
                let (attr, responder) = (self.state.attr, self.state.responder);
                let extent =
                    self.install_inbox(fresh, &attr, 0).map_err(|_| Cause::PeerUnreachable)?;
                (link, extent, responder)
            }
        };
        if let (Some(link), Some(extent)) = (self.state.link.replace(link), extent) {
            self.state
                .routes
                .calls
                .insert(link.qp_num, Route { link, way_back: Some((extent, responder)) });
        }
        self.publish_terms();
        Ok(true)
    }

    fn find_srq(&mut self, srq_num: u32) -> Result<Box<Link>, Cause> {
        let domain = |link: &Link| link.inbox.terms.domain.load(Relaxed);
        match self.find_front(srq_num, Kind::XrcSrq, self.state.requester.obstacle.is_none()) {
            Ok(front)
                if self.state.routes.target.as_deref().map(domain) == Some(domain(&front)) =>
            {
                Ok(front)
            }
            Err(Cause::PeerSilent) => Err(Cause::PeerSilent),
            _ => Err(Cause::RemoteSrq),
        }
    }

    fn introduce(&self, inbox: &Inbox, way_back: u64) {
        inbox.claim.claimant.store(way_back, Relaxed);
        if let Some(target) = &self.state.routes.target {
            inbox.call.target.store(target.qp_num, Relaxed);
            inbox.call.min_rnr_timer.store(target.inbox.terms.min_rnr_timer.load(Relaxed), Relaxed);
        }
    }

    /// Has the target fail, as it would have if it had refused the request itself.
    pub(super) fn blame_target(&self, cause: Cause) {
        let is_remote = matches!(
            cause.status(),
            IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR
        );
        if let Some(target) = self.state.routes.target.as_ref().filter(|_| is_remote) {
            target.inbox.claim.violation.store(cause as u32, SeqCst);
            target.wake();
        }
    }
}

/// The target's side.
impl Engine<'_> {
    pub(super) fn tend_target(&mut self) {
        let (claim, listing) =
            (&self.qp.inbox.claim, self.qp.node.directory.target(self.qp.qp_num));
        if self.state.is_destroyed {
            return;
        }
        self.follow_peer();
        if claim.claimant.load(Acquire) != 0 {
            self.accept_outside_rts();
        }
        if let Some(cause) = Cause::from_code(claim.violation.load(Acquire)) {
            self.fail_of_violation(cause);
        }
        listing.qp_state.store(self.state.attr.qp_state.0, Release);
        if listing.handles.load(Acquire) == 0 {
            self.destroy();
        }
    }
}

impl Qp {
    pub(super) fn list_target(&self) {
        let listing = self.node.directory.target(self.qp_num);
        listing.handles.store(XrcTarget::CREATOR, Relaxed);
        listing.qp_state.store(IBV_QPS_RESET.0, Relaxed);
        listing.domain.store(self.domain, Release);
    }

    /// Gives up the creator's handle, which destroys any queue pair but a target that has others.
    pub(crate) fn let_go(&self) {
        if self.kind != Kind::XrcRecv {
            return self.destroy();
        }
        self.node.directory.target(self.qp_num).handles.fetch_and(!XrcTarget::CREATOR, SeqCst);
        self.drive(|engine| engine.tend_target());
    }
}

/// A further handle on a target, in this process or another.
pub(crate) struct Reference {
    peer: Arc<Peer>,
    pub(crate) qp_num: u32,
    domain: u64,
}

impl Reference {
    pub(crate) fn open(node: &Node, domain: u64, qp_num: u32) -> Result<Self> {
        let is_held = |peer: &Arc<Peer>| {
            let listing = peer.directory.target(qp_num);
            let one_more = |handles: u32| handles.checked_add(1).filter(|_| handles > 0);
            listing.domain.load(Acquire) == domain
                && listing.handles.fetch_update(SeqCst, SeqCst, one_more).is_ok()
        };
        let peer = node.peers.find(node, qp_num, HANDSHAKE_PATIENCE).ok().filter(is_held);
        let absent =
            || Error::invalid(format_args!("the XRC domain has no receive queue pair {qp_num:#x}"));
        Ok(Self { peer: peer.ok_or_else(absent)?, qp_num, domain })
    }

    /// Nothing, if the target is no more.
    fn listing(&self) -> Option<&XrcTarget> {
        let listing = self.peer.directory.target(self.qp_num);
        (listing.domain.load(Acquire) == self.domain).then_some(listing)
    }

    pub(crate) fn qp_state(&self) -> ibv_qp_state {
        self.listing().map_or(IBV_QPS_ERR, |listing| ibv_qp_state(listing.qp_state.load(Acquire)))
    }

    /// The target itself, if it is in this process.
    pub(crate) fn local(&self, node: &Node) -> Option<Arc<Qp>> {
        node.qp(self.qp_num).filter(|_| node.owns(self.qp_num) && self.listing().is_some())
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        if self.listing().is_some_and(|listing| listing.handles.fetch_sub(1, SeqCst) == 1) {
            self.peer.wake(self.qp_num);
        }
    }
}
