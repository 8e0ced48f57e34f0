//! A QP whose lock is held. All changes of its state are made here.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyverbs_proto::Cause;
use anyverbs_proto::transition::state_name;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::Qp;
use super::qp::{SERVICE, TICK};
use super::timer::Timer;
use crate::cq::Sink;
use crate::error::{Error, Result, announce};
use crate::host::Contact;
use crate::qp::{Failure, QpCore};
use crate::shm::NotifyMode;
use crate::transport::{Occasion, RoceConn, Transport, Wait, switch};
use crate::types::QpType;
use crate::udp::Packets;
use crate::wq::{RecvQueue, SendQueue};

/// Enough turns of a responder to empty a full ring.
const TURNS_PER_RING: usize = 8;

pub(super) struct QpState {
    pub(super) core: QpCore,
    pub(super) transport: Transport,
    pub(super) timer: Timer,
}

impl QpState {
    pub(super) fn new(core: QpCore) -> Self {
        Self { core, transport: Transport::Closed, timer: Timer::default() }
    }
}

pub(super) struct Locked<'a> {
    pub(super) qp: &'a Qp,
    pub(super) core: &'a mut QpCore,
    pub(super) transport: &'a mut Transport,
    pub(super) timer: &'a mut Timer,
}

/// The data path.
impl<'a> Locked<'a> {
    #[inline(always)]
    fn new(qp: &'a Qp, QpState { core, transport, timer }: &'a mut QpState) -> Self {
        Self { qp, core, transport, timer }
    }

    #[inline(always)]
    pub(super) fn run<T>(
        qp: &'a Qp,
        state: &'a mut QpState,
        work: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut locked = Self::new(qp, state);
        let result = work(&mut locked);
        locked.finish(false);
        result
    }

    /// Works on behalf of a poll. Returns whether anything advanced.
    #[inline(never)]
    pub(super) fn poll(
        qp: &'a Qp,
        state: &'a mut QpState,
        sink: &mut Sink,
        reads_ack: bool,
    ) -> bool {
        let (before, mut this) = (state.core.progress, Self::new(qp, state));
        let is_hot = qp.hints.is_hot_for_recv.load(Relaxed);
        let mode = if is_hot { NotifyMode::Polled } else { NotifyMode::Parked };
        let outcome = this.transport.progress(this.core, sink, Some(mode), reads_ack);
        this.conclude(outcome);
        this.finish(true);
        let has_advanced = this.core.progress != before;
        // Over UDP a tick has work to do even then.
        if has_advanced && !matches!(this.transport, Transport::Roce(_)) {
            qp.hints.is_tended.store(true, Relaxed);
        }
        has_advanced
    }

    /// Follows the fast path of a poll, if that has left something to do.
    #[cold]
    pub(super) fn end_poll(qp: &'a Qp, state: &'a mut QpState) {
        let mut this = Self::new(qp, state);
        this.conclude(Ok(()));
        this.finish(true);
    }

    /// Does what must be done before the lock is released.
    #[inline(always)]
    fn finish(&mut self, is_poll: bool) {
        if self.qp.has_loose_ends(self.core) {
            self.finish_slowly(is_poll);
        }
    }

    #[cold]
    fn finish_slowly(&mut self, is_poll: bool) {
        let deferred = self.qp.hints.deferred.load(Relaxed);
        if deferred & SERVICE != 0 {
            self.serve(is_poll);
        }
        if deferred & TICK != 0 {
            self.tick(true);
        }
        if self.core.has_lost_completion && self.core.attr.qp_state != IBV_QPS_ERR {
            self.enter_error(None, None);
            self.core.raise(IBV_EVENT_QP_FATAL);
        }
        self.core.has_lost_completion = false;
        self.core.check_drained();
    }

    /// Makes sure that someone will see to the requests that have not completed.
    #[inline(always)]
    pub(super) fn update_wait(&mut self) {
        let wait = self.transport.wait(self.core);
        self.qp.hints.set_wait(wait);
        if !self.qp.is_watched(self.core, wait) {
            self.attract_attention();
        }
    }

