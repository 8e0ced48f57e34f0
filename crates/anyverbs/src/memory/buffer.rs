//! An owned piece of a registered region.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::{fmt, io, slice};

use super::held::LocalKey;
use super::region::Region;
use super::{OwnedMemory, Piece, index};
use crate::raw::Mr;
use crate::{Error, ErrorKind, Refused, sys};

/// Registered bytes that are this value's alone. It dereferences to a slice of them.
///
/// Like a `Vec`, it has a length within a capacity. A request sends, writes or reads its length. A
/// receive offers its capacity, and comes back with the length of the message.
///
/// As an [`io::Write`] it appends, up to its capacity. A new buffer is full, so clear it first:
///
/// ```
/// # use std::io::Write;
/// # let pd = anyverbs::Device::open_best()?.alloc_pd()?;
/// let mut buffer = pd.alloc(4096)?;
/// buffer.clear();
/// write!(buffer, "{} pages", 7)?;
/// assert_eq!(&buffer[..], b"7 pages");
/// # Ok::<(), std::io::Error>(())
/// ```
///
/// The region is deregistered when its last piece is dropped.
#[doc(alias = "ibv_mr")]
pub struct Buffer(Box<Part>);

/// Boxed, so that a buffer moves to and from the device as one word.
struct Part {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    /// A copy of the region's, at hand for every post.
    key: LocalKey,
    region: Arc<Region>,
}

// SAFETY: the buffer owns its bytes, as a `Vec` does.
unsafe impl Send for Buffer {}
// SAFETY: `&Buffer` only reads the bytes, and no device writes them while it can be named.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// `bytes` lie in `region`. Unless the buffer is never dereferenced, they are initialized and
    /// belong to no other buffer.
    pub(super) unsafe fn new(region: Arc<Region>, bytes: NonNull<[u8]>) -> Self {
        Self(Box::new(Part {
            start: bytes.cast(),
            len: bytes.len(),
            capacity: bytes.len(),
            key: LocalKey { pd: Arc::as_ptr(&region.mr.pd).addr(), lkey: region.mr.lkey },
            region,
        }))
    }

    /// The number of bytes that the buffer owns.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity
    }

    /// Sets the length. Bytes beyond it keep their values.
    ///
    /// # Panics
    /// If `len` exceeds the capacity.
    #[inline]
    #[track_caller]
    pub fn set_len(&mut self, len: usize) {
        self.0.len = index(..len, self.0.capacity).end;
    }

    /// Sets the length to zero.
    #[inline]
    pub fn clear(&mut self) {
        self.0.len = 0;
    }

    /// Appends as many of `bytes` as fit, and returns their number.
    #[inline]
    pub(crate) fn append(&mut self, bytes: &[u8]) -> usize {
        let (start, len) = (self.0.len, bytes.len().min(self.0.capacity - self.0.len));
        self.0.len += len;
        self[start..].copy_from_slice(&bytes[..len]);
        len
    }

    /// Splits the capacity in two, and returns the part from `at` on. Nothing is copied.
    ///
    /// # Panics
    /// If `at` exceeds the capacity.
    #[must_use]
    #[track_caller]
    pub fn split_off(&mut self, at: usize) -> Self {
        let capacity = index(at.., self.0.capacity).len();
        // SAFETY: `at` lies within the capacity.
        let start = unsafe { self.0.start.add(at) };
        let rest = Part {
            key: self.0.key,
            start,
            len: self.0.len.saturating_sub(at),
            capacity,
            region: Arc::clone(&self.0.region),
        };
        (self.0.len, self.0.capacity) = (self.0.len.min(at), at);
        Self(Box::new(rest))
    }

    /// Splits the capacity into pieces of `size` bytes. The last may be shorter.
    ///
    /// # Panics
    /// If `size` is zero.
    #[must_use]
    #[track_caller]
    pub fn into_chunks(mut self, size: usize) -> Vec<Self> {
        assert!(size > 0, "the size of a chunk is 0, but must be at least 1");
        let starts = (0..self.0.capacity).step_by(size).rev();
        let mut chunks: Vec<_> = starts.map(|start| self.split_off(start)).collect();
        chunks.reverse();
        chunks
    }

    /// Joins the piece that directly follows this one. The length then ends where that one's did.
    pub fn unsplit(&mut self, next: Self) -> Result<(), Refused<Self>> {
        let end = self.0.start.addr().get() + self.0.capacity;
        if !Arc::ptr_eq(&self.0.region, &next.0.region) || end != next.0.start.addr().get() {
            let error =
                Error::invalid("join two buffers", "the second does not directly follow the first");
            return Err(Refused::new(error, next));
        }
        self.0.len = self.0.capacity + next.0.len;
        self.0.capacity += next.0.capacity;
        Ok(())
    }

    /// Deregisters the region, and gives back all the memory that was
    /// [registered](crate::ProtectionDomain::register). This must be its only piece.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn into_memory<M: OwnedMemory>(mut self) -> Result<M, Refused<Self>> {
        const ACTION: &str = "take back registered memory";
        let others = Arc::strong_count(&self.0.region) - 1;
        let released = match Arc::get_mut(&mut self.0.region) {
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
        self.0.region.mr.as_ptr()
    }

    /// The bytes in use, without making a reference to them.
    #[inline]
    pub(crate) fn piece(&self) -> Piece {
        Piece { key: self.0.key, start: self.0.start, len: self.0.len }
    }

    pub(crate) fn is_on_gpu(&self) -> bool {
        self.0.region.is_on_gpu
    }

    /// All the bytes, for a receive.
    #[inline]
    pub(crate) fn room(&self) -> Piece {
        Piece { len: self.0.capacity, ..self.piece() }
    }

    /// The first `len` bytes of the capacity, or all of it if that is smaller.
    #[inline]
    pub(crate) fn prefix(&self, len: usize) -> &[u8] {
        // SAFETY: the whole capacity is initialized, and belongs to this buffer alone.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), len.min(self.0.capacity)) }
    }

    /// Drops the piece, and returns the region that is then to be deregistered, which is slow.
    #[cfg(feature = "tokio")]
    pub(crate) fn into_region(self) -> Option<Region> {
        let mut region = Arc::into_inner(self.0.region)?;
        match region.whole.take() {
            Some(whole) => Arc::into_inner(whole)?.into_region(),
            None => Some(region),
        }
    }

    pub(super) fn sole_region(&mut self) -> Option<&mut Region> {
        Arc::get_mut(&mut self.0.region)
    }

    pub(super) fn mr(&self) -> &Mr {
        &self.0.region.mr
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are initialized, and whoever can name the buffer has them to itself.
        unsafe { slice::from_raw_parts(self.0.start.as_ptr(), self.0.len) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialized and this buffer's alone, and it is borrowed mutably.
        unsafe { slice::from_raw_parts_mut(self.0.start.as_ptr(), self.0.len) }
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

impl io::Write for Buffer {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(self.append(bytes))
    }

    /// Writes nothing unless all of it fits.
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        let (more, Part { len, capacity, .. }) = (bytes.len(), &*self.0);
        if more > capacity - len {
            let reason = format!(
                "cannot append {more} bytes to a buffer: {len} of its {capacity} are in use; `clear` empties it"
            );
            return Err(io::Error::new(io::ErrorKind::WriteZero, reason));
        }
        self.append(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.0.len)
            .field("capacity", &self.0.capacity)
            .finish_non_exhaustive()
    }
}
