//! A connection in shared memory: our RX segment, a link to the peer's, and the two roles.

use std::mem;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use anyverbs_proto::{Cause, timer};
use anyverbs_sys::*;

use super::post::{post_eager, post_one_sided};
use super::requester::Requester;
use super::responder::{BUDGET, Ends, Responder, SLOT_COST};
use super::{Link, Peering, Rx, rendezvous};
use crate::cq::Sink;
use crate::error::Result;
use crate::qp::{Failure, QpCore, ResponderError};
use crate::shm::{MAX_EAGER, NotifyMode, Payload};
use crate::transport::{LEAST_SILENCE, Stall, Wait};
use crate::types::QpType;
use crate::wq::{SendList, SendRequest};

pub(crate) struct ShmConn {
    pub(in crate::transport) rx: Rx,
    pub(in crate::transport) link: Option<Box<Link>>,
    pub(in crate::transport) peering: Peering,
    /// Why the next request cannot start, if the connection is at fault.
    pub(in crate::transport) obstacle: Option<Cause>,
    pub(super) requester: Requester,
    responder: Responder,
    /// Whether the responder has found that nothing rules [`Self::receive_eager`] out.
    is_receiving_fast: bool,
    /// Whether a message has come since the last post.
    has_received: bool,
    /// Whether the peer's process had yet to answer the handshake at the last tick.
    awaited_handshake: bool,
}

/// The data path.
impl ShmConn {
    /// The fast path of posting: starts the leading requests of `list` that need not wait in the
    /// send queue. Returns what that queue waits for.
    #[inline(always)]
    pub(crate) fn post(&mut self, core: &mut QpCore, list: &mut impl SendList) -> Wait {
        let is_clear = core.sq.sent() == core.sq.len() && self.requester.fetches == 0;
        let Some(link) = self.link.as_deref_mut().filter(|link| is_clear && link.is_fast()) else {
            return Wait::Ack;
        };
        if !list.may_begin(&core.sq) {
            return Wait::Ack;
        }
        if post_eager(core, link, list, self.rx.consumed.ack.requests) {
            link.segment.psn.store(core.attr.sq_psn, Relaxed);
            link.notify_requests(false);
            core.note_progress();
            self.note_post(core);
        } else if core.sq.len() == 0 {
            if let Some(write) = list.front().filter(|it| it.opcode() == IBV_WR_RDMA_WRITE) {
                link.expect_write(write.remote());
            }
            post_one_sided(core, link, list);
            link.segment.psn.store(core.attr.sq_psn, Relaxed);
            return Wait::Nothing;
        }
        self.wait()
    }

    /// The fast path of polling: delivers the eager messages at the head of the ring straight to
    /// the poll, and completes the sends that they acknowledge. Returns false if it has done
    /// nothing.
    #[inline(always)]
    pub(crate) fn receive_eager(&mut self, core: &mut QpCore, sink: &mut Sink) -> bool {
        let Some(link) = self.link.as_deref_mut().filter(|_| self.is_receiving_fast) else {
            return false;
        };
        let (ring, start) = (&self.rx.probe.segment().requests, self.rx.consumed.ack.requests);
        let (mut position, had_sent) = (start, core.sq.sent() > 0);
        // The last message was answered, so this one may be.
        if !self.has_received {
            link.requests.expect_push(&link.segment.requests);
        }
        while let Some((slot, ack)) = ring.peek(position) {
            // A SEND completes before the reply that it caused.
            if core.sq.sent() > 0 {
                link.requests.acknowledge(ack);
                self.requester.wait = Wait::Ack;
                if !core.complete_plain_sends(link.requests.consumed(), sink) {
                    break;
                }
            }
            let header = slot.header();
            if header.payload() != Payload::Eager || !sink.takes(&core.config.recv_cq) {
                break;
            }
            let Some(bytes) = slot.eager_bytes(header, ring) else { break };
            let Some(cqe) = core.receive_in_place(header, bytes) else { break };
            sink.write(cqe);
            position = position.wrapping_add(1);
            if position.wrapping_sub(start) == BUDGET / SLOT_COST || sink.has_filled_array() {
                break;
            }
        }
        if position == start {
            // A poll of the send CQ leaves a reply to the poll that can take it at once.
            let is_left = sink.is_done_with(&core.config.recv_cq)
                || (had_sent && !sink.is_poll_of(&core.config.recv_cq));
            return is_left && core.sq.sent() == 0;
        }
        // Built apart, since a load of the whole word would stall behind a store to its half.
        let ack = self.rx.consumed.ack.with_requests(position);
        self.rx.consumed.ack = ack;
        self.rx.probe.set_cursor(position);
        link.notify_ack(ack);
        self.has_received = true;
        core.note_progress();
        true
    }