    #[inline(never)]
    fn attract_attention(&mut self) {
        if !self.qp.hints.is_hot_for_send.load(Relaxed) {
            self.core.config.send_cq.bell().ring(self.core.config.qp_num);
        }
        self.core.request_ticks();
    }

    /// Acts on the outcome of a transport's turn, and starts the requests that it has let go.
    #[inline(always)]
    pub(super) fn conclude<T: Default>(&mut self, outcome: Result<T, Failure>) -> T {
        let value = outcome.unwrap_or_else(
            #[inline(always)]
            |failure| {
                self.fail(failure);
                T::default()
            },
        );
        if self.core.sq.has_unsent() {
            self.start();
        }
        self.update_wait();
        value
    }

    #[inline(never)]
    fn start(&mut self) {
        if let Err(failure) = self.transport.start(self.core) {
            self.fail(failure);
        } else if self.transport.is_copying() && self.core.config.send_cq.is_armed() {
            // The program is about to sleep, so no poll will go on with it.
            self.wake_service_thread();
        }
    }

    /// Has `fill` add requests to the send queue, and starts them even if it then fails.
    pub(super) fn enqueue(
        &mut self,
        fill: &mut dyn FnMut(&mut SendQueue) -> Result<()>,
    ) -> Result<()> {
        let state = self.core.attr.qp_state;
        if !matches!(state, IBV_QPS_RTS | IBV_QPS_SQD | IBV_QPS_SQE | IBV_QPS_ERR) {
            let state = state_name(state);
            return Err(Error::invalid(format_args!(
                "the queue pair is in {state}; connect it first"
            )));
        }
        let posted = self.core.enqueue(self.qp.hints.freed.load(Relaxed), fill);
        if matches!(state, IBV_QPS_SQE | IBV_QPS_ERR) {
            self.core.flush_sends(None);
        } else if !self.core.is_strict() && self.core.sq.has_unsent() {
            self.start();
            self.transport.note_post(self.core);
        }
        self.update_wait();
        if self.core.is_strict() && self.core.sq.has_unsent() {
            self.qp.hints.set_wait(Wait::Poll);
        }
        posted
    }

    /// Has `fill` add to a receive queue that may be empty.
    pub(super) fn post_recv(
        &mut self,
        fill: &mut dyn FnMut(&mut RecvQueue) -> Result<()>,
    ) -> Result<()> {
        self.core.check_post_recv()?;
        let was_empty = self.core.rq.len() == 0;
        // An unreliable message that came while there was no receive must not get this one.
        if was_empty && !self.core.config.qp_type.is_reliable() {
            self.deliver_or_drop();
        }
        // A program that has received messages may keep its queue full by posting until refused.
        let is_in_use = self.core.counters.received_messages > 0;
        let posted = fill(&mut self.core.rq).map_err(|error| match error.0.errno {
            Errno::NOMEM if is_in_use => error.routine(),
            _ => error,
        });
        if self.core.attr.qp_state == IBV_QPS_ERR {
            self.core.flush_receives(None);
        } else if was_empty && self.transport.awaits_receive() {
            self.resume();
        }
        posted
    }

    /// Delivers or drops what has arrived, as a card would have by now.
    pub(super) fn deliver_or_drop(&mut self) {
        for _ in 0..TURNS_PER_RING {
            match self.transport.catch_up(self.core, false) {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => self.fail(failure),
            }
        }
    }

    /// Goes on with the requests that waited for a receive.
    pub(super) fn resume(&mut self) {
        let outcome = self.transport.catch_up(self.core, false);
        if self.conclude(outcome) {
            self.wake_service_thread();
        }
    }

    fn wake_service_thread(&self) {
        self.core.config.nic.host.wake(self.core.config.qp_num);
    }

    /// Wakes the peers that have left requests unread.
    pub(super) fn kick(&mut self) {
        let outcome = self.transport.kick(self.core);
        self.conclude(outcome);
    }

