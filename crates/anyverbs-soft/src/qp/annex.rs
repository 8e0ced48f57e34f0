//! Annexes: how a receiver with many senders keeps to rings that have one producer.
//!
//! A UD or raw-packet queue pair, or an XRC shared receive queue, is a *front*. For each sender
//! that [calls](super::call) it makes a hidden queue pair, which responds as any other does and
//! takes its receives from the front's queue. A front may wait for an annex's lock, never the
//! reverse.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::link::Link;
use super::{Blueprint, Engine, Kind, Qp};
use crate::error::Result;
use crate::limits::{self, MAX_QP};
use crate::os::Shared;
use crate::shm::{Extent, Inbox};

pub(super) struct Annex {
    pub(super) front: Arc<Qp>,
    /// The queue pair that the program takes its completions to be from.
    pub(super) public_num: u32,
    /// The nonce of the caller's node.
    caller: u64,
}

impl Qp {
    /// Readies a front that no program moves through the states.
    pub(super) fn take_calls(&self) -> Result<()> {
        self.drive(|engine| {
            engine.open_inbox(&ibv_qp_attr { qp_state: IBV_QPS_RTS, ..Default::default() }, 0)
        })
    }

    /// Whether this annex has no more to do, once it has delivered what its caller left.
    fn is_forsaken(&self) -> bool {
        let is_ended = self.inbox.call.has_ended.load(SeqCst) != 0 || !self.inbox.is_open();
        if !is_ended && self.annex.as_ref().is_some_and(|it| self.node.guests.include(it.caller)) {
            return false;
        }
        self.drive(|engine| engine.settle());
        self.kind.is_reliable() || !self.has_mail()
    }
}

/// The front's side.
impl Engine<'_> {
    pub(super) fn tend_annexes(&mut self) {
        self.heed_annexes();
        self.answer_calls();
        let forsaken: Vec<_> = self.state.annexes.extract_if(.., |it| it.is_forsaken()).collect();
        forsaken.iter().for_each(|annex| self.state.dismiss(annex));
    }

    /// Moves to Error if an annex has.
    pub(super) fn heed_annexes(&mut self) {
        if self.qp.hints.has_failed.load(Acquire) {
            self.enter_error(None, None);
        }
    }

    /// A call that cannot be answered is closed, and what it brought is lost.
    pub(super) fn answer_calls(&mut self) {
        for (extent, inbox) in self.take_knocks() {
            let annex = self
                .qp
                .node
                .qp(self.qp.qp_num)
                .and_then(|front| open_annex(front, extent, &inbox).ok());
            self.state.annexes.extend(annex);
        }
    }

    /// The inbox is closed already.
    pub(super) fn close_annexes(&mut self) {
        fence(SeqCst);
        drop(self.take_knocks());
        std::mem::take(&mut self.state.annexes).iter().for_each(|annex| self.state.dismiss(annex));
        self.qp.hints.has_failed.store(false, Relaxed);
    }

    fn take_knocks(&self) -> Vec<(Extent, Shared<Inbox>)> {
        let (arena, knock) = (&self.qp.node.arena, &self.qp.inbox.knock);
        let mut next = if knock.load(SeqCst) == 0 { 0 } else { knock.swap(0, SeqCst) };
        let calls = std::iter::from_fn(|| {
            let extent = arena.adopt_inbox(next)?;
            let inbox = arena.file.map::<Inbox>(next).ok()?;
            // Cutting the chain keeps a corrupt one from going round.
            next = inbox.call.earlier.swap(0, Relaxed);
            Some((extent, inbox))
        });
        calls.take(MAX_QP).collect()
    }
}

fn open_annex(front: Arc<Qp>, extent: Extent, inbox: &Inbox) -> Result<Arc<Qp>> {
    let (call, context) = (&inbox.call, Arc::clone(&front.context));
    let (kind, public_num) = match front.kind {
        Kind::Ud | Kind::Raw => (Kind::UdAnnex, front.qp_num),
        _ => (Kind::XrcAnnex, call.target.load(Relaxed)),
    };
    // An XRC caller applies its receive queue pair's access flags itself.
    let remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    let attr = ibv_qp_attr {
        qp_state: IBV_QPS_RTS,
        dest_qp_num: call.qp_num.load(Relaxed),
        qp_access_flags: if kind == Kind::XrcAnnex { remote } else { 0 },
        max_dest_rd_atomic: limits::QP.max_dest_rd_atomic as u8,
        min_rnr_timer: call.min_rnr_timer.load(Relaxed) as u8,
        ..Default::default()
    };
    let blueprint =
        Blueprint { srq: front.srq.clone(), ..Blueprint::bare(kind, front.pd, &front.recv_cq) };
    let annex = Annex { front, public_num, caller: call.nonce.load(Relaxed) };
    let annex = Qp::create(&context, blueprint, Some(annex))?;
    let opened = annex.drive(|engine| {
        engine.install_inbox(extent, &attr, 0)?;
        // Either the caller now rings the annex, or this finds its message.
        fence(SeqCst);
        engine.serve();
        Ok(())
    });
    opened.inspect_err(|_| annex.destroy()).map(|()| annex)
}

/// The annex's side.
impl Engine<'_> {
    /// Has a UD front follow its annex to Error.
    pub(super) fn fail_front(&self) {
        if let (Kind::UdAnnex, Some(Annex { front, .. })) = (self.qp.kind, &self.qp.annex) {
            front.hints.has_failed.store(true, SeqCst);
            front.node.wake(front.qp_num);
        }
    }

    /// An XRC caller has an inbox for each call, and has named this one's.
    pub(super) fn link_to_caller(&mut self) -> Result<(), Cause> {
        let id = self.qp.inbox.claim.claimant.load(Acquire);
        let link = Link::new(self.find_peer()?, self.state.attr.dest_qp_num, id)?;
        if id == 0 || !link.is_up() { Err(Cause::PeerNotReady) } else { self.claim(link) }
    }
}
