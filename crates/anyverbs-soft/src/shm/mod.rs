//! The structures that processes share, and the file that holds them.
//!
//! All are made of atomics and hold no lock and no pointer. A peer may write anything to them, so
//! each value is read once and checked before it is used.

mod arena;
mod arena_file;
mod board;
mod commons;
mod deputy;
mod directory;
mod doorbell;
mod free_log;
mod guest_area;
mod inbox;
mod lane;
mod note;
mod offer;
mod path;
mod record;
mod ring;

use std::ops::Deref;

pub(crate) use arena::{Arena, ArenaHeader, Extent, is_inbox};
pub(crate) use arena_file::ArenaFile;
pub(crate) use commons::Holder;
pub(crate) use deputy::Deputy;
pub(crate) use directory::{Directory, Home, Listing, XrcTarget};
pub(crate) use doorbell::Doorbell;
pub(crate) use guest_area::{GuestArea, MAX_HELD_INBOXES};
pub(crate) use inbox::{Attention, Inbox, Receipt};
pub(crate) use lane::{BATCH, Lane, Lanes, Target, Turn};
pub(crate) use note::FileNote;
pub(crate) use offer::Ticket;
pub(crate) use path::{Label, PathEnd, pkeys_match, to_port};
pub(crate) use record::{Carrier, Header, Record};
pub(crate) use ring::{FRAGMENT, Producer, Ring, SHORT, Slot};
use zerocopy::FromBytes;

/// Changes whenever any shared structure does. Processes of different versions do not connect.
pub(crate) const LAYOUT_VERSION: u32 = 6;

/// Keeps a value on a pair of cache lines of its own, since processors fetch lines in pairs.
#[derive(FromBytes)]
#[repr(C, align(128))]
pub(crate) struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