    /// One message that follows one from the peer is taken for a turn in a conversation.
    #[inline(always)]
    pub(in crate::transport) fn note_post(&mut self, core: &QpCore) {
        let is_alone = core.sq.len() == 1 && core.sq.sent() == 1 && self.requester.fetches == 0;
        if mem::take(&mut self.has_received) && is_alone {
            self.requester.wait = Wait::Reply;
        } else if self.requester.wait == Wait::Reply {
            self.requester.wait = Wait::Ack;
        }
    }

    #[inline(always)]
    pub(in crate::transport) fn wait(&self) -> Wait {
        self.requester.wait
    }

    /// Acts on what the peer has written. Returns whether there is more.
    #[inline(always)]
    pub(in crate::transport) fn progress(
        &mut self,
        core: &mut QpCore,
        sink: &mut Sink,
        reads_ack: bool,
    ) -> Result<bool, Failure> {
        if reads_ack {
            self.read_ack(core, sink)?;
        }
        if self.rx.probe.has_request() { self.respond(core, sink) } else { Ok(false) }
    }

    /// Acts on the peer's ACK word.
    #[inline(never)]
    pub(in crate::transport) fn read_ack(
        &mut self,
        core: &mut QpCore,
        sink: &mut Sink,
    ) -> Result<(), Failure> {
        let (ack, segment) = (self.rx.probe.take_ack(), self.rx.probe.segment());
        let Some(link) = self.link.as_deref_mut() else { return Ok(()) };
        link.responses.acknowledge_low(ack.responses);
        if link.requests.acknowledge(ack.requests) {
            core.note_progress();
        }
        self.requester.retire(core, (link, segment, &mut self.rx.consumed), sink)?;
        if segment.copy_request.is_pending() {
            rendezvous::help_receiver(core, link, segment, sink.is_poll());
        }
        match ack.nak {
            1.. if self.is_busy(core) => Err(Failure::Send(cause_of_nak(core, ack.nak))),
            _ => Ok(()),
        }
    }

    /// Carries out the requests in the ring, in order. Returns whether the budget ran out.
    #[inline(never)]
    fn respond(&mut self, core: &mut QpCore, sink: &mut Sink) -> Result<bool, Failure> {
        let is_usual = self.is_linked_to_producer()
            && core.attr.qp_state == IBV_QPS_RTS
            && !self.responder.rnr.is_waiting();
        if !is_usual && !self.prepare_to_respond(core) {
            return Ok(false);
        }
        self.is_receiving_fast =
            is_usual && self.rx.mode() == NotifyMode::Polled && !core.matches_tags;
        let is_linked = is_usual || self.is_linked_to_producer();
        let mut link = self.link.as_deref_mut().filter(|_| is_linked);
        let Rx { probe, consumed, .. } = &mut self.rx;
        let (segment, before) = (probe.segment(), consumed.ack);
        let (mut spent, mut stop) = (0, None);
        while spent < BUDGET
            && let Some((slot, ack)) = segment.requests.peek(consumed.ack.requests)
        {
            if core.sq.sent() > 0
                && let Some(link) = &mut link
            {
                link.requests.acknowledge(ack);
                self.requester.retire(core, (link, segment, consumed), sink)?;
            }
            if sink.is_done_with(&core.config.recv_cq) {
                break;
            }
            let ends = Ends { segment, ack: &mut consumed.ack, link: link.as_deref_mut() };
            let (cqe, len) = match self.responder.execute(core, ends, slot) {
                Ok(done) => done,
                Err(error) => {
                    let ends = Ends { segment, ack: &mut consumed.ack, link: link.as_deref_mut() };
                    stop = self.responder.judge(core, ends, error, sink);
                    if stop.is_some() {
                        break;
                    }
                    (None, 0)
                }
            };
            consumed.ack.requests = consumed.ack.requests.wrapping_add(1);
            // The program may exit as soon as it sees the completion. This also lets the sender
            // refill the bulk area while the next fragment is placed.
            if let Some(link) =
                link.as_ref().filter(|_| len > MAX_EAGER || !sink.takes(&core.config.recv_cq))
            {
                link.segment.store_ack(consumed.ack);
            }
            cqe.into_iter().for_each(|cqe| core.complete_receive(cqe, sink));
            self.responder.rnr.end();
            spent += SLOT_COST + len.min(BUDGET);
        }
        probe.set_cursor(consumed.ack.requests);
        if let Some(error) = stop {
            return self.stop_responding(core, error, before.to_bits());
        }
        if spent > 0 {
            self.has_received = true;
            core.note_progress();
            link.inspect(|link| link.notify_ack(consumed.ack));
        }
        Ok(spent >= BUDGET)
    }

