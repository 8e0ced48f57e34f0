//! A lock that any number of processes in a network namespace can share, and that none can block.
//!
//! It is a shared OFD lock on one byte of the namespace's own file. An exclusive lock would need
//! the file to be open for writing, which the kernel allows nobody.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::process::last_errno;

pub(crate) struct NetnsLock {
    namespace: OwnedFd,
    number: u32,
}

impl NetnsLock {
    pub(crate) fn open(number: u32) -> Result<Self, Errno> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        Ok(Self { namespace: fs::open(c"/proc/thread-self/ns/net", flags, Mode::empty())?, number })
    }

    /// Distinguishes it from the locks of other numbers and namespaces.
    pub(crate) fn id(&self) -> Result<(u64, u32), Errno> {
        Ok((fs::fstat(&self.namespace)?.st_ino, self.number))
    }

    /// Holds it until this is dropped.
    pub(crate) fn acquire(&self) -> Result<(), Errno> {
        self.lock(libc::F_OFD_SETLK, libc::F_RDLCK).map(drop)
    }

    /// Whether anyone holds it, other than through this handle.
    pub(crate) fn is_held(&self) -> Result<bool, Errno> {
        Ok(self.lock(libc::F_OFD_GETLK, libc::F_WRLCK)? != libc::F_UNLCK)
    }

    fn lock(&self, command: c_int, kind: c_int) -> Result<c_int, Errno> {
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: self.number.into(),
            l_len: 1,
            l_pid: 0,
        };
        // SAFETY: both commands take one `flock`.
        match unsafe { libc::fcntl(self.namespace.as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock.l_type.into()),
            _ => Err(last_errno()),
        }
    }
}
