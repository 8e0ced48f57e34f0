//! Posting and polling through `anyverbs-sys`, building each request anew as a C program would.

use std::mem::MaybeUninit;
use std::{io, ptr};

use anyverbs::Buffer;
use anyverbs_sys::*;

use crate::Result;
use crate::rate::{Connection, LIST, Op, POLL, RECV_DEPTH, SLOT, Verbs};

pub(crate) struct Raw {
    /// Comes first, so that the queue pair is destroyed before the memory that it may write.
    connection: Connection,
    qp: *mut ibv_qp,
    cq: *mut ibv_cq,
    slots: Buffer,
    base: u64,
    lkey: u32,
    next_slot: usize,
    sges: [ibv_sge; LIST],
    sends: [ibv_send_wr; LIST],
    receives: [ibv_recv_wr; LIST],
}

fn posted(errno: i32) -> Result<()> {
    if errno == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(errno).into()) }
}

/// The request after `index` in a list.
fn next<W>(list: *mut W, index: usize) -> *mut W {
    if index + 1 < LIST { list.wrapping_add(index + 1) } else { ptr::null_mut() }
}

impl Raw {
    #[inline(always)]
    fn poll(&mut self) -> Result<u64> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::uninit() }; POLL];
        // SAFETY: the connection keeps the queue alive, and the batch has room.
        let count = unsafe { ibv_poll_cq(self.cq, POLL as i32, batch.as_mut_ptr().cast()) };
        for wc in &batch[..usize::try_from(count).map_err(|_| "ibv_poll_cq failed")?] {
            // SAFETY: the device has written the status of the first `count` entries.
            let status = unsafe { (*wc.as_ptr()).status };
            if status != IBV_WC_SUCCESS {
                return Err(format!("a request failed with status {}", status.0).into());
            }
        }
        Ok(count as u64)
    }
}

impl Verbs for Raw {
    fn new(connection: Connection, mut slots: Buffer) -> Self {
        Self {
            qp: connection.qp.as_raw(),
            cq: connection.cq.as_raw(),
            connection,
            base: slots.as_mut_ptr().expose_provenance() as u64,
            // SAFETY: the buffer keeps its region alive.
            lkey: unsafe { (*slots.as_raw()).lkey },
            slots,
            next_slot: 0,
            sges: Default::default(),
            sends: Default::default(),
            receives: Default::default(),
        }
    }

    #[inline(always)]
    fn post_sends(&mut self, op: Op, message: &[u8; 8]) -> Result<()> {
        let (list, sges) = (self.sends.as_mut_ptr(), self.sges.as_mut_ptr());
        let (addr, remote) = (message.as_ptr().expose_provenance() as u64, self.connection.remote);
        for index in 0..LIST {
            // SAFETY: both arrays have `LIST` entries.
            let (wr, sge) = unsafe { (&mut *list.add(index), &mut *sges.add(index)) };
            *sge = ibv_sge { addr, length: 8, lkey: 0 };
            (wr.wr_id, wr.next, wr.sg_list, wr.num_sge) = (index as u64, next(list, index), sge, 1);
            wr.send_flags = IBV_SEND_INLINE | if index + 1 == LIST { IBV_SEND_SIGNALED } else { 0 };
            wr.opcode = if op == Op::Send { IBV_WR_SEND } else { IBV_WR_RDMA_WRITE };
            if op == Op::Write {
                (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = (remote.addr(), remote.rkey());
            }
        }
        // SAFETY: the list is whole, its bytes are inline, and the safe API never polls the queue.
        posted(unsafe { ibv_post_send(self.qp, list, &mut ptr::null_mut()) })
    }

    fn post_all_receives(&mut self) -> Result<()> {
        (0..RECV_DEPTH / LIST).try_for_each(|_| self.repost_receives().map(drop))
    }

    #[inline(always)]
    fn repost_receives(&mut self) -> Result<u64> {
        let (list, sges) = (self.receives.as_mut_ptr(), self.sges.as_mut_ptr());
        for index in 0..LIST {
            let slot = (self.next_slot + index) as u64;
            // SAFETY: both arrays have `LIST` entries.
            let (wr, sge) = unsafe { (&mut *list.add(index), &mut *sges.add(index)) };
            let addr = self.base + slot * SLOT as u64;
            *sge = ibv_sge { addr, length: SLOT as u32, lkey: self.lkey };
            *wr = ibv_recv_wr { wr_id: slot, next: next(list, index), sg_list: sge, num_sge: 1 };
        }
        self.next_slot = (self.next_slot + LIST) % RECV_DEPTH;
        // SAFETY: the list is whole, and the slots are read only once every receive has completed.
        posted(unsafe { ibv_post_recv(self.qp, list, &mut ptr::null_mut()) }).map(|()| LIST as u64)
    }

    #[inline(always)]
    fn poll_sends(&mut self) -> Result<u64> {
        Ok(self.poll()? * LIST as u64)
    }

    #[inline(always)]
    fn poll_receives(&mut self, _: u64) -> Result<u64> {
        self.poll()
    }

    fn all_slots_hold(&self, message: &[u8; 8]) -> bool {
        self.slots.chunks(SLOT).all(|slot| slot.starts_with(message))
    }
}
