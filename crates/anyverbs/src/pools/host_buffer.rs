//! The program's own memory, as an allocation.
#![allow(unsafe_code)]

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use super::{Allocation, Location};
use crate::{Error, ErrorKind, OwnedMemory, Refused, Result};

/// A `Vec` or [other plain data](OwnedMemory) that can be used wherever an [`Allocation`] can, and
/// be taken back afterwards.
///
/// ```
/// let buffer = anyverbs::pools::HostBuffer::new(vec![0_u8; 5])?;
/// buffer.allocation().write_at(0, b"hello")?;
/// assert_eq!(buffer.into_memory()?, b"hello");
/// # Ok::<(), anyverbs::Error>(())
/// ```
pub struct HostBuffer<M> {
    allocation: Allocation,
    memory: Arc<Boxed<M>>,
}

/// A raw pointer, because moving a box would assert that nothing else points into it.
struct Boxed<M>(Option<NonNull<M>>);

// SAFETY: it is an owned box of something `Send`.
unsafe impl<M: Send> Send for Boxed<M> {}
// SAFETY: a shared reference gives no access to the contents.
unsafe impl<M> Sync for Boxed<M> {}

impl<M> Boxed<M> {
    fn take(&mut self) -> Option<M> {
        // SAFETY: the pointer came from a box, and is taken once.
        self.0.take().map(|memory| *unsafe { Box::from_raw(memory.as_ptr()) })
    }
}

impl<M> Drop for Boxed<M> {
    fn drop(&mut self) {
        self.take();
    }
}

impl<M: OwnedMemory> HostBuffer<M> {
    /// Takes the memory, which must not be empty.
    pub fn new(memory: M) -> Result<Self> {
        let mut boxed = NonNull::from(Box::leak(Box::new(memory)));
        let memory = Arc::new(Boxed(Some(boxed)));
        // SAFETY: `OwnedMemory` guarantees bytes that stay in place and have no other user, and the
        // allocation keeps the box.
        let allocation = unsafe {
            let bytes = boxed.as_mut().bytes();
            Allocation::from_raw(Location::Host, bytes.cast().as_ptr(), bytes.len(), memory.clone())
        }?;
        Ok(Self { allocation, memory })
    }

    /// The bytes.
    pub fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    /// Gives the memory back. Fails while a clone, a slice or a registration of its allocation exists.
    pub fn into_memory(self) -> Result<M, Refused<Self>> {
        let Self { allocation, memory } = self;
        if let Err(allocation) = anyverbs_memory::internal::drop_if_last(allocation) {
            let reason = "its allocation is still in use; drop its clones and registrations first";
            let error = Error::new(ErrorKind::Busy, "take a buffer's memory back", reason);
            return Err(Refused::new(error, Self { allocation, memory }));
        }
        let memory = Arc::into_inner(memory).and_then(|mut boxed| boxed.take());
        Ok(memory.expect("the allocation had the only other reference"))
    }
}

impl<M> AsRef<Allocation> for HostBuffer<M> {
    fn as_ref(&self) -> &Allocation {
        &self.allocation
    }
}

impl<M> fmt::Debug for HostBuffer<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("HostBuffer").field(&self.allocation).finish()
    }
}
