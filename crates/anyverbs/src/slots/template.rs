//! Slots that are written once, and copied into a ring at each post.

use super::{Slot, State};
use crate::Operation;
use crate::memory::Held;

/// The slots of requests that hold no memory, so that copying them duplicates no owner.
#[derive(Default)]
pub(crate) struct Template {
    slots: Vec<Slot>,
    /// The slots from this index on are quiet.
    quiet_from: usize,
}

impl Template {
    pub(crate) fn push(&mut self, operation: Operation, user_data: u64, len: u32, is_quiet: bool) {
        let state = if is_quiet { State::Quiet } else { State::Reported };
        let quiet_before = (self.slots.len() - self.quiet_from) as u16;
        self.slots.push(Slot {
            user_data,
            held: Held::Nothing,
            len,
            operation,
            state,
            quiet_before,
        });
        if !is_quiet {
            self.quiet_from = self.slots.len();
        }
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub(crate) fn is_all_quiet(&self) -> bool {
        self.quiet_from == 0
    }

    #[inline(always)]
    pub(super) fn parts(&self) -> (&[Slot], usize) {
        (&self.slots, self.quiet_from)
    }
}
