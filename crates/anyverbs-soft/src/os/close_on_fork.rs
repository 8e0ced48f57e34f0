//! Descriptors that a forked child does not keep.
//!
//! A child's copy would keep a port taken after its id is destroyed, and would hide the parent's
//! death from its peers.

use std::borrow::Borrow;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

/// A bit for each descriptor up to Linux's default limit. A lock could be held at the fork.
static BITMAP: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// A child must never drop one that it has inherited.
pub(crate) struct CloseOnFork(OwnedFd);

impl CloseOnFork {
    pub(crate) fn new(fd: OwnedFd) -> Self {
        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        if !IS_HOOKED.swap(true, AcqRel) {
            // SAFETY: the handler only touches atomics and makes system calls.
            unsafe { libc::pthread_atfork(None, None, Some(close_all)) };
        }
        let this = Self(fd);
        let (word, bit) = this.place();
        WORDS_IN_USE.fetch_max(word + 1, AcqRel);
        BITMAP.get(word).map(|bits| bits.fetch_or(bit, AcqRel));
        this
    }

    fn place(&self) -> (usize, u64) {
        let fd = self.0.as_raw_fd() as usize;
        (fd / 64, 1 << (fd % 64))
    }
}

impl Drop for CloseOnFork {
    fn drop(&mut self) {
        let (word, bit) = self.place();
        BITMAP.get(word).map(|bits| bits.fetch_and(!bit, AcqRel));
    }
}

impl Deref for CloseOnFork {
    type Target = OwnedFd;

    fn deref(&self) -> &OwnedFd {
        &self.0
    }
}

impl Borrow<OwnedFd> for CloseOnFork {
    fn borrow(&self) -> &OwnedFd {
        self
    }
}

extern "C" fn close_all() {
    for (word, bits) in BITMAP.iter().enumerate().take(WORDS_IN_USE.load(Acquire)) {
        let bits = bits.swap(0, AcqRel);
        for bit in (0..64).filter(|bit| bits >> bit & 1 != 0) {
            // SAFETY: its owner is an inherited object, which the child neither uses nor drops.
            unsafe { rustix::io::close((word * 64 + bit) as i32) };
        }
    }
}
