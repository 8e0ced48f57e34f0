//! The virtual memory allocator: physical memory, a range of addresses, and the mapping between
//! them.

use std::ffi::c_void;
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::Mutex;

use rustix::fs::{SeekFrom, seek};

use super::abi::{Address, AllocationProp, FD, PINNED, Physical, RECOMMENDED};
use super::{Gpu, Vendor, duplicate, out, out_fd, shared_fd};
use crate::host::wrong_size;
use crate::{Error, HandleType, Result, lock};

/// Every function here needs the GPU entered.
pub(super) struct VirtualMemory {
    gpu: &'static Gpu,
    physical: Physical,
    /// Zero until the range is reserved.
    pub(super) start: Address,
    pub(super) len: usize,
    mapped: bool,
    /// The descriptor that it was imported from or is exported as.
    fd: Mutex<Option<OwnedFd>>,
}

impl VirtualMemory {
    pub(super) fn create(gpu: &'static Gpu, len: usize, handle_type: HandleType) -> Result<Self> {
        // HIP's exported descriptor is also the dma-buf, which any pool may be asked for.
        let prop = properties(gpu, gpu.api.vendor.pick(FD, handle_type as u32));
        let granularity = granularity(gpu, &prop)?;
        let len = len.next_multiple_of(granularity);
        // SAFETY: `physical` is writable, and `prop` outlives the call.
        let physical = out(|physical| unsafe { gpu.api.create(physical, len, &prop, 0) })?;
        Self { gpu, physical, start: 0, len, mapped: false, fd: None.into() }.map(granularity)
    }

    pub(super) fn import(gpu: &'static Gpu, fd: OwnedFd, len: usize) -> Result<Self> {
        let mut number = fd.as_raw_fd();
        let mut os_handle = ptr::without_provenance_mut::<c_void>(number as usize);
        if gpu.api.vendor == Vendor::Hip {
            // `hipMemMap` reports success even for more bytes than there are.
            let found = seek(&fd, SeekFrom::End(0)).map_err(Error::os)?;
            if found < len as u64 {
                return Err(wrong_size(found, len));
            }
            // HIP took the descriptor's address until 7.1, which takes its number as CUDA does.
            if gpu.info.runtime_version < Some((7, 1)) {
                os_handle = (&raw mut number).cast();
            }
        }
        let granularity = granularity(gpu, &properties(gpu, FD))?;
        // SAFETY: the pointer is writable, and the descriptor is open and in this runtime's form.
        let physical = out(|physical| unsafe { gpu.api.import(physical, os_handle, FD) })?;
        Self { gpu, physical, start: 0, len, mapped: false, fd: Some(fd).into() }.map(granularity)
    }

    fn map(mut self, alignment: usize) -> Result<Self> {
        let api = self.gpu.api;
        // SAFETY: the pointers are to locals, and the range is ours once it is reserved.
        unsafe {
            self.start = out(|start| api.reserve(start, self.len, alignment, 0, 0))?;
            api.map(self.start, self.len, 0, self.physical, 0)?;
        }
        self.mapped = true;
        self.allow(self.gpu).map(|()| self)
    }

    pub(super) fn allow(&self, gpu: &Gpu) -> Result<()> {
        // SAFETY: the range is mapped, and the description outlives the call.
        Ok(unsafe { gpu.api.set_access(self.start, self.len, &gpu.full_access(), 1) }?)
    }

    pub(super) fn export(&self) -> Result<OwnedFd> {
        // SAFETY: the memory is alive. The descriptor is closed only by `drop`, which allows for a
        // runtime that closes it too.
        duplicate(&self.fd, || unsafe {
            out_fd(|fd| self.gpu.api.export(fd, self.physical, FD, 0))
        })
    }
}

impl Drop for VirtualMemory {
    fn drop(&mut self) {
        let (api, _entered) = (self.gpu.api, self.gpu.enter());
        // SAFETY: each step undoes one that succeeded. A range that stays mapped stays reserved.
        unsafe {
            if self.start != 0 && (!self.mapped || api.unmap(self.start, self.len).is_ok()) {
                let _ = api.unreserve(self.start, self.len);
            }
        }
        // SAFETY: the handle is alive, and is not used again.
        let release = || _ = unsafe { api.release(self.physical) };
        match lock(&self.fd).take() {
            Some(fd) if api.vendor == Vendor::Hip => shared_fd::close_after(fd, release),
            _closed_afterwards => release(),
        }
    }
}

fn properties(gpu: &Gpu, handle_type: u32) -> AllocationProp {
    let (location, rdma) = (gpu.mem_location(), gpu.rdma_flag.into());
    AllocationProp { kind: PINNED, handle_type, location, rdma, ..Default::default() }
}

fn granularity(gpu: &Gpu, prop: &AllocationProp) -> Result<usize> {
    // SAFETY: `it` is writable, and `prop` outlives the call.
    let granularity = out(|it| unsafe { gpu.api.granularity(it, prop, RECOMMENDED) })?;
    Ok(granularity.max(rustix::param::page_size()))
}
