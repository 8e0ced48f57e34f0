//! Batches of receive requests.

use std::ffi::c_int;

use anyverbs_sys::*;

use super::{Data, Entry, PostFailure, Poster, Scratch, post_list};
use crate::raw::{Provider, Qp, Srq};
use crate::wr_id::WrId;

/// A queue that takes receives.
pub(crate) trait Receiver {
    fn provider(&self) -> &Provider;

    /// # Safety
    /// `wr` is a valid list, whose memory is the device's until each request has completed.
    unsafe fn post(&self, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int;
}

macro_rules! receivers {
    ($($queue:ty: $verb:ident, $($provider:ident).*;)*) => {$(
        impl Receiver for $queue {
            #[inline(always)]
            fn provider(&self) -> &Provider {
                &self.$($provider).*
            }

            #[inline(always)]
            unsafe fn post(&self, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
                // SAFETY: `self` keeps the queue alive, and the list is valid.
                unsafe { $verb(self.as_ptr(), wr, bad) }
            }
        }
    )*};
}

receivers! {
    Qp: ibv_post_recv, provider;
    Srq: ibv_post_srq_recv, pd.context.provider;
}

impl Poster {
    /// Begins a batch of `count` receive requests, at least one. `max_sge` never changes.
    #[inline(always)]
    pub(crate) fn receives(&mut self, count: usize, max_sge: u32) -> Receives<'_> {
        let first = self.receives.prepare(count, max_sge);
        Receives { scratch: &mut self.receives, first, next: first }
    }
}

/// A batch of receive requests. Dropping it posts none of them.
pub(crate) struct Receives<'a> {
    scratch: &'a mut Scratch<ibv_recv_wr>,
    first: *mut Entry<ibv_recv_wr>,
    next: *mut Entry<ibv_recv_wr>,
}

impl Receives<'_> {
    /// # Safety
    /// The batch has room, and the memory that the entries name is the device's until the request
    /// has completed.
    #[inline(always)]
    pub(crate) unsafe fn add(&mut self, wr_id: WrId, data: Data) {
        // SAFETY: the batch has room, so `next` is a prepared entry.
        unsafe {
            (*self.next).wr.num_sge = self.scratch.attach(self.next, data);
            (*self.next).wr.wr_id = wr_id.0;
            self.next = self.next.add(1);
        }
    }

    /// Posts the requests, of which there is at least one.
    #[inline(always)]
    pub(crate) fn submit(self, queue: &impl Receiver) -> Result<(), PostFailure> {
        assert!(self.next != self.first);
        // SAFETY: `add` filled these entries, with memory that is the device's.
        let posted = unsafe { post_list(self.first, self.next, |wr, bad| queue.post(wr, bad)) };
        let provider = queue.provider();
        posted.map_err(|(count, result)| (count, provider.error("post a receive request", result)))
    }
}
