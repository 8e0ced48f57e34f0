//! Who does a queue pair's work: a poller if there is one, else the service thread.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, fence};
use std::{hint, mem, ptr};

use super::{Engine, Kind, Qp};
use crate::device::{Cq, Cqe};
use crate::shm::Attention;

/// What the send queue waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Awaiting {
    Nothing,
    /// An acknowledgement that will probably come with the peer's next message.
    Reply,
    Receipt,
    /// Nothing from the peer: the acknowledgement has come, and completing the requests was put
    /// off.
    Retirement,
    /// Something of which nothing tells: room for a datagram, or a poll to start it in strict mode.
    Room,
}

impl Qp {
    #[inline(always)]
    pub(crate) fn has_mail(&self) -> bool {
        self.inbox.requests.peek(self.hints.cursor.load(Relaxed)).is_some()
            && !self.hints.halted.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn has_new_receipt(&self) -> bool {
        self.inbox.receipt() != self.hints.receipt.load(Relaxed)
    }

    #[inline(always)]
    pub(crate) fn awaiting(&self) -> Awaiting {
        match self.hints.awaiting.load(Relaxed) {
            0 => Awaiting::Nothing,
            1 => Awaiting::Reply,
            2 => Awaiting::Receipt,
            3 => Awaiting::Retirement,
            _ => Awaiting::Room,
        }
    }

    pub(crate) fn completes_sends_on(&self, cq: &Cq) -> bool {
        ptr::eq(&*self.send_cq, cq)
    }

    /// The hints that say whether `cq` looks at this queue pair: none, one or both.
    fn hot_flags(&self, cq: &Cq) -> impl Iterator<Item = &AtomicBool> {
        let roles =
            [(&self.send_cq, &self.hints.hot_for_send), (&self.recv_cq, &self.hints.hot_for_recv)];
        roles.into_iter().filter(move |(own, _)| ptr::eq(&***own, cq)).map(|(_, flag)| flag)
    }

    /// Notes that `cq` will look at this queue pair. Returns false if it did already, or may not.
    pub(crate) fn adopt(&self, cq: &Cq) -> bool {
        self.hot_flags(cq).filter(|flag| !flag.swap(true, Relaxed)).count() > 0
    }

    /// Lets `cq` stop looking, unless there is work.
    pub(crate) fn park(&self, cq: &Cq) -> bool {
        let Some(mut state) = self.state.try_lock() else { return false };
        Engine::run(self, &mut state, None, |engine| {
            if ptr::eq(&*self.recv_cq, cq) && engine.state.attention == Attention::Polled {
                engine.set_attention(Attention::Parked);
                fence(SeqCst);
            }
            let awaits = self.completes_sends_on(cq) && self.awaiting() != Awaiting::Nothing;
            let is_idle = !awaits && !self.has_mail();
            if is_idle {
                self.hot_flags(cq).for_each(|flag| flag.store(false, Relaxed));
            }
            is_idle
        })
    }

    /// Works on behalf of a poll of `cq`, which may look `spins` more times for a short message.
    /// Returns whether anything advanced.
    #[inline(always)]
    pub(crate) fn poll(
        &self,
        cq: &Cq,
        ready: &mut Vec<Cqe>,
        read_receipt: bool,
        spins: u32,
    ) -> bool {
        // A program that has armed the queue will sleep if this poll finds nothing.
        let locked = if cq.is_armed() { Some(self.state.lock()) } else { self.state.try_lock() };
        let Some(mut state) = locked else {
            self.hints.is_wanted.store(true, Relaxed);
            return false;
        };
        let mut engine = Engine::new(self, &mut state, Some((cq, ready)));
        engine.note_poll();
        let is_own = ptr::eq(cq, &*self.recv_cq);
        if read_receipt
            || !if is_own {
                engine.try_receive::<true>(spins)
            } else {
                engine.try_receive_aside(spins)
            }
        {
            engine.progress(read_receipt);
        }
        engine.finish();
        engine.moved
    }

    /// The poller has waited long: the peer may not be polling, or be there at all.
    #[cold]
    pub(crate) fn nag(&self, cq: &Cq, ready: &mut Vec<Cqe>) {
        let Some(mut state) = self.state.try_lock() else { return };
        Engine::run(self, &mut state, Some((cq, ready)), |engine| {
            engine.note_poll();
            engine.progress(true);
            engine.chase_peer();
        });
    }

    /// Works on behalf of the service thread. Returns false if it should come again.
    pub(crate) fn serve(&self) -> bool {
        self.hints.nudged.store(true, SeqCst);
        // The holder may be waiting for this very core, so the work is left to it.
        for _ in 0..64 {
            if let Some(mut state) = self.state.try_lock() {
                Engine::run(self, &mut state, None, Engine::stand_in);
                return true;
            }
            hint::spin_loop();
        }
        false
    }
}

impl Engine<'_> {
    /// Does all that can be done without waiting. Returns whether there is more.
    #[inline(never)]
    pub(super) fn progress(&mut self, read_receipt: bool) -> bool {
        if self.qp.awaiting() == Awaiting::Retirement {
            self.catch_up();
        }
        if read_receipt {
            self.read_receipt();
            self.help_receiver();
        }
        let more = self.respond();
        self.start_requests();
        if self.moved || self.state.strict.is_some() {
            self.update_awaiting();
        }
        more
    }

