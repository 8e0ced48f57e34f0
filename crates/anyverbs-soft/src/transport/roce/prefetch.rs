//! Asking for a message's memory some packets before they are copied.
//!
//! A processor's own prefetcher loses track of a copy that pauses after each kilobyte, and stops at
//! each page.

use std::ptr;

use crate::os::prefetch;

const DISTANCE: u64 = 2048;
const LINE: usize = 64;

/// A message of `total` bytes at `addr`, which is only a hint: a region may have other addresses
/// than its memory.
#[derive(Clone, Copy)]
pub(super) struct Message {
    pub(super) addr: u64,
    pub(super) total: u32,
}

impl Message {
    /// The lines that follow the `len` bytes at `offset`, and that no earlier packet has asked for.
    fn lines(self, offset: u32, len: u32) -> impl Iterator<Item = *const u8> {
        let (start, end) = (u64::from(offset), u64::from(offset) + u64::from(len));
        let from = if offset == 0 { end } else { end.max(start + DISTANCE) };
        let offsets = (from..(end + DISTANCE).min(self.total.into())).step_by(LINE);
        offsets.map(move |at| ptr::without_provenance(self.addr.wrapping_add(at) as usize))
    }

    #[inline]
    pub(super) fn read_ahead(self, offset: u32, len: u32) {
        self.lines(offset, len).for_each(prefetch::for_reading);
    }

    #[inline]
    pub(super) fn write_ahead(self, offset: u32, len: u32) {
        self.lines(offset, len).for_each(prefetch::for_writing);
    }
}
