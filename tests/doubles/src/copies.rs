//! Streams, pinned memory, and copies, which happen as late as the rules allow.

use std::os::unix::fs::FileExt;
use std::{mem, ptr, slice};

use crate::kernels::await_kernels;
use crate::ranges::{Memory, Source};
use crate::state::{Result, Runtime, Status, acquire, require, valid};

pub(crate) struct Stream {
    gpu: i32,
    pub(crate) work: Vec<Work>,
    was_asked: bool,
}

pub(crate) enum Work {
    Allocate(u64),
    Free(u64),
    /// Pageable memory is copied aside before the call returns.
    UploadStaged {
        device: u64,
        bytes: Vec<u8>,
    },
    Upload {
        device: u64,
        host: usize,
        len: usize,
    },
    Download {
        device: u64,
        host: usize,
        len: usize,
    },
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
}

impl Runtime {
    pub(crate) fn create_stream(&mut self, flags: u32) -> Result<u64> {
        acquire()?;
        valid(flags <= 1)?;
        let (gpu, handle) = (self.current()?, self.new_handle());
        self.streams.insert(handle, Stream { gpu, work: Vec::new(), was_asked: false });
        Ok(handle)
    }

    pub(crate) fn stream(&mut self, handle: u64) -> Result<&mut Stream> {
        self.on(self.streams.get(&handle).ok_or(Status::InvalidHandle)?.gpu)?;
        self.streams.get_mut(&handle).ok_or(Status::InvalidHandle)
    }

    pub(crate) fn query(&mut self, handle: u64) -> Result {
        let stream = self.stream(handle)?;
        if !stream.work.is_empty() && !mem::replace(&mut stream.was_asked, true) {
            return Err(Status::NotReady);
        }
        self.synchronize(handle)
    }

    /// A wait that fails leaves the stream's work queued.
    pub(crate) fn wait(&mut self, handle: u64) -> Result {
        require(!self.fails_waits, Status::InvalidContext)?;
        self.synchronize(handle)
    }

    fn synchronize(&mut self, handle: u64) -> Result {
        let stream = self.stream(handle)?;
        stream.was_asked = false;
        for work in mem::take(&mut stream.work) {
            self.perform(work);
        }
        Ok(())
    }

    pub(crate) fn destroy_stream(&mut self, handle: u64) -> Result {
        self.synchronize(handle)?;
        self.streams.remove(&handle);
        Ok(())
    }

    fn perform(&mut self, work: Work) {
        let at = |device, len| match self.memory_at(device, len) {
            Ok(Memory { file, offset, accessible: true, .. }) => (file, offset),
            _ => panic!("the GPU faults at {device:#x}"),
        };
        let write = |device, bytes: &[u8]| {
            let (file, offset) = at(device, bytes.len());
            file.write_all_at(bytes, offset).unwrap();
        };
        match work {
            Work::Allocate(start) => {
                let range = self.ranges.get_mut(&start).unwrap();
                range.memory.as_mut().unwrap().accessible = true;
            }
            Work::Free(start) => {
                self.assert_idle(start, self.ranges[&start].len);
                self.ranges.remove(&start);
            }
            Work::UploadStaged { device, bytes } => write(device, &bytes),
            // SAFETY: the caller of the copy keeps the memory until now.
            Work::Upload { device, host, len } => write(device, unsafe {
                slice::from_raw_parts(ptr::with_exposed_provenance(host), len)
            }),
            Work::Download { device, host, len } => {
                let ((file, offset), host) =
                    (at(device, len), ptr::with_exposed_provenance_mut(host));
                // SAFETY: the caller of the copy keeps the memory, and leaves it alone, until now.
                file.read_exact_at(unsafe { slice::from_raw_parts_mut(host, len) }, offset)
                    .unwrap();
            }
            Work::Copy { to, from, len } => {
                let ((file, offset), mut bytes) = (at(from, len), vec![0; len]);
                file.read_exact_at(&mut bytes, offset).unwrap();
                write(to, &bytes);
            }
        }
    }

