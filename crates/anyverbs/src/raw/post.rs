//! Handing requests to the device, by either posting API.

use std::marker::PhantomData;
use std::ptr;

use anyverbs_sys::*;

use super::Qp;
use crate::Error;
use crate::slots::WrId;

/// What a send request does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    pub(crate) opcode: ibv_wr_opcode,
    pub(crate) flags: ibv_send_flags,
    pub(crate) imm: u32,
    pub(crate) rkey: u32,
    pub(crate) remote_addr: u64,
    pub(crate) compare_add: u64,
    pub(crate) swap: u64,
}

/// A request's local bytes.
#[derive(Clone, Copy)]
pub(crate) enum Data<'batch, 'now> {
    Borrowed(&'batch [u8]),
    Small([u8; Poster::SMALL], usize),
    One(ibv_sge),
    List(&'now [ibv_sge]),
}

/// How many requests of a batch the device took, and why it took no more.
pub(crate) type Shortfall = (usize, Error);

/// A pointer to an entry is a pointer to its request.
#[derive(Clone, Default)]
#[repr(C)]
struct Entry<W> {
    wr: W,
    sge: ibv_sge,
    small: [u8; Poster::SMALL],
}

/// Room for the linked lists of classic posting. It grows to the largest batch.
#[derive(Default)]
pub(crate) struct Poster {
    sends: Scratch<ibv_send_wr>,
    receives: Scratch<ibv_recv_wr>,
}

// SAFETY: the pointers in the lists are used only during a batch, which borrows the poster mutably.
unsafe impl Send for Poster {}
// SAFETY: as above.
unsafe impl Sync for Poster {}

impl Poster {
    /// The most inline bytes that a request carries by value.
    pub(crate) const SMALL: usize = 32;

    /// Begins a batch of `count` send requests, at least one.
    #[inline(always)]
    pub(crate) fn sends<'a, 'batch>(
        &'a mut self,
        qp: &'a mut Qp,
        count: usize,
    ) -> Sends<'a, 'batch> {
        let extended = qp.extended.as_ref().map_or(ptr::null_mut(), |handle| handle.get());
        if extended.is_null() {
            self.sends.prepare(count, qp.cap.max_send_sge);
        } else {
            // SAFETY: the queue pair is extended, and the batch ends this in `submit` or its drop.
            unsafe { (*extended).wr_start.unwrap_unchecked()(extended) };
        }
        Sends {
            entries: self.sends.entries.as_mut_ptr(),
            lists: &mut self.sends.lists,
            qp,
            extended,
            len: 0,
            borrowed: PhantomData,
        }
    }

    /// Begins a batch of `count` receive requests, at least one.
    #[inline(always)]
    pub(crate) fn receives<'a>(&'a mut self, qp: &'a mut Qp, count: usize) -> Receives<'a> {
        self.receives.prepare(count, qp.cap.max_recv_sge);
        Receives {
            entries: self.receives.entries.as_mut_ptr(),
            lists: &mut self.receives.lists,
            qp,
            len: 0,
        }
    }
}

#[derive(Default)]
struct Scratch<W> {
    entries: Vec<Entry<W>>,
    lists: Vec<ibv_sge>,
}

impl<W: Clone + Default> Scratch<W> {
    /// Makes room beforehand, because the requests will point into it.
    #[inline(always)]
    fn prepare(&mut self, count: usize, max_sge: u32) {
        self.lists.clear();
        if self.entries.len() < count {
            self.grow(count, max_sge);
        }
    }

    #[cold]
    fn grow(&mut self, count: usize, max_sge: u32) {
        self.entries.resize(count, Entry::default());
        self.lists.reserve(count * max_sge as usize);
    }
}

/// Stores `data` with an entry, and returns the request's `sg_list` and `num_sge`.
///
/// # Safety
/// `entry` is writable.
#[inline(always)]
unsafe fn attach<W>(
    entry: *mut Entry<W>,
    lists: &mut Vec<ibv_sge>,
    data: Data,
) -> (*mut ibv_sge, i32) {
    let inline = |bytes: *const u8, len| ibv_sge {
        addr: bytes.expose_provenance() as u64,
        length: len as u32,
        lkey: 0,
    };
    // SAFETY: the caller's promise, and `lists` does not move because it has room.
    unsafe {
        (*entry).sge = match data {
            Data::Borrowed(bytes) => inline(bytes.as_ptr(), bytes.len()),
            Data::Small(bytes, len) => {
                (*entry).small = bytes;
                inline((&raw const (*entry).small).cast(), len)
            }
            Data::One(sge) => sge,
            Data::List(list) => {
                let start = lists.len();
                assert!(list.len() <= lists.capacity() - start);
                lists.extend_from_slice(list);
                return (lists.as_mut_ptr().add(start), list.len() as i32);
            }
        };
        // Some cards take a length of zero for 2 GiB.
        (&raw mut (*entry).sge, ((*entry).sge.length != 0).into())
    }
}

/// How many entries precede `bad`. If the driver does not say, all are taken to be in flight.
#[cold]
fn accepted<W>(entries: *mut Entry<W>, len: usize, bad: *mut W) -> usize {
    (0..len).position(|index| entries.wrapping_add(index).cast() == bad).unwrap_or(len)
}

/// A batch of send requests. Dropping it posts none of them.
pub(crate) struct Sends<'a, 'batch> {
    entries: *mut Entry<ibv_send_wr>,
    lists: &'a mut Vec<ibv_sge>,
    qp: &'a mut Qp,
    /// Null for classic posting, and once the batch is submitted.
    extended: *mut ibv_qp_ex,
    len: usize,
    /// Inline bytes must outlive the batch, so this is invariant.
    borrowed: PhantomData<*mut &'batch [u8]>,
}

impl<'batch> Sends<'_, 'batch> {
    /// # Safety
    /// The batch has room, the queue pair was created for the operation and the data's size, and
    /// the memory that the entries name is the device's until the request has completed.
    #[inline(always)]
    pub(crate) unsafe fn add(&mut self, wr_id: WrId, mut work: Work, data: Data<'batch, '_>) {
        if matches!(data, Data::Borrowed(_) | Data::Small(..)) {
            work.flags |= IBV_SEND_INLINE;
        }
        // SAFETY: the caller's promise.
        unsafe {
            if self.extended.is_null() {
                self.add_classic(wr_id, work, data);
            } else {
                self.add_extended(wr_id, work, data);
            }
        }
        self.len += 1;
    }

    #[inline(always)]
    unsafe fn add_classic(&mut self, wr_id: WrId, work: Work, data: Data) {
        // SAFETY: the batch has room for this entry. The last one's `next` is cleared on
        // submission.
        unsafe {
            let entry = self.entries.add(self.len);
            let (sg_list, num_sge) = attach(entry, self.lists, data);
            let wr = &mut (*entry).wr;
            wr.next = entry.add(1).cast();
            (wr.wr_id, wr.sg_list, wr.num_sge) = (wr_id.0, sg_list, num_sge);
            (wr.opcode, wr.send_flags) = (work.opcode, work.flags);
            if matches!(work.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM) {
                wr.__bindgen_anon_1.imm_data = work.imm.to_be();
            }
            let Work { remote_addr, rkey, compare_add, swap, .. } = work;
            match work.opcode {
                IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {}
                IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                    let atomic = &mut wr.wr.atomic;
                    (atomic.remote_addr, atomic.rkey) = (remote_addr, rkey);
                    (atomic.compare_add, atomic.swap) = (compare_add, swap);
                }
                _ => (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (remote_addr, rkey),
            }
        }
    }

    #[inline(always)]
    unsafe fn add_extended(&mut self, wr_id: WrId, work: Work, data: Data) {
        let qp = self.extended;
        macro_rules! call {
            ($function:ident $(, $argument:expr)*) => {
                (*qp).$function.unwrap_unchecked()(qp $(, $argument)*)
            };
        }
        let Work { remote_addr, rkey, compare_add, swap, .. } = work;
        // SAFETY: a queue pair has the functions of the operations that it was created for.
        unsafe {
            ((*qp).wr_id, (*qp).wr_flags) = (wr_id.0, work.flags);
            match work.opcode {
                IBV_WR_SEND => call!(wr_send),
                IBV_WR_SEND_WITH_IMM => call!(wr_send_imm, work.imm.to_be()),
                IBV_WR_RDMA_WRITE => call!(wr_rdma_write, rkey, remote_addr),
                IBV_WR_RDMA_WRITE_WITH_IMM => {
                    call!(wr_rdma_write_imm, rkey, remote_addr, work.imm.to_be())
                }
                IBV_WR_RDMA_READ => call!(wr_rdma_read, rkey, remote_addr),
                IBV_WR_ATOMIC_CMP_AND_SWP => {
                    call!(wr_atomic_cmp_swp, rkey, remote_addr, compare_add, swap)
                }
                _ => call!(wr_atomic_fetch_add, rkey, remote_addr, compare_add),
            }
            match data {
                Data::Borrowed(bytes) => {
                    call!(wr_set_inline_data, bytes.as_ptr().cast_mut().cast(), bytes.len())
                }
                Data::Small(mut bytes, len) => {
                    call!(wr_set_inline_data, bytes.as_mut_ptr().cast(), len)
                }
                Data::One(ibv_sge { length: 0, .. }) => call!(wr_set_sge_list, 0, [].as_ptr()),
                Data::One(sge) => call!(wr_set_sge, sge.lkey, sge.addr, sge.length),
                Data::List(list) => call!(wr_set_sge_list, list.len(), list.as_ptr()),
            }
        }
    }

    /// Posts the requests, of which there is at least one.
    #[inline(always)]
    pub(crate) fn submit(mut self) -> Result<(), Shortfall> {
        const ACTION: &str = "post a send request";
        let extended = std::mem::take(&mut self.extended);
        if !extended.is_null() {
            // SAFETY: this ends what `wr_start` began. The device takes all of the batch or none.
            let result = unsafe { (*extended).wr_complete.unwrap_unchecked()(extended) };
            return self.qp.provider.check(ACTION, result).map_err(|error| (0, error));
        }
        assert!(self.len > 0);
        let (entries, mut bad) = (self.entries, ptr::null_mut());
        // SAFETY: `add` filled these entries, and its caller answers for their memory.
        let result = unsafe {
            (*entries.add(self.len - 1)).wr.next = ptr::null_mut();
            ibv_post_send(self.qp.as_ptr(), entries.cast(), &mut bad)
        };
        let posted = self.qp.provider.check(ACTION, result);
        posted.map_err(|error| (accepted(entries, self.len, bad), error))
    }
}

impl Drop for Sends<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.extended.is_null() {
            // SAFETY: this ends what `wr_start` began.
            unsafe { (*self.extended).wr_abort.unwrap_unchecked()(self.extended) };
        }
    }
}