    /// Answers a peer that asked for attention, with a sign of life if nothing else.
    #[cold]
    pub(super) fn serve(&mut self) {
        let qp = self.qp;
        if qp.hints.nudged.swap(false, SeqCst) {
            self.note_retry();
        }
        self.heed_summons();
        match qp.kind {
            Kind::XrcRecv => return self.tend_target(),
            _ if self.state.extent.is_none() => return,
            kind if kind.takes_calls() => self.tend_annexes(),
            _ => {}
        }
        if self.progress(true) && !self.has_poller() {
            qp.node.wake(qp.qp_num);
        }
        if self.state.extent.is_some()
            && self.ensure_link().is_ok()
            && let Some(link) = &self.state.link
        {
            let receipt = &mut self.state.responder.receipt;
            receipt.pulse();
            link.inbox.publish_receipt(*receipt);
        }
        self.follow_peer();
    }

    /// Works for a program that is not polling, and has the peer wake us from now on.
    pub(super) fn stand_in(&mut self) {
        self.serve();
        if self.moved && self.state.attention != Attention::Asleep && !self.has_poller() {
            self.set_attention(Attention::Asleep);
            fence(SeqCst);
            self.serve();
        }
        self.qp.hints.is_wanted.store(false, Relaxed);
    }

    /// Whether a program is polling, and will go on. If it stops after all, its peer asks again.
    fn has_poller(&self) -> bool {
        (self.poll.is_some() || self.qp.hints.is_wanted.load(Relaxed))
            && !self.qp.recv_cq.is_armed()
    }

    #[inline(always)]
    fn note_poll(&mut self) {
        self.state.timer.polled = true;
        let is_hot = self.qp.hints.hot_for_recv.load(Relaxed);
        self.set_attention(if is_hot { Attention::Polled } else { Attention::Parked });
    }

    #[inline(always)]
    fn set_attention(&mut self, attention: Attention) {
        if self.state.attention != attention && self.state.extent.is_some() {
            self.state.attention = attention;
            self.qp.inbox.set_attention(attention);
        }
    }

    #[inline(always)]
    pub(super) fn update_awaiting(&mut self) {
        let awaiting = match self.qp.kind {
            _ if !self.has_requests_due() => Awaiting::Nothing,
            Kind::Ud | Kind::Raw => Awaiting::Room,
            _ => Awaiting::Receipt,
        };
        self.qp.hints.awaiting.store(awaiting as u8, Relaxed);
    }

    /// Leaves what was posted to the next poll or tick.
    #[cold]
    pub(super) fn start_later(&mut self) {
        self.await_after_post();
        if self.has_requests_due() {
            self.qp.hints.awaiting.store(Awaiting::Room as u8, Relaxed);
        }
    }

    /// Makes sure that someone will see to what was posted and has not completed.
    #[inline(always)]
    pub(super) fn await_after_post(&mut self) {
        let (qp, heard) = (self.qp, mem::take(&mut self.state.timer.heard));
        if qp.awaiting() == Awaiting::Retirement {
            self.catch_up();
        }
        self.update_awaiting();
        if !self.has_requests_due() {
            return;
        }
        // One message that follows one from the peer is taken for a turn in a conversation.
        if heard
            && self.state.send_queue.len() == 1
            && self.state.requester.sent == 1
            && self.state.requester.fetches == 0
        {
            qp.hints.awaiting.store(Awaiting::Reply as u8, Relaxed);
        }
        if !qp.hints.hot_for_send.load(Relaxed) {
            qp.send_cq.bell().ring(qp.qp_num);
        }
        self.watch();
    }
}
