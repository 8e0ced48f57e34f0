//! What the crate `anyverbs` needs besides. None of this is stable.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ops::{Bound, Range, RangeBounds};
use std::os::fd::BorrowedFd;

use crate::backing::Memory;
pub use crate::retry::{Release, retry_later, try_once};
pub use crate::stream::Stream;
use crate::{Allocation, Error, Pool};

/// The sealed memfd that holds host memory, and the offset at which it does.
pub fn memfd(allocation: &Allocation) -> Option<(BorrowedFd<'_>, u64)> {
    match &allocation.backing().memory {
        Memory::Host(pages) => Some((pages.file()?, allocation.offset() as u64)),
        Memory::Gpu(_) => None,
    }
}

/// All of a pool's memory, which stays free to be allocated.
pub fn whole(pool: &Pool) -> Allocation {
    Allocation::whole(pool.backing().clone())
}

/// Drops the allocation if it has no clone or slice, and otherwise gives it back.
pub fn drop_if_last(mut allocation: Allocation) -> Result<(), Allocation> {
    if allocation.is_last() { Ok(()) } else { Err(allocation) }
}

/// What was attempted, if the error says, and why it failed.
pub fn error_parts(error: &Error) -> (Option<&str>, &str) {
    (error.action.as_deref(), &error.reason)
}

/// The start and the end of `range` among `len` bytes, unchecked.
#[inline]
pub fn bounds(range: impl RangeBounds<usize>, len: usize) -> Range<usize> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    start..end
}

/// Copies bytes that others may be copying too. Behind a pointer that the compiler cannot see
/// through, the copy is machine code like a card's or another process's, for which a race only
/// mixes the bytes.
///
/// # Safety
/// Both ranges are mapped for `len` bytes.
#[inline]
pub unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    type Copy = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMMOVE: Copy = libc::memmove;
    // SAFETY: the static is a valid pointer, and both ranges are mapped for `len` bytes.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}
