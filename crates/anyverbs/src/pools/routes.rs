//! Registering an allocation in the way that suits its memory and the device.
#![allow(unsafe_code)]

use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use anyverbs_memory::internal::memfd;

use super::copier::GpuCopier;
use super::{Allocation, Location, Registration, card};
use crate::raw::{Mr, Provider};
use crate::sys::{IBV_ACCESS_LOCAL_WRITE, ibv_access_flags};
use crate::{Access, Error, ProtectionDomain, Result};

impl ProtectionDomain {
    /// Registers memory of a [pool](super::Pool), for local requests and for this remote `access`.
    /// The registration keeps the memory allocated. [Read-only](Allocation::into_read_only) memory can
    /// be only the source of a request.
    ///
    /// | Memory | On a card | On `soft0` |
    /// |---|---|---|
    /// | The host's | By its address | By its memfd, so that peers map it |
    /// | A GPU's | As a dma-buf, or else as peer memory, with [relaxed ordering](Access::RELAXED_ORDERING) | Through the runtime's copies |
    ///
    /// If a card can reach the GPU in neither way, the error says what the machine lacks for each.
    #[doc(alias("ibv_reg_dmabuf_mr", "gpudirect", "peermem"))]
    pub fn register_allocation(
        &self,
        allocation: &Allocation,
        access: Access,
    ) -> Result<Registration> {
        let (len, location, device) = (allocation.len(), allocation.location(), self.device.name());
        let action = format!("register {len} bytes on {location} with {device}");
        self.device.check_mr_size(&action, len)?;
        let start = NonNull::new(allocation.as_ptr());
        let start = start.ok_or_else(|| Error::invalid(&action, "its address is null"))?;
        let bytes = NonNull::slice_from_raw_parts(start, len);
        let is_direct = self.raw.context.provider.extensions.is_none();
        // A GPU's memory is written in no set order anyway.
        let is_relaxed = is_direct && location != Location::Host;
        let access = if is_relaxed { access | Access::RELAXED_ORDERING } else { access };
        let access = match allocation.is_read_only() {
            false => access.to_region() | IBV_ACCESS_LOCAL_WRITE,
            true if (Access::READ | Access::RELAXED_ORDERING).contains(access) => {
                access.to_region() & !IBV_ACCESS_LOCAL_WRITE
            }
            true => {
                let reason = format!("it is read-only, but the access is {access:?}");
                return Err(Error::invalid(&action, reason));
            }
        };
        let access = self.raw.context.region_access(access);
        // SAFETY: the bytes are the allocation's, and the registration keeps that.
        unsafe {
            let mr = self.route(allocation, bytes, &action, access)?;
            Ok(Registration::new(mr, bytes, allocation.clone(), is_direct))
        }
    }

    /// Registers memory that another library allocated, such as a tensor's, as
    /// [`register_allocation`](Self::register_allocation) does. `owner` is dropped once nothing can
    /// touch the memory.
    ///
    /// # Safety
    /// As for [`Allocation::from_raw`].
    pub unsafe fn register_raw(
        &self,
        location: Location,
        pointer: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
        access: Access,
    ) -> Result<Registration> {
        // SAFETY: the `len` bytes at `pointer` stay valid at `location` until `owner` is dropped.
        let allocation = unsafe { Allocation::from_raw(location, pointer, len, owner) }?;
        self.register_allocation(&allocation, access)
    }

    /// # Safety
    /// `bytes` are the allocation's, which outlives the region.
    unsafe fn route(
        &self,
        memory: &Allocation,
        bytes: NonNull<[u8]>,
        action: &str,
        access: ibv_access_flags,
    ) -> Result<Mr> {
        let Provider { verbs, extensions } = self.raw.context.provider;
        let (len, iova) = (bytes.len(), bytes.addr().get() as u64);
        // `soft0`'s peers can map a memfd, which is faster than copies by the kernel.
        let memfd = memfd(memory).filter(|_| extensions.is_some());
        // SAFETY: each call names the allocation's own bytes, which outlive the region.
        unsafe {
            match (memory.location(), memfd, extensions.map(|soft| soft.reg_copied_mr)) {
                (Location::Host, Some((fd, offset)), _) => Mr::made_by(&self.raw, action, |pd| {
                    (verbs.ibv_reg_dmabuf_mr)(pd, offset, len, iova, fd.as_raw_fd(), access as _)
                }),
                (Location::Host, ..) => Mr::by_address(&self.raw, action, bytes, access),
                (.., Some(register)) => {
                    let copier = GpuCopier::new(memory)?;
                    Mr::made_by(&self.raw, action, |pd| register(pd, copier, len, iova, access))
                }
                _ => card::register(&self.raw, action, memory, bytes, access),
            }
        }
    }
}
