//! One range of GPU memory, from either allocator or from another library.

use std::ffi::c_uint;
use std::os::fd::OwnedFd;
use std::ptr;
use std::sync::Mutex;

use super::abi::{Address, SYNC_MEMOPS};
use super::stream_ordered::StreamOrdered;
use super::virtual_memory::VirtualMemory;
use super::{Gpu, Queue, Vendor, dma_buf, out};
use crate::handle::Description;
use crate::retry::retry_later;
use crate::{Allocation, Allocator, Error, HandleType, Location, Result, lock};

/// The most bytes in one copy. The runtime never gets the caller's slice, because after a failed
/// wait it may still use it.
const STAGED: usize = 4 << 20;

pub(crate) struct Block {
    pub(crate) gpu: &'static Gpu,
    source: Source,
    /// The other GPUs that have been given access to it.
    peers: Mutex<Vec<Location>>,
}

enum Source {
    VirtualMemory(VirtualMemory),
    StreamOrdered(StreamOrdered),
    Foreign(Address, usize),
}

impl Block {
    fn new(gpu: &'static Gpu, source: Source) -> Self {
        Self { gpu, source, peers: Mutex::default() }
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
        Ok(Self::new(gpu, source))
    }

    pub(crate) fn import(fd: OwnedFd, description: &Description) -> Result<Self> {
        let &Description { location, allocator, uuid, capacity, pointer, .. } = description;
        let gpu = Gpu::find(location, uuid)?;
        let _entered = gpu.enter()?;
        let source = match allocator {
            Allocator::VirtualMemory => {
                Source::VirtualMemory(VirtualMemory::import(gpu, fd, capacity)?)
            }
            Allocator::StreamOrdered => {
                Source::StreamOrdered(StreamOrdered::import(gpu, fd, pointer, capacity)?)
            }
        };
        Ok(Self::new(gpu, source))
    }

    /// # Safety
    /// If the range is this GPU's, it stays allocated until the result is dropped.
    pub(crate) unsafe fn foreign(gpu: &'static Gpu, start: *mut u8, len: usize) -> Result<Self> {
        let (start, _entered) = (start.addr() as Address, gpu.enter()?);
        // A range may span allocations that are mapped side by side, so only its ends are checked.
        for (end, address) in [("first", start), ("last", start + (len as u64 - 1))] {
            match gpu.index_at(address) {
                Some(index) if index == gpu.index as c_uint => {}
                Some(index) => {
                    return Err(Error::invalid(format_args!("its {end} byte is on GPU {index}")));
                }
                None => {
                    return Err(Error::invalid(format_args!("its {end} byte is not GPU memory")));
                }
            }
        }
        // HIP has the attribute too, but there it makes `hipMemset` return early.
        if gpu.api.vendor == Vendor::Cuda {
            synchronize_memory_operations(gpu, start, len);
        }
        Ok(Self::new(gpu, Source::Foreign(start, len)))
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

    /// Copies each piece, as its offset in `source`, its offset here and its length. `owners` keep
    /// the two blocks allocated.
    pub(crate) fn copy_from(
        &self,
        source: &Self,
        mut pieces: impl Iterator<Item = (usize, usize, usize)>,
        owners: [&Allocation; 2],
    ) -> Result<()> {
        let queue = self.gpu.queue()?;
        source.share_with(self.gpu)?;
        let queued = pieces.try_for_each(|(from, to, len)| {
            // SAFETY: `at` checks the ranges, and `finish` keeps both until the copies are done.
            unsafe { queue.copy(self.at(to, len), source.at(from, len), len) }
        });
        finish(queue, owners[0].clone(), owners[1]).and(queued)
    }

    /// Maps it for `peer`. Without that a runtime copies through host memory, or faults.
    fn share_with(&self, peer: &'static Gpu) -> Result<()> {
        let (api, mut peers) = (self.gpu.api, lock(&self.peers));
        if ptr::eq(self.gpu, peer) || peers.contains(&peer.location) {
            return Ok(());
        }
        let _entered = self.gpu.enter()?;
        // SAFETY: the pointer is writable.
        let can_access =
            || out(|can| unsafe { api.can_access_peer(can, peer.device, self.gpu.device) });
        if api.vendor != peer.api.vendor || can_access()? == 0 {
            return Err(Error::unsupported("the two GPUs cannot reach each other's memory"));
        }
        match &self.source {
            Source::VirtualMemory(memory) => memory.allow(peer)?,
            Source::StreamOrdered(memory) => memory.allow(peer)?,
            Source::Foreign(..) => {
                return Err(Error::unsupported(
                    "only a pool's memory can be mapped for another GPU",
                ));
            }
        }
        peers.push(peer.location);
        Ok(())
    }

    /// Returns a descriptor, and fills in what else an importer needs.
    pub(crate) fn export(&self, description: &mut Description) -> Result<OwnedFd> {
        let _entered = self.gpu.enter()?;
        description.uuid = self.gpu.uuid;
        match &self.source {
            Source::VirtualMemory(memory) => memory.export(),
            Source::StreamOrdered(memory) => {
                let fd = memory.export()?;
                description.allocator = Allocator::StreamOrdered;
                description.pointer = memory.export_pointer()?;
                Ok(fd)
            }
            Source::Foreign(..) => unreachable!("only a pool's memory is exported"),
        }
    }

    /// Opens a dma-buf that holds the `len` bytes at `offset`, and returns their offset in it.
    pub(crate) fn dma_buf(&self, offset: usize, len: usize) -> Result<(OwnedFd, u64)> {
        let (start, _entered) = (self.at(offset, len).addr() as Address, self.gpu.enter()?);
        let advice = match (&self.source, self.gpu.api.vendor) {
            (Source::VirtualMemory(memory), Vendor::Hip) => {
                return Ok((memory.export()?, offset as u64));
            }
            (Source::Foreign(..), Vendor::Hip) => "use memory from hipMalloc or from a pool",
            (Source::StreamOrdered(_), _) if self.gpu.info.dma_buf => {
                "use the allocator VirtualMemory"
            }
            _ => return dma_buf::of_range(self.gpu, start, len),
        };
        dma_buf::of_range(self.gpu, start, len)
            .map_err(|why| Error::unsupported(format_args!("{why}; {advice}")))
    }
}

/// Has `cudaMemcpy` and `cudaMemset` return only when the bytes are there, so that a card does not
/// send older ones. The GPU must be entered.
fn synchronize_memory_operations(gpu: &Gpu, start: Address, len: usize) {
    let (mut next, on) = (start, 1 as c_uint);
    // The attribute belongs to one allocation, and the range may span several.
    while next - start < len as u64 {
        let (mut base, mut size) = (0, 0);
        // SAFETY: the pointers are to locals of the right types, and any address may be named.
        let found = unsafe {
            // Virtual memory refuses it, and is still usable: the program must then synchronize.
            let _ = gpu.api.set_pointer_attribute((&raw const on).cast(), SYNC_MEMOPS, next);
            gpu.api.address_range(&mut base, &mut size, next)
        };
        match base + size as u64 {
            end if found.is_ok() && end > next => next = end,
            _ => break,
        }
    }
}

/// Waits for copies between `other` and `memory`. If that fails, both are kept until a later wait
/// succeeds.
fn finish<T: Send + 'static>(queue: &'static Queue, other: T, memory: &Allocation) -> Result<T> {
    let Err(error) = queue.wait() else { return Ok(other) };
    let mut in_use = Some((other, memory.clone()));
    retry_later(move || in_use.take_if(|_| queue.wait().is_ok()).is_some());
    Err(error)
}
