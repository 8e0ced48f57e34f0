//! A queue pair's guarded state, and what the requester and the responder have in common.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_proto::{Cause, Pacer};
use anyverbs_sys::*;

use super::call::Routes;
use super::link::Link;
use super::requester::Requester;
use super::responder::Responder;
use super::tagged::Arrival;
use super::timer::Timer;
use super::watch::Strict;
use super::wire::Wire;
use super::{Kind, Qp, RecvQueue, SendQueue, SendWqe};
use crate::device::{Context, Cq, Cqe};
use crate::error::announce;
use crate::extensions::Counters;
use crate::limits::{MAX_MESSAGE, MAX_QP};
use crate::memory::RegionCache;
use crate::node::{Contact, Peer};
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
    /// The longest message that both ends would cut into the same packets.
    pub(super) longest: u32,
    /// As in [`PathEnd`](crate::shm::PathEnd).
    pub(super) migrations: u8,
    pub(super) pacer: Option<Pacer>,
    /// Whether each request is looked at as it is posted.
    pub(super) is_watched: bool,
    pub(super) strict: Option<Box<Strict>>,
    pub(super) counters: Counters,
    /// On a tag-matching queue, what becomes of the message in progress.
    pub(super) arrival: Option<Arrival>,
    pub(super) peer: Option<Arc<Peer>>,
    /// Keeps the handshake with the peer's process going.
    pub(super) contact: Option<Arc<Contact>>,
    pub(super) link: Option<Box<Link>>,
    /// In place of all these, if the peer is reached through UDP.
    pub(super) wire: Option<Box<Wire>>,
    pub(super) routes: Routes,
    pub(super) annexes: Vec<Arc<Qp>>,
    /// Whether it is on its shared receive queue's list of those who wait.
    pub(super) awaits_srq: bool,
    /// A completion found its queue full.
    pub(super) lost_completion: bool,
    pub(super) is_destroyed: bool,
}

impl State {
    pub(super) fn new(
        context: &Context,
        regions: RegionCache,
        send_queue: SendQueue,
        recv_queue: RecvQueue,
    ) -> Self {
        Self {
            attr: ibv_qp_attr::default(),
            send_queue,
            recv_queue,
            regions,
            requester: Requester::default(),
            responder: Responder::default(),
            timer: Timer::default(),
            extent: None,
            attention: Attention::Parked,
            longest: MAX_MESSAGE,
            migrations: 0,
            pacer: None,
            is_watched: context.settings.is_strict || context.faults.fails_requests(),
            strict: context.settings.is_strict.then(Box::default),
            counters: Counters::default(),
            arrival: None,
            peer: None,
            contact: None,
            link: None,
            wire: None,
            routes: Routes::default(),
            annexes: Vec::new(),
            awaits_srq: false,
            lost_completion: false,
            is_destroyed: false,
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
    /// The number that its completions bear.
    pub(super) public_num: u32,
}

impl<'a> Engine<'a> {
    #[inline(always)]
    pub(super) fn new(
        qp: &'a Qp,
        state: &'a mut State,
        poll: Option<(&'a Cq, &'a mut Vec<Cqe>)>,
    ) -> Self {
        Self { qp, state, poll, moved: false, public_num: qp.public_num }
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
        if !cq.push(Cqe { qp_num: self.public_num, ..cqe }, ready) {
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
        send.inspect(|&cause| self.blame_target(cause));
        // A completion gives the buffer back, so the peer must be out of it first.
        self.disconnect();
        self.abandon_message();
        let from = std::mem::replace(&mut self.state.attr.qp_state, IBV_QPS_ERR);
        // The failure comes before the flushes that it causes.
        if recv.is_some() {
            self.flush_receives(recv);
        }
        self.flush_sends(send);
        self.flush_receives(None);
        self.moved = true;
        self.fail_front();
        if self.qp.uses_srq && from != IBV_QPS_ERR {
            self.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    /// Fails the oldest send. That stops only the send queue of an unreliable queue pair.
    #[cold]
    pub(super) fn fail_send(&mut self, cause: Cause) {
        if self.qp.kind.is_reliable() {
            return self.enter_error(Some(cause), None);
        }
        self.state.attr.qp_state = IBV_QPS_SQE;
        self.state.attr.sq_draining = 0;
        self.state.requester = Requester::default();
        self.restart_wire();
        self.flush_sends(Some(cause));
        self.moved = true;
    }

    /// Completes a request with `cause`, or flushes it.
    fn fail(&mut self, cq: &Cq, cqe: Cqe, cause: Option<Cause>) {
        if let Some(cause) = cause {
            self.state.counters.last_error = cause as u32;
            announce(cause.explain(ibv_wc_opcode(cqe.opcode.into()), self.public_num));
        }
        self.complete(cq, Cqe { failure: cause.or(Some(Cause::Flushed)), ..cqe });
    }

    pub(super) fn flush_sends(&mut self, mut first: Option<Cause>) {
        while let Some(wqe) = self.state.send_queue.pop() {
            match first.take() {
                cause if wqe.has(SendWqe::OWN) => {
                    self.end_own(&wqe, cause.or(Some(Cause::Flushed)))
                }
                cause => {
                    let cqe = self.end_strict(&wqe, false);
                    self.fail(&self.qp.send_cq, cqe, cause);
                }
            }
        }
        self.update_awaiting();
    }

    pub(super) fn flush_receives(&mut self, mut first: Option<Cause>) {
        loop {
            if let Some(srq) = self.qp.own_srq() {
                srq.take(&mut self.state.recv_queue, None);
            }
            let Some(wqe) = self.state.recv_queue.pop() else { break };
            let cqe = Cqe { wr_id: wqe.wr_id, opcode: IBV_WC_RECV.0 as u8, ..Cqe::default() };
            self.fail(&self.qp.recv_cq, cqe, first.take());
        }
    }

    /// Moves to Reset, which forgets every request without a completion.
    pub(super) fn reset(&mut self) {
        self.disconnect();
        self.return_tagged_buffers();
        self.reset_strict();
        self.state.attr = ibv_qp_attr::default();
        (self.state.migrations, self.state.pacer) = (0, None);
        match &self.qp.srq {
            Some(srq) if self.qp.uses_srq => srq.restore(&mut self.state.recv_queue),
            Some(own) => own.clear(),
            None => {}
        }
        self.state.send_queue.clear();
        self.state.recv_queue.clear();
        self.update_awaiting();
    }

    /// Returns false if that has been done already.
    pub(super) fn destroy(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.state.is_destroyed, true);
        if is_first {
            let qp = self.qp;
            self.reset();
            self.state.regions.clear();
            if qp.kind == Kind::XrcRecv {
                qp.node.directory.target(qp.qp_num).domain.store(0, Relaxed);
            }
            qp.node.qps.remove(qp.qp_num as usize % MAX_QP);
        }
        is_first
    }
}
