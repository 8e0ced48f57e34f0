//! Calling: how a queue pair reaches a receiver that has many senders.
//!
//! The caller makes an inbox in the commons of the receiver's arena, knocks, and writes to it at
//! once. The receiver answers by giving that inbox an [annex](super::annex).

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use anyverbs_proto::Cause;
use rustix::io::Errno;

use super::backlog::Backlog;
use super::link::Link;
use super::responder::Responder;
use super::{Engine, Kind, State};
use crate::node::Peer;
use crate::shm::{Attention, Extent, Inbox};

/// How long the first request to a process waits for it in place. After that it waits in the queue.
const HANDSHAKE_PATIENCE: Duration = Duration::from_millis(20);

/// The calls that a UD or an XRC queue pair has made.
#[derive(Default)]
pub(super) struct Routes {
    /// By the number called. XRC's present one is the queue pair's link instead.
    pub(super) calls: BTreeMap<u32, Route>,
    /// XRC's link to the receive queue pair, whose rules it follows.
    pub(super) target: Option<Box<Link>>,
    /// For UC and UD, by the number of each receiver that has held up the send queue.
    pub(super) backlogs: BTreeMap<u32, Backlog>,
    /// Kept so that calling in vain does not shake hands each time.
    last_called: Option<Arc<Peer>>,
}

pub(super) struct Route {
    pub(super) link: Box<Link>,
    /// For XRC: our inbox for this call, and how far we have read it.
    pub(super) way_back: Option<(Extent, Responder)>,
}

impl State {
    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        let called = self.routes.calls.values_mut().map(|route| &mut route.link);
        self.link.iter_mut().chain(called).map(|link| &mut **link)
    }
}

impl Routes {
    pub(super) fn forget_ended(&mut self) {
        self.calls.retain(|_, route| route.link.is_up());
        self.last_called = None;
    }
}

impl Engine<'_> {
    /// Finds the inbox at which a queue pair of `kind` is called.
    pub(super) fn find_front(
        &mut self,
        qp_num: u32,
        kind: Kind,
        is_first_try: bool,
    ) -> Result<Box<Link>, Cause> {
        let node = &self.qp.node;
        let patience = if is_first_try { HANDSHAKE_PATIENCE } else { Duration::ZERO };
        let peer = node.peers.find(node, qp_num, patience).map_err(|errno| match errno {
            Errno::AGAIN => Cause::PeerSilent,
            _ => Cause::PeerUnreachable,
        })?;
        self.state.routes.forget_ended();
        self.state.routes.last_called = Some(Arc::clone(&peer));
        Link::to(peer, qp_num, kind)
    }

    /// Calls at `front`. Before anyone can look, `introduce` adds to the new inbox.
    pub(super) fn call(
        &self,
        front: &Link,
        introduce: impl FnOnce(&Inbox),
    ) -> Result<Box<Link>, Cause> {
        let link = Link::for_call(Arc::clone(&front.peer), front.qp_num)?;
        let (inbox, id) = (&*link.inbox, link.id);
        inbox.call.nonce.store(self.qp.node.nonce, Relaxed);
        inbox.call.qp_num.store(self.qp.qp_num, Relaxed);
        // Until there is an annex, every message asks for one.
        inbox.terms.listener.store(front.qp_num, Relaxed);
        inbox.terms.recv_cq.store(front.inbox.terms.recv_cq.load(Relaxed), Relaxed);
        inbox.set_attention(Attention::Asleep);
        inbox.terms.open.store(1, Relaxed);
        introduce(inbox);

        let _ = front.inbox.knock.fetch_update(SeqCst, Relaxed, |earlier| {
            inbox.call.earlier.store(earlier, Relaxed);
            Some(id)
        });
        // The receiver closes and then looks for knocks, so one of us sees the other.
        fence(SeqCst);
        if !front.inbox.is_open() {
            inbox.terms.open.store(0, Relaxed);
            return Err(Cause::PeerNotReady);
        }
        Ok(link)
    }
}