    /// Whether our link leads to whoever wrote to our segment.
    #[inline(always)]
    pub(in crate::transport) fn is_linked_to_producer(&self) -> bool {
        let producer = self.rx.segment().producer.segment.load(Acquire);
        self.link.as_ref().is_some_and(|link| link.name == producer)
    }

    /// Returns whether requests can be carried out now.
    #[cold]
    fn prepare_to_respond(&mut self, core: &mut QpCore) -> bool {
        let linked = if self.is_linked_to_producer() { Ok(()) } else { self.ensure_link(core) };
        // The handshake is under way, and nothing could be acknowledged or answered.
        if linked == Err(Cause::PeerSilent) && self.peering.peer.is_none() {
            return false;
        }
        // A request that has found no receive arrives only by a retry, which takes a sender.
        if core.config.qp_type.is_reliable()
            && self.responder.rnr.is_waiting()
            && self.link.as_ref().is_some_and(|link| !link.is_up())
        {
            self.rx.probe.ignore_requests(self.rx.consumed.ack.requests);
            return false;
        }
        if self.rx.probe.has_request() && core.note_request() {
            self.publish(core);
        }
        true
    }

    /// Ends a turn of the responder at a request that was not carried out. `before` is the ACK word
    /// with which the turn began.
    #[cold]
    fn stop_responding(
        &mut self,
        core: &mut QpCore,
        error: ResponderError,
        before: u64,
    ) -> Result<bool, Failure> {
        self.is_receiving_fast = false;
        if let Some(cause) = error.nak().filter(|_| core.config.qp_type.is_reliable()) {
            self.rx.consumed.ack.nak = cause as u8;
            self.rx.probe.ignore_requests(self.rx.consumed.ack.requests);
        }
        if self.rx.consumed.ack.to_bits() != before {
            core.note_progress();
            if let Some(link) = self.link.as_ref().filter(|_| self.is_linked_to_producer()) {
                link.notify_ack(self.rx.consumed.ack);
            }
        }
        error.failure().map_or(Ok(false), Err)
    }

    /// Starts the next queued requests of an RC or UC QP. Returns false if one has to wait.
    pub(super) fn start_run(&mut self, core: &mut QpCore) -> Result<bool, Cause> {
        self.obstacle = self.reach_peer(core).err();
        self.start_run_with(core, self.obstacle.is_none().then_some(!0))
    }

    /// The same, to a responder that allows the access flags given, or that cannot be reached.
    pub(in crate::transport) fn start_run_with(
        &mut self,
        core: &mut QpCore,
        allowed: Option<ibv_access_flags>,
    ) -> Result<bool, Cause> {
        if self.requester.wait == Wait::Poll {
            self.requester.wait = Wait::Ack;
        }
        if let Some((link, allowed)) = self.link.as_deref_mut().zip(allowed) {
            return self.requester.start_run(core, (link, &self.rx), allowed);
        }
        // A card finds a local error before it finds that nobody answers.
        if !self.is_busy(core) {
            let wqe = *core.sq.wqe(0);
            core.check_limits(&wqe)?;
            core.check_keys(0, 0)?;
        }
        Ok(false)
    }

    pub(in crate::transport) fn start(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        core.start_sends(|core| self.start_run(core))?;
        self.fail_if_peer_is_gone(core)
    }
}

/// Linking.
impl ShmConn {
    pub(in crate::transport) fn new(rx: Rx, peering: Peering) -> Self {
        Self {
            rx,
            link: None,
            peering,
            obstacle: None,
            requester: Requester::default(),
            responder: Responder::default(),
            is_receiving_fast: false,
            has_received: false,
            awaited_handshake: false,
        }
    }

    /// Whether the peer has requests that it has not acknowledged.
    pub(in crate::transport) fn is_busy(&self, core: &QpCore) -> bool {
        core.sq.sent() > 0 || self.requester.offset > 0
    }

