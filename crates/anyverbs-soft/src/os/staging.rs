//! Host memory through which bytes are copied to and from memory that the processor cannot access.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use super::Span;
use crate::extensions::{Copier, Stage};

/// A [`Stage`] whose bytes are accessible only while no copy is in progress.
pub(crate) struct StagingBuffer {
    stage: Box<dyn Stage>,
    is_busy: bool,
}

impl StagingBuffer {
    pub(crate) fn new(copier: &Arc<dyn Copier>, len: usize) -> io::Result<Self> {
        Ok(Self { stage: Arc::clone(copier).stage(len)?, is_busy: false })
    }

    pub(crate) fn start_read(&mut self, range: Range<usize>) -> io::Result<()> {
        self.wait()?;
        self.stage.start_read(range.start, range.len()).inspect(|()| self.is_busy = true)
    }

    pub(crate) fn start_write(&mut self, range: Range<usize>) -> io::Result<()> {
        self.wait()?;
        self.stage.start_write(range.start, range.len()).inspect(|()| self.is_busy = true)
    }

    pub(crate) fn wait(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_busy) { self.stage.wait() } else { Ok(()) }
    }

    /// Waits for the copy in progress, and gives the `len` bytes at `offset`.
    pub(crate) fn get(&mut self, offset: usize, len: usize) -> io::Result<Span<'_>> {
        self.wait()?;
        let bytes = self.stage.bytes();
        // SAFETY: a `Stage`'s bytes are initialized and stay in place. No copy is in progress, and
        // the borrow keeps another copy from starting.
        let whole = unsafe { Span::new(bytes.as_ptr().cast(), bytes.len()) };
        whole.get(offset, len).ok_or_else(|| io::Error::other("the stage is too short"))
    }
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}
