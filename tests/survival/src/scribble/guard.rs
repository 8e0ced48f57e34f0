//! Memory between two guards that are not registered.
#![allow(unsafe_code)]

use std::ptr::NonNull;

use anyverbs::OwnedMemory;

const GUARD: [u8; 8192] = [0xfe; _];

/// Panics when it is dropped, if a guard has changed.
pub(super) struct Guarded(Vec<u8>);

impl Guarded {
    pub(super) fn new(bytes: &[u8]) -> Self {
        Self([&GUARD, bytes, &GUARD].concat())
    }

    /// Whether `bytes` begin or end with a piece of a guard.
    pub(super) fn shows_in(bytes: &[u8]) -> bool {
        bytes.starts_with(&GUARD[..8]) || bytes.ends_with(&GUARD[..8])
    }
}

// SAFETY: the bytes are part of a vector that is never changed.
unsafe impl OwnedMemory for Guarded {
    fn bytes(&mut self) -> NonNull<[u8]> {
        let end = self.0.len() - GUARD.len();
        (&mut self.0[GUARD.len()..end]).into()
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        assert!(self.0.starts_with(&GUARD) && self.0.ends_with(&GUARD), "a guard was written");
    }
}
