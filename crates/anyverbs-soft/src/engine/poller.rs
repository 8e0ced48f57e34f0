//! Polling a CQ, which does the device's work.
//!
//! A poll looks only at the QPs that have been busy lately, which are *hot*, and takes no QP's lock
//! unless it has new work. The others ring the CQ's doorbell.

use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{hint, ptr};

use anyverbs_sys::ibv_wc;

use super::reply_delay::ReplyDelay;
use super::{Engine, Qp};
use crate::cq::{Cq, Cqe, Sink};
use crate::error::Result;
use crate::os::{self, Guard, Lock};
use crate::transport::{RxProbe, Wait};

/// A QP is parked once this many fruitless looks, at it and the other hot ones, have been spent.
const IDLE_LOOKS: usize = 8192;
/// In place of that count, once it has been parked.
const PARKED: usize = usize::MAX;
/// How many looks a reply is given to bring the ACK with it: about a microsecond.
const REPLY_LOOKS: usize = 48;
/// Reading the clock takes as long as a short message does, so it waits until a reply is overdue.
const LOOKS_PER_CLOCK: usize = 512;
/// How long a peer may leave a request unacknowledged before its service thread is woken.
const FIRST_KICK: Duration = Duration::from_micros(100);
const LONGEST_KICK_PAUSE: Duration = Duration::from_millis(1);
/// How long to wait for a lock that this very thread may hold, since `ibv_start_poll`.
const OWN_LOCK_TIMEOUT: Duration = Duration::from_millis(100);

pub(crate) struct Poller {
    pub(crate) cq: Arc<Cq>,
    engine: Arc<Engine>,
    is_strict: bool,
    pub(crate) state: Lock<PollState>,
}

#[derive(Default)]
pub(crate) struct PollState {
    /// Completions that have left the CQ, of which the first `taken` have been handed out.
    batch: Vec<Cqe>,
    taken: usize,
    hot: Vec<Hot>,
}

struct Hot {
    qp: Arc<Qp>,
    probe: Arc<RxProbe>,
    /// Whether this is its send CQ.
    sends: bool,
    /// Whether this is the receive CQ of a QP with many senders, whose news the probe does not
    /// show.
    has_many_senders: bool,
    /// Looks since something last happened: those with requests outstanding, and the others.
    looks: usize,
    idle_looks: usize,
    reply_delay: ReplyDelay,
    waiting_since: Instant,
    next_kick: Duration,
}

enum Look {
    Done,
    /// Its ACK word has been left unread.
    AwaitsReply,
    Parked,
}

impl Poller {
    pub(crate) fn new(engine: &Arc<Engine>, cq: Arc<Cq>, batch: Vec<Cqe>) -> Arc<Self> {
        let (engine, is_strict) = (Arc::clone(engine), cq.nic.settings.is_strict);
        Arc::new(Self {
            cq,
            engine,
            is_strict,
            state: Lock::new(PollState { batch, ..PollState::default() }),
        })
    }

    /// Fills the start of `array`, and returns how many elements that is. Fails if there will be no
    /// completion ever again.
    #[inline(always)]
    pub(crate) fn poll(&self, array: &mut [MaybeUninit<ibv_wc>]) -> Result<usize> {
        let (state, mut count) = (&mut *self.state.lock(), 0);
        if state.taken == state.batch.len() {
            count = self.visit(state, array);
            if self.cq.is_bypassable() {
                return Ok(count);
            }
        }
        // Programs take a short count to mean that the CQ is empty.
        for wc in &mut array[count..] {
            let Some(cqe) = self.take(state) else { break };
            wc.write(cqe.to_wc());
            count += 1;
        }
        if count == 0 { self.cq.check_overrun().map(|()| 0) } else { Ok(count) }
    }

