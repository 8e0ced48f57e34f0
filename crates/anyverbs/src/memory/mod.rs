//! Registered memory, by who may touch it.
//!
//! | Type | This program | Requests | The peer |
//! |---|---|---|---|
//! | [`Buffer`] | reads and writes | one, which owns it | |
//! | [`SharedBuffer`] | reads | any number read it | |
//! | [`ReadableBuffer`] | reads | any number read it | reads |
//! | [`ExposedBuffer`] | copies, and uses atomics | any number | as allowed |

mod buffer;
mod exposed;
mod held;
mod region;
mod remote;
mod shared;

use std::ops::{Bound, Range, RangeBounds};

pub use buffer::Buffer;
pub use exposed::{Access, ExposedBuffer, ExposedRange, ReadableBuffer};
pub(crate) use held::{Held, Loan, Piece};
pub use region::OwnedMemory;
pub(crate) use region::{allocate, register};
pub use remote::RemoteMemory;
pub use shared::SharedBuffer;

/// `range` as a part of `len` bytes, or why it is none.
#[inline]
fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>, String> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len { Ok(start..end) } else { Err(out_of_range(start, end, len)) }
}

#[cold]
fn out_of_range(start: usize, end: usize, len: usize) -> String {
    format!("the range {start}..{end} does not lie within {len} bytes")
}

/// The same, for an index that the program chose, where a slice would panic too.
#[inline]
#[track_caller]
fn index(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    match resolve(range, len) {
        Ok(range) => range,
        Err(reason) => panic!("{reason}"),
    }
}
