//! A mapping of a file that may shrink. Only the kernel touches it, and so there is no `SIGBUS`.

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use rustix::process::getpid;

use super::process::{self, Direction};
use super::{Mapping, Span};
use crate::extensions::{Copier, Stage};

pub(crate) struct UnsealedMapping {
    pub(crate) mapping: Mapping,
    /// Where the region starts in the mapping.
    pub(crate) start: usize,
}

impl UnsealedMapping {
    pub(crate) fn address(&self) -> u64 {
        (self.mapping.as_ptr().addr() + self.start) as u64
    }

    pub(crate) fn copy(&self, way: Direction, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let len = bytes.len();
        let is_inside = self.mapping.span().get(self.start.saturating_add(offset), len).is_some();
        let range = [self.address().wrapping_add(offset as u64).into(), (len as u64).into()];
        match is_inside.then(|| process::copy(getpid(), way, [Span::of_bytes(bytes)], &[range])) {
            Some(Ok(moved)) if moved == len => Ok(()),
            Some(Err(errno)) if errno != rustix::io::Errno::FAULT => Err(errno.into()),
            _ => Err(io::Error::other("the file has shrunk")),
        }
    }
}

impl Copier for UnsealedMapping {
    fn stage(self: Arc<Self>, len: usize) -> io::Result<Box<dyn Stage>> {
        Ok(Box::new(Bounce { file: self, bytes: vec![0; len] }))
    }
}

/// Its copies end before they return.
struct Bounce {
    file: Arc<UnsealedMapping>,
    bytes: Vec<u8>,
}

// SAFETY: the vector is the stage's own, and is never resized.
unsafe impl Stage for Bounce {
    fn bytes(&mut self) -> NonNull<[u8]> {
        self.bytes.as_mut_slice().into()
    }

    fn start_read(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.file.copy(Direction::Read, offset, &mut self.bytes[..len])
    }

    fn start_write(&mut self, offset: usize, len: usize) -> io::Result<()> {
        self.file.copy(Direction::Write, offset, &mut self.bytes[..len])
    }

    fn wait(&mut self) -> io::Result<()> {
        Ok(())
    }
}