    /// Finds more completions for [`Self::take`], if all have been taken. Fails as
    /// [`Self::poll`] does.
    #[inline(always)]
    pub(crate) fn refill(&self, state: &mut PollState) -> Result<()> {
        if state.taken == state.batch.len() {
            self.visit(state, &mut []);
            if state.batch.is_empty() && !self.cq.has_queued() {
                self.cq.check_overrun()?;
            }
        }
        Ok(())
    }

    /// Hands out the oldest of the completions that are waiting.
    #[inline(always)]
    pub(crate) fn take<'a>(&self, state: &'a mut PollState) -> Option<&'a Cqe> {
        if state.taken >= state.batch.len() {
            self.cq.has_queued().then(|| self.cq.take_queued(&mut state.batch))?;
            state.taken = 0;
        }
        let cqe = state.batch.get(state.taken)?;
        state.taken += 1;
        if self.is_strict {
            self.free_send_slots(cqe, state.batch.len() - state.taken);
        }
        Some(cqe)
    }

    /// In strict mode a send slot is free only once its completion, or a later one, is polled.
    #[cold]
    fn free_send_slots(&self, polled: &Cqe, unreported: usize) {
        self.cq.set_unreported(unreported);
        if let Some(qp) = self.engine.qp(polled.qp_num).filter(|_| !polled.is_receive()) {
            qp.hints.freed.store(polled.tags as u32, Relaxed);
        }
    }

    /// Does the work of the hot QPs. Their completions go to `array`, and then to the batch, which
    /// has been handed out. Returns how many are in `array`.
    #[inline(always)]
    fn visit(&self, state: &mut PollState, array: &mut [MaybeUninit<ibv_wc>]) -> usize {
        let (cq, PollState { batch, taken, hot }) = (&*self.cq, state);
        if cq.is_networked.load(Relaxed) || cq.bell().is_rung() {
            self.gather_news(hot);
        }
        batch.clear();
        *taken = 0;
        let mut sink = Sink::new(cq, array, batch);
        loop {
            let (count, mut awaits_reply, mut has_parked) = (hot.len(), false, false);
            for entry in hot.iter_mut() {
                match entry.look(cq, &mut sink, count) {
                    Look::Done => {}
                    Look::AwaitsReply => awaits_reply = true,
                    Look::Parked => has_parked = true,
                }
            }
            if has_parked {
                hot.retain(|entry| entry.idle_looks != PARKED);
            }
            // A poll that finds nothing has read every ACK. A program may know from elsewhere that
            // its message has arrived, and poll only once.
            if !awaits_reply || !sink.is_idle_poll_of(cq) {
                break;
            }
            // Looking faster would take the slot back before the peer has filled it.
            hint::spin_loop();
        }
        sink.written()
    }

    /// Reads the sockets and the doorbell.
    #[inline(never)]
    fn gather_news(&self, hot: &mut Vec<Hot>) {
        let cq = &*self.cq;
        if cq.is_networked.load(Relaxed) && !cq.has_queued() {
            self.engine.network.poll(cq.is_armed());
        }
        if cq.bell().is_rung() {
            cq.bell().drain(|index| {
                let qp = self.engine.qps.get(index).filter(|qp| qp.make_hot(cq));
                hot.extend(qp.map(|qp| Hot::new(qp, cq)));
            });
        }
    }

    pub(crate) fn arm(&self, solicited_only: bool) {
        if self.cq.has_channel() {
            if self.cq.is_networked.load(Relaxed) {
                self.engine.network.expect_sleep();
            }
            self.cq.arm(solicited_only);
        }
    }

    /// Keeps the completions that have not been polled.
    pub(crate) fn resize(&self, cqe: i64) -> Result<()> {
        let (mut batch, state) = (Cq::reserve(cqe)?, &mut *self.state.lock());
        self.cq.resize(cqe, state.batch.len() - state.taken)?;
        batch.extend_from_slice(&state.batch[state.taken..]);
        (state.batch, state.taken) = (batch, 0);
        Ok(())
    }

    /// Drops the completions that `is_stale` selects.
    pub(super) fn purge(&self, is_stale: impl Fn(&Cqe) -> bool) {
        let mut state = os::lock_within(&self.state, OWN_LOCK_TIMEOUT);
        if let Some(PollState { batch, taken, .. }) = state.as_deref_mut() {
            batch.drain(..std::mem::take(taken));
            batch.retain(|cqe| !is_stale(cqe));
            if self.is_strict {
                self.cq.set_unreported(batch.len());
            }
        }
        self.cq.purge(is_stale);
    }

    /// No QP uses the CQ any more.
    pub(crate) fn destroy(&self) {
        self.cq.purge_events();
        self.cq.source.wait_for_acknowledgements();
        self.free(Some(self.state.lock()));
    }

    /// The same as its context is closed, which waits neither for events to be acknowledged nor for
    /// `ibv_end_poll`.
    pub(crate) fn abandon(&self) {
        self.cq.purge_events();
        self.free(os::lock_within(&self.state, OWN_LOCK_TIMEOUT));
    }

    fn free(&self, state: Option<Guard<PollState>>) {
        state.into_iter().for_each(|mut state| *state = PollState::default());
        self.cq.free();
    }
}

