//! A semaphore whose descriptor is readable while it has a count, and is never writable.
//!
//! It is a pipe with a byte for each count. An eventfd would always report `POLLOUT`, which the
//! kernel's event descriptors never do.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;

use rustix::io::{self, Result};
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

use super::unpoisoned;

pub(crate) struct Semaphore {
    /// The program decides whether this blocks.
    reader: OwnedFd,
    writer: OwnedFd,
    /// The counts that did not fit the pipe.
    overflow: Mutex<u64>,
}

impl Semaphore {
    pub(crate) fn new() -> Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        io::ioctl_fionbio(&writer, true)?;
        Ok(Self { reader, writer, overflow: Mutex::default() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub(crate) fn post(&self) {
        // The lock is not held for the first write, since the reader that it wakes takes it.
        if io::write(&self.writer, &[0]).is_err() {
            self.refill(1);
        }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        io::read(&self.reader, &mut [0]).map(|_| self.refill(0))
    }

    /// Takes a count if there is one, even if the descriptor blocks.
    pub(crate) fn try_wait(&self) {
        let mut byte = [0];
        let target = [IoSliceRaw::from_slice_mut(&mut byte)];
        // SAFETY: this is the pipe's read end, and the target is writable.
        let _ = unsafe { pipe::vmsplice(&self.reader, &target, SpliceFlags::NONBLOCK) };
        self.refill(0);
    }

    /// Adds `more` to the overflow, and moves what fits into the pipe.
    fn refill(&self, more: u64) {
        let overflow = &mut *unpoisoned(self.overflow.lock());
        *overflow += more;
        while *overflow > 0 && io::write(&self.writer, &[0]).is_ok() {
            *overflow -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_beyond_the_size_of_the_pipe_are_kept() {
        let semaphore = Semaphore::new().unwrap();
        let count = pipe::fcntl_getpipe_size(&semaphore.reader).unwrap() + 5000;
        semaphore.try_wait();
        (0..=count).for_each(|_| semaphore.post());
        semaphore.try_wait();
        io::ioctl_fionbio(&semaphore.reader, true).unwrap();
        assert_eq!(std::iter::from_fn(|| semaphore.wait().ok()).count(), count);
    }
}
