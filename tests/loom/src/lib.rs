//! Model checks of what `soft0`'s processes share. `shm` is the device's own code.
//!
//! Each check runs under every schedule, and then again with each ordering that it relies on
//! weakened, which must make it fail.
//!
//! Each has two threads, and that of keys allows one preemption. `SeqCst` has ARMv8's meaning,
//! which is weaker than x86's, but loom never moves a load after a store. The biased lock is not
//! modelled, since loom has no `membarrier`.
#![cfg(test)]

mod atomic;
mod check;
mod doorbells;
mod revocation;
mod rings;
mod surroundings;
mod wakeups;

use surroundings::{limits, os, types};

#[allow(dead_code)]
#[path = "../../../crates/anyverbs-soft/src/shm"]
mod shm {
    pub(crate) mod access;
    pub(crate) mod copy_request;
    pub(crate) mod directory;
    pub(crate) mod doorbell;
    pub(crate) mod notify;
    pub(crate) mod record;
    pub(crate) mod ring;
    pub(crate) mod segment;
    pub(crate) mod table;

    pub(crate) use doorbell::Doorbell;

    use crate::atomic;
    use crate::surroundings::{ArenaHeader, CachePadded, DirectWaiter};
}
