//! The memory that an inbound peer shares with this process alone.

use std::sync::atomic::AtomicU32;

use zerocopy::FromBytes;

use super::access::AccessSlots;
use super::table::SharedTable;
use crate::limits::MAX_QP;

/// Each QP has one RX segment open, and a peer may still hold others that are closed.
pub(crate) const MAX_HELD_SEGMENTS: usize = 4 * MAX_QP;

/// It has a file to itself, so that no third process can change where a copy goes.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct InboundArea {
    pub(crate) slots: AccessSlots,
    /// Nonzero once the peer has mapped library memory, and so must be told when some is freed.
    pub(crate) maps_memory: AtomicU32,
    /// The RX segments that the peer has mapped. It writes to them without an access slot, so the
    /// owner does not reuse their space in the arena.
    pub(crate) segments: SharedTable<1, MAX_HELD_SEGMENTS>,
}
