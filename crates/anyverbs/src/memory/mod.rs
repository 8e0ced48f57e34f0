//! Registered memory, by who may touch it.
//!
//! | Type | This program | Requests | The peer |
//! |---|---|---|---|
//! | [`Buffer`] | reads and writes | one, which owns it | |
//! | [`SharedBuffer`] | reads | any number read it | |
//! | [`ReadableBuffer`] | reads | any number read it | reads |
//! | [`ExposedBuffer`] | copies, and uses atomics | any number | as it or a [`MemoryWindow`] allows |
//! | [`Registration`] | copies | any number | as it allows |

mod access;
mod binds;
mod buffer;
mod exposed;
mod exposure;
mod held;
mod owned;
mod region;
mod registration;
mod remote;
mod shared;
mod window;

use std::ops::{Range, RangeBounds};

pub use access::Access;
use anyverbs_memory::internal::bounds;
pub(crate) use binds::{Binds, Windows};
pub use buffer::Buffer;
pub use exposed::{ExposedBuffer, ExposedRange, ReadableBuffer};
pub(crate) use held::{Held, Loan, Piece};
pub use owned::{OwnedMemory, Plain};
#[cfg(feature = "tokio")]
pub(crate) use region::Region;
pub(crate) use region::{allocate, register};
pub use registration::Registration;
pub use remote::RemoteMemory;
pub use shared::SharedBuffer;
pub(crate) use window::Binding;
pub use window::{BindRequest, MemoryWindow, WindowType};

/// `range` as a part of `len` bytes, or why it is none.
#[inline]
fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>, String> {
    let Range { start, end } = bounds(range, len);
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
