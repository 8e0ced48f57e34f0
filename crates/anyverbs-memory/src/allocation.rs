//! Allocations: ranges of memory that keep it alive, and copy to and from it.

use std::fmt;
use std::ops::{Range, RangeBounds};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, OnceLock};

use crate::backing::{Backing, Memory};
use crate::error::Context;
use crate::gpu::{Block, Gpu, get_or_try};
use crate::host::Pages;
use crate::internal::bounds;
use crate::pool::Lease;
use crate::{Error, Handle, Location, Result};

/// A range of memory from a [`Pool`](crate::Pool), from a [`Handle`] or from another library.
///
/// Clones and [slices](Self::slice) are the same memory, which is freed with the last of them.
/// Other processes, cards and kernels may write it at any time, so it is reached by copying.
///
/// A copy that fails never touches the program's slice afterwards. Its allocation returns to the
/// pool once the runtime confirms that the copy is over.
pub struct Allocation {
    /// Not shared with clones, and closed before the memory is released.
    dma_buf: OnceLock<(OwnedFd, u64)>,
    owner: Arc<Owner>,
    offset: usize,
    len: usize,
    is_read_only: bool,
}

struct Owner {
    backing: Arc<Backing>,
    _lease: Option<Lease>,
}

#[allow(clippy::len_without_is_empty, reason = "an allocation is never empty")]
impl Allocation {
    fn new(owner: Arc<Owner>, offset: usize, len: usize) -> Self {
        Self { dma_buf: OnceLock::new(), owner, offset, len, is_read_only: false }
    }

    fn part(&self, offset: usize, len: usize) -> Self {
        Self { is_read_only: self.is_read_only, ..Self::new(self.owner.clone(), offset, len) }
    }

    pub(crate) fn leased(backing: Arc<Backing>, offset: usize, len: usize, lease: Lease) -> Self {
        Self::new(Arc::new(Owner { backing, _lease: Some(lease) }), offset, len)
    }

    pub(crate) fn whole(backing: Arc<Backing>) -> Self {
        let len = backing.len();
        Self::new(Arc::new(Owner { backing, _lease: None }), 0, len)
    }

