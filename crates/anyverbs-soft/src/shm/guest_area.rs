//! What a guest tells its host.

use std::sync::atomic::AtomicU32;

use zerocopy::FromBytes;

use super::access::AccessSlots;
use super::table::SharedTable;
use crate::limits::MAX_QP;

/// A queue pair of the host's has one inbox open, and others may still be held after they closed.
pub(crate) const MAX_HELD_SEGMENTS: usize = 4 * MAX_QP;

/// It has a file to itself, so that no third process can change where a copy goes.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct GuestArea {
    pub(crate) lanes: AccessSlots,
    /// Nonzero once the guest has mapped library memory, and so wants to hear when some is freed.
    pub(crate) maps_memory: AtomicU32,
    /// The segments that the guest has mapped. It writes to them outside any lane, so the host does
    /// not use their place in the arena again.
    pub(crate) segments: SharedTable<1, MAX_HELD_SEGMENTS>,
}
