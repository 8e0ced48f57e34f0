//! Handing requests to the device, by either posting API.

mod receive;
mod send;

use anyverbs_sys::*;
pub(crate) use receive::Receiver;
pub(crate) use send::{Via, Work};

use crate::Error;

/// A request's local bytes.
#[derive(Clone, Copy)]
pub(crate) enum Data<'batch, 'now> {
    Borrowed(&'batch [u8]),
    Small([u8; Poster::SMALL], usize),
    One(ibv_sge),
    List(&'now [ibv_sge]),
}

/// How many requests of a batch the device took, if it says, and why it took no more.
pub(crate) type Shortfall = (Option<usize>, Error);

/// A pointer to an entry is a pointer to its request.
#[derive(Clone, Default)]
#[repr(C)]
struct Entry<W> {
    wr: W,
    sge: ibv_sge,
    small: [u8; Poster::SMALL],
}

/// Room for the linked lists of classic posting. It grows to the largest batch.
#[derive(Default)]
pub(crate) struct Poster {
    sends: Scratch<ibv_send_wr>,
    receives: Scratch<ibv_recv_wr>,
}

// SAFETY: the pointers in the lists are used only during a batch, which borrows the poster mutably.
unsafe impl Send for Poster {}
// SAFETY: as above.
unsafe impl Sync for Poster {}

impl Poster {
    /// The most inline bytes that a request carries by value.
    pub(crate) const SMALL: usize = 32;
}

#[derive(Default)]
struct Scratch<W> {
    entries: Vec<Entry<W>>,
    lists: Vec<ibv_sge>,
}

impl<W: Clone + Default> Scratch<W> {
    /// Makes room beforehand, because the requests will point into it.
    #[inline(always)]
    fn prepare(&mut self, count: usize, max_sge: u32) {
        self.lists.clear();
        if self.entries.len() < count {
            self.grow(count, max_sge);
        }
    }

    #[cold]
    fn grow(&mut self, count: usize, max_sge: u32) {
        self.entries.resize(count, Entry::default());
        self.lists.reserve(count * max_sge as usize);
    }
}

/// Stores `data` with an entry, and returns the request's `sg_list` and `num_sge`.
///
/// # Safety
/// `entry` is writable.
#[inline(always)]
unsafe fn attach<W>(
    entry: *mut Entry<W>,
    lists: &mut Vec<ibv_sge>,
    data: Data,
) -> (*mut ibv_sge, i32) {
    let inline = |bytes: *const u8, len| ibv_sge {
        addr: bytes.expose_provenance() as u64,
        length: len as u32,
        lkey: 0,
    };
    // SAFETY: the caller's promise, and `lists` does not move because it has room.
    unsafe {
        (*entry).sge = match data {
            Data::Borrowed(bytes) => inline(bytes.as_ptr(), bytes.len()),
            Data::Small(bytes, len) => {
                (*entry).small = bytes;
                inline((&raw const (*entry).small).cast(), len)
            }
            Data::One(sge) => sge,
            Data::List(list) => {
                let start = lists.len();
                assert!(list.len() <= lists.capacity() - start);
                lists.extend_from_slice(list);
                return (lists.as_mut_ptr().add(start), list.len() as i32);
            }
        };
        // Some cards take a length of zero for 2 GiB.
        (&raw mut (*entry).sge, ((*entry).sge.length != 0).into())
    }
}

/// How many entries precede `bad`. If the driver does not say, any of them may be in flight.
#[cold]
fn accepted<W>(entries: *mut Entry<W>, len: usize, bad: *mut W) -> Option<usize> {
    (0..len).position(|index| entries.wrapping_add(index).cast() == bad)
}
