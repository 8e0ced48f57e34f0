//! One range of GPU memory, from either allocator or from another library.

use std::ffi::c_uint;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::{Mutex, OnceLock};

use super::abi::{Address, DEVICE_MEMORY, DEVICE_ORDINAL, MEMORY_TYPE};
use super::device::get_or_try;
use super::stream_ordered::StreamOrdered;
use super::virtual_memory::VirtualMemory;
use super::{Gpu, Queue, Vendor, dma_buf, out};
use crate::handle::Description;
use crate::retry::retry_later;
use crate::{Allocation, Allocator, Error, HandleType, Result, lock};

/// The most bytes in one copy. The runtime never gets the caller's slice, because after a failed
/// wait it may still use it.
const STAGED: usize = 4 << 20;

pub(crate) struct Block {
    pub(crate) gpu: &'static Gpu,
    dma_buf: OnceLock<(OwnedFd, u64)>,
    source: Source,
    /// The descriptor that it was imported from or is exported as, which is closed last.
    fd: Mutex<Option<OwnedFd>>,
}

enum Source {
    VirtualMemory(VirtualMemory),
    StreamOrdered(StreamOrdered),
    Foreign(Address, usize),
}

impl Block {
    fn new(gpu: &'static Gpu, source: Source, fd: Option<OwnedFd>) -> Self {
        Self { gpu, source, fd: Mutex::new(fd), dma_buf: OnceLock::new() }
    }

    pub(crate) fn create(
        gpu: &'static Gpu,
        allocator: Allocator,
        len: usize,
        kind: HandleType,
    ) -> Result<Self> {
        let _entered = gpu.enter()?;
        let source = match allocator {
            Allocator::VirtualMemory => {
                Source::VirtualMemory(VirtualMemory::create(gpu, len, kind)?)
            }
            Allocator::StreamOrdered => {
                Source::StreamOrdered(StreamOrdered::create(gpu, len, kind)?)
            }
        };
        Ok(Self::new(gpu, source, None))
    }

    pub(crate) fn import(fd: OwnedFd, description: &Description) -> Result<Self> {
        let &Description { location, allocator, uuid, capacity, pointer, .. } = description;
        let gpu = Gpu::find(location, uuid)?;
        let _entered = gpu.enter()?;
        let source = match allocator {
            Allocator::VirtualMemory => {
                Source::VirtualMemory(VirtualMemory::import(gpu, fd.as_fd(), capacity)?)
            }
            Allocator::StreamOrdered => {
                Source::StreamOrdered(StreamOrdered::import(gpu, fd.as_fd(), pointer, capacity)?)
            }
        };
        Ok(Self::new(gpu, source, Some(fd)))
    }

    /// # Safety
    /// If the range is this GPU's, it stays allocated until the result is dropped.
    pub(crate) unsafe fn foreign(gpu: &'static Gpu, start: *mut u8, len: usize) -> Result<Self> {
        let (start, _entered) = (start.addr() as Address, gpu.enter()?);
        // A range may span allocations that are mapped side by side, so only its ends are checked.
        for (end, address) in [("first", start), ("last", start + (len as u64 - 1))] {
            let attribute = |attribute| {
                // SAFETY: both attributes are of four bytes, and any address may be asked about.
                out::<c_uint>(|it| unsafe {
                    gpu.api.pointer_attribute(it.cast(), attribute, address)
                })
            };
            match (attribute(MEMORY_TYPE), attribute(DEVICE_ORDINAL)) {
                (Ok(DEVICE_MEMORY), Ok(index)) if index == gpu.index as c_uint => {}
                (Ok(DEVICE_MEMORY), Ok(index)) => {
                    return Err(Error::invalid(format_args!("its {end} byte is on GPU {index}")));
                }
                _ => return Err(Error::invalid(format_args!("its {end} byte is not GPU memory"))),
            }
        }
        Ok(Self::new(gpu, Source::Foreign(start, len), None))
    }

