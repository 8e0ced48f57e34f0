//! Memory regions, and memory from the library.

use std::alloc::{self, Layout};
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
        let provider = pd.context.provider;
        let (addr, len, access) = (memory.as_ptr().cast(), memory.len(), access.cast_signed());
        // SAFETY: the caller's promise.
        unsafe {
            let mr = match buf.is_null() {
                true => (provider.verbs.ibv_reg_mr)(pd.handle.get(), addr, len, access),
                false => (provider.verbs.ibv_reg_buf_mr)(pd.handle.get(), buf, addr, len, access),
            };
            let handle = Some(provider.created(format_args!("register {len} bytes"), mr)?);
            let buf = NonNull::new(buf).map(Handle);
            Ok(Self { pd: Arc::clone(pd), handle, buf, lkey: (*mr).lkey, rkey: (*mr).rkey })
        }
    }

    /// Registers a part of this region again, for other access.
    ///
    /// # Safety
    /// As for [`Self::register`].
    pub(crate) unsafe fn register_part(
        &self,
        part: NonNull<[u8]>,
        access: ibv_access_flags,
    ) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe {
            Self::register(
                &self.pd,
                part,
                self.buf.as_ref().map_or(ptr::null_mut(), Handle::get),
                access,
            )
        }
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

/// Zeroed, page-aligned memory of the kind that the device likes best.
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