    /// Makes sure that there is a live link with a good path.
    pub(super) fn reach_peer(&mut self, core: &mut QpCore) -> Result<(), Cause> {
        self.ensure_link(core)?;
        if self.link.as_ref().is_some_and(|link| !link.is_verified()) {
            self.follow_peer(core);
            self.link.as_mut().map_or(Ok(()), |link| link.verify(core, self.obstacle))?;
        }
        Ok(())
    }

    /// Makes sure that there is a live link, or says why there is none yet.
    pub(in crate::transport) fn ensure_link(&mut self, core: &mut QpCore) -> Result<(), Cause> {
        let (qp_type, qp_num) = (core.config.qp_type, core.attr.dest_qp_num);
        let producer = self.rx.segment().producer.segment.load(Acquire);
        let link = match (qp_type, &self.link) {
            (_, Some(link)) if link.is_up() => return Ok(()),
            (_, Some(link)) if link.peer.is_gone() => return Err(Cause::PeerGone),
            // What went to an earlier segment will never be acknowledged, so it has to time out.
            _ if self.is_busy(core) || self.rx.name().is_none() => return Err(Cause::PeerNotReady),
            (QpType::Rc | QpType::Uc, _) => Link::to(self.peering.find(core)?, qp_num, qp_type)?,
            // An XRC sender has a segment for each of its channels, and has named this one's.
            (QpType::XrcSrq, None) => {
                let link = Link::new(self.peering.find(core)?, qp_num, producer, false)?;
                return if link.is_up() {
                    self.attach(core, link)
                } else {
                    Err(Cause::PeerNotReady)
                };
            }
            _ => return Err(Cause::PeerNotReady),
        };
        link.check_mutual(core.config.qp_num)?;

        // If either side was reset, the other's segment is spent, and its owner has to replace it.
        if ![0, link.name].contains(&self.rx.segment().producer.segment.load(Acquire)) {
            self.rx.renew(core).map_err(|_| Cause::PeerNotReady)?;
            (self.link, self.responder) = (None, Responder::default());
        }
        if link.segment.producer.segment.load(Acquire) != 0 {
            link.wake();
            return Err(Cause::PeerSilent);
        }
        self.attach(core, link)
    }

    /// Becomes the producer of the segment that `link` leads to.
    fn attach(&mut self, core: &mut QpCore, link: Box<Link>) -> Result<(), Cause> {
        let (producer, ours) = (&link.segment.producer, self.rx.name().ok_or(Cause::PeerNotReady)?);
        link.segment.store_ack(self.rx.consumed.ack);
        producer.reads_private.store(link.peer.reachable_pid().is_some().into(), Relaxed);
        producer.segment.store(ours, Release);
        self.link = Some(link);
        self.publish(core);
        Ok(())
    }

    /// Tells the peer of our attributes, and has the next request check both ends again.
    pub(in crate::transport) fn publish(&mut self, core: &mut QpCore) -> bool {
        let has_new_path = self.rx.publish(core);
        self.is_receiving_fast = false;
        if let Some(link) = &mut self.link {
            link.segment.producer.rnr_retry.store(core.attr.rnr_retry.into(), Relaxed);
            link.invalidate();
            if has_new_path {
                link.wake();
            }
        }
        has_new_path
    }

    /// Catches up with what the peer of an RC or UC QP has done about migration.
    pub(in crate::transport) fn follow_peer(&mut self, core: &mut QpCore) {
        let theirs = self.link.as_ref().filter(|link| link.is_up()).map(|link| link.path());
        if theirs.is_some_and(|theirs| core.follow_path(theirs)) {
            self.publish(core);
        }
    }

    /// Answers a peer that has woken us, with a sign of life if nothing else. `is_retry` says that
    /// it has, and it is not our own tick. Returns whether there is more to do.
    pub(in crate::transport) fn serve(
        &mut self,
        core: &mut QpCore,
        is_retry: bool,
    ) -> Result<bool, Failure> {
        if is_retry {
            self.responder.rnr.note_retry();
        }
        let has_more = self.progress(core, &mut Sink::none(), true)?;
        if let (Ok(()), Some(link)) = (self.ensure_link(core), &self.link) {
            self.rx.consumed.ack.bump();
            link.segment.store_ack(self.rx.consumed.ack);
        }
        Ok(has_more)
    }