    fn range(&self) -> (Address, usize) {
        match &self.source {
            Source::VirtualMemory(memory) => (memory.start, memory.len),
            Source::StreamOrdered(memory) => (memory.start, memory.len),
            &Source::Foreign(start, len) => (start, len),
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        ptr::without_provenance_mut(self.range().0 as usize)
    }

    pub(crate) fn len(&self) -> usize {
        self.range().1
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len() && len <= self.len() - offset);
        self.as_ptr().wrapping_add(offset)
    }

    /// `owner` keeps this block allocated.
    pub(crate) fn write(&self, offset: usize, bytes: &[u8], owner: &Allocation) -> Result<()> {
        let (queue, mut staged) = (self.gpu.queue()?, Vec::new());
        for (part, at) in bytes.chunks(STAGED).zip((offset..).step_by(STAGED)) {
            part.clone_into(&mut staged);
            // SAFETY: `at` checks the range, and `finish` keeps both ends until the copy is done.
            unsafe { queue.upload(self.at(at, part.len()), staged.as_ptr(), part.len())? };
            staged = finish(queue, staged, owner)?;
        }
        Ok(())
    }

    /// `owner` keeps this block allocated.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8], owner: &Allocation) -> Result<()> {
        let (queue, mut staged) = (self.gpu.queue()?, vec![0; bytes.len().min(STAGED)]);
        for (part, at) in bytes.chunks_mut(STAGED).zip((offset..).step_by(STAGED)) {
            // SAFETY: `at` checks the range, and `finish` keeps both ends until the copy is done.
            unsafe { queue.download(staged.as_mut_ptr(), self.at(at, part.len()), part.len())? };
            staged = finish(queue, staged, owner)?;
            part.copy_from_slice(&staged[..part.len()]);
        }
        Ok(())
    }

    /// Returns a descriptor, and fills in what else an importer needs.
    pub(crate) fn export(&self, description: &mut Description) -> Result<OwnedFd> {
        let _entered = self.gpu.enter()?;
        let fd = self.descriptor()?;
        description.uuid = self.gpu.uuid;
        if let Source::StreamOrdered(memory) = &self.source {
            description.allocator = Allocator::StreamOrdered;
            description.pointer = memory.export_pointer()?;
        }
        Ok(fd)
    }

    fn descriptor(&self) -> Result<OwnedFd> {
        let mut slot = lock(&self.fd);
        let fd = match (slot.take(), &self.source) {
            (Some(fd), _) => fd,
            (None, Source::VirtualMemory(memory)) => memory.export()?,
            // SAFETY: the first descriptor stays in the slot.
            (None, Source::StreamOrdered(memory)) => unsafe { memory.export()? },
            (None, Source::Foreign(..)) => unreachable!("only a pool's memory is exported"),
        };
        rustix::io::fcntl_dupfd_cloexec(slot.insert(fd), 0).map_err(Error::os)
    }

    pub(crate) fn dma_buf(&self) -> Result<(BorrowedFd<'_>, u64)> {
        let (fd, offset) = get_or_try(&self.dma_buf, || {
            let ((start, len), _entered) = (self.range(), self.gpu.enter()?);
            match (&self.source, self.gpu.api.vendor) {
                (Source::VirtualMemory(_), Vendor::Hip) => Ok((self.descriptor()?, 0)),
                (Source::StreamOrdered(_), _) if self.gpu.info.dma_buf => {
                    dma_buf::of_range(self.gpu, start, len).map_err(|why| {
                        Error::unsupported(format_args!("{why}; use the allocator VirtualMemory"))
                    })
                }
                _ => dma_buf::of_range(self.gpu, start, len),
            }
        })?;
        Ok((fd.as_fd(), *offset))
    }
}

/// Waits for a copy between `staged` and `memory`. If that fails, both are kept until a later wait
/// succeeds.
fn finish(queue: &'static Queue, staged: Vec<u8>, memory: &Allocation) -> Result<Vec<u8>> {
    let Err(error) = queue.wait() else { return Ok(staged) };
    let mut in_use = Some((staged, memory.clone()));
    retry_later(move || in_use.take_if(|_| queue.wait().is_ok()).is_some());
    Err(error)
}
