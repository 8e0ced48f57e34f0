//! The memory of work queues, which a parent domain lets the program provide.

use std::ffi::c_void;
use std::io::{self, ErrorKind, Result};
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use anyverbs_sys::ibv_pd;
use rustix::io::Errno;
use zerocopy::FromZeros;

type Alloc = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, usize, usize, u64) -> *mut c_void;
type Free = unsafe extern "C" fn(*mut ibv_pd, *mut c_void, *mut c_void, u64);

const ALIGNMENT: usize = 64;
/// What `alloc` returns to leave a block to the device.
const USE_DEFAULT: usize = usize::MAX;
/// The callbacks' `resource_type`: no kernel driver's id above, and "a work queue" below.
const WORK_QUEUE: u64 = 1;

/// A parent domain's callbacks.
#[derive(Clone, Copy)]
pub(crate) struct Allocator {
    alloc: Alloc,
    free: Free,
    pd: *mut ibv_pd,
    context: *mut c_void,
}

// SAFETY: verbs, and so their callbacks, may be called from any thread.
unsafe impl Send for Allocator {}
// SAFETY: nothing in it changes, and the callbacks may run on several threads at once, as verbs do.
unsafe impl Sync for Allocator {}

impl Allocator {
    /// # Safety
    /// The callbacks do what `ibv_alloc_parent_domain` asks, until every block is dropped.
    pub(crate) unsafe fn new(
        alloc: Alloc,
        free: Free,
        pd: *mut ibv_pd,
        context: *mut c_void,
    ) -> Self {
        Self { alloc, free, pd, context }
    }
}

/// A boxed slice that may have come from an [`Allocator`]. It is never empty.
pub(crate) struct Block<T: Copy> {
    elements: NonNull<[T]>,
    lender: Option<Box<Allocator>>,
}

// SAFETY: the block owns its elements.
unsafe impl<T: Copy + Send> Send for Block<T> {}

impl<T: FromZeros + Copy> Block<T> {
    /// The device's own zeroes take no room until they are used.
    pub(crate) fn zeroed(len: usize, allocator: Option<&Allocator>) -> Result<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let len = len.max(1);
        if let Some(lender) = allocator {
            let size = len.checked_mul(size_of::<T>()).ok_or(Errno::NOMEM)?;
            // SAFETY: the caller of `Allocator::new` keeps the callbacks valid until every block is
            // dropped.
            let start =
                unsafe { (lender.alloc)(lender.pd, lender.context, size, ALIGNMENT, WORK_QUEUE) };
            if start.addr() != USE_DEFAULT {
                let refusal = || {
                    let reason =
                        format!("the parent domain's allocator gave {start:p} for {size} bytes");
                    io::Error::new(ErrorKind::OutOfMemory, reason)
                };
                let start = NonNull::new(start.cast::<T>())
                    .filter(|it| it.is_aligned())
                    .ok_or_else(refusal)?;
                // SAFETY: the allocator has given us these bytes.
                unsafe { start.write_bytes(0, len) };
                let elements = NonNull::slice_from_raw_parts(start, len);
                return Ok(Self { elements, lender: Some(Box::new(*lender)) });
            }
        }
        let elements = <[T]>::new_box_zeroed_with_elems(len).map_err(|_| Errno::NOMEM)?;
        Ok(Self { elements: Box::leak(elements).into(), lender: None })
    }
}

impl<T: Copy> Block<T> {
    /// The element at `index` modulo the length, if that is a power of two.
    #[inline(always)]
    pub(crate) fn wrapping(&mut self, index: u32) -> &mut T {
        // SAFETY: the block is not empty, so a masked index is below its length.
        unsafe {
            self.elements.cast::<T>().add(index as usize & (self.elements.len() - 1)).as_mut()
        }
    }
}

impl<T: Copy> Deref for Block<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the elements are ours, and were initialized.
        unsafe { self.elements.as_ref() }
    }
}

impl<T: Copy> DerefMut for Block<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: the elements are ours and initialized, and `self` is borrowed mutably.
        unsafe { self.elements.as_mut() }
    }
}

impl<T: Copy> Drop for Block<T> {
    fn drop(&mut self) {
        let elements = self.elements.as_ptr();
        // SAFETY: the elements go back where they came from.
        unsafe {
            match &self.lender {
                Some(lender) => {
                    (lender.free)(lender.pd, lender.context, elements.cast(), WORK_QUEUE)
                }
                None => drop(Box::from_raw(elements)),
            }
        }
    }
}
