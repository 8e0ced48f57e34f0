//! The receive queue.

use zerocopy::FromZeros;

use super::{WorkQueue, copy_list};
use crate::error::Result;
use crate::os::Allocator;
use crate::types::Sge;

#[derive(Clone, Copy, FromZeros)]
pub(crate) struct RecvWqe {
    pub(crate) wr_id: u64,
    pub(crate) len: u32,
    num_sge: u32,
    /// The list, if it has one entry. Otherwise it is zero, and no region has that key.
    pub(crate) only: Sge,
}

pub(crate) type RecvQueue = WorkQueue<RecvWqe>;

impl RecvQueue {
    pub(crate) fn new(depth: u32, max_sge: u32, allocator: Option<&Allocator>) -> Result<Self> {
        Self::allocate(depth, max_sge.max(1), 0, allocator)
    }

    /// Returns false if the queue is full.
    #[inline(always)]
    pub(crate) fn try_post_one(&mut self, wr_id: u64, only: Sge) -> bool {
        let has_room = self.len < self.depth;
        if has_room {
            *self.wqe(self.len) = RecvWqe { wr_id, len: only.len, num_sge: 1, only };
            self.len += 1;
        }
        has_room
    }

    #[inline(never)]
    pub(crate) fn post(&mut self, wr_id: u64, list: &[Sge]) -> Result<()> {
        self.check_num_sge(list.len())?;
        let only = if let [only] = *list { only } else { Sge::new_zeroed() };
        self.push(RecvWqe { wr_id, len: 0, num_sge: list.len() as u32, only }, "max_recv_wr")?;
        let (wqe, data) = self.get(self.len - 1);
        wqe.len = copy_list(data, list);
        Ok(())
    }

    /// Moves the oldest receive to the end of `other`. Returns false if that cannot be done.
    #[inline(always)]
    pub(super) fn pass_on(&mut self, other: &mut Self) -> bool {
        let is_passed = match self.front() {
            Some(wqe) if wqe.num_sge == 1 => other.try_post_one(wqe.wr_id, wqe.only),
            Some(&RecvWqe { wr_id, .. }) => other.post(wr_id, self.oldest_list()).is_ok(),
            None => false,
        };
        self.skip(is_passed.into());
        is_passed
    }

    pub(crate) fn oldest_list(&mut self) -> &[Sge] {
        match self.get(0) {
            (RecvWqe { num_sge: 1, only, .. }, _) => std::slice::from_ref(only),
            (wqe, data) => &data[..wqe.num_sge as usize],
        }
    }
}
