//! The end of an arena, where callers take room for an inbox without having to ask.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU32};

use rustix::param::page_size;
use zerocopy::FromBytes;

use super::guest_area::MAX_HELD_INBOXES;
use super::{ArenaFile, Inbox};

/// Who still uses a slot.
#[derive(Clone, Copy)]
pub(crate) enum Holder {
    Caller = 1,
    Owner = 2,
}

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Commons {
    /// Where the search for a free slot begins.
    next: AtomicU32,
    /// Each slot's [`Holder`]s. It is free once both have let go.
    slots: [AtomicU8; MAX_HELD_INBOXES],
}

pub(super) fn inbox_len() -> u64 {
    size_of::<Inbox>().next_multiple_of(page_size()) as u64
}

impl Commons {
    /// Those for which the file has room.
    fn slots(&self, file: &ArenaFile) -> &[AtomicU8] {
        let count = file.size().saturating_sub(file.commons()) / inbox_len();
        &self.slots[..self.slots.len().min(count as usize)]
    }

    fn slot(&self, file: &ArenaFile, name: u64) -> Option<&AtomicU8> {
        let start = name.checked_sub(file.commons()).filter(|it| it.is_multiple_of(inbox_len()))?;
        self.slots(file).get((start / inbox_len()) as usize)
    }

    pub(super) fn contains(&self, file: &ArenaFile, name: u64) -> bool {
        self.slot(file, name).is_some()
    }

    /// Takes a slot of zeroes for both holders, and returns its name.
    pub(crate) fn take(&self, file: &ArenaFile) -> Option<u64> {
        let (slots, both) = (self.slots(file), Holder::Caller as u8 | Holder::Owner as u8);
        let first = self.next.fetch_add(1, Relaxed) as usize;
        let mut indices = (0..slots.len()).map(|step| (first + step) % slots.len());
        let index =
            indices.find(|&at| slots[at].compare_exchange(0, both, Acquire, Relaxed).is_ok())?;
        let name = file.commons() + index as u64 * inbox_len();
        Some(name)
    }

    /// Lets go of a slot. The last holder frees its pages, before anyone can take it again.
    pub(crate) fn release(&self, file: &ArenaFile, name: u64, holder: Holder) {
        let Some(slot) = self.slot(file, name) else { return };
        let mask = holder as u8;
        let others = |holders| (holders != mask).then_some(holders & !mask);
        if slot.fetch_update(AcqRel, Acquire, others).is_err() {
            file.punch(name, inbox_len());
            slot.fetch_and(!mask, AcqRel);
        }
    }
}
