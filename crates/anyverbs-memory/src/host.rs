//! The host back end: a memfd whose size is sealed, and its mapping.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{array, ptr};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};

use crate::internal::copy_shared;
use crate::{DeviceInfo, Error, ErrorKind, HandleType, Result};

pub(crate) fn info() -> DeviceInfo {
    let machine = rustix::system::sysinfo();
    DeviceInfo {
        name: "host".into(),
        pci_address: None,
        runtime_version: None,
        size: (machine.totalram as usize).saturating_mul(machine.mem_unit as usize),
        dma_buf: false,
        needs_flush: false,
        virtual_memory: &[HandleType::None, HandleType::PosixFileDescriptor],
        stream_ordered: &[],
    }
}

/// Host memory that others may write at any time.
pub(crate) struct Pages {
    start: *mut u8,
    len: usize,
    /// What is mapped, unless the memory is somebody else's.
    file: Option<OwnedFd>,
}

// SAFETY: the pages belong to no thread, and no reference to them is ever made.
unsafe impl Send for Pages {}
// SAFETY: shared access only copies through raw pointers, and never makes a reference.
unsafe impl Sync for Pages {}

/// What `EAGAIN` from `mmap` means.
fn over_lock_limit() -> Error {
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    let reason = format!("after mlockall the process may lock only {limit} bytes of memory");
    Error::new(ErrorKind::OutOfResources, format_args!("{reason}; raise `ulimit -l`"))
}

impl Pages {
    pub(crate) fn create(len: usize, huge: bool) -> Result<Self> {
        let create = || {
            let mut flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            flags.set(MemfdFlags::HUGETLB, huge);
            let file = fs::memfd_create("anyverbs-pool", flags)?;
            let page = if huge { fs::fstatfs(&file)?.f_bsize as usize } else { page_size() };
            let len = len.next_multiple_of(page);
            fs::ftruncate(&file, len as u64)?;
            fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
            Self::map(file, len)
        };
        create().map_err(|errno| match errno {
            Errno::NOMEM if huge => Error::new(
                ErrorKind::OutOfResources,
                format_args!("too few huge pages are free for {len} bytes; raise vm.nr_hugepages"),
            ),
            Errno::INVAL | Errno::NODEV | Errno::NOENT if huge => {
                Error::unsupported("the kernel has no huge pages")
            }
            Errno::AGAIN => over_lock_limit(),
            _ => Error::os(errno),
        })
    }

    /// Touching a page beyond a file's end kills the process, so the size has to be sealed.
    pub(crate) fn import(file: OwnedFd, len: usize) -> Result<Self> {
        let seals = fs::fcntl_get_seals(&file)
            .map_err(|_| Error::invalid("the descriptor is not a memfd, as host memory's is"))?;
        if !seals.contains(SealFlags::SHRINK) {
            return Err(Error::invalid("the descriptor's file is not sealed against shrinking"));
        }
        let found = fs::fstat(&file).map_err(Error::os)?.st_size as u64;
        if found != len as u64 {
            return Err(wrong_size(found, len));
        }
        Self::map(file, len).map_err(|errno| match errno {
            Errno::PERM | Errno::ACCESS => Error::invalid("the descriptor is not writable"),
            Errno::AGAIN => over_lock_limit(),
            _ => Error::os(errno),
        })
    }

    /// # Safety
    /// The range can be read and written, and nothing refers to it, until the result is dropped.
    pub(crate) unsafe fn foreign(start: *mut u8, len: usize) -> Self {
        Self { start, len, file: None }
    }

    fn map(file: OwnedFd, len: usize) -> Result<Self, Errno> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap(ptr::null_mut(), len, access, MapFlags::SHARED, &file, 0)? };
        Ok(Self { start: start.cast(), len, file: Some(file) })
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn file(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(AsFd::as_fd)
    }

    pub(crate) fn export(&self) -> Result<OwnedFd> {
        let file = self.file().expect("a pool has a file");
        rustix::io::fcntl_dupfd_cloexec(file, 0).map_err(Error::os)
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: `at` checks the range.
        unsafe { copy_shared(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `at` checks the range.
        unsafe { copy_shared(self.at(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len()) }
    }

    /// Copies from other host memory, or within this.
    pub(crate) fn copy_from(&self, source: &Self, from: usize, to: usize, len: usize) {
        // SAFETY: `at` checks both ranges.
        unsafe { copy_shared(source.at(from, len), self.at(to, len), len) }
    }

    /// The node that has all the resident pages among 16 that are spread over the range.
    pub(crate) fn numa_node(&self, offset: usize, len: usize) -> Option<u32> {
        let pages: [_; 16] = array::from_fn(|index| self.at(offset + len / 16 * index, 0));
        let (mut nodes, no_moves) = ([-1_i32; 16], ptr::null::<i32>());
        // SAFETY: without target nodes the call moves nothing, and fills in one entry for each page.
        let failed = unsafe {
            libc::syscall(libc::SYS_move_pages, 0, pages.len(), &pages, no_moves, &mut nodes, 0)
        };
        let mut nodes = nodes.into_iter().filter_map(|node| u32::try_from(node).ok());
        nodes.next().filter(|&first| failed == 0 && nodes.all(|node| node == first))
    }

    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.file.is_some() {
            // SAFETY: the mapping is ours, and nothing uses it any more.
            let _ = unsafe { mm::munmap(self.start.cast(), self.len) };
        }
    }
}

pub(crate) fn wrong_size(found: u64, claimed: usize) -> Error {
    Error::invalid(format_args!("the descriptor has {found} bytes, but the handle says {claimed}"))
}
