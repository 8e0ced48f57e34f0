//! The start of an arena: where peers look up a process's queue pairs and keys.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::FromBytes;

use super::{Apart, Doorbell};
use crate::limits::{MAX_CQ, MAX_MR, MAX_QP};
use crate::memory::{Grant, key_index};
use crate::os::process::Lifeline;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Directory {
    pub(crate) lifeline: Apart<Lifeline>,
    /// The queue pairs that need the service thread. It is armed while that thread sleeps.
    pub(crate) service: Doorbell,
    /// The arena offset of each queue pair's inbox, or zero while it cannot receive.
    inboxes: [AtomicU64; MAX_QP],
    /// One for each completion queue.
    bells: [Doorbell; MAX_CQ],
    keys: [KeyEntry; MAX_MR],
}

impl Directory {
    pub(crate) fn inbox(&self, qp_num: u32) -> &AtomicU64 {
        &self.inboxes[qp_num as usize % MAX_QP]
    }

    #[inline(always)]
    pub(crate) fn bell(&self, cq: u32) -> &Doorbell {
        &self.bells[cq as usize % MAX_CQ]
    }

    #[inline(always)]
    pub(crate) fn key(&self, key: u32) -> &KeyEntry {
        &self.keys[key_index(key)]
    }
}

/// What a peer needs to reach a region by itself.
#[derive(Clone, Copy)]
pub(crate) struct Listing {
    pub(crate) grant: Grant,
    /// The region's first byte in its owner's address space.
    pub(crate) address: u64,
    /// Absent for private memory.
    pub(crate) home: Option<Home>,
}

/// The allocation of library memory that holds a region.
#[derive(Clone, Copy, Default)]
pub(crate) struct Home {
    /// Where the allocation lies in the arena.
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// Where the region starts in the allocation.
    pub(crate) start: u64,
}

/// A region's [`Listing`]. The owner never reads it: it checks against a private copy.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub(crate) struct KeyEntry {
    key: AtomicU32,
    pd: AtomicU32,
    access: AtomicU32,
    iova: AtomicU64,
    len: AtomicU64,
    address: AtomicU64,
    home_offset: AtomicU64,
    home_len: AtomicU64,
    home_start: AtomicU64,
}

impl KeyEntry {
    pub(crate) fn publish(&self, key: u32, listing: Listing) {
        let home = listing.home.unwrap_or_default();
        // Whoever reads one of the new values must also see that the old key is gone.
        fence(Release);
        self.pd.store(listing.grant.pd, Relaxed);
        self.access.store(listing.grant.access, Relaxed);
        self.iova.store(listing.grant.iova, Relaxed);
        self.len.store(listing.grant.len, Relaxed);
        self.address.store(listing.address, Relaxed);
        self.home_offset.store(home.offset, Relaxed);
        self.home_len.store(home.len, Relaxed);
        self.home_start.store(home.start, Relaxed);
        self.key.store(key, Release);
    }

    pub(crate) fn withdraw(&self) {
        self.key.store(0, Relaxed);
    }

    /// Lists the region as private memory from now on.
    pub(crate) fn disown_home(&self) {
        self.home_offset.store(0, Relaxed);
    }

    #[inline(always)]
    pub(crate) fn lookup(&self, key: u32) -> Option<Listing> {
        if key == 0 || self.key.load(Acquire) != key {
            return None;
        }
        let home = Home {
            offset: self.home_offset.load(Relaxed),
            len: self.home_len.load(Relaxed),
            start: self.home_start.load(Relaxed),
        };
        let listing = Listing {
            grant: Grant {
                pd: self.pd.load(Relaxed),
                access: self.access.load(Relaxed),
                iova: self.iova.load(Relaxed),
                len: self.len.load(Relaxed),
            },
            address: self.address.load(Relaxed),
            home: (home.offset != 0).then_some(home),
        };
        // A reader that was stopped meanwhile may have read the entry's next tenant.
        fence(Acquire);
        (self.key.load(Relaxed) == key).then_some(listing)
    }
}
