//! How a peer finds a sealed file that we have registered.
//!
//! The record lies in our arena, and names a descriptor of ours that the peer opens through
//! `/proc`. Unlike a copy by the kernel, that needs no permission to trace.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::process::Pid;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{ArenaFile, Extent};
use crate::os::Mapping;

/// Set in a record's name, which is otherwise that of its extent.
const MARK: u64 = 1;

/// It is all zeroes once the file is no longer registered.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FdRecord {
    is_open: u32,
    fd: i32,
    device: u64,
    inode: u64,
    /// Where the mapping starts in the file.
    offset: u64,
}

impl FdRecord {
    pub(crate) fn new(fd: &OwnedFd, stat: &Stat, offset: u64) -> Self {
        Self { is_open: 1, fd: fd.as_raw_fd(), device: stat.st_dev, inode: stat.st_ino, offset }
    }

    /// Returns the name, which takes the place of an offset in a [`ShmBacking`](super::ShmBacking).
    pub(crate) fn publish(&self, extent: &Extent) -> Result<u64, Errno> {
        extent.file().write(extent.name, self.as_bytes())?;
        Ok(extent.name | MARK)
    }

    pub(crate) fn is_name(name: u64) -> bool {
        name & MARK != 0
    }

    pub(crate) fn find(arena: &ArenaFile, name: u64) -> Option<Self> {
        let mut record = Self::new_zeroed();
        arena.read(name & !MARK, record.as_mut_bytes()).ok()?;
        (record.is_open != 0).then_some(record)
    }

    /// Maps `len` bytes of the file, if the process `pid` still has it and it cannot shrink.
    pub(crate) fn map(&self, pid: Pid, len: u64) -> Option<Mapping> {
        let open =
            |path: String, flags| fs::open(path, flags | OFlags::CLOEXEC, Mode::empty()).ok();
        // The number may have come to mean a device, which merely opening could disturb.
        let found = open(format!("/proc/{}/fd/{}", pid.as_raw_pid(), self.fd), OFlags::PATH)?;
        fs::fstat(&found).ok().filter(|it| (it.st_dev, it.st_ino) == (self.device, self.inode))?;
        let file = open(format!("/proc/self/fd/{}", found.as_raw_fd()), OFlags::RDWR)?;
        ArenaFile::verify(file).ok()?.map_bytes(self.offset, len).ok()
    }
}
