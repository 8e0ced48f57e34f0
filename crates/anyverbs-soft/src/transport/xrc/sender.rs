//! An XRC send QP.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use crate::host::Peer;
use crate::qp::{Failure, QpCore};
use crate::shm::Extent;
use crate::transport::shm::{Consumed, Link, ShmConn};
use crate::types::QpType;

pub(crate) struct XrcSender {
    /// The connection to the SRQ that was used last.
    pub(in crate::transport) conn: ShmConn,
    /// The link to the receive QP, whose attributes it follows.
    target: Option<Box<Link>>,
    /// The channels to other SRQs, by number.
    idle: BTreeMap<u32, IdleChannel>,
    last_peer: Option<Arc<Peer>>,
}

struct IdleChannel {
    link: Box<Link>,
    /// Our segment for this channel's ACKs and responses, and how far we have read it.
    extent: Extent,
    consumed: Consumed,
}

impl XrcSender {
    pub(in crate::transport) fn new(conn: ShmConn) -> Self {
        Self { conn, target: None, idle: BTreeMap::new(), last_peer: None }
    }

    pub(in crate::transport) fn start(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        core.start_sends(|core| self.start_run(core))?;
        self.conn.fail_if_peer_is_gone(core)
    }

    /// Starts the next requests to one SRQ. Returns false if one has to wait.
    fn start_run(&mut self, core: &mut QpCore) -> Result<bool, Cause> {
        let srq_num = core.sq.next_unsent().map_or(0, |wqe| wqe.destination);
        let reached = self.reach_target(core).and_then(|()| self.switch_to(core, srq_num));
        self.conn.obstacle = reached.err().filter(|cause| cause.status() == IBV_WC_RETRY_EXC_ERR);
        let is_reached = self.conn.obstacle.is_none() && reached?;
        let target = self.target.as_deref().filter(|_| is_reached);
        if let Some((link, target)) = self.conn.link.as_mut().zip(target) {
            link.longest = target.longest;
        }
        let goes_on =
            self.conn.start_run_with(core, target.map(|it| it.segment.attrs.access.load(Relaxed)));
        target.inspect(|target| target.segment.psn.store(core.attr.sq_psn, Relaxed));
        goes_on
    }

    fn reach_target(&mut self, core: &mut QpCore) -> Result<(), Cause> {
        let is_up =
            |target: &Link| target.segment.is_open() && !target.peer.has_lost(target.qp_num);
        if !self.target.as_deref().is_some_and(is_up) {
            let target =
                Link::to(self.conn.peering.find(core)?, core.attr.dest_qp_num, QpType::XrcRecv)?;
            target.check_mutual(core.config.qp_num)?;
            self.target = Some(target);
            self.publish(core);
        }
        if self.target.as_ref().is_some_and(|target| !target.is_verified()) {
            self.follow_peer(core);
            let target = self.target.as_mut().ok_or(Cause::PeerNotReady)?;
            target.verify(core, self.conn.obstacle)?;
            // That counts as the first request, for which a target in RTR raises an event.
            target.segment.producer.segment.store(1, SeqCst);
            target.wake();
        }
        Ok(())
    }

    /// Makes the connection lead to `srq_num`. Returns false if that must wait: requests complete
    /// in order, so it changes only while none is in flight.
    fn switch_to(&mut self, core: &mut QpCore, srq_num: u32) -> Result<bool, Cause> {
        match &self.conn.link {
            Some(link) if link.qp_num == srq_num && link.is_up() => return Ok(true),
            Some(_) if self.conn.is_busy(core) => {
                return self.conn.ensure_link(core).map(|()| false);
            }
            _ => {}
        }
        let (link, earlier) = match self.idle.remove(&srq_num).filter(|it| it.link.is_up()) {
            Some(IdleChannel { link, extent, consumed }) => {
                (link, self.conn.rx.swap(extent, consumed))
            }
            None => {
                let srq = self.find_srq(core, srq_num)?;
                let extent = core
                    .config
                    .nic
                    .host
                    .arena
                    .allocate_segment()
                    .map_err(|_| Cause::PeerUnreachable)?;
                let link = srq.attach(&core.config, |segment| {
                    segment.producer.segment.store(extent.name, Relaxed);
                    if let Some(target) = &self.target {
                        let min_rnr_timer = target.segment.attrs.min_rnr_timer.load(Relaxed);
                        segment.sender.target.store(target.qp_num, Relaxed);
                        segment.sender.min_rnr_timer.store(min_rnr_timer, Relaxed);
                    }
                })?;
                (link, self.conn.rx.install(core, extent, 0))
            }
        };
        let earlier = earlier.map_err(|_| Cause::PeerUnreachable)?;
        if let Some((link, (extent, consumed))) = self.conn.link.replace(link).zip(earlier) {
            self.idle.insert(link.qp_num, IdleChannel { link, extent, consumed });
        }
        self.publish(core);
        Ok(true)
    }

    fn find_srq(&mut self, core: &QpCore, srq_num: u32) -> Result<Box<Link>, Cause> {
        self.idle.retain(|_, channel| channel.link.is_up());
        let domain = |link: &Link| link.segment.attrs.domain.load(Relaxed);
        let may_wait = self.conn.obstacle.is_none();
        match Link::to_receiver(
            &core.config,
            (srq_num, QpType::XrcSrq),
            may_wait,
            &mut self.last_peer,
        ) {
            Ok(srq) if self.target.as_deref().map(domain) == Some(domain(&srq)) => Ok(srq),
            Err(cause @ (Cause::PeerSilent | Cause::PeerOtherLayout | Cause::PeerOldLayout)) => {
                Err(cause)
            }
            _ => Err(Cause::RemoteSrq),
        }
    }

    pub(in crate::transport) fn publish(&mut self, core: &mut QpCore) {
        let has_new_path = self.conn.publish(core);
        if let Some(target) = &mut self.target {
            target.segment.producer.path.store(core.path().to_bits(), Release);
            if has_new_path {
                target.invalidate();
                target.wake();
            }
        }
    }

    pub(in crate::transport) fn follow_peer(&mut self, core: &mut QpCore) {
        let theirs =
            self.target.as_ref().filter(|target| target.is_up()).map(|target| target.path());
        if theirs.is_some_and(|theirs| core.follow_path(theirs)) {
            self.publish(core);
        }
    }

    pub(in crate::transport) fn forget_ended(&mut self) {
        self.idle.retain(|_, channel| channel.link.is_up());
        self.last_peer = None;
    }

    pub(in crate::transport) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        let idle = self.idle.values_mut().map(|channel| &mut *channel.link);
        self.conn.link.as_deref_mut().into_iter().chain(idle)
    }

    /// If the oldest request has failed at the responder, the target fails too, as it would have if
    /// it had refused the request itself.
    pub(in crate::transport) fn close(&mut self, core: &mut QpCore, send: Option<Cause>) {
        let is_remote = |cause: &Cause| {
            matches!(
                cause.status(),
                IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR
            )
        };
        if let Some((target, cause)) = self.target.take().zip(send.filter(is_remote)) {
            target.segment.producer.violation.store(cause as u32, SeqCst);
            target.wake();
        }
        self.idle.clear();
        self.conn.close(core);
    }
}
