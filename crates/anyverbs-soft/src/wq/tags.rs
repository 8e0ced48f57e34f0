//! The list of tagged buffers in a tag-matching shared receive queue.
//!
//! A tag that is added while the program has yet to see some unexpected message could overtake that
//! message. So it is *dormant* until the program has reported as many as there were.

use std::collections::VecDeque;
use std::sync::Arc;

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use rustix::io::Errno;
use zerocopy::FromZeros;

use crate::cq::{Cq, Cqe};
use crate::error::{Error, Result};
use crate::limits::{CHECK, MAX_TAG_SGE, MAX_TAGS, QP};
use crate::os::Lock;
use crate::types::Sge;

pub(crate) struct Tags {
    pub(crate) cq: Arc<Cq>,
    pub(crate) limit: u32,
    list: Lock<List>,
}

#[derive(Default)]
struct List {
    /// In the order of posting, and so with the dormant ones last.
    entries: VecDeque<(u32, Tag)>,
    dormant: usize,
    unexpected: u32,
    reported: u32,
    last_handle: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Tag {
    pub(crate) wr_id: u64,
    tag: u64,
    mask: u64,
    list: [Sge; MAX_TAG_SGE],
    num_sge: usize,
}

impl Tag {
    /// `list` has at most [`MAX_TAG_SGE`] entries.
    pub(crate) fn new(wr_id: u64, (tag, mask): (u64, u64), list: &[Sge]) -> Self {
        let mut own = Self { wr_id, tag, mask, list: FromZeros::new_zeroed(), num_sge: list.len() };
        own.list[..list.len()].copy_from_slice(list);
        own
    }

    pub(crate) fn list(&self) -> &[Sge] {
        &self.list[..self.num_sge]
    }
}

pub(crate) enum Change {
    Add(Tag),
    Delete(u32),
    Sync,
}

/// The receive that a message has got.
pub(crate) enum Taken {
    Tag(Tag),
    Ordinary,
    Nothing,
}

impl List {
    fn remove(&mut self, index: usize) -> Option<Tag> {
        self.dormant -= usize::from(index >= self.entries.len() - self.dormant);
        self.entries.remove(index).map(|(_, tag)| tag)
    }

    /// Returns whether the program has reported every unexpected message.
    fn synchronize(&mut self) -> bool {
        let is_in_step = self.unexpected == self.reported;
        self.dormant = if is_in_step { 0 } else { self.dormant };
        is_in_step
    }
}

impl Tags {
    pub(crate) fn new(cq: &Arc<Cq>, sizes: ibv_tm_cap) -> Result<Self> {
        CHECK.within("tm_cap.max_num_tags", sizes.max_num_tags, 1..=MAX_TAGS.into())?;
        CHECK.at_most("tm_cap.max_ops", sizes.max_ops, QP.max_wr)?;
        Ok(Self { cq: Arc::clone(cq), limit: sizes.max_num_tags, list: Lock::default() })
    }

    /// Makes a change, after noting what is `reported`. It completes with `wr_id` if it `signals`
    /// or fails. Returns the handle of the latest tag.
    pub(crate) fn change(
        &self,
        change: Change,
        reported: Option<u32>,
        (wr_id, signals): (u64, bool),
    ) -> Result<u32> {
        let list = &mut *self.list.lock();
        let (opcode, failure) = match change {
            Change::Add(_) if list.entries.len() == self.limit as usize => {
                let reason = format!("the list is full, as max_num_tags is {}", self.limit);
                return Err(Error::new(Errno::NOMEM, reason));
            }
            Change::Add(tag) => {
                list.last_handle = list.last_handle.wrapping_add(1);
                list.entries.push_back((list.last_handle, tag));
                list.dormant += 1;
                (IBV_WC_TM_ADD, None)
            }
            Change::Delete(handle) => {
                let index = list.entries.iter().position(|(its, _)| *its == handle);
                let is_gone = index.and_then(|index| list.remove(index)).is_none();
                (IBV_WC_TM_DEL, is_gone.then_some(Cause::TagGone))
            }
            Change::Sync => (IBV_WC_TM_SYNC, None),
        };
        list.reported = reported.unwrap_or(list.reported);
        let wc_flags = if list.synchronize() { 0 } else { IBV_WC_TM_SYNC_REQ as u8 };
        // Under the lock, so that it comes before the completion of any message that matches.
        if signals || failure.is_some() {
            let cqe = Cqe { wr_id, opcode: opcode.0 as u8, wc_flags, failure, ..Cqe::default() };
            self.cq.push(cqe);
        }
        Ok(list.last_handle)
    }

    /// Finds the receive for a message with `tag`: the first that matches, or else what
    /// `take_ordinary` can.
    pub(crate) fn take(&self, tag: Option<u64>, take_ordinary: impl FnOnce() -> bool) -> Taken {
        let list = &mut *self.list.lock();
        let mut awake = list.entries.range(..list.entries.len() - list.dormant);
        let index = tag.and_then(|tag| awake.position(|(_, entry)| tag & entry.mask == entry.tag));
        match index.and_then(|index| list.remove(index)) {
            Some(entry) => Taken::Tag(entry),
            None if take_ordinary() => {
                list.unexpected = list.unexpected.wrapping_add(tag.is_some().into());
                Taken::Ordinary
            }
            None => Taken::Nothing,
        }
    }

    /// An unexpected message has broken off, so the program will never report it.
    pub(crate) fn forget_unexpected(&self) {
        let list = &mut *self.list.lock();
        list.unexpected = list.unexpected.wrapping_sub(1);
        list.synchronize();
    }
}
