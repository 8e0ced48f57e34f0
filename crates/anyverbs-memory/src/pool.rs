//! Pools, which take their memory once and hand out parts of it.

use std::fmt;
use std::sync::{Arc, Mutex};

use crate::backing::Backing;
use crate::error::Context;
use crate::extents::Extents;
use crate::{Allocation, Error, ErrorKind, Handle, HandleType, Location, Result, lock};

/// Allocations begin at multiples of this within their pool.
const GRANULE: usize = 4096;

/// Which of a GPU runtime's allocators a pool gets its memory from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Allocator {
    /// Virtual memory, which both vendors document for sharing and for RDMA. The host has only
    /// this allocator.
    #[default]
    #[doc(alias("hipMemCreate", "cuMemCreate"))]
    VirtualMemory,
    /// A stream-ordered pool of the runtime's, which may give no dma-buf.
    ///
    /// The runtimes forbid freeing such memory before every importer has. So once any of it has
    /// been exported, the pool's memory is kept until the process ends.
    ///
    /// HIP before 7.14 imports such a pool only on GPU 0 and its peers.
    #[doc(alias("hipMemPoolCreate", "cuMemPoolCreate"))]
    StreamOrdered,
}

/// A fixed amount of memory on one device, to allocate from.
///
/// Allocating and freeing call neither the kernel nor a GPU's runtime. Clones are the same pool,
/// whose memory is released once they and all allocations are gone.
///
/// An allocation takes the shortest free range that fits, and freed neighbours merge. Host pages
/// take memory only when they are touched.
///
/// Calls leave the thread's current device or context as it was. On CUDA the memory belongs to the
/// primary context, which the runtime API and the frameworks use too.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    backing: Arc<Backing>,
    handle_type: HandleType,
    free: Mutex<Extents>,
}

/// A range that goes back to its pool when it is dropped.
pub(crate) struct Lease {
    pool: Pool,
    offset: usize,
    len: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.pool.0.free).give_back(self.offset, self.len);
    }
}

impl Pool {
    /// Makes a pool of at least `capacity` bytes, with the default [options](PoolBuilder).
    pub fn new(location: Location, capacity: usize, handle_type: HandleType) -> Result<Self> {
        Self::builder(location, capacity, handle_type).build()
    }

    /// Like [`new`](Self::new), with a choice of allocator or of huge pages.
    pub fn builder(location: Location, capacity: usize, handle_type: HandleType) -> PoolBuilder {
        PoolBuilder {
            location,
            capacity,
            handle_type,
            allocator: Allocator::default(),
            huge_pages: false,
        }
    }

    /// Where the memory lies.
    pub fn location(&self) -> Location {
        self.0.backing.location()
    }

    /// What the memory can be exported as.
    pub fn handle_type(&self) -> HandleType {
        self.0.handle_type
    }

    /// The pool's size in bytes: what was asked for, rounded up to whole pages of the device.
    pub fn capacity(&self) -> usize {
        self.0.backing.len()
    }

    /// The bytes that no allocation has.
    pub fn available(&self) -> usize {
        lock(&self.0.free).total()
    }

    /// Allocates `len` bytes, which take up a multiple of 4,096. They are not cleared, so they may
    /// hold what an earlier allocation left.
    pub fn alloc(&self, len: usize) -> Result<Allocation> {
        let lease = self.lease(len).context(format_args!("allocate {len} bytes"))?;
        Ok(Allocation::leased(self.0.backing.clone(), lease.offset, len, lease))
    }

    pub(crate) fn backing(&self) -> &Arc<Backing> {
        &self.0.backing
    }

    fn lease(&self, len: usize) -> Result<Lease> {
        let capacity = self.capacity();
        if !(1..=capacity).contains(&len) {
            let reason = format!("the size must be from 1 to the pool's capacity of {capacity}");
            return Err(Error::invalid(reason));
        }
        let len = len.next_multiple_of(GRANULE);
        let mut free = lock(&self.0.free);
        let offset = free.take(len).ok_or_else(|| {
            let (total, longest) = (free.total(), free.longest());
            let reason = format!("the pool has {total} of {capacity} free, and {longest} in a row");
            Error::new(ErrorKind::OutOfResources, reason)
        })?;
        Ok(Lease { pool: self.clone(), offset, len })
    }

    /// Exports the whole pool. The importer gets one [`Allocation`] that spans it, and finds each
    /// of ours, now or later, at its [`offset`](Allocation::offset).
    #[doc(alias("hipMemPoolExportToShareableHandle", "cuMemPoolExportToShareableHandle"))]
    pub fn export(&self) -> Result<Handle> {
        self.0.backing.export(0, self.capacity()).context("export the pool")
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("location", &self.location())
            .field("handle_type", &self.handle_type())
            .field("capacity", &self.capacity())
            .field("available", &self.available())
            .finish()
    }
}

/// The options of a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    pub(crate) location: Location,
    pub(crate) capacity: usize,
    pub(crate) handle_type: HandleType,
    pub(crate) allocator: Allocator,
    pub(crate) huge_pages: bool,
}

impl PoolBuilder {
    /// Which allocator of a GPU's runtime to use. The default is [`Allocator::VirtualMemory`].
    pub fn allocator(self, allocator: Allocator) -> Self {
        Self { allocator, ..self }
    }

    /// Takes host memory from the huge pages that `vm.nr_hugepages` has set aside.
    ///
    /// No seal stops a process from punching a hole in such a pool. Touching the hole then takes a
    /// free huge page, and raises `SIGBUS` if there is none.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// Makes the pool.
    pub fn build(self) -> Result<Pool> {
        let backing = self.check().and_then(|()| Backing::create(&self));
        let backing =
            Arc::new(backing.context(format_args!("create a pool on {}", self.location))?);
        let free = Mutex::new(Extents::new(backing.len()));
        Ok(Pool(Arc::new(Shared { backing, handle_type: self.handle_type, free })))
    }

    fn check(&self) -> Result<()> {
        let Self { location, capacity, handle_type, allocator, huge_pages } = *self;
        // HIP would accept these for a stream-ordered pool, and then export a descriptor.
        if matches!(handle_type, HandleType::Win32 | HandleType::Win32Kmt) {
            return Err(Error::unsupported(format_args!(
                "handle type {handle_type:?} exists only on Windows; use PosixFileDescriptor"
            )));
        }
        if huge_pages && location != Location::Host {
            return Err(Error::invalid("huge_pages is only for host memory"));
        }
        let info = location.info()?;
        if !(1..=info.size).contains(&capacity) {
            return Err(Error::invalid(format_args!(
                "the capacity is {capacity}, but must be from 1 to the device's {} bytes",
                info.size
            )));
        }
        match info.handle_types(allocator) {
            [] => Err(Error::unsupported(format_args!("it lacks the allocator {allocator:?}"))),
            types if types.contains(&handle_type) => Ok(()),
            types => Err(Error::unsupported(format_args!(
                "the handle type is {handle_type:?}, but with {allocator:?} it has only {types:?}"
            ))),
        }
    }
}