impl Hot {
    fn new(qp: Arc<Qp>, cq: &Cq) -> Self {
        let config = &qp.config;
        Self {
            sends: ptr::eq(&*config.send_cq, cq),
            has_many_senders: config.qp_type.is_shared_receiver() && ptr::eq(&*config.recv_cq, cq),
            probe: Arc::clone(&qp.probe),
            qp,
            looks: 0,
            idle_looks: 0,
            reply_delay: ReplyDelay::default(),
            waiting_since: Instant::now(),
            next_kick: FIRST_KICK,
        }
    }

    /// `count` is how many QPs are hot.
    #[inline(always)]
    fn look(&mut self, cq: &Cq, sink: &mut Sink, count: usize) -> Look {
        let wait = if self.sends { self.qp.hints.wait() } else { Wait::Nothing };
        // Reading the ACK word takes its cache line from the peer, and so delays a reply.
        let awaits_reply =
            wait == Wait::Reply && self.looks * count < REPLY_LOOKS && !cq.is_armed();
        if awaits_reply && self.looks == 0 && sink.is_idle_poll_of(cq) {
            self.reply_delay.wait();
        }
        let reads_ack = match wait {
            Wait::Nothing => false,
            Wait::Reply | Wait::Ack => !awaits_reply && self.probe.has_new_ack(),
            Wait::Poll => true,
        };
        let has_work = reads_ack || self.probe.has_request() || self.has_many_senders;
        if has_work && self.qp.poll(cq, sink, reads_ack) {
            if awaits_reply {
                self.reply_delay.learn(self.looks);
            }
            (self.looks, self.idle_looks) = (0, 0);
        } else if wait != Wait::Nothing {
            self.looks += 1;
            if awaits_reply {
                return Look::AwaitsReply;
            } else if self.looks.is_multiple_of(LOOKS_PER_CLOCK) {
                self.keep_time(sink);
            }
        } else {
            (self.looks, self.idle_looks) = (0, self.idle_looks + count);
            if self.idle_looks >= IDLE_LOOKS && self.qp.park(cq) {
                self.idle_looks = PARKED;
                return Look::Parked;
            }
        }
        Look::Done
    }

    #[inline(never)]
    fn keep_time(&mut self, sink: &mut Sink) {
        let now = Instant::now();
        if self.looks == LOOKS_PER_CLOCK {
            (self.waiting_since, self.next_kick) = (now, FIRST_KICK);
        }
        let waited = now - self.waiting_since;
        if waited >= self.next_kick {
            self.next_kick = waited + waited.min(LONGEST_KICK_PAUSE);
            self.qp.kick_peer(sink);
        }
    }
}
