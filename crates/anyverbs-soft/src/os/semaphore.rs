//! A semaphore whose descriptor is readable while it has a count, and is never writable.
//!
//! It is a pipe with a byte for each count. An eventfd would always report `POLLOUT`, which the
//! kernel's event descriptors never do.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::{self, Result};
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

use super::fork::PerProcess;
use super::{fd, unpoisoned};

pub(crate) struct Semaphore {
    /// The program decides whether this blocks.
    reader: OwnedFd,
    /// It is dropped after the reader.
    writer: Writer,
    /// The counts that did not fit the pipe.
    overflow: Mutex<u64>,
}

struct Writer(Option<OwnedFd>);

impl Writer {
    fn write(&self) -> bool {
        self.0.as_ref().is_some_and(|fd| io::write(fd, &[0]).is_ok())
    }
}

/// Programs destroy a channel while a thread still waits on it, which on a card then sleeps for
/// good. Closing the write end would wake that thread, so it is kept until the pipe has no reader.
impl Drop for Writer {
    fn drop(&mut self) {
        static KEPT: PerProcess<Mutex<Vec<OwnedFd>>> = PerProcess::new();
        let has_reader = |writer: &OwnedFd| {
            fd::poll(writer, PollFlags::empty(), Duration::ZERO).is_ok_and(|it| it.is_empty())
        };
        let kept = &mut *unpoisoned(KEPT.get().lock());
        kept.extend(self.0.take());
        kept.retain(has_reader);
    }
}

impl Semaphore {
    pub(crate) fn new() -> Result<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC)?;
        io::ioctl_fionbio(&writer, true)?;
        Ok(Self { reader, writer: Writer(Some(writer)), overflow: Mutex::default() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.reader.as_raw_fd()
    }

    pub(crate) fn post(&self) {
        // The lock is not held for the first write, since the reader that it wakes takes it.
        if !self.writer.write() {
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
        while *overflow > 0 && self.writer.write() {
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
