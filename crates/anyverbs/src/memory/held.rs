//! The memory that a request keeps alive.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Binding, Buffer};

#[derive(Clone, Copy)]
pub(crate) struct LocalKey {
    /// The address of the protection domain, which the region keeps alive.
    pub(crate) pd: usize,
    pub(crate) lkey: u32,
}

/// Where some registered bytes are.
#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub(crate) key: LocalKey,
    pub(crate) start: NonNull<u8>,
    pub(crate) len: usize,
}

impl Piece {
    pub(super) fn bytes(self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start, self.len)
    }

    /// `range` lies within the piece.
    #[inline(always)]
    pub(crate) fn part(self, range: &Range<usize>) -> Self {
        let start = self.start.map_addr(|start| start.saturating_add(range.start));
        Self { start, len: range.len(), ..self }
    }
}

/// A part of a buffer that has several holders.
#[derive(Clone, Debug)]
pub(crate) struct Loan {
    pub(crate) buffer: Arc<Buffer>,
    pub(crate) range: Range<usize>,
}

impl Loan {
    #[inline(always)]
    pub(crate) fn piece(&self) -> Piece {
        self.buffer.piece().part(&self.range)
    }
}

/// Each variant is one pointer, so that the whole travels in two registers.
#[derive(Debug)]
#[allow(clippy::box_collection)]
pub(crate) enum Held {
    Nothing,
    Buffer(Buffer),
    /// The request itself says which part of the buffer it uses.
    Loan(Arc<Buffer>),
    Buffers(Box<Vec<Buffer>>),
    Loans(Box<Vec<Loan>>),
    Binding(Box<Binding>),
}

impl Held {
    /// Sets the owned buffers' lengths to hold a message of `len` bytes between them.
    #[inline(always)]
    pub(crate) fn fill(&mut self, mut len: usize) {
        let mut fill = |buffer: &mut Buffer| {
            let share = len.min(buffer.capacity());
            buffer.set_len(share);
            len -= share;
        };
        match self {
            Self::Buffer(buffer) => fill(buffer),
            Self::Buffers(buffers) => buffers.iter_mut().for_each(fill),
            _ => {}
        }
    }

    /// Drops it, without a call in the common case that there is nothing.
    #[inline(always)]
    pub(crate) fn release(self) {
        match self {
            Self::Nothing => std::mem::forget(self),
            held => drop(held),
        }
    }

    /// Drops it, but for the regions of which it had the last piece.
    #[cfg(feature = "tokio")]
    pub(crate) fn into_regions(self) -> Vec<super::Region> {
        let last = |buffer| Arc::into_inner(buffer).and_then(Buffer::into_region);
        match self {
            Self::Buffer(buffer) => Vec::from_iter(buffer.into_region()),
            Self::Loan(buffer) => Vec::from_iter(last(buffer)),
            Self::Buffers(buffers) => buffers.into_iter().filter_map(Buffer::into_region).collect(),
            Self::Loans(loans) => loans.into_iter().filter_map(|loan| last(loan.buffer)).collect(),
            Self::Nothing | Self::Binding(_) => Vec::new(),
        }
    }

    pub(crate) fn into_buffers(self) -> Vec<Buffer> {
        match self {
            Self::Buffer(buffer) => vec![buffer],
            Self::Buffers(buffers) => *buffers,
            _ => Vec::new(),
        }
    }
}
