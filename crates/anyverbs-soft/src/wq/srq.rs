//! A receive queue that several responders take from.
//!
//! A responder moves a receive to a queue of its own when a message begins, and from there on
//! treats it as any other.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyverbs_proto::limits::Checker;
use anyverbs_sys::*;

use super::{RecvQueue, Tags};
use crate::error::{Result, known_bits};
use crate::limits::{self, CHECK, MAX_SRQ_WR};
use crate::nic::{Nic, Source};
use crate::os::{Allocator, Lock, lock_if_biased};

pub(crate) struct Srq {
    pub(crate) nic: Arc<Nic>,
    pub(crate) pd: u32,
    pub(crate) source: Arc<Source>,
    pub(crate) max_sge: u32,
    allocator: Option<Allocator>,
    state: Lock<State>,
    pub(crate) tags: Option<Tags>,
    /// Whether a UD or raw-packet QP has used it.
    pub(crate) has_datagram_users: AtomicBool,
}

struct State {
    queue: RecvQueue,
    /// The length below which an event is raised, or zero.
    limit: u32,
    /// The numbers of the QPs that found it empty.
    waiting: VecDeque<u32>,
}

impl State {
    #[cold]
    fn add_waiter(&mut self, qp_num: u32, is_waiting: &mut bool) {
        if !std::mem::replace(is_waiting, true) {
            self.waiting.push_back(qp_num);
        }
    }
}

impl Srq {
    pub(crate) fn new(
        nic: &Arc<Nic>,
        pd: u32,
        (max_wr, max_sge): (u32, u32),
        allocator: Option<Allocator>,
        tags: Option<Tags>,
    ) -> Result<Arc<Self>> {
        CHECK.at_most("max_wr", max_wr, MAX_SRQ_WR)?;
        CHECK.at_most("max_sge", max_sge, limits::QP.max_sge)?;
        let queue = RecvQueue::new(max_wr, max_sge, allocator.as_ref())?;
        Ok(Arc::new(Self {
            nic: Arc::clone(nic),
            pd,
            source: Arc::default(),
            max_sge: queue.max_sge,
            allocator,
            state: Lock::new(State { queue, limit: 0, waiting: VecDeque::new() }),
            tags,
            has_datagram_users: false.into(),
        }))
    }

    /// The fast path of posting: lends `fill` the queue, unless a message may be waiting.
    #[inline(always)]
    pub(crate) fn try_post(&self, fill: impl FnOnce(&mut RecvQueue)) {
        if let Some(mut state) = lock_if_biased(&self.state)
            && state.queue.len() > 0
            && state.waiting.is_empty()
        {
            fill(&mut state.queue);
        }
    }

    /// Has `fill` add receives. Also returns whether any QP waits for one.
    pub(crate) fn post(
        &self,
        fill: impl FnOnce(&mut RecvQueue) -> Result<()>,
    ) -> (Result<()>, bool) {
        let mut state = self.state.lock();
        (fill(&mut state.queue), !state.waiting.is_empty())
    }

    /// Takes the QP that has waited longest off the list, if there is a receive for it.
    pub(crate) fn next_waiter(&self) -> Option<u32> {
        let mut state = self.state.lock();
        if state.queue.len() > 0 { state.waiting.pop_front() } else { None }
    }

    pub(crate) fn take_waiters(&self) -> VecDeque<u32> {
        std::mem::take(&mut self.state.lock().waiting)
    }

    pub(crate) fn len(&self) -> u32 {
        self.state.lock().queue.len()
    }

    /// Moves the oldest receive to a QP's own queue. If there is none, the QP is put on the list of
    /// waiters, unless `is_waiting` says that it is there.
    #[inline(never)]
    pub(crate) fn take(&self, own: &mut RecvQueue, qp_num: u32, is_waiting: &mut bool) -> bool {
        let mut state = self.state.lock();
        if !state.queue.pass_on(own) {
            state.add_waiter(qp_num, is_waiting);
            return false;
        }
        if state.queue.len() < state.limit {
            state.limit = 0;
            drop(state);
            self.nic.events.push(&self.source, IBV_EVENT_SRQ_LIMIT_REACHED);
        }
        true
    }

    /// Takes back a receive whose message will never end.
    pub(crate) fn restore(&self, own: &mut RecvQueue) {
        own.pass_on(&mut self.state.lock().queue);
    }

    /// Frees the queue's memory now, however long others hold the rest.
    pub(crate) fn release(&self) {
        if let Ok(empty) = RecvQueue::new(0, 0, None) {
            let queue = std::mem::replace(&mut self.state.lock().queue, empty);
            drop(queue);
        }
    }

    pub(crate) fn query(&self) -> ibv_srq_attr {
        let state = self.state.lock();
        ibv_srq_attr { max_wr: state.queue.depth, max_sge: self.max_sge, srq_limit: state.limit }
    }

    /// Applies the attributes that `mask` selects: both or neither.
    pub(crate) fn modify(&self, attr: &ibv_srq_attr, mask: u32) -> Result<()> {
        known_bits("srq_attr_mask", mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT)?;
        // The program's allocator is not called under the lock.
        let mut other = None;
        if mask & IBV_SRQ_MAX_WR != 0 {
            CHECK.within("max_wr", attr.max_wr, 1..=MAX_SRQ_WR.into())?;
            other = Some(RecvQueue::new(attr.max_wr, self.max_sge, self.allocator.as_ref())?);
        }
        let state = &mut *self.state.lock();
        let depth = other.as_ref().map_or(state.queue.depth, |resized| resized.depth);
        let limit = if mask & IBV_SRQ_LIMIT != 0 { attr.srq_limit } else { state.limit };
        Checker("what is posted").within("max_wr", depth, state.queue.len().into()..=u64::MAX)?;
        Checker("max_wr").at_most("srq_limit", limit, depth)?;
        state.limit = limit;
        if let Some(resized) = &mut other {
            while state.queue.pass_on(resized) {}
            std::mem::swap(&mut state.queue, resized);
        }
        Ok(())
    }
}
