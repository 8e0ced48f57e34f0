//! The structures that processes share, and the file that holds them.
//!
//! All are made of atomics and hold no lock and no pointer. A peer may write anything to them, so
//! each value is read once and checked before it is used.

mod access;
mod arena;
mod arena_file;
mod copy_request;
mod directory;
mod doorbell;
mod fd_record;
mod free_log;
mod inbound_area;
mod notify;
mod path;
mod peer_heap;
mod record;
mod ring;
mod segment;
mod table;
mod waiter;

use std::ops::Deref;
// The model checks compile the files that use this with atomics of their own.
use std::sync::atomic;

pub(crate) use access::{Access, AccessSlot, AccessSlots, AccessTarget, BATCH};
pub(crate) use arena::{Arena, ArenaHeader, Extent, is_segment};
pub(crate) use arena_file::ArenaFile;
pub(crate) use copy_request::CopyId;
pub(crate) use directory::{ALL_SENDERS, Directory, MrEntry, ShmBacking, Violations, XrcTarget};
pub(crate) use doorbell::Doorbell;
pub(crate) use fd_record::FdRecord;
pub(crate) use inbound_area::{InboundArea, MAX_HELD_SEGMENTS};
pub(crate) use notify::NotifyMode;
pub(crate) use path::{DatagramHeader, PathEnd, pkeys_match, to_port};
pub(crate) use peer_heap::Holder;
pub(crate) use record::{Header, Payload, Record};
pub(crate) use ring::{FRAGMENT, MAX_EAGER, Producer, Ring, SLOT_PAYLOAD, Slot};
pub(crate) use segment::{AckWord, RxSegment, SenderInfo};
pub(crate) use waiter::DirectWaiter;
use zerocopy::FromBytes;

/// The version follows a label, so that it can be found in a program's file.
#[repr(C)]
struct Layout([u8; 16], u32);

static LAYOUT: Layout = Layout(*b"soft0 shm layout", 10);

/// Changes whenever any shared structure does. Processes of different versions talk over UDP.
pub(crate) fn layout_version() -> u32 {
    std::hint::black_box(&LAYOUT).1
}

/// Keeps a value on a pair of cache lines of its own, since processors fetch lines in pairs.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct CachePadded<T>(T);

impl<T> Deref for CachePadded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If this fails, raise the version, and then put the new sizes here.
    #[test]
    fn sizes_are_those_of_the_layout_version() {
        let sizes = [
            size_of::<Directory>(),
            size_of::<ArenaHeader>(),
            size_of::<directory::KeyEntry>(),
            size_of::<Doorbell>(),
            size_of::<RxSegment>(),
            size_of::<segment::PublishedAttrs>(),
            size_of::<segment::ProducerInfo>(),
            size_of::<SenderInfo>(),
            size_of::<copy_request::CopyRequest>(),
            size_of::<ring::Ring>(),
            size_of::<Slot>(),
            size_of::<InboundArea>(),
            size_of::<AccessSlot>(),
            size_of::<FdRecord>(),
        ];
        let pinned = [
            59_326_720, 98_320, 64, 2304, 626_688, 72, 40, 32, 40, 294_912, 128, 1_054_848, 384, 32,
        ];
        assert_eq!((layout_version(), sizes), (10, pinned));
    }
}
