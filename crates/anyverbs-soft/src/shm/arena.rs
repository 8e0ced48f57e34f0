//! The one file that holds everything a process shares.
//!
//! The file is vast and sparse, and an offset is never used twice. A peer therefore needs just one
//! descriptor, and whatever it writes through a stale mapping lands where nobody looks.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::param::page_size;
use rustix::process::{Pid, Resource, getpid, getrlimit};
use zerocopy::FromBytes;

use crate::error::{Error, Result};
use crate::os::{Mapping, Shared};

const SIZE: u64 = 1 << 62;

/// An arena, ours or a peer's, that is known not to shrink: touching it cannot raise `SIGBUS`.
pub(crate) struct ArenaFile {
    fd: OwnedFd,
    size: u64,
}

impl ArenaFile {
    pub(crate) fn verify(fd: OwnedFd) -> Result<Self, Errno> {
        if !fs::fcntl_get_seals(&fd)?.contains(SealFlags::SHRINK) {
            return Err(Errno::PROTO);
        }
        Ok(Self { size: fs::fstat(&fd)?.st_size.cast_unsigned(), fd })
    }

    fn check(&self, offset: u64, len: u64) -> Result<(), Errno> {
        offset.checked_add(len).filter(|&end| end <= self.size).map(drop).ok_or(Errno::PROTO)
    }

    pub(crate) fn map<T: FromBytes + Sync>(&self, offset: u64) -> Result<Shared<T>, Errno> {
        self.check(offset, size_of::<T>() as u64)?;
        Shared::map(self.as_fd(), offset)
    }

    pub(crate) fn map_bytes(&self, offset: u64, len: u64) -> Result<Mapping, Errno> {
        self.check(offset, len)?;
        Mapping::shared(self.as_fd(), offset, len as usize)
    }
}

impl AsFd for ArenaFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// This process's arena.
pub(crate) struct Arena {
    pub(crate) file: ArenaFile,
    next: AtomicU64,
    owner: Pid,
}

impl Arena {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let fd = fs::memfd_create("anyverbs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        // Growing a file beyond the limit would raise SIGXFSZ.
        fs::ftruncate(&fd, getrlimit(Resource::Fsize).current.unwrap_or(SIZE).min(SIZE))?;
        fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok(Arc::new(Self { file: ArenaFile::verify(fd)?, next: 0.into(), owner: getpid() }))
    }

    /// Takes `len` zero bytes.
    pub(crate) fn allocate(self: &Arc<Self>, len: usize) -> Result<Extent> {
        let len = len.next_multiple_of(page_size()) as u64;
        let advance = |next| self.file.check(next, len).ok().map(|()| next + len);
        let offset = self.next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance);
        let offset = offset.map_err(|_| {
            let size = self.file.size;
            let reason = format!("shared memory may span only {size} bytes; raise `ulimit -f`");
            Error::new(Errno::NOMEM, reason)
        })?;
        Ok(Extent { arena: Arc::clone(self), offset, len })
    }

    /// Whether this process is a fork of the one that made the arena.
    pub(crate) fn is_inherited(&self) -> bool {
        self.owner != getpid()
    }
}

/// A part of this process's arena. Dropping it frees the memory.
pub(crate) struct Extent {
    arena: Arc<Arena>,
    pub(crate) offset: u64,
    pub(crate) len: u64,
}

impl Extent {
    pub(crate) fn file(&self) -> &ArenaFile {
        &self.arena.file
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if !self.arena.is_inherited() {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fs::fallocate(self.file(), punch, self.offset, self.len);
        }
    }
}
