//! Physical memory, its export and import, and mapping it.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use rustix::param::page_size;

use crate::devices::{HIP_VERSION, SIZE};
use crate::files::{give_away, len_of};
use crate::kernels::await_kernels;
use crate::ranges::{Memory, Range, Source};
use crate::state::{Result, Runtime, Status, acquire, require, valid};

const GRANULARITY: usize = 2 << 20;

/// How the properties of both physical memory and a pool begin.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Properties<Rest> {
    kind: u32,
    pub(crate) handle_type: u32,
    location: [i32; 2],
    win32: usize,
    pub(crate) rest: Rest,
}

impl<Rest> Properties<Rest> {
    /// Checks them, and returns the GPU.
    pub(crate) fn gpu(&self, runtime: &Runtime) -> Result<i32> {
        let [place, gpu] = self.location;
        valid(self.kind == 1 && place == 1 && self.win32 == 0)?;
        runtime.hardware(gpu).map(|_| gpu)
    }
}

pub(crate) struct Physical {
    file: Arc<File>,
    gpu: i32,
    handle_type: u32,
    rdma: bool,
    /// The number that was imported or exported, if the runtime closes it.
    kept_fd: Option<RawFd>,
}

impl Runtime {
    /// ROCm 7.14 neither duplicates the descriptor that it imports nor opens a new one to export,
    /// and closes it with the memory (ROCR-Runtime, core/runtime/runtime.cpp,
    /// `VMemoryImportShareableHandle` and `~MemoryHandle`).
    fn keeps_descriptors(&self) -> bool {
        self.is_hip() && *HIP_VERSION / 100_000 == 714
    }

    pub(crate) fn granularity(&self, prop: Properties<[u8; 8]>, which: u32) -> Result<usize> {
        prop.gpu(self)?;
        valid(which <= 1).map(|()| GRANULARITY)
    }

    pub(crate) fn create(&mut self, len: usize, prop: Properties<[u8; 8]>) -> Result<u64> {
        acquire()?;
        let (gpu, [0, rdma @ (0 | 1), 0, 0, 0, 0, 0, 0]) = (prop.gpu(self)?, prop.rest) else {
            return Err(Status::InvalidValue);
        };
        valid(len > 0 && len.is_multiple_of(GRANULARITY))?;
        valid(rdma == 0 || self.is_hip() || self.attribute(110, gpu)? != 0)?;
        require(prop.handle_type <= 1, Status::NotSupported)?;
        // Some of a GPU's memory is always taken.
        require(len < SIZE, Status::OutOfMemory)?;
        let file = Arc::new(self.new_file("memory", gpu, len)?);
        let (handle_type, rdma) = (prop.handle_type, rdma == 1);
        Ok(self.adopt(Physical { file, gpu, handle_type, rdma, kept_fd: None }))
    }

    fn adopt(&mut self, physical: Physical) -> u64 {
        let handle = self.new_handle();
        self.physical.insert(handle, physical);
        handle
    }

    pub(crate) fn export(&mut self, handle: u64, handle_type: u32) -> Result<RawFd> {
        acquire()?;
        let keeps = self.keeps_descriptors();
        let physical = self.physical.get_mut(&handle).expect("an invalid handle is undefined");
        valid(handle_type == 1 && physical.handle_type == 1)?;
        let fd = physical.kept_fd.map_or_else(|| give_away(&physical.file), Ok)?;
        physical.kept_fd = keeps.then_some(fd);
        Ok(fd)
    }

    /// # Safety
    /// For HIP before 7.1, `os_handle` points to a descriptor.
    pub(crate) unsafe fn import(&mut self, os_handle: *mut c_void, kind: u32) -> Result<u64> {
        acquire()?;
        valid(kind == 1)?;
        let fd = match self.is_hip() && *HIP_VERSION < 70_100_000 {
            // SAFETY: for HIP before 7.1, `os_handle` points to a descriptor.
            true => unsafe { *os_handle.cast() },
            false => os_handle.addr() as RawFd,
        };
        let (file, gpu) = (Arc::new(self.open_file("memory", fd)?), self.current()?);
        let kept_fd = self.keeps_descriptors().then_some(fd);
        Ok(self.adopt(Physical { file, gpu, handle_type: kind, rdma: true, kept_fd }))
    }

    pub(crate) fn release(&mut self, handle: u64) {
        let physical = self.physical.remove(&handle).expect("an invalid handle is undefined");
        if let Some(fd) = physical.kept_fd {
            // SAFETY: the runtime takes the number for its own. If the caller has closed it, a
            // debug build aborts here.
            drop(unsafe { OwnedFd::from_raw_fd(fd) });
        }
    }

    pub(crate) fn reserve(&mut self, len: usize, alignment: usize) -> Result<u64> {
        acquire()?;
        valid(len > 0 && len.is_multiple_of(page_size()) && alignment.count_ones() <= 1)?;
        self.new_range(len, (alignment.max(GRANULARITY), 0), None)
    }

    /// Calls name a whole range, since the doubles map nothing else.
    fn whole(&mut self, start: u64, len: usize) -> Result<&mut Range> {
        self.ranges.get_mut(&start).filter(|range| range.len == len).ok_or(Status::InvalidValue)
    }

    pub(crate) fn unreserve(&mut self, start: u64, len: usize) -> Result {
        valid(self.whole(start, len)?.memory.is_none())?;
        self.ranges.remove(&start);
        Ok(())
    }

    pub(crate) fn map(&mut self, start: u64, len: usize, handle: u64) -> Result {
        acquire()?;
        await_kernels();
        let Physical { ref file, gpu, rdma, .. } = self.physical[&handle];
        assert!(!self.is_hip() || len <= len_of(file), "HIP does not notice this failure");
        valid(len == len_of(file))?;
        let (file, source) = (file.clone(), Source::Mapped { rdma });
        let memory = &mut self.whole(start, len)?.memory;
        valid(memory.is_none())?;
        *memory =
            Some(Memory { file, offset: 0, gpu, accessible: false, is_shared: false, source });
        Ok(())
    }

    pub(crate) fn set_access(&mut self, start: u64, len: usize, access: &[[i32; 3]]) -> Result {
        acquire()?;
        let is_for_peer = self.is_for_peer(access, self.memory_at(start, len)?.gpu)?;
        let memory = self.whole(start, len)?.memory.as_mut().ok_or(Status::InvalidValue)?;
        *if is_for_peer { &mut memory.is_shared } else { &mut memory.accessible } = true;
        Ok(())
    }

    pub(crate) fn unmap(&mut self, start: u64, len: usize) -> Result {
        await_kernels();
        self.assert_idle(start, len);
        self.whole(start, len)?.memory.take().map(drop).ok_or(Status::InvalidValue)
    }
}
