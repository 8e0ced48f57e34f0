//! Polling a CQ, which does the device's work.
//!
//! A poll looks only at the QPs that have been busy lately, which are *hot*, and takes no QP's lock
//! unless there is news. The others ring the CQ's doorbell.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_sys::ibv_wc;

use super::{Engine, Qp};
use crate::cq::{Cq, Cqe, Sink};
use crate::error::Result;
use crate::os::{self, Guard, Lock};
use crate::transport::{RxProbe, Wait};

/// A QP is parked once this many fruitless looks, at it and the other hot ones, have been spent.
const IDLE_LOOKS: usize = 8192;
/// How many looks a reply is given to bring the ACK with it: about a microsecond.
const REPLY_LOOKS: usize = 48;
/// Reading the clock takes as long as a short message does, so it waits until a reply is overdue.
const LOOKS_PER_CLOCK: usize = 64;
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
    /// The hot QP at which the next poll begins.
    first: usize,
}

struct Hot {
    qp: Arc<Qp>,
    probe: Arc<RxProbe>,
    /// Whether this is its send CQ.
    sends: bool,
    /// Whether this is the receive CQ of a QP with many senders, whose news the probe does not show.
    has_many_senders: bool,
    /// Looks since something last happened: those with requests outstanding, and the others.
    looks: usize,
    idle_looks: usize,
    waiting_since: Instant,
    next_kick: Duration,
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
        let (state, mut sink) = (&mut *self.state.lock(), Sink::array(&self.cq, array));
        if state.taken == state.batch.len() {
            self.visit(&mut state.hot, &mut state.first, &mut sink);
            if self.cq.is_bypassable() {
                return Ok(sink.len());
            }
        }
        // Programs take a short count to mean that the CQ is empty.
        while let room @ 1.. = sink.room()
            && let taken @ [_, ..] = self.take(state, room)
        {
            taken.iter().for_each(|&cqe| sink.write(cqe));
        }
        if sink.len() == 0 { self.cq.check_overrun().map(|()| 0) } else { Ok(sink.len()) }
    }

    /// Finds more completions for [`Self::take`], if all have been taken. Fails as
    /// [`Self::poll`] does.
    #[inline(always)]
    pub(crate) fn refill(&self, state: &mut PollState) -> Result<()> {
        if state.taken == state.batch.len() {
            state.batch.clear();
            state.taken = 0;
            self.visit(
                &mut state.hot,
                &mut state.first,
                &mut Sink::list(&self.cq, &mut state.batch),
            );
            if state.batch.is_empty() && !self.cq.has_queued() {
                self.cq.check_overrun()?;
            }
        }
        Ok(())
    }

    /// Hands out at most `limit` of the completions that are waiting.
    #[inline(always)]
    pub(crate) fn take<'a>(&self, state: &'a mut PollState, limit: usize) -> &'a [Cqe] {
        if state.taken == state.batch.len() && self.cq.has_queued() {
            self.cq.take_queued(&mut state.batch);
            state.taken = 0;
        }
        let rest = &state.batch[state.taken..];
        let taken = &rest[..rest.len().min(limit)];
        state.taken += taken.len();
        if self.is_strict {
            self.free_send_slots(taken, rest.len() - taken.len());
        }
        taken
    }

    /// In strict mode a send slot is free only once its completion, or a later one, is polled.
    #[cold]
    fn free_send_slots(&self, polled: &[Cqe], unreported: usize) {
        self.cq.set_unreported(unreported);
        for cqe in polled.iter().filter(|cqe| !cqe.is_receive()) {
            self.engine.qp(cqe.qp_num).inspect(|qp| qp.hints.freed.store(cqe.tags as u32, Relaxed));
        }
    }

    /// Does the work of the hot QPs, from `first` on, until `sink` is full.
    #[inline(always)]
    fn visit(&self, hot: &mut Vec<Hot>, first: &mut usize, sink: &mut Sink) {
        let cq = &*self.cq;
        if cq.is_networked.load(Relaxed) | cq.bell().is_rung() {
            self.gather_news(hot);
        }
        let (count, mut index) = (hot.len(), *first);
        for _ in 0..count {
            index = if index < count { index } else { 0 };
            let Some(entry) = hot.get_mut(index) else { break };
            if !entry.look(cq, sink, count) {
                hot.swap_remove(index);
                // The others must be looked at too, since the program may sleep after this poll.
                return self.visit_again(hot, first, sink);
            }
            index += 1;
            if sink.is_full_of(cq) {
                *first = index;
                break;
            }
        }
    }

    #[cold]
    #[inline(never)]
    fn visit_again(&self, hot: &mut Vec<Hot>, first: &mut usize, sink: &mut Sink) {
        let count = hot.len();
        *first = 0;
        hot.retain_mut(|entry| sink.is_full_of(&self.cq) || entry.look(&self.cq, sink, count));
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
            waiting_since: Instant::now(),
            next_kick: FIRST_KICK,
        }
    }

    /// Returns whether the QP stays hot. `count` is how many are.
    #[inline(always)]
    fn look(&mut self, cq: &Cq, sink: &mut Sink, count: usize) -> bool {
        let wait = if self.sends { self.qp.hints.wait() } else { Wait::Nothing };
        let reads_ack = match wait {
            Wait::Nothing => false,
            // Reading the ACK word takes its cache line from the peer, and so delays a reply.
            Wait::Reply if self.looks < REPLY_LOOKS && !cq.is_armed() => false,
            Wait::Reply | Wait::Ack => self.probe.has_new_ack(),
            Wait::Poll => true,
        };
        let has_work = reads_ack || self.probe.has_request() || self.has_many_senders;
        if has_work && self.qp.poll(cq, sink, reads_ack) {
            (self.looks, self.idle_looks) = (0, 0);
            return true;
        }
        if wait != Wait::Nothing {
            self.looks += 1;
            if self.looks.is_multiple_of(LOOKS_PER_CLOCK) {
                self.keep_time(sink);
            }
            return true;
        }
        self.looks = 0;
        self.idle_looks += count;
        self.idle_looks < IDLE_LOOKS || !self.qp.park(cq)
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
