//! When UC and UD lose a message.
//!
//! A send completes as soon as it is in the receiver's ring. A card drops a message that finds no
//! receive, and so does this, but a card never waits for a core. So that a stream survives its
//! receiver's being descheduled, both sides wait a while for each other before anything is lost.
//! For a receiver that stays away longer, the sender keeps a [backlog](super::backlog).

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_proto::{Cause, Psn};

use super::backlog::Overflow;
use super::request::gather;
use super::requester::check;
use super::responder::NotReady;
use super::stopwatch::Stopwatch;
use super::{Engine, Qp, SendWqe, State};
use crate::memory::Denial;
use crate::os::Span;
use crate::shm::{Carrier, Receipt, Record};

/// So many messages in a row without a loss are a stream.
const STREAM: u32 = 32;
/// How long a stream's message waits for a receive, while the program has completions to poll.
const RECEIVER_PATIENCE: Duration = Duration::from_millis(400);
/// How long a sender waits for room before it starts a backlog. It outlasts the receiver's patience.
const SENDER_PATIENCE: Duration = Duration::from_millis(500);
/// The same if the receiver is paused, and datagrams to others wait too.
const PAUSED_PATIENCE: Duration = Duration::from_millis(20);
/// How long it waits with a full backlog before it drops messages.
const FULL_BACKLOG_PATIENCE: Duration = Duration::from_secs(12);
/// Enough rounds of the responder to empty a full ring.
const ROUNDS: usize = 8;

/// The sender's side.
impl Engine<'_> {
    /// Starts a run of a UC queue pair's requests. Returns false if the next has to wait.
    pub(super) fn start_unreliable(&mut self) -> Result<bool, Cause> {
        self.read_receipt();
        let is_behind = self.flush_backlog(self.state.attr.dest_qp_num);
        if !is_behind && self.start_run()? {
            return Ok(true);
        }
        if !self.may_start() {
            return Ok(false);
        }
        let State { requester, send_queue, regions, attr, routes, .. } = self.state;
        let may_arrive = is_behind || matches!(requester.obstacle, None | Some(Cause::PeerSilent));
        let backlog = routes.backlogs.get_mut(&attr.dest_qp_num).filter(|_| may_arrive);
        if may_arrive && backlog.is_none() {
            return Ok(false);
        }
        let (wqe, data) = send_queue.get(0);
        check(wqe, attr)?;
        regions.check(wqe.list(data), 0).map_err(Denial::local)?;
        if let Some(backlog) = backlog {
            let (SendWqe { remote_addr, rkey, len: total, .. }, offset) = (*wqe, requester.offset);
            let rest =
                Record { remote_addr, rkey, total, offset, len: total - offset, operands: [0; 2] };
            let fill = |at, room: Span| gather(wqe, data, regions, at, room).map_err(Denial::local);
            if !backlog.add(wqe.header(Carrier::Bulk), rest, fill)? {
                return Ok(false);
            }
        }
        attr.sq_psn = Psn::new(attr.sq_psn).after(wqe.len, attr.path_mtu).get();
        requester.offset = 0;
        self.retire_oldest();
        Ok(true)
    }

    /// The receiver that holds up the send queue.
    pub(super) fn awaited_receiver(&self) -> u32 {
        let State { requester, attr, .. } = &self.state;
        requester.recipients.last().map_or(attr.dest_qp_num, |last| last.qp_num)
    }

    /// How long the send queue waits for that receiver, whose process may be paused.
    pub(super) fn sender_patience(&mut self, is_paused: bool) -> Duration {
        let receiver = self.awaited_receiver();
        let State { requester, send_queue, routes, .. } = self.state;
        if routes.backlogs.get(&receiver).is_some_and(|it| it.overflow != Overflow::Wait) {
            return FULL_BACKLOG_PATIENCE;
        }
        let holds_up_others = is_paused
            && self.qp.kind.is_unconnected()
            && (requester.recipients.len() > 1
                || (0..send_queue.len()).any(|at| send_queue.wqe(at).destination != receiver));
        if holds_up_others { PAUSED_PATIENCE } else { SENDER_PATIENCE }
    }

    /// From now on, keeps what that receiver has no room for. If that is so already, the backlog is
    /// full, and what does not fit it is dropped.
    pub(super) fn stop_waiting(&mut self) {
        let backlog = self.backlog(self.awaited_receiver());
        backlog.overflow =
            if backlog.overflow == Overflow::Wait { Overflow::Keep } else { Overflow::Drop };
        self.start_requests();
    }

    /// Sends the backlogs, and wakes the receivers that are not polling, since no send waits for
    /// their acknowledgement.
    pub(super) fn chase_receivers(&mut self) {
        self.read_receipt();
        self.flush_backlogs();
        for link in self.state.links().filter(|link| !link.requests.is_empty()) {
            if link.is_call {
                link.requests.acknowledge(Receipt(link.inbox.receipt()).requests());
            }
            link.chase();
        }
    }
}

impl Qp {
    pub(super) fn settle(&self) {
        self.drive(|engine| engine.settle());
    }

    /// Drops the packets that came while there was no receive, before one is posted.
    #[inline(never)]
    pub(super) fn settle_packets(&self) {
        let is_empty = || {
            self.srq
                .as_ref()
                .map_or_else(|| self.state.lock().recv_queue.len() == 0, |srq| srq.is_empty())
        };
        if self.recv_cq.is_networked.load(Relaxed) && is_empty() {
            self.node.settle_network();
        }
    }
}

/// The receiver's side.
impl Engine<'_> {
    /// Delivers or drops what has arrived, as a card would have by now.
    #[inline(never)]
    pub(super) fn settle(&mut self) {
        if self.qp.kind.is_unconnected() {
            self.answer_calls();
            self.state
                .annexes
                .iter()
                .filter(|annex| annex.has_mail())
                .for_each(|annex| annex.settle());
        } else if self.qp.has_mail() {
            let _ = (0..ROUNDS).all(|_| self.progress(false));
        }
    }

    /// Whether the message that has found no receive is to wait for one.
    pub(super) fn holds_message(&mut self) -> bool {
        let cq = &*self.qp.recv_cq;
        let is_idle = self.poll.as_ref().is_some_and(|(polled, ready)| {
            std::ptr::eq(*polled, cq) && ready.is_empty() && !cq.has_queued()
        });
        let responder = &mut self.state.responder;
        if responder.unbroken < STREAM || is_idle {
            return false;
        }
        let (now, is_first) = (Instant::now(), responder.not_ready.is_none());
        let waiting = responder.not_ready.get_or_insert(NotReady::Timed(Stopwatch::start(now)));
        let NotReady::Timed(time) = waiting else { return false };
        let holds = time.lap(now) < RECEIVER_PATIENCE;
        if is_first {
            self.watch();
        }
        holds
    }

    /// Whether a message waits so. The ticks keep its time.
    pub(super) fn is_holding_message(&self) -> bool {
        !self.qp.kind.is_reliable() && self.state.responder.not_ready.is_some()
    }
}
