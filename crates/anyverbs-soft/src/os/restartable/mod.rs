//! Stores to a peer's memory that a stopped thread cannot finish late.
//!
//! Each is a restartable sequence (rseq) that begins by checking a [`Permit`]. The kernel sends a
//! thread that lost its CPU in there back to the check. So once the owner has changed the permit's
//! word, a thread that has been off its CPU stores nothing more.

#[cfg(target_arch = "x86_64")]
mod area;
#[cfg(not(target_arch = "x86_64"))]
mod unsupported;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::sync::atomic::AtomicU32;

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use unsupported::Restartable;
#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::Restartable;

/// A word, and the value that it must have for a store to go ahead.
pub(crate) type Permit<'a> = (&'a AtomicU32, u32);

/// An atomic operation on a word.
#[derive(Clone, Copy)]
pub(crate) enum Atomic {
    Add(u64),
    Swap(u64),
    CompareSwap { expected: u64, new: u64 },
}
