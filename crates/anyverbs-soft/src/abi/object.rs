//! A C structure with the device's own state behind it.

use std::cell::UnsafeCell;
use std::sync::Arc;

use rustix::io::Errno;

use super::boundary::input;
use crate::error::{Error, Result};

/// A pointer to the object is a pointer to its C structure, which the program may write.
#[repr(C)]
pub(super) struct Object<C, T> {
    pub(super) c: UnsafeCell<C>,
    pub(super) state: T,
}

impl<C, T> Object<C, T> {
    pub(super) fn create(c: C, state: T) -> *mut C {
        Box::into_raw(Box::new(Self { c: c.into(), state })).cast()
    }

    /// # Safety
    /// `handle` is null, or came from [`Self::create`] and lives for `'a`.
    #[inline]
    pub(super) unsafe fn get<'a, H>(name: &str, handle: *mut H) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        unsafe { input(name, handle.cast::<Self>()) }
    }

    /// # Safety
    /// `handle` came from [`Self::create`], and is not used again.
    pub(super) unsafe fn destroy<H>(handle: *mut H) {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(handle.cast::<Self>()) });
    }
}

/// Counts an object's dependants, each of which holds a clone.
#[derive(Clone, Default)]
pub(super) struct Usage(Arc<()>);

impl Usage {
    pub(super) fn check_unused(&self, dependants: &str) -> Result<()> {
        match Arc::strong_count(&self.0) {
            1 => Ok(()),
            _ => Err(Error::new(Errno::BUSY, format_args!("{dependants} still use it"))),
        }
    }
}
