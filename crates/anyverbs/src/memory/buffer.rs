//! An owned piece of a registered region.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, slice};

use super::region::Region;
use super::{OwnedMemory, Piece, index};
use crate::{Error, ErrorKind, Refused, sys};

/// Registered bytes that are this value's alone. It dereferences to a slice of them.
///
/// Like a `Vec`, it has a length within a capacity. A request sends, writes or reads its length. A
/// receive offers its capacity, and comes back with the length of the message.
///
/// The region is deregistered when its last piece is dropped.
#[doc(alias = "ibv_mr")]
pub struct Buffer {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    region: Arc<Region>,
}

// SAFETY: the buffer owns its bytes, as a `Vec` does.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// `bytes` are initialized, lie in `region`, and belong to no other buffer.
    pub(super) unsafe fn new(region: Arc<Region>, bytes: NonNull<[u8]>) -> Self {
        Self { start: bytes.cast(), len: bytes.len(), capacity: bytes.len(), region }
    }

    /// The number of bytes that the buffer owns.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Sets the length. Bytes beyond it keep their values.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, len: usize) {
        self.len = index(..len, self.capacity).end;
    }

    /// Splits the capacity in two, and returns the part from `at` on. Nothing is copied.
    ///
    /// # Panics
    /// If `at` exceeds the capacity.
    #[must_use]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        let capacity = index(at.., self.capacity).len();
        // SAFETY: `at` lies within the capacity.
        let start = unsafe { self.start.add(at) };
        let rest = Self {
            start,
            len: self.len.saturating_sub(at),
            capacity,
            region: Arc::clone(&self.region),
        };
        (self.len, self.capacity) = (self.len.min(at), at);
        rest
    }

    /// Splits the capacity into pieces of `size` bytes. The last may be shorter.
    ///
    /// # Panics
    /// If `size` is zero.
    #[track_caller]
    pub fn into_chunks(mut self, size: usize) -> Vec<Self> {
        assert!(size > 0, "the size of a chunk is 0, but must be at least 1");
        let starts = (0..self.capacity).step_by(size).rev();
        let mut chunks: Vec<_> = starts.map(|start| self.split_off(start)).collect();
        chunks.reverse();
        chunks
    }

    /// Joins the piece that directly follows this one. The length then ends where that one's did.
    pub fn unsplit(&mut self, next: Self) -> Result<(), Refused<Self>> {
        let end = self.start.addr().get() + self.capacity;
        if !Arc::ptr_eq(&self.region, &next.region) || end != next.start.addr().get() {
            let error =
                Error::invalid("join two buffers", "the second does not directly follow the first");
            return Err(Refused::new(error, next));
        }
        self.len = self.capacity + next.len;
        self.capacity += next.capacity;
        Ok(())
    }

    /// Deregisters the region, and gives back all the memory that was
    /// [registered](crate::ProtectionDomain::register). This must be its only piece.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn into_memory<M: OwnedMemory>(mut self) -> Result<M, Refused<Self>> {
        const ACTION: &str = "take back registered memory";
        let others = Arc::strong_count(&self.region) - 1;
        let released = match Arc::get_mut(&mut self.region) {
            Some(region) if region.holds::<M>() => region.release(),
            Some(_) => Err(Error::invalid(
                ACTION,
                format_args!("it is not a {}", std::any::type_name::<M>()),
            )),
            None => Err(Error::new(
                ErrorKind::Busy,
                ACTION,
                format_args!("{others} other pieces of it exist"),
            )),
        };
        match released {
            Ok(memory) => {
                Ok(*memory.and_then(|memory| memory.downcast().ok()).expect("the type was checked"))
            }
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// The C object of the whole region, which is valid while any piece lives.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.region.mr.as_ptr()
    }

    /// The bytes in use, without making a reference to them.
    #[inline]
    pub(crate) fn piece(&self) -> Piece<'_> {
        Piece { mr: &self.region.mr, start: self.start, len: self.len }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialized, and whoever can name the buffer has them to itself.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len)
            .field("capacity", &self.capacity)
            .finish_non_exhaustive()
    }
}
