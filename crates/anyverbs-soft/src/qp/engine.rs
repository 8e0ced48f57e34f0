//! A queue pair's guarded state, and what the requester and the responder have in common.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::Cause;
use anyverbs_sys::*;

use super::link::Link;
use super::requester::Requester;
use super::responder::Responder;
use super::timer::Timer;
use super::{Qp, RecvQueue, SendQueue};
use crate::device::{Cq, Cqe};
use crate::memory::RegionCache;
use crate::node::{Node, Peer};
use crate::shm::{Attention, Extent};

pub(super) struct State {
    pub(super) attr: ibv_qp_attr,
    pub(super) send_queue: SendQueue,
    pub(super) recv_queue: RecvQueue,
    pub(super) regions: RegionCache,
    pub(super) requester: Requester,
    pub(super) responder: Responder,
    pub(super) timer: Timer,
    /// What backs the inbox while it is open.
    pub(super) extent: Option<Extent>,
    pub(super) attention: Attention,
    /// Whether the destination address is on this host.
    pub(super) is_local: bool,
    pub(super) peer: Option<Arc<Peer>>,
    pub(super) link: Option<Box<Link>>,
    /// A completion found its queue full.
    pub(super) lost_completion: bool,
}

impl State {
    pub(super) fn new(
        node: &Arc<Node>,
        qp_num: u32,
        pd: u32,
        send_queue: SendQueue,
        recv_queue: RecvQueue,
    ) -> Self {
        Self {
            attr: ibv_qp_attr::default(),
            send_queue,
            recv_queue,
            regions: RegionCache::new(Arc::clone(node), qp_num, pd),
            requester: Requester::default(),
            responder: Responder::default(),
            timer: Timer::default(),
            extent: None,
            attention: Attention::Parked,
            is_local: false,
            peer: None,
            link: None,
            lost_completion: false,
        }
    }
}

/// A queue pair, locked.
pub(super) struct Engine<'a> {
    pub(super) qp: &'a Qp,
    pub(super) state: &'a mut State,
    /// The completion queue whose poll this is, and the completions it is about to return.
    pub(super) poll: Option<(&'a Cq, &'a mut Vec<Cqe>)>,
    /// Whether any request has advanced.
    pub(super) moved: bool,
}

impl<'a> Engine<'a> {
    #[inline(always)]
    pub(super) fn new(
        qp: &'a Qp,
        state: &'a mut State,
        poll: Option<(&'a Cq, &'a mut Vec<Cqe>)>,
    ) -> Self {
        Self { qp, state, poll, moved: false }
    }

    /// Does what must be done before the lock is released.
    #[inline(always)]
    pub(super) fn finish(&mut self) {
        if self.qp.hints.nudged.load(Relaxed) {
            self.serve();
        }
        if self.state.lost_completion {
            self.die_of_overrun();
        }
        self.state.timer.moved |= self.moved;
    }

    /// Runs `work`, and finishes. Sending and polling spell this out, so that their short cuts are
    /// not left behind a call to a closure.
    #[inline(always)]
    pub(super) fn run<T>(
        qp: &'a Qp,
        state: &'a mut State,
        poll: Option<(&'a Cq, &'a mut Vec<Cqe>)>,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut engine = Self::new(qp, state, poll);
        let result = work(&mut engine);
        engine.finish();
        result
    }

    #[inline(always)]
    pub(super) fn complete(&mut self, cq: &Cq, cqe: Cqe) {
        let polled = self.poll.as_mut().filter(|(polled, _)| ptr::eq(*polled, cq));
        let ready = polled.map(|(_, ready)| &mut **ready);
        if !cq.push(Cqe { qp_num: self.qp.qp_num, ..cqe }, ready) {
            self.state.lost_completion = true;
        }
    }

    pub(super) fn raise(&self, event: ibv_event_type) {
        self.qp.context.events.push(&self.qp.source, event);
    }

    #[cold]
    fn die_of_overrun(&mut self) {
        if self.state.attr.qp_state != IBV_QPS_ERR {
            self.enter_error(None, None);
            self.raise(IBV_EVENT_QP_FATAL);
        }
        self.state.lost_completion = false;
    }

    /// Moves to Error. The oldest send and the oldest receive fail with the causes given, and the
    /// rest are flushed.
    #[cold]
    pub(super) fn enter_error(&mut self, send: Option<Cause>, recv: Option<Cause>) {
        // A completion gives the buffer back, so the peer must be out of it first.
        self.disconnect();
        self.state.attr.qp_state = IBV_QPS_ERR;
        // The failure comes before the flushes that it causes.
        if recv.is_some() {
            self.flush_receives(recv);
        }
        self.flush_sends(send);
        self.flush_receives(None);
        self.moved = true;
    }

    pub(super) fn flush_sends(&mut self, mut first: Option<Cause>) {
        while let Some(wqe) = self.state.send_queue.pop() {
            let failure = first.take().or(Some(Cause::Flushed));
            let cqe = Cqe { failure, ..wqe.completion() };
            self.complete(&self.qp.send_cq, cqe);
        }
        self.update_awaiting();
    }

    pub(super) fn flush_receives(&mut self, mut first: Option<Cause>) {
        while let Some(wqe) = self.state.recv_queue.pop() {
            let failure = first.take().or(Some(Cause::Flushed));
            let cqe =
                Cqe { wr_id: wqe.wr_id, opcode: IBV_WC_RECV.0 as u8, failure, ..Cqe::default() };
            self.complete(&self.qp.recv_cq, cqe);
        }
    }

    /// Moves to Reset, which forgets every request without a completion.
    pub(super) fn reset(&mut self) {
        self.disconnect();
        self.state.attr = ibv_qp_attr::default();
        self.state.send_queue.clear();
        self.state.recv_queue.clear();
        self.update_awaiting();
    }
}