    #[inline(always)]
    pub(in crate::transport) fn set_notify_mode(&mut self, mode: NotifyMode) {
        self.is_receiving_fast &= !self.rx.set_mode(mode);
    }

    /// Whether a request waits for a receive.
    pub(in crate::transport) fn awaits_receive(&self) -> bool {
        self.responder.rnr.is_waiting()
    }

    pub(in crate::transport) fn close(&mut self, core: &mut QpCore) {
        (self.link, self.peering) = (None, Peering::default());
        core.mrs.abandon();
        self.rx.close(core);
    }
}

/// Timeouts of reliable requests. A peer's process is known to be alive here, so the time for which
/// it is paused does not count.
impl ShmConn {
    /// Wakes a peer that has left requests unacknowledged.
    pub(in crate::transport) fn kick(&mut self, core: &mut QpCore) -> Result<(), Failure> {
        if self.is_busy(core) {
            self.obstacle = self.ensure_link(core).err();
            self.link.iter().filter(|_| self.obstacle.is_none()).for_each(|link| link.wake());
            self.fail_if_peer_is_gone(core)?;
        }
        Ok(())
    }

    /// Fails at once if the peer is dead, since no retry could succeed.
    pub(in crate::transport) fn fail_if_peer_is_gone(
        &mut self,
        core: &mut QpCore,
    ) -> Result<(), Failure> {
        match self.obstacle {
            Some(cause @ Cause::PeerGone) if core.attr.timeout != 0 => self.time_out(core, cause),
            _ => Ok(()),
        }
    }

    pub(in crate::transport) fn time_out(
        &mut self,
        core: &mut QpCore,
        cause: Cause,
    ) -> Result<(), Failure> {
        // The peer's last act may have been to acknowledge, or to refuse. The fence keeps its ACK
        // word from being read before its death was.
        fence(Acquire);
        self.read_ack(core, &mut Sink::none())?;
        if core.sq.startable() > 0 { Err(Failure::Send(cause)) } else { Ok(()) }
    }

    /// Whether the requests wait only for the peer's process to run. One that runs and cannot
    /// answer, for lack of memory for example, is not waited for.
    pub(in crate::transport) fn is_peer_paused(&self, core: &QpCore) -> bool {
        let qp_type = core.config.qp_type;
        match (self.obstacle, &self.peering.peer) {
            // Its service thread has not taken our last wake-up.
            (Some(Cause::PeerSilent), Some(peer)) if qp_type != QpType::XrcSend => {
                peer.directory.service.holds(core.attr.dest_qp_num)
            }
            // It has not answered the handshake.
            (Some(Cause::PeerSilent), _) => true,
            (Some(_), _) => false,
            // With a link to us, it would change its ACK word at each wake-up.
            _ if qp_type.is_reliable() && self.is_linked_to_producer() => self.is_busy(core),
            _ => self.link.as_ref().is_some_and(|link| link.is_wake_pending()),
        }
    }

    pub(in crate::transport) fn stall(&mut self, core: &QpCore) -> Stall {
        let awaits_handshake =
            self.obstacle == Some(Cause::PeerSilent) && self.peering.peer.is_none();
        let has_died = mem::replace(&mut self.awaited_handshake, awaits_handshake)
            && self.obstacle == Some(Cause::PeerUnreachable)
            && !core.config.nic.host.is_local_qp(core.attr.dest_qp_num);
        let cause =
            if has_died { Cause::PeerGone } else { self.obstacle.unwrap_or(Cause::PeerSilent) };
        let retries = u32::from(core.attr.retry_cnt) + 1;
        let timeout = timer::ack_timeout(core.attr.timeout).map(|each| match cause {
            Cause::PeerGone => Default::default(),
            Cause::PeerSilent => (each * retries).max(LEAST_SILENCE),
            _ => each * retries,
        });
        // The ACK word changes over a broken path too, where no sign of life could arrive.
        let sign_of_life = (cause == Cause::PeerSilent).then(|| self.rx.probe.last_ack());
        Stall { cause, timeout, sign_of_life }
    }
}

#[cold]
fn cause_of_nak(core: &mut QpCore, code: u8) -> Cause {
    match Cause::from_code(code.into()) {
        // A receiver that fetches the oldest request sees only that its key is no longer listed.
        Some(Cause::LocalKey) => core.check_keys(0, 0).err().unwrap_or(Cause::LocalKey),
        cause => cause.unwrap_or(Cause::BadResponse),
    }
}