/// A batch of receive requests. Dropping it posts none of them.
pub(crate) struct Receives<'a> {
    entries: *mut Entry<ibv_recv_wr>,
    lists: &'a mut Vec<ibv_sge>,
    qp: &'a mut Qp,
    len: usize,
}

impl Receives<'_> {
    /// # Safety
    /// The batch has room, and the memory that the entries name is the device's until the request
    /// has completed.
    #[inline(always)]
    pub(crate) unsafe fn add(&mut self, wr_id: WrId, data: Data) {
        // SAFETY: the batch has room for this entry. The last one's `next` is cleared on
        // submission.
        unsafe {
            let entry = self.entries.add(self.len);
            let (sg_list, num_sge) = attach(entry, self.lists, data);
            let next = entry.add(1).cast();
            (*entry).wr = ibv_recv_wr { wr_id: wr_id.0, next, sg_list, num_sge };
        }
        self.len += 1;
    }

    /// Posts the requests, of which there is at least one.
    #[inline(always)]
    pub(crate) fn submit(self) -> Result<(), Shortfall> {
        assert!(self.len > 0);
        let (entries, mut bad) = (self.entries, ptr::null_mut());
        // SAFETY: `add` filled these entries, and its caller answers for their memory.
        let result = unsafe {
            (*entries.add(self.len - 1)).wr.next = ptr::null_mut();
            ibv_post_recv(self.qp.as_ptr(), entries.cast(), &mut bad)
        };
        let posted = self.qp.provider.check("post a receive request", result);
        posted.map_err(|error| (accepted(entries, self.len, bad), error))
    }
}
