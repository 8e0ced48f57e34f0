//! Numbered locks that any processes in a network namespace can share, and that none can block.
//!
//! Each is a shared OFD lock on one byte of the namespace's own file. An exclusive lock would need
//! the file to be open for writing, which the kernel allows nobody.

use std::ffi::c_int;
use std::os::fd::AsRawFd;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::CloseOnFork;
use super::process::last_errno;

/// Dropping it releases the locks that it has acquired.
pub(crate) struct NetnsLocks(CloseOnFork);

impl NetnsLocks {
    pub(crate) fn open() -> Result<Self, Errno> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        Ok(Self(CloseOnFork::new(fs::open(c"/proc/thread-self/ns/net", flags, Mode::empty())?)))
    }

    /// Distinguishes its namespace from others.
    pub(crate) fn namespace(&self) -> Result<u64, Errno> {
        Ok(fs::fstat(&*self.0)?.st_ino)
    }

    pub(crate) fn acquire(&self, number: i64) -> Result<(), Errno> {
        self.lock(number, libc::F_OFD_SETLK, libc::F_RDLCK).map(drop)
    }

    pub(crate) fn release(&self, number: i64) {
        let _ = self.lock(number, libc::F_OFD_SETLK, libc::F_UNLCK);
    }

    /// Whether anyone holds it, other than through this handle.
    pub(crate) fn is_held(&self, number: i64) -> Result<bool, Errno> {
        Ok(self.lock(number, libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK)
    }

    fn lock(&self, number: i64, command: c_int, kind: c_int) -> Result<c_int, Errno> {
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: number,
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands take one `flock`.
        match unsafe { libc::fcntl(self.0.as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock.l_type.into()),
            _ => Err(last_errno()),
        }
    }
}