    /// Answers a peer that has woken the service thread.
    pub(super) fn serve(&mut self, is_poll: bool) {
        let is_woken = self.qp.hints.deferred.fetch_and(!SERVICE, SeqCst) & SERVICE != 0;
        self.follow_switch_to_udp();
        let outcome = self.transport.serve(self.core, is_woken);
        let has_more = self.conclude(outcome) || self.transport.is_copying();
        if has_more && !self.has_poller(is_poll) {
            self.wake_service_thread();
        }
        self.update_target();
    }

    /// Works for a program that is not polling, and has peers wake us from now on.
    pub(super) fn serve_for_program(&mut self) {
        let before = self.core.progress;
        self.serve(false);
        if self.core.progress != before && !self.has_poller(false) {
            self.transport.stop_polling(self.core, NotifyMode::Asleep);
            let outcome = self.transport.catch_up(self.core, true);
            if self.conclude(outcome) {
                self.wake_service_thread();
            }
        }
        self.qp.hints.has_waiting_poller.store(false, Relaxed);
    }

    /// Whether a program is polling, and will go on. If it stops after all, its peer asks again.
    fn has_poller(&self, is_poll: bool) -> bool {
        (is_poll || self.qp.hints.has_waiting_poller.load(Relaxed))
            && !self.core.config.recv_cq.is_armed()
    }

    /// Returns how many of the packets it has not dropped.
    pub(super) fn receive(&mut self, packets: &mut Packets) -> usize {
        let find_srq = |srq_num| self.qp.engine.xrc_srq(srq_num);
        let outcome = match self.transport {
            Transport::Roce(roce) => roce.receive(self.core, packets, &find_srq),
            Transport::TimeWait(time_wait) => Ok(time_wait.receive(self.core, packets)),
            Transport::Datagram(datagram) if self.core.config.qp_type == QpType::Ud => {
                datagram.receive_packet(self.core, packets).map(usize::from)
            }
            _ => Ok(0),
        };
        let taken = outcome.unwrap_or_else(|failure| {
            self.fail(failure);
            self.update_target();
            packets.len()
        });
        self.core.counters.drops += (packets.len() - taken) as u64;
        taken
    }

    /// Sends what packets have made due. Returns whether an ACK or a credit is held back.
    pub(super) fn answer(&mut self, occasion: Occasion) -> bool {
        let (engine, qp_num) = (&self.qp.engine, self.qp.config.qp_num);
        let holds_back = match self.transport {
            Transport::Roce(roce) => {
                let outcome = roce.answer(self.core, occasion, &|srq_num| engine.xrc_srq(srq_num));
                if let Some(delay) = roce.time_to_next_slice()
                    && !std::mem::replace(&mut roce.has_alarm, true)
                {
                    // A tick may take only a twentieth of the service thread's time.
                    let owner = Arc::downgrade(engine);
                    let qp = move || owner.upgrade()?.qp(qp_num);
                    engine
                        .host
                        .service
                        .set_alarm(delay, move || _ = qp().map(|qp| qp.send_slice()));
                }
                let holds_back = outcome.unwrap_or_else(|failure| {
                    self.fail(failure);
                    self.update_target();
                    false
                });
                self.update_wait();
                holds_back
            }
            Transport::Datagram(datagram) => {
                let holds_back = datagram.answer(self.core, occasion);
                self.conclude(Ok(holds_back))
            }
            _ => false,
        };
        if holds_back {
            self.core.request_ticks();
        }
        holds_back
    }

    pub(super) fn for_each_core(&mut self, mut each: impl FnMut(&mut QpCore)) {
        each(self.core);
        self.transport.for_each_inner_core(each);
    }
}

