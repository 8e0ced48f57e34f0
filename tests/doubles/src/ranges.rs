//! Device addresses, which the CPU cannot touch, and the memory behind them.

use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::fs::FileExt;
use std::ptr;
use std::sync::Arc;

use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use rustix::param::page_size;

use crate::files::{give_away, give_away_read_only};
use crate::state::{Result, Runtime, Status, acquire, require, valid};

pub(crate) struct Range {
    pub(crate) len: usize,
    pub(crate) memory: Option<Memory>,
    /// The inaccessible pages that contain the range, as an address and a length.
    pages: (usize, usize),
}

#[derive(Clone)]
pub(crate) struct Memory {
    pub(crate) file: Arc<File>,
    pub(crate) offset: u64,
    pub(crate) gpu: i32,
    pub(crate) accessible: bool,
    /// Whether the other GPU may use it too.
    pub(crate) is_shared: bool,
    pub(crate) source: Source,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Source {
    Malloc { sync_memops: bool },
    Mapped { rdma: bool },
    Pool(u64),
}

impl Drop for Range {
    fn drop(&mut self) {
        // SAFETY: the pages are the range's own.
        unsafe { munmap(ptr::without_provenance_mut(self.pages.0), self.pages.1) }.unwrap();
    }
}

impl Runtime {
    /// Makes a range that begins `skew` bytes after a multiple of `alignment`.
    pub(crate) fn new_range(
        &mut self,
        len: usize,
        (alignment, skew): (usize, usize),
        memory: Option<Memory>,
    ) -> Result<u64> {
        let room = len.checked_add(alignment + skew).ok_or(Status::OutOfMemory)?;
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        let pages = unsafe { mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), flags) };
        let pages = pages.map_err(|_| Status::OutOfMemory)?.addr();
        let start = (pages.next_multiple_of(alignment) + skew) as u64;
        self.ranges.insert(start, Range { len, memory, pages: (pages, room) });
        Ok(start)
    }

    /// Like a runtime's, it is part of a larger piece of memory.
    pub(crate) fn malloc(&mut self, gpu: i32, len: usize) -> u64 {
        self.init(0).unwrap();
        let (page, skew) = (page_size(), 512);
        let file = Arc::new(self.new_file("memory", gpu, len + 2 * page).unwrap());
        let offset = (page + skew) as u64;
        let source = Source::Malloc { sync_memops: false };
        let memory = Memory { file, offset, gpu, accessible: true, is_shared: false, source };
        self.new_range(len, (page, skew), Some(memory)).unwrap()
    }

    /// The first address and the length of the mapped range that holds `address`.
    pub(crate) fn range_of(&self, address: u64) -> Result<(u64, usize)> {
        match self.ranges.range(..=address).next_back() {
            Some((&start, Range { len, memory: Some(_), .. })) if address - start < *len as u64 => {
                Ok((start, *len))
            }
            _ => Err(Status::NotFound),
        }
    }

    /// The memory behind `len` bytes of one range, from their first on.
    pub(crate) fn memory_at(&self, address: u64, len: usize) -> Result<Memory> {
        let (start, whole) = self.range_of(address).map_err(|_| Status::InvalidValue)?;
        valid(len <= whole - (address - start) as usize)?;
        let memory = self.ranges[&start].memory.clone().expect("the range is mapped");
        Ok(Memory { offset: memory.offset + (address - start), ..memory })
    }

    pub(crate) fn pointer_attribute(&self, attribute: u32, address: u64) -> Result<i32> {
        let pinned = self.is_pinned(address as usize, 1);
        match attribute {
            2 if pinned => Ok(1),
            9 if pinned => Ok(0),
            2 => self.memory_at(address, 1).map(|_| 2),
            9 => self.memory_at(address, 1).map(|memory| memory.gpu),
            _ => Err(Status::InvalidValue),
        }
    }

    /// AMD's dma-buf is of the whole piece of memory, so the caller needs the offset.
    pub(crate) fn hip_dma_buf(&self, address: u64, len: usize) -> Result<(RawFd, u64)> {
        acquire()?;
        let memory = self.memory_at(address, len)?;
        // It knows no virtual memory (ROCR-Runtime, core/runtime/runtime.cpp, `DmaBufExport`).
        valid(match memory.source {
            Source::Malloc { .. } => true,
            Source::Mapped { .. } => false,
            Source::Pool(pool) => !self.pools[&pool].is_virtual_memory(),
        })?;
        Ok((give_away(&memory.file)?, memory.offset))
    }

    /// NVIDIA's is of the range alone. All of it takes room in the GPU's BAR
    /// (open-gpu-kernel-modules, kernel-open/nvidia/nv-dmabuf.c, `nv_dma_buf_map`). This one has
    /// that size, and holds just the range's address and the flags, for tests to read.
    pub(crate) fn cuda_dma_buf(
        &self,
        address: u64,
        len: usize,
        kind: u32,
        flags: u64,
    ) -> Result<RawFd> {
        acquire()?;
        let page = page_size();
        valid(kind == 1 && flags <= 1 && len > 0 && (address as usize | len).is_multiple_of(page))?;
        let end = address + len as u64;
        let (&start, range) = self.ranges.range(..end).next_back().ok_or(Status::InvalidValue)?;
        valid(start < address + page as u64)?;
        valid(end <= (start + range.len as u64).next_multiple_of(page as u64))?;
        let Memory { gpu, source, .. } = self.memory_at(start, 1)?;
        self.on(gpu)?;
        require(self.attribute(124, gpu)? != 0, Status::NotSupported)?;
        valid(matches!(source, Source::Malloc { .. } | Source::Mapped { rdma: true }))?;
        let file = self.new_file("dma-buf", gpu, len)?;
        file.write_all_at([address, flags].map(u64::to_ne_bytes).as_flattened(), 0).unwrap();
        give_away_read_only(&file)
    }
}
