//! Inline send work requests that are built once, and can be posted again.

use std::ptr::{self, NonNull};

use anyverbs_sys::*;

use super::{PostFailure, Work};
use crate::raw::Qp;
use crate::wr_id::WrId;

/// A linked list of inline SENDs and WRITEs, with their bytes. It is never empty.
pub(crate) struct SendWrs {
    wrs: NonNull<[ibv_send_wr]>,
    sges: NonNull<[ibv_sge]>,
    bytes: NonNull<[u8]>,
}

// SAFETY: it owns the three arrays, and their pointers point only into them.
unsafe impl Send for SendWrs {}
// SAFETY: only methods that take `&mut self` write to the arrays.
unsafe impl Sync for SendWrs {}

fn leak<T>(items: Vec<T>) -> NonNull<[T]> {
    Box::leak(items.into_boxed_slice()).into()
}

impl SendWrs {
    /// Each request has the next `len` of `bytes`. There is at least one.
    pub(crate) fn new(requests: &[(Work, u32)], bytes: Vec<u8>) -> Self {
        assert!(!requests.is_empty());
        assert_eq!(requests.iter().map(|(_, len)| *len as usize).sum::<usize>(), bytes.len());
        let bytes = leak(bytes);
        let mut addr = bytes.expose_provenance().get() as u64;
        let sge = |&(_, length): &(Work, u32)| {
            addr += u64::from(length);
            ibv_sge { addr: addr - u64::from(length), length, lkey: 0 }
        };
        let sges = leak(requests.iter().map(sge).collect());
        let mut this =
            Self { wrs: leak(vec![ibv_send_wr::default(); requests.len()]), sges, bytes };
        for (index, &(work, len)) in requests.iter().enumerate() {
            let next =
                if index + 1 < requests.len() { this.wr(index + 1) } else { ptr::null_mut() };
            // SAFETY: `wr` gives a pointer into the array, and nothing else refers to that.
            let wr = unsafe { &mut *this.wr(index) };
            (wr.next, wr.sg_list) = (next, sges.cast::<ibv_sge>().as_ptr().wrapping_add(index));
            // Some cards take a length of zero for 2 GiB.
            wr.num_sge = (len > 0).into();
            (wr.opcode, wr.send_flags) = (work.opcode, work.flags | IBV_SEND_INLINE);
            wr.__bindgen_anon_1.imm_data = work.imm.to_be();
            this.set_remote(index, work.remote_addr, work.rkey);
        }
        this
    }

    #[inline(always)]
    fn wr(&self, index: usize) -> *mut ibv_send_wr {
        assert!(index < self.wrs.len());
        self.wrs.cast::<ibv_send_wr>().as_ptr().wrapping_add(index)
    }

    #[inline]
    pub(crate) fn set_remote(&mut self, index: usize, remote_addr: u64, rkey: u32) {
        let wr = self.wr(index);
        // SAFETY: `wr` gives a pointer into the array.
        unsafe { ((*wr).wr.rdma.remote_addr, (*wr).wr.rdma.rkey) = (remote_addr, rkey) };
    }

    #[inline]
    #[track_caller]
    fn part(&self, index: usize) -> *mut [u8] {
        // SAFETY: nothing writes the entries after `new`.
        let ibv_sge { addr, length, .. } = unsafe { self.sges.as_ref() }[index];
        ptr::slice_from_raw_parts_mut(
            self.bytes.cast::<u8>().as_ptr().with_addr(addr as usize),
            length as usize,
        )
    }

    #[inline]
    #[track_caller]
    pub(crate) fn bytes(&self, index: usize) -> &[u8] {
        // SAFETY: each entry lies in `bytes`, which a device reads only during a post.
        unsafe { &*self.part(index) }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: each entry lies in `bytes`, which a device reads only during a post.
        unsafe { &mut *self.part(index) }
    }

    /// Posts the list the classic way, numbered from `first`, with `last_flags` on its last
    /// request.
    ///
    /// # Safety
    /// The queue pair takes these operations inline at these lengths, and has room for them.
    #[inline(always)]
    pub(crate) unsafe fn submit(
        &mut self,
        qp: &mut Qp,
        first: WrId,
        last_flags: ibv_send_flags,
    ) -> Result<(), PostFailure> {
        let (wrs, count, mut bad) =
            (self.wrs.cast::<ibv_send_wr>().as_ptr(), self.wrs.len(), ptr::null_mut());
        // SAFETY: there are `count` linked requests, at least one, whose bytes are inline.
        let result = unsafe {
            (0..count).for_each(|index| (*wrs.add(index)).wr_id = first.plus(index).0);
            (*wrs.add(count - 1)).send_flags = last_flags | IBV_SEND_INLINE;
            ibv_post_send(qp.as_ptr(), wrs, &mut bad)
        };
        let posted = qp.provider.check("post a send request", result);
        posted.map_err(|error| (self.accepted(bad), error))
    }

    /// How many requests precede `bad`. If the driver does not say, any of them may be in flight.
    #[cold]
    fn accepted(&self, bad: *mut ibv_send_wr) -> Option<usize> {
        (0..self.wrs.len()).position(|index| self.wr(index) == bad)
    }
}

impl Drop for SendWrs {
    fn drop(&mut self) {
        let Self { wrs, sges, bytes } = *self;
        // SAFETY: all three came from boxes, and a driver keeps no pointer to inline bytes or to a
        // request after the post.
        drop(unsafe {
            (
                Box::from_raw(wrs.as_ptr()),
                Box::from_raw(sges.as_ptr()),
                Box::from_raw(bytes.as_ptr()),
            )
        });
    }
}
