//! A registration, together with the memory that it owns.
#![allow(unsafe_code)]

use std::any::Any;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyverbs_memory::internal::retry_later;

use super::{Buffer, OwnedMemory};
use crate::pools::{Allocation, Location};
use crate::raw::{LibraryMemory, Mr};
use crate::sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_ON_DEMAND, ibv_access_flags, ibv_buf};
use crate::{Error, ProtectionDomain, Refused, Result};

const REGISTER: &str = "register memory";

/// A region whose buffers give slices allows no remote access, so only a request that owns a piece
/// can change that piece.
pub(crate) struct Region {
    pub(super) mr: Mr,
    pub(super) is_on_gpu: bool,
    /// A raw pointer, because moving a box would assert that nothing else points into it.
    memory: Option<NonNull<dyn Any + Send + Sync>>,
    /// For an allocation of a registered pool, the pool's memory, which has the registration.
    pub(super) whole: Option<Arc<Buffer>>,
}

// SAFETY: `memory` is an owned box of something `Send` and `Sync`.
unsafe impl Send for Region {}
// SAFETY: the box's contents are `Sync`, and `&Region` only reads their type.
unsafe impl Sync for Region {}

impl Region {
    pub(super) fn keeping(mr: Mr, allocation: Allocation) -> Self {
        let is_on_gpu = allocation.location() != Location::Host;
        Self {
            mr,
            is_on_gpu,
            memory: Some(NonNull::from(Box::leak(Box::new(allocation)))),
            whole: None,
        }
    }

    /// A part of the `whole` registration, which keeps that and its own `allocation`.
    pub(super) fn within(whole: &Arc<Buffer>, allocation: Allocation) -> Self {
        let mut region = Self::keeping(whole.mr().alias(), allocation);
        region.whole = Some(Arc::clone(whole));
        region
    }

    pub(super) fn holds<M: OwnedMemory>(&self) -> bool {
        // SAFETY: the box lives until `release`.
        self.memory.is_some_and(|memory| unsafe { memory.as_ref() }.is::<M>())
    }

    /// Deregisters the memory and gives it up. On failure the device may still use it.
    pub(super) fn release(&mut self) -> Result<Option<Box<dyn Any + Send + Sync>>> {
        self.mr.deregister()?;
        // SAFETY: the pointer came from a box, and is taken once.
        Ok(self.memory.take().map(|memory| unsafe { Box::from_raw(memory.as_ptr()) }))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.release().is_err() {
            let mut refused =
                Self { mr: self.mr.take(), memory: self.memory.take(), whole: None, ..*self };
            retry_later(move || refused.release().is_ok());
        }
    }
}

/// `soft0`'s memory takes no page until it is used, if it `is_sparse`. A card pins them all.
pub(crate) fn allocate(pd: &ProtectionDomain, len: usize, is_sparse: bool) -> Result<Buffer> {
    check_len(pd, "allocate memory", len, 0)?;
    let memory = LibraryMemory::new(&pd.raw, len, is_sparse)?;
    // SAFETY: the bytes are zeroed and are the value's alone.
    Ok(unsafe { adopt(pd, memory, 0, |memory| (memory.bytes(), memory.buf())) }?)
}

pub(crate) fn register<M: OwnedMemory>(
    pd: &ProtectionDomain,
    memory: M,
    on_demand: bool,
) -> Result<Buffer, Refused<M>> {
    let has = !on_demand || pd.device.limits().on_demand;
    if let Err(error) = pd.device.require(has, REGISTER, "on-demand paging") {
        return Err(Refused::new(error, memory));
    }
    let paging = if on_demand { IBV_ACCESS_ON_DEMAND } else { 0 };
    // SAFETY: `OwnedMemory` guarantees initialized bytes that stay in place and have no other user.
    unsafe { adopt(pd, memory, paging, |memory| (memory.bytes(), ptr::null_mut())) }
}

/// # Safety
/// `locate` gives bytes as [`OwnedMemory`] describes them, and the provider's handle to them.
unsafe fn adopt<M: Send + Sync + 'static>(
    pd: &ProtectionDomain,
    memory: M,
    paging: ibv_access_flags,
    locate: impl FnOnce(&mut M) -> (NonNull<[u8]>, *mut ibv_buf),
) -> Result<Buffer, Refused<M>> {
    let mut memory = NonNull::from(Box::leak(Box::new(memory)));
    // SAFETY: the region owns the box until it is deregistered, and the buffer is all of it.
    unsafe {
        let (bytes, buf) = locate(memory.as_mut());
        let registered = check_len(pd, REGISTER, bytes.len(), paging)
            .and_then(|()| Mr::register(&pd.raw, bytes, buf, IBV_ACCESS_LOCAL_WRITE | paging));
        match registered {
            Ok(mr) => Ok(Buffer::new(
                Arc::new(Region { mr, is_on_gpu: false, memory: Some(memory), whole: None }),
                bytes,
            )),
            Err(error) => Err(Refused::new(error, *Box::from_raw(memory.as_ptr()))),
        }
    }
}

/// Memory without `paging` is pinned, so the machine's memory bounds what a card may not.
fn check_len(
    pd: &ProtectionDomain,
    action: &str,
    len: usize,
    paging: ibv_access_flags,
) -> Result<()> {
    let machine = rustix::system::sysinfo();
    let machine = machine.totalram.saturating_mul(machine.mem_unit.into());
    let limit = if paging == 0 { machine } else { u64::MAX };
    pd.device.check_mr_size(action, len)?;
    pd.device
        .checker()
        .within("the length", len, 1..=limit)
        .map_err(|reason| Error::invalid(action, reason))
}
