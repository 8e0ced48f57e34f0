//! Receive work requests that are built once, and can be posted again.

use std::ptr::{self, NonNull};

use anyverbs_sys::*;

use super::{Data, PostFailure, Receiver};
use crate::wr_id::WrId;

/// One `ibv_recv_wr` for each slot of a receive queue's ring, linked in a circle. Posting cuts a
/// list out of the circle for the length of the call.
pub(crate) struct RecvWrs {
    wrs: NonNull<[ibv_recv_wr]>,
    /// `max_sge` entries for each request, which its `sg_list` points to.
    sges: NonNull<[ibv_sge]>,
    max_sge: usize,
}

// SAFETY: it owns both arrays, and their pointers point only into them.
unsafe impl Send for RecvWrs {}
// SAFETY: only methods that take `&mut self` write to the arrays.
unsafe impl Sync for RecvWrs {}

impl RecvWrs {
    pub(crate) fn new(depth: u32, max_sge: u32) -> Self {
        let (len, max_sge) = (depth.next_power_of_two() as usize, max_sge.max(1) as usize);
        let wrs = NonNull::from(Box::leak(vec![ibv_recv_wr::default(); len].into_boxed_slice()));
        let sges =
            NonNull::from(Box::leak(vec![ibv_sge::default(); len * max_sge].into_boxed_slice()));
        let this = Self { wrs, sges, max_sge };
        for index in 0..len {
            let sg_list = sges.cast::<ibv_sge>().as_ptr().wrapping_add(index * max_sge);
            let wr = ibv_recv_wr { wr_id: 0, next: this.wr(index + 1), sg_list, num_sge: 0 };
            // SAFETY: `wr` gives a pointer into the array.
            unsafe { this.wr(index).write(wr) };
        }
        this
    }

    /// The index wraps.
    #[inline(always)]
    fn wr(&self, index: usize) -> *mut ibv_recv_wr {
        self.wrs.cast::<ibv_recv_wr>().as_ptr().wrapping_add(index & (self.wrs.len() - 1))
    }

    #[inline(always)]
    fn wr_of(&self, wr_id: WrId) -> *mut ibv_recv_wr {
        self.wrs.cast::<ibv_recv_wr>().as_ptr().wrapping_add(wr_id.place(self.wrs.len()))
    }

    /// Builds the request `wr_id`.
    #[inline(always)]
    pub(crate) fn set(&mut self, wr_id: WrId, data: Data) {
        // SAFETY: the request lies in the array, and its list has `max_sge` entries, at least one.
        unsafe {
            let wr = &mut *self.wr_of(wr_id);
            wr.wr_id = wr_id.0;
            wr.num_sge = match data {
                Data::One(sge) => {
                    wr.sg_list.write(sge);
                    // Some cards take a length of zero for 2 GiB.
                    (sge.length != 0).into()
                }
                Data::List(list) => {
                    assert!(list.len() <= self.max_sge);
                    wr.sg_list.copy_from_nonoverlapping(list.as_ptr(), list.len());
                    list.len() as i32
                }
                Data::Borrowed(_) | Data::Small(..) => unreachable!("a receive is not inline"),
            };
        }
    }

    /// The first scatter entry that the request `wr_id` was given.
    pub(crate) fn first_sge(&self, wr_id: WrId) -> ibv_sge {
        // SAFETY: the request lies in the array, and its list has at least one entry.
        unsafe { *(*self.wr_of(wr_id)).sg_list }
    }

    /// Gives the request at index `to` the scatter list of the one at `from`.
    #[inline(always)]
    pub(crate) fn copy(&mut self, from: usize, to: usize) {
        let (from, to) = (self.wr(from), self.wr(to));
        // SAFETY: both lie in the array, and both lists have `max_sge` entries, which `num_sge`
        // never exceeds. `copy_from` allows them to be the same.
        unsafe {
            (*to).num_sge = (*from).num_sge;
            match (*from).num_sge {
                ..=1 => *(*to).sg_list = *(*from).sg_list,
                count => (*to).sg_list.copy_from((*from).sg_list, count as usize),
            }
        }
    }

    /// Gives `count` requests their new `wr_id`s, from `first` on.
    #[inline(always)]
    pub(crate) fn renumber(&mut self, first: WrId, count: usize) {
        if count == 1 {
            // SAFETY: `wr_of` gives a pointer into the array.
            return unsafe { (*self.wr_of(first)).wr_id = first.0 };
        }
        let start = first.place(self.wrs.len());
        let before_wrap = count.min(self.wrs.len() - start);
        let wrs = self.wrs.cast::<ibv_recv_wr>();
        for offset in 0..before_wrap {
            // SAFETY: `start + before_wrap` is at most the array's length.
            unsafe { (*wrs.add(start + offset).as_ptr()).wr_id = first.plus(offset).0 };
        }
        if before_wrap < count {
            self.renumber_wrapped(first.plus(before_wrap), count - before_wrap);
        }
    }

    #[cold]
    fn renumber_wrapped(&mut self, first: WrId, count: usize) {
        for wr_id in (0..count).map(|offset| first.plus(offset)) {
            // SAFETY: `wr_of` gives a pointer into the array.
            unsafe { (*self.wr_of(wr_id)).wr_id = wr_id.0 };
        }
    }

    /// Posts `count` requests, from `first` on.
    ///
    /// # Safety
    /// `count` is at least 1 and at most the depth. The memory that the requests name is the
    /// device's until they have completed.
    #[inline(always)]
    pub(crate) unsafe fn submit(
        &mut self,
        first: WrId,
        count: usize,
        queue: &impl Receiver,
    ) -> Result<(), PostFailure> {
        let (last, mut bad) = (self.wr_of(first.plus(count - 1)), ptr::null_mut());
        // SAFETY: the requests are linked from the first to `last`, where the list is cut.
        let result = unsafe {
            let next = ptr::replace(&raw mut (*last).next, ptr::null_mut());
            let result = queue.post(self.wr_of(first), &mut bad);
            (*last).next = next;
            result
        };
        let posted = queue.provider().check("post a receive request", result);
        posted.map_err(|error| (self.accepted(first, count, bad), error))
    }

    /// How many requests precede `bad`. If the driver does not say, any of them may be in flight.
    #[cold]
    fn accepted(&self, first: WrId, count: usize, bad: *mut ibv_recv_wr) -> Option<usize> {
        (0..count).position(|offset| self.wr_of(first.plus(offset)) == bad)
    }
}

impl Drop for RecvWrs {
    fn drop(&mut self) {
        // SAFETY: both came from boxes, and a driver keeps no pointer to a request after the post.
        drop(unsafe { (Box::from_raw(self.wrs.as_ptr()), Box::from_raw(self.sges.as_ptr())) });
    }
}
