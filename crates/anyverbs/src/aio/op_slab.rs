//! The state of each send request in flight. A request's `user_data` is its index here.

use std::mem;
use std::task::Waker;

use crate::Completion;

pub(super) enum Outcome {
    Completed(Completion),
    /// An atomic succeeded, and found this value.
    Word(u64),
    /// The CQ can no longer be polled.
    Lost,
}

enum Slot {
    Vacant,
    /// Its future polls the device.
    Polling,
    Sleeping(Waker),
    /// Its future has been dropped.
    Detached,
    Done(Outcome),
}

impl Slot {
    fn needs_event(&self) -> bool {
        matches!(self, Self::Sleeping(_) | Self::Detached)
    }
}

/// Work to do after unlocking, since it can run the program's code.
#[must_use]
pub(super) struct Deferred(Slot);

impl Deferred {
    /// Wakes a future, or drops an outcome that has none.
    pub(super) fn finish(self) {
        if let Slot::Sleeping(waker) = self.0 {
            waker.wake();
        }
    }
}

#[derive(Default)]
pub(super) struct OpSlab {
    slots: Vec<Slot>,
    vacant: Vec<usize>,
    /// How many slots need a CQ event.
    unpolled: usize,
}

impl OpSlab {
    fn replace(&mut self, index: usize, new: Slot) -> Slot {
        if matches!(new, Slot::Vacant) {
            self.vacant.push(index);
        }
        self.unpolled += usize::from(new.needs_event());
        let old = mem::replace(&mut self.slots[index], new);
        self.unpolled -= usize::from(old.needs_event());
        old
    }

    /// Whether a request is in flight that no future polls for.
    pub(super) fn need_event(&self) -> bool {
        self.unpolled > 0
    }

    /// Calls `post` with a vacant slot's index, and occupies the slot if that succeeds.
    pub(super) fn insert<E>(
        &mut self,
        post: impl FnOnce(u64) -> Result<(), E>,
    ) -> Result<usize, E> {
        let index = self.vacant.last().copied().unwrap_or(self.slots.len());
        post(index as u64)?;
        match self.vacant.pop() {
            Some(_) => self.slots[index] = Slot::Polling,
            None => self.slots.push(Slot::Polling),
        }
        Ok(index)
    }

    pub(super) fn complete(&mut self, index: usize, outcome: Outcome) -> Deferred {
        Deferred(match self.slots[index] {
            Slot::Polling | Slot::Sleeping(_) => self.replace(index, Slot::Done(outcome)),
            Slot::Detached => {
                self.replace(index, Slot::Vacant);
                Slot::Done(outcome)
            }
            Slot::Vacant | Slot::Done(_) => Slot::Done(outcome),
        })
    }

    pub(super) fn lose_all(&mut self) -> Vec<Deferred> {
        (0..self.slots.len()).map(|index| self.complete(index, Outcome::Lost)).collect()
    }

    /// Frees the slot if its request is done.
    pub(super) fn take_outcome(&mut self, index: usize) -> Option<Outcome> {
        let is_done = matches!(self.slots[index], Slot::Done(_));
        match is_done.then(|| self.replace(index, Slot::Vacant)) {
            Some(Slot::Done(outcome)) => Some(outcome),
            _ => None,
        }
    }

    /// Stops polling for a request in flight. With no waker, its future has been dropped.
    pub(super) fn suspend(&mut self, index: usize, waker: Option<&Waker>) {
        self.replace(index, waker.cloned().map_or(Slot::Detached, Slot::Sleeping));
    }
}
