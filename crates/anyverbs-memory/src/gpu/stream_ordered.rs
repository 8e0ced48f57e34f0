//! The stream-ordered allocator: a pool of the runtime's, and one allocation from it.

use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::abi::{Address, FD, PINNED, PointerData, PoolProps, RawPool};
use super::{Gpu, Queue, Vendor, duplicate, out, out_fd};
use crate::host::wrong_size;
use crate::{Error, HandleType, Result};

/// The headers declare bytes, but HIP keeps words in them.
#[repr(align(8))]
struct Aligned(PointerData);

/// Every function here needs the GPU entered.
pub(super) struct StreamOrdered {
    queue: &'static Queue,
    pool: RawPool,
    /// Zero until the memory is allocated.
    pub(super) start: Address,
    pub(super) len: usize,
    exported: AtomicBool,
    /// The descriptor that it was imported from or is exported as, which is closed last.
    fd: Mutex<Option<OwnedFd>>,
}

// SAFETY: both runtimes let any number of threads use a pool.
unsafe impl Send for StreamOrdered {}
// SAFETY: the runtimes lock a pool internally, and the other fields are `Sync`.
unsafe impl Sync for StreamOrdered {}

impl StreamOrdered {
    pub(super) fn create(gpu: &'static Gpu, len: usize, handle_type: HandleType) -> Result<Self> {
        let (queue, len) = (gpu.queue()?, len.next_multiple_of(rustix::param::page_size()));
        // HIP backs a pool that cannot be exported with virtual memory, which gives no dma-buf.
        let exports = gpu.info.stream_ordered.contains(&HandleType::PosixFileDescriptor);
        let is_forced = exports && gpu.api.vendor == Vendor::Hip;
        let (handle_type, location) =
            (if is_forced { FD } else { handle_type as u32 }, gpu.mem_location());
        let props = PoolProps { kind: PINNED, handle_type, location, ..Default::default() };
        // SAFETY: `pool` is writable, and `props` outlives the call.
        let pool = out(|pool| unsafe { gpu.api.create_pool(pool, &props) })?;
        let mut this = Self { queue, pool, start: 0, len, exported: false.into(), fd: None.into() };
        // SAFETY: the pointer is writable, and the pool and the stream are alive.
        this.start = out(|start| unsafe { gpu.api.alloc_async(start, len, pool, queue.stream) })?;
        // Only now may other streams, cards and processes use it.
        queue.wait()?;
        Ok(this)
    }

    pub(super) fn import(
        gpu: &'static Gpu,
        fd: OwnedFd,
        data: PointerData,
        len: usize,
    ) -> Result<Self> {
        check_importer(gpu)?;
        let (api, queue) = (gpu.api, gpu.queue()?);
        let os_handle = ptr::without_provenance_mut(fd.as_raw_fd() as usize);
        // SAFETY: the pointer is writable, and the descriptor is the one that was exported.
        let pool = out(|pool| unsafe {
            match api.vendor {
                Vendor::Hip => api.hip_import_pool(pool, os_handle, FD, 0),
                Vendor::Cuda => api.cuda_import_pool(pool, os_handle, FD, 0),
            }
        })?;
        let mut this =
            Self { queue, pool, start: 0, len, exported: false.into(), fd: Some(fd).into() };
        let (mut start, mut found) = (0, 0);
        // An imported pool is not accessible at first, even to its own GPU.
        this.allow(gpu)?;
        // SAFETY: the pointers are to locals, and the pool is alive.
        let measured = unsafe {
            this.start = out(|start| api.import_pointer(start, pool, &mut Aligned(data).0))?;
            api.address_range(&mut start, &mut found, this.start)
        };
        if measured.is_ok() && found < len {
            return Err(wrong_size(found as u64, len));
        }
        Ok(this)
    }

    pub(super) fn allow(&self, gpu: &Gpu) -> Result<()> {
        // SAFETY: the pool is alive, and the description outlives the call.
        Ok(unsafe { gpu.api.set_pool_access(self.pool, &gpu.full_access(), 1) }?)
    }

    pub(super) fn export(&self) -> Result<OwnedFd> {
        let api = self.queue.gpu.api;
        // SAFETY: the pool is alive, and the first descriptor is ours to close.
        duplicate(&self.fd, || unsafe {
            out_fd(|fd| match api.vendor {
                Vendor::Hip => api.hip_export_pool(fd, self.pool, FD, 0),
                Vendor::Cuda => api.cuda_export_pool(fd, self.pool, FD, 0),
            })
        })
    }

    pub(super) fn export_pointer(&self) -> Result<PointerData> {
        let mut data = Aligned([0; _]);
        // SAFETY: the pointer is writable, and the memory is alive.
        unsafe { self.queue.gpu.api.export_pointer(&mut data.0, self.start)? };
        self.exported.store(true, Ordering::Relaxed);
        Ok(data.0)
    }
}

/// Before 7.14, HIP maps an imported pool only for GPU 0 and its peers, and others would fault.
fn check_importer(gpu: &Gpu) -> Result<()> {
    let is_old_hip = gpu.api.vendor == Vendor::Hip && gpu.info.runtime_version < Some((7, 14));
    if !is_old_hip || gpu.index == 0 {
        return Ok(());
    }
    // SAFETY: the pointer is writable.
    if out(|can| unsafe { gpu.api.can_access_peer(can, gpu.index, 0) })? != 0 {
        return Ok(());
    }
    Err(Error::unsupported(format_args!(
        "HIP before 7.14 imports a StreamOrdered pool only for GPU 0 and its peers, and GPU {} is \
         not one; put it first in HIP_VISIBLE_DEVICES, or use the allocator VirtualMemory",
        gpu.index
    )))
}

impl Drop for StreamOrdered {
    fn drop(&mut self) {
        // Importers must free it first, and nothing says when they have.
        if *self.exported.get_mut() {
            return;
        }
        let (api, _entered) = (self.queue.gpu.api, self.queue.gpu.enter());
        // SAFETY: nothing uses the memory or the pool any more.
        unsafe {
            if self.start != 0 && api.free_async(self.start, self.queue.stream).is_ok() {
                let _ = self.queue.wait();
            }
            let _ = api.destroy_pool(self.pool);
        }
    }
}