/// Changes of state.
impl Locked<'_> {
    #[cold]
    pub(super) fn fail(&mut self, failure: Failure) {
        match failure {
            Failure::Send(cause) if self.core.can_fail_over(cause) => {
                self.transport.migrate(self.core);
                match self.transport {
                    Transport::Roce(roce) => {
                        roce.send(self.core, true).unwrap_or_else(|it| self.fail(it))
                    }
                    _ => self.start(),
                }
            }
            Failure::Send(cause) if self.core.config.qp_type.is_reliable() => {
                self.enter_error(Some(cause), None)
            }
            // That stops only the send queue of an unreliable QP.
            Failure::Send(cause) => {
                (self.core.attr.qp_state, self.core.attr.sq_draining) = (IBV_QPS_SQE, 0);
                self.transport.abandon_send(self.core);
                self.core.flush_sends(Some(cause));
            }
            Failure::Receive(cause) => self.enter_error_after_ack(Some(cause)),
            Failure::Violation(cause) => {
                // The cause comes before the event that says that the last receive is taken.
                self.core.report_violation(cause);
                self.enter_error_after_ack(None);
            }
        }
        self.update_wait();
    }

    /// What the peer has acknowledged did succeed, and must not be flushed.
    pub(super) fn enter_error_after_ack(&mut self, recv: Option<Cause>) {
        match self.transport.read_ack(self.core) {
            Err(Failure::Send(cause)) => self.enter_error(Some(cause), recv),
            _ => self.enter_error(None, recv),
        }
    }

    pub(super) fn enter_error(&mut self, send: Option<Cause>, recv: Option<Cause>) {
        self.transport.close(self.core, send);
        self.core.enter_error(send, recv);
        self.update_wait();
    }

    pub(super) fn reset(&mut self) {
        self.transport.close(self.core, None);
        self.core.reset();
        self.update_wait();
    }

    /// Returns false if that has been done already.
    pub(super) fn destroy(&mut self) -> bool {
        let is_first = !std::mem::replace(&mut self.timer.is_destroyed, true);
        if is_first {
            self.reset();
            let config = &self.qp.config;
            config.nic.memory.orphan_windows(config.qp_num);
            self.core.mrs.clear();
            if config.qp_type == QpType::XrcRecv {
                super::xrc::unlist_target(config);
            }
            self.qp.remove_from_table();
        }
        is_first
    }

    /// Shows an XRC receive QP's state to those who have it open, and destroys it if none is left.
    pub(super) fn update_target(&mut self) {
        let is_live_target =
            self.core.config.qp_type == QpType::XrcRecv && !self.timer.is_destroyed;
        if is_live_target && !super::xrc::publish_state(&self.core.config, self.core.attr.qp_state)
        {
            self.destroy();
        }
    }

    /// Switches to UDP, if the peer asks for that or has another shared-memory layout.
    pub(super) fn follow_switch_to_udp(&mut self) {
        let (config, attr) = (&self.qp.config, self.core.attr);
        let requester = switch::requester(config);
        let has_met_other_layout = self.qp.engine.has_met_other_layout.load(SeqCst);
        let switched = match &mut *self.transport {
            _ if requester.is_none() && !has_met_other_layout => return,
            Transport::Datagram(_) if config.qp_type == QpType::Ud => {
                switch::listen_if_wanted(config, attr.port_num, has_met_other_layout)
            }
            transport => {
                let Some(contact) = transport.idle_peering(self.core) else { return };
                let needs_udp =
                    contact.is_some_and(Contact::needs_udp) && !config.nic.fabric.is_infiniband;
                if requester != Some(attr.dest_qp_num) && !needs_udp {
                    return;
                }
                let attr =
                    ibv_qp_attr { rq_psn: transport.rq_psn().unwrap_or(attr.rq_psn), ..attr };
                RoceConn::open(config, &attr, None).map(|mut roce| {
                    self.transport.close(self.core, None);
                    roce.restart(self.core);
                    (*self.transport, self.core.counters.uses_udp) = (Transport::Roce(roce), true);
                    self.conclude(Ok(()));
                })
            }
        };
        if let Err(error) = switched {
            announce(format_args!("cannot follow a peer to UDP: {}", error.0.reason));
        }
    }
}
