//! Memory regions, and memory from the library.

use std::fmt;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use anyverbs_sys::*;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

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
        let (len, access) = (memory.len(), pd.context.region_access(access));
        let action = format_args!("register {len} bytes");
        // SAFETY: the memory stays allocated until it is deregistered, and lies in `buf` if that is
        // set.
        let mr = unsafe {
            match buf.is_null() {
                true => Self::by_address(pd, action, memory, access),
                false => Self::made_by(pd, action, |pd| {
                    (verbs.ibv_reg_buf_mr)(pd, buf, memory.as_ptr().cast(), len, access as _)
                }),
            }
        };
        Ok(Self { buf: NonNull::new(buf).map(Handle), paging, ..mr? })
    }

    /// # Safety
    /// `memory` is kept as for [`Self::register`].
    pub(crate) unsafe fn by_address(
        pd: &Arc<Pd>,
        action: impl fmt::Display,
        memory: NonNull<[u8]>,
        access: ibv_access_flags,
    ) -> Result<Self> {
        let (verbs, addr, len) = (pd.context.provider.verbs, memory.as_ptr().cast(), memory.len());
        // SAFETY: the domain lives, and the memory is kept until it is deregistered.
        unsafe {
            // rdma-core before 28 has neither this verb nor the flag, which is only a hint.
            if access & IBV_ACCESS_RELAXED_ORDERING != 0 {
                let iova = memory.addr().get() as u64;
                let verb = |pd| (verbs.ibv_reg_mr_iova2)(pd, addr, len, iova, access);
                match Self::made_by(pd, &action, verb) {
                    Err(error) if error.kind() == ErrorKind::Unsupported => {}
                    registered => return registered,
                }
            }
            let access = (access & !IBV_ACCESS_RELAXED_ORDERING).cast_signed();
            Self::made_by(pd, action, |pd| (verbs.ibv_reg_mr)(pd, addr, len, access))
        }
    }

    /// # Safety
    /// `verb` returns a new region of the domain, or null with `errno` set. The region's memory is
    /// kept as for [`Self::register`].
    pub(crate) unsafe fn made_by(
        pd: &Arc<Pd>,
        action: impl fmt::Display,
        verb: impl FnOnce(*mut ibv_pd) -> *mut ibv_mr,
    ) -> Result<Self> {
        let handle = pd.context.provider.create(action, || verb(pd.handle.get()))?;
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

    /// The same keys, in a value that counts as deregistered.
    pub(crate) fn alias(&self) -> Self {
        Self { pd: Arc::clone(&self.pd), handle: None, buf: None, ..*self }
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
    len: usize,
    /// Absent if the provider allocates no memory. Then this is a mapping of its own, since
    /// libibverbs may keep each registered page from a forked child.
    buf: Option<Handle<ibv_buf>>,
}

impl LibraryMemory {
    /// `len` is not zero.
    pub(crate) fn new(pd: &Arc<Pd>, len: usize, is_sparse: bool) -> Result<Self> {
        const ACTION: &str = "allocate memory";
        let (provider, mut buf) = (pd.context.provider, ptr::null_mut());
        // SAFETY: the domain lives, the provider's memory has `len` bytes, and the mapping is new.
        let (start, buf) = unsafe {
            let verb = || (provider.verbs.ibv_alloc_buf)(pd.handle.get(), len, &mut buf).cast();
            match provider.create::<u8>(ACTION, verb) {
                Ok(start) => {
                    // `soft0`'s is zero already, and this only brings its pages in.
                    if !(is_sparse && provider.extensions.is_some()) {
                        start.get().write_bytes(0, len);
                    }
                    (start, NonNull::new(buf).map(Handle))
                }
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    let access = ProtFlags::READ | ProtFlags::WRITE;
                    let mapped = mmap_anonymous(ptr::null_mut(), len, access, MapFlags::PRIVATE);
                    let start = mapped.ok().and_then(NonNull::new).ok_or_else(|| {
                        let reason = format_args!("{len} bytes are not free");
                        Error::new(ErrorKind::OutOfResources, ACTION, reason)
                    })?;
                    (Handle(start.cast()), None)
                }
                Err(error) => return Err(error),
            }
        };
        Ok(Self { pd: Arc::clone(pd), start, len, buf })
    }

    pub(crate) fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start.0, self.len)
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
                None => drop(munmap(self.start.get().cast(), self.len)),
            }
        }
    }
}
