//! Memory regions, and memory from the library.

use std::alloc::{self, Layout};
use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyverbs_sys::*;

use super::{Handle, Pd};
use crate::{Error, ErrorKind, Result};

pub(crate) struct Mr {
    pub(crate) pd: Arc<Pd>,
    handle: Option<Handle<ibv_mr>>,
    /// Set if the memory is the provider's own, which it wants registered as such.
    buf: Option<Handle<ibv_buf>>,
    /// `IBV_ACCESS_ON_DEMAND` or nothing, which its parts inherit.
    paging: ibv_access_flags,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
}

impl Mr {
    /// # Safety
    /// `memory` stays allocated, and is used only as `access` allows for, until
    /// [`Self::deregister`] has succeeded. If `buf` is not null, the memory lies in it.
    pub(crate) unsafe fn register(
        pd: &Arc<Pd>,
        memory: NonNull<[u8]>,
        buf: *mut ibv_buf,
        access: ibv_access_flags,
    ) -> Result<Self> {
        let (verbs, paging) = (pd.context.provider.verbs, access & IBV_ACCESS_ON_DEMAND);
        let (addr, len, access) = (memory.as_ptr().cast(), memory.len(), access.cast_signed());
        // SAFETY: the memory stays allocated until it is deregistered, and lies in `buf` if that is
        // set.
        let mr = unsafe {
            Self::made_by(pd, format_args!("register {len} bytes"), |pd| match buf.is_null() {
                true => (verbs.ibv_reg_mr)(pd, addr, len, access),
                false => (verbs.ibv_reg_buf_mr)(pd, buf, addr, len, access),
            })
        };
        Ok(Self { buf: NonNull::new(buf).map(Handle), paging, ..mr? })
    }

    /// # Safety
    /// `verb` returns a new region of the domain, or null with `errno` set. The region's memory is
    /// kept as for [`Self::register`].
    pub(crate) unsafe fn made_by(
        pd: &Arc<Pd>,
        action: impl fmt::Display,
        verb: impl FnOnce(*mut ibv_pd) -> *mut ibv_mr,
    ) -> Result<Self> {
        let handle = pd.context.provider.created(action, verb(pd.handle.get()))?;
        // SAFETY: `verb` has just returned this region, and it is not null.
        let ibv_mr { lkey, rkey, .. } = unsafe { *handle.get() };
        Ok(Self { pd: Arc::clone(pd), handle: Some(handle), buf: None, paging: 0, lkey, rkey })
    }

    /// Registers a part of this region again, for other access.
    ///
    /// # Safety
    /// `part` lies in this region. It stays allocated, and is used only as `access` allows for,
    /// until [`Self::deregister`] has succeeded.
    pub(crate) unsafe fn register_part(
        &self,
        part: NonNull<[u8]>,
        access: ibv_access_flags,
    ) -> Result<Self> {
        // SAFETY: `part` stays allocated until it is deregistered, and lies in this region's `buf`.
        unsafe {
            Self::register(
                &self.pd,
                part,
                self.buf.as_ref().map_or(ptr::null_mut(), Handle::get),
                access | self.paging,
            )
        }
    }

    /// Moves the registration out, and leaves one that counts as deregistered.
    pub(crate) fn take(&mut self) -> Self {
        Self { pd: Arc::clone(&self.pd), handle: self.handle.take(), buf: self.buf.take(), ..*self }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_mr {
        self.handle.as_ref().map_or(ptr::null_mut(), Handle::get)
    }

    /// Once this succeeds, the device is done with the memory. The owner of the memory must call
    /// it.
    pub(crate) fn deregister(&mut self) -> Result<()> {
        let provider = self.pd.context.provider;
        if let Some(handle) = &self.handle {
            // SAFETY: the region is registered, and its handle is forgotten on success.
            provider.check("deregister memory", unsafe {
                (provider.verbs.ibv_dereg_mr)(handle.get())
            })?;
            self.handle = None;
        }
        Ok(())
    }
}

/// Zeroed, page-aligned memory from the provider's allocator, if it has one.
pub(crate) struct LibraryMemory {
    pd: Arc<Pd>,
    start: Handle<u8>,
    layout: Layout,
    /// Absent if the provider allocates no memory, and this is from the heap.
    buf: Option<Handle<ibv_buf>>,
}

impl LibraryMemory {
    /// `len` is not zero.
    pub(crate) fn new(pd: &Arc<Pd>, len: usize) -> Result<Self> {
        const ACTION: &str = "allocate memory";
        let out_of_memory = || {
            Error::new(ErrorKind::OutOfResources, ACTION, format_args!("{len} bytes are not free"))
        };
        let layout = Layout::from_size_align(len.max(1), 4096).map_err(|_| out_of_memory())?;
        let (provider, mut buf) = (pd.context.provider, ptr::null_mut());
        // SAFETY: the domain lives, the layout is not empty, and the memory has `len` bytes.
        unsafe {
            let start = (provider.verbs.ibv_alloc_buf)(pd.handle.get(), len, &mut buf);
            let (start, buf) = match provider.created(ACTION, start.cast::<u8>()) {
                Ok(start) => (start, NonNull::new(buf).map(Handle)),
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    (Handle(NonNull::new(alloc::alloc(layout)).ok_or_else(out_of_memory)?), None)
                }
                Err(error) => return Err(error),
            };
            start.get().write_bytes(0, len);
            Ok(Self { pd: Arc::clone(pd), start, layout, buf })
        }
    }

    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start.0, self.layout.size())
    }

    pub(crate) fn buf(&self) -> *mut ibv_buf {
        self.buf.as_ref().map_or(ptr::null_mut(), Handle::get)
    }
}

impl Drop for LibraryMemory {
    fn drop(&mut self) {
        // SAFETY: the memory goes back to where it came from, once.
        unsafe {
            match &self.buf {
                Some(buf) => (self.pd.context.provider.verbs.ibv_free_buf)(buf.get()),
                None => alloc::dealloc(self.start.get(), self.layout),
            }
        }
    }
}