    /// Wraps memory that another library allocated, such as a tensor's. `owner` is dropped with
    /// the last clone, or at once on failure.
    ///
    /// A pointer that the runtime does not know as this GPU's is refused. On CUDA the memory gets
    /// `CU_POINTER_ATTRIBUTE_SYNC_MEMOPS`, if it is of a kind that takes that. On HIP, another
    /// library's virtual memory has no dma-buf.
    ///
    /// # Safety
    /// `len` bytes at `pointer` lie at `location`, and can be read until `owner` is dropped. They
    /// can be written too, unless the result is at once made [read-only](Self::into_read_only). No
    /// Rust reference to them is in use while they are copied or registered.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(
        location: Location,
        pointer: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        let wrap = || match location {
            _ if pointer.is_null() => Err(Error::invalid("the pointer is null")),
            _ if len == 0 => Err(Error::invalid("the size must be at least 1")),
            _ if pointer.addr().checked_add(len).is_none() => {
                Err(Error::invalid("the range passes the end of the address space"))
            }
            // SAFETY: the range is host memory that stays valid while `owner` lives.
            Location::Host => Ok(Memory::Host(unsafe { Pages::foreign(pointer, len) })),
            // SAFETY: the range stays allocated while `owner` lives, and the backing holds that.
            gpu => Ok(Memory::Gpu(unsafe { Block::foreign(Gpu::open(gpu)?, pointer, len)? })),
        };
        let memory =
            wrap().context(format_args!("use {len} bytes at {pointer:p} on {location}"))?;
        Ok(Self::whole(Arc::new(Backing::foreign(memory, Box::new(owner)))))
    }

    /// Has it, and its later clones and slices, refuse to be written or to be registered for
    /// writing. That is for memory such as a file that is mapped without `PROT_WRITE`.
    #[must_use]
    pub fn into_read_only(self) -> Self {
        Self { is_read_only: true, ..self }
    }

    /// Whether it is [read-only](Self::into_read_only).
    pub fn is_read_only(&self) -> bool {
        self.is_read_only
    }

    /// Where the memory lies.
    pub fn location(&self) -> Location {
        self.backing().location()
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Where it begins in its pool, which is the same in every process.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// Its address in this process. A GPU's is for kernels and the runtime, not for the CPU.
    pub fn as_ptr(&self) -> *mut u8 {
        self.backing().as_ptr().wrapping_add(self.offset)
    }

    /// A part of it, of at least one byte.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = bounds(range, self.len);
        let len = end.saturating_sub(start);
        let offset = match self.check(start, len) {
            Ok(_) if len == 0 => Err(Error::invalid("the range is empty")),
            checked => checked,
        };
        let offset = offset.context(format_args!("slice bytes {start}..{end}"))?;
        Ok(self.part(offset, len))
    }

    /// Copies `bytes` to `offset`, and returns once they are there.
    ///
    /// A copy does not wait for the program's kernels, so synchronize with any that use the range.
    #[doc(alias("hipMemcpyHtoD", "cuMemcpyHtoD"))]
    pub fn write_at(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let at = self.check_writable().and(self.check(offset, bytes.len()));
        let written = at.and_then(|at| match &self.backing().memory {
            Memory::Host(pages) => {
                pages.write(at, bytes);
                Ok(())
            }
            Memory::Gpu(block) => block.write(at, bytes, self),
        });
        written.context(format_args!("write {} bytes at offset {offset}", bytes.len()))
    }

    /// Fills `bytes` from `offset`. It does not wait for kernels either.
    #[doc(alias("hipMemcpyDtoH", "cuMemcpyDtoH"))]
    pub fn read_at(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let read = self.check(offset, bytes.len()).and_then(|at| match &self.backing().memory {
            Memory::Host(pages) => {
                pages.read(at, bytes);
                Ok(())
            }
            Memory::Gpu(block) => block.read(at, bytes, self),
        });
        read.context(format_args!("read {} bytes at offset {offset}", bytes.len()))
    }

    /// Copies pieces of `source`, each given as its offset there, its offset here and its length,
    /// and returns once all are there. It does not wait for kernels either.
    ///
    /// Both lie on the host, on one GPU, or on two GPUs that reach each other, so that no byte goes
    /// through the host. Between two GPUs the source must be a pool's. Anything else is
    /// [`Unsupported`](crate::ErrorKind::Unsupported), even with no pieces. If a piece leaves its
    /// memory, none is copied.
    #[doc(alias("hipMemcpyDtoD", "cuMemcpyDtoD"))]
    pub fn copy_from(&self, source: &Self, pieces: &[(usize, usize, usize)]) -> Result<()> {
        let copy = || {
            self.check_writable()?;
            for &(from, to, len) in pieces {
                source.check(from, len).and(self.check(to, len))?;
            }
            let pieces =
                pieces.iter().map(|&(from, to, len)| (source.offset + from, self.offset + to, len));
            match (&self.backing().memory, &source.backing().memory) {
                (Memory::Host(ours), Memory::Host(theirs)) => {
                    pieces.for_each(|(from, to, len)| ours.copy_from(theirs, from, to, len));
                    Ok(())
                }
                (Memory::Gpu(ours), Memory::Gpu(theirs)) => {
                    ours.copy_from(theirs, pieces, [self, source])
                }
                _ => Err(Error::unsupported("only one is a GPU; use `read_at` or `write_at`")),
            }
        };
        copy().context(format_args!("copy from {} to {}", source.location(), self.location()))
    }

    /// The NUMA node of host memory, if a sample of its resident pages all lie on one.
    pub fn numa_node(&self) -> Option<u32> {
        match &self.backing().memory {
            Memory::Host(pages) => pages.numa_node(self.offset, self.len),
            Memory::Gpu(_) => None,
        }
    }

    /// Copies all of it to the host.
    pub fn to_vec(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.len];
        self.read_at(0, &mut bytes).map(|()| bytes)
    }

    /// Exports it for another process.
    ///
    /// Keep it for as long as the importer uses it, or the pool will hand the same bytes out again.
    /// The descriptor is that of the whole pool, so it is no barrier to an importer that looks.
    #[doc(alias("hipMemExportToShareableHandle", "cuMemExportToShareableHandle"))]
    #[doc(alias("hipMemPoolExportPointer", "cuMemPoolExportPointer"))]
    pub fn export(&self) -> Result<Handle> {
        self.backing().export(self.offset, self.len).context("export the allocation")
    }

    /// A dma-buf that holds this GPU memory, and the offset at which it does. On CUDA it holds
    /// only the pages of this range.
    ///
    /// The descriptor is closed with this value. A clone or a slice opens its own.
    #[doc(alias("hipMemGetHandleForAddressRange", "cuMemGetHandleForAddressRange"))]
    pub fn dma_buf(&self) -> Result<(BorrowedFd<'_>, u64)> {
        let location = self.location();
        let action = format_args!("get a dma-buf on {location}");
        let open = || self.backing().dma_buf(self.offset, self.len);
        let (fd, offset) = get_or_try(&self.dma_buf, open).context(action)?;
        Ok((fd.as_fd(), *offset))
    }

    /// Whether a kernel that is already running sees a card's writes only after a
    /// [`flush`](Self::flush). One that is launched after their completion always sees them.
    ///
    /// On HIP this is true, and there is no flush.
    pub fn needs_flush(&self) -> bool {
        self.backing().gpu().is_some_and(|gpu| gpu.info.needs_flush)
    }

    /// Makes the writes that a card has completed visible to kernels on the memory's GPU. It does
    /// nothing unless the GPU [needs it](Self::needs_flush), and fails with
    /// [`Unsupported`](crate::ErrorKind::Unsupported) if the runtime then has none, as on HIP.
    #[doc(alias = "cuFlushGPUDirectRDMAWrites")]
    pub fn flush(&self) -> Result<()> {
        let Some(gpu) = self.backing().gpu() else { return Ok(()) };
        gpu.flush().context(format_args!("flush writes to {}", gpu.location))
    }

    pub(crate) fn is_last(&mut self) -> bool {
        Arc::get_mut(&mut self.owner).is_some()
    }

    pub(crate) fn shares_owner(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owner, &other.owner)
    }

    pub(crate) fn backing(&self) -> &Backing {
        &self.owner.backing
    }

    fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Error::invalid("the memory is read-only")) } else { Ok(()) }
    }

    /// Returns the range's offset in the backing.
    pub(crate) fn check(&self, offset: usize, len: usize) -> Result<usize> {
        if offset > self.len || len > self.len - offset {
            return Err(Error::invalid(format_args!("the allocation has {} bytes", self.len)));
        }
        Ok(self.offset + offset)
    }
}

impl Clone for Allocation {
    fn clone(&self) -> Self {
        self.part(self.offset, self.len)
    }
}

impl AsRef<Self> for Allocation {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl fmt::Debug for Allocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Allocation")
            .field("location", &self.location())
            .field("address", &self.as_ptr())
            .field("offset", &self.offset)
            .field("len", &self.len)
            .finish()
    }
}