    fn begin_copy(&mut self, device: u64, len: usize, stream: u64) -> Result {
        acquire()?;
        self.stream(stream)?;
        self.on(self.memory_at(device, len)?.gpu)?;
        self.copies += 1;
        Ok(())
    }

    pub(crate) fn upload(&mut self, device: u64, from: &[u8], stream: u64) -> Result {
        let (host, len) = (from.as_ptr().expose_provenance(), from.len());
        self.begin_copy(device, len, stream)?;
        let work = match self.is_pinned(host, len) {
            true => Work::Upload { device, host, len },
            false => Work::UploadStaged { device, bytes: from.to_vec() },
        };
        self.stream(stream).map(|stream| stream.work.push(work))
    }

    /// Even pageable memory may be written only when the stream is waited for.
    pub(crate) fn download(&mut self, host: usize, device: u64, len: usize, stream: u64) -> Result {
        self.begin_copy(device, len, stream)?;
        self.stream(stream).map(|stream| stream.work.push(Work::Download { device, host, len }))
    }

    /// A runtime may stage memory that is not mapped for this GPU through the host. This refuses it.
    pub(crate) fn copy(&mut self, to: u64, from: u64, len: usize, stream: u64) -> Result {
        acquire()?;
        self.on(self.memory_at(to, len)?.gpu)?;
        let Memory { gpu, source, is_shared, .. } = self.memory_at(from, len)?;
        let is_pool_shared = matches!(source, Source::Pool(pool) if self.pools[&pool].is_shared);
        valid(is_shared || is_pool_shared || self.on(gpu).is_ok())?;
        self.stream(stream).map(|stream| stream.work.push(Work::Copy { to, from, len }))
    }

    /// Whether `access` opens memory on `gpu` to the other GPU, rather than to its own.
    pub(crate) fn is_for_peer(&self, access: &[[i32; 3]], gpu: i32) -> Result<bool> {
        let &[[1, allowed, 3]] = access else { return Err(Status::InvalidValue) };
        valid(allowed == gpu || self.are_peers(allowed, gpu)?).map(|()| allowed != gpu)
    }

    /// Aborts if a queued copy uses the range, which is the host's or the device's.
    pub(crate) fn assert_idle(&self, start: u64, len: usize) {
        let inside = |address: u64| address.wrapping_sub(start) < len as u64;
        for work in self.streams.values().flat_map(|stream| &stream.work) {
            let in_use = match *work {
                Work::Upload { device, host, .. } | Work::Download { device, host, .. } => {
                    inside(device) || inside(host as u64)
                }
                Work::UploadStaged { device, .. } => inside(device),
                Work::Copy { to, from, .. } => inside(to) || inside(from),
                Work::Allocate(_) | Work::Free(_) => false,
            };
            assert!(!in_use, "memory at {start:#x} is freed under a queued copy");
        }
    }

    pub(crate) fn alloc_pinned(&mut self, len: usize, flags: u32) -> Result<usize> {
        acquire()?;
        await_kernels();
        self.current()?;
        valid(len > 0 && flags <= 1)?;
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(len).map_err(|_| Status::OutOfMemory)?;
        bytes.resize(len, 0xdb);
        let start = bytes.as_mut_ptr().expose_provenance();
        self.pinned.insert(start, bytes);
        Ok(start)
    }

    pub(crate) fn free_pinned(&mut self, start: usize) -> Result {
        await_kernels();
        self.current()?;
        let bytes = self.pinned.remove(&start).ok_or(Status::InvalidValue)?;
        self.assert_idle(start as u64, bytes.len());
        Ok(())
    }

    pub(crate) fn is_pinned(&self, address: usize, len: usize) -> bool {
        let before = self.pinned.range(..=address).next_back();
        before.is_some_and(|(start, bytes)| address - start + len <= bytes.len())
    }
}
