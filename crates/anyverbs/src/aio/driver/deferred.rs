//! Work that must wait until a driver's lock is released, and the futures that sleep on a driver.

use std::collections::VecDeque;
use std::task::Waker;

use smallvec::SmallVec;

use crate::memory::{Held, Region};

pub(super) enum Action {
    Wake(Waker),
    Drop(Box<dyn Send>),
    Deregister(Vec<Region>),
    SendDreq,
    Disconnect,
    StartUpkeep,
}

/// Each action can run the program's code, or take the lock again.
#[derive(Default)]
pub(in crate::aio) struct Deferred(pub(super) SmallVec<[Action; 4]>);

impl Deferred {
    pub(in crate::aio) fn wake(&mut self, waker: Option<Waker>) {
        self.0.extend(waker.map(Action::Wake));
    }

    pub(in crate::aio) fn drop(&mut self, value: impl Send + 'static) {
        self.0.push(Action::Drop(Box::new(value)));
    }

    /// Lets go of memory now. If that leaves a region without an owner, the reaper deregisters it.
    pub(in crate::aio) fn release(&mut self, held: Held) {
        let regions = held.into_regions();
        if !regions.is_empty() {
            self.0.push(Action::Deregister(regions));
        }
    }
}

/// The futures that wait for one thing, in the order in which they came.
#[derive(Default)]
pub(in crate::aio) struct Sleepers {
    wakers: VecDeque<(u64, Waker)>,
    last_id: u64,
}

impl Sleepers {
    pub(in crate::aio) fn is_empty(&self) -> bool {
        self.wakers.is_empty()
    }

    /// Adds the future with this `id`, which is zero until it first sleeps, at its earlier place.
    pub(super) fn insert(&mut self, id: &mut u64, waker: &Waker) {
        if *id == 0 {
            self.last_id += 1;
            *id = self.last_id;
        }
        match self.wakers.binary_search_by_key(id, |(id, _)| *id) {
            Ok(at) => self.wakers[at].1.clone_from(waker),
            Err(at) => self.wakers.insert(at, (*id, waker.clone())),
        }
    }

    pub(super) fn remove(&mut self, id: u64) {
        if let Ok(at) = self.wakers.binary_search_by_key(&id, |(id, _)| *id) {
            self.wakers.remove(at);
        }
    }

    /// Wakes the first `count`.
    #[inline]
    pub(in crate::aio) fn wake(&mut self, count: usize, later: &mut Deferred) {
        for _ in 0..count.min(self.wakers.len()) {
            later.wake(self.wakers.pop_front().map(|(_, waker)| waker));
        }
    }

    pub(in crate::aio) fn wake_all(&mut self, later: &mut Deferred) {
        self.wake(usize::MAX, later);
    }
}
