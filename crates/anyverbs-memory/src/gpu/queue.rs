//! The runtime's streams, and the host memory that they copy through.

use std::ptr;

use super::abi::{Address, NON_BLOCKING, NOT_READY, PORTABLE, RawStream};
use super::{Gpu, out};
use crate::{Error, Result};

/// A stream that does not wait for the program's default stream, where a kernel may be spinning
/// for the very bytes that are queued here.
pub(crate) struct Queue {
    pub(crate) gpu: &'static Gpu,
    pub(super) stream: RawStream,
}

// SAFETY: both runtimes let any number of threads use a stream.
unsafe impl Send for Queue {}
// SAFETY: the runtimes lock a stream internally, so calls may be concurrent.
unsafe impl Sync for Queue {}

impl Queue {
    pub(crate) fn new(gpu: &'static Gpu) -> Result<Self> {
        let _entered = gpu.enter()?;
        // SAFETY: the pointer is writable.
        let stream = out(|stream| unsafe { gpu.api.create_stream(stream, NON_BLOCKING) })?;
        Ok(Self { gpu, stream })
    }

    /// # Safety
    /// Both ranges stay valid, and the host's unchanged, until the queue has been waited for.
    pub(crate) unsafe fn upload(&self, to: *mut u8, from: *const u8, len: usize) -> Result<()> {
        if len > 0 {
            let _entered = self.gpu.enter()?;
            // SAFETY: the stream is alive, and both ranges stay valid until it is waited for.
            unsafe { self.gpu.api.upload(to.addr() as Address, from.cast(), len, self.stream)? };
        }
        Ok(())
    }

    /// # Safety
    /// Both ranges stay valid, and the host's untouched, until the queue has been waited for.
    pub(crate) unsafe fn download(&self, to: *mut u8, from: *mut u8, len: usize) -> Result<()> {
        if len > 0 {
            let _entered = self.gpu.enter()?;
            // SAFETY: the stream is alive, and both ranges stay valid until it is waited for.
            unsafe { self.gpu.api.download(to.cast(), from.addr() as Address, len, self.stream)? };
        }
        Ok(())
    }

    /// # Safety
    /// This GPU can reach both ranges, which stay valid until the queue has been waited for.
    pub(super) unsafe fn copy(&self, to: *mut u8, from: *mut u8, len: usize) -> Result<()> {
        if len > 0 {
            let (_entered, [to, from]) = (self.gpu.enter()?, [to, from].map(|it| it.addr() as _));
            // SAFETY: the stream is alive, and both ranges stay valid until it is waited for.
            unsafe { self.gpu.api.copy(to, from, len, self.stream)? };
        }
        Ok(())
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the stream is alive.
        match unsafe { self.gpu.api.query_stream(self.stream) } {
            Ok(()) => Ok(true),
            Err(failure) if failure.status == Some(NOT_READY) => Ok(false),
            Err(failure) => Err(failure.into()),
        }
    }

    pub(crate) fn wait(&self) -> Result<()> {
        let _entered = self.gpu.enter()?;
        // SAFETY: the stream is alive.
        Ok(unsafe { self.gpu.api.synchronize(self.stream) }?)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let _entered = self.gpu.enter();
        // SAFETY: nothing uses the stream any more, and the runtime lets its work finish.
        let _ = unsafe { self.gpu.api.destroy_stream(self.stream) };
    }
}

/// Zeroed host memory for copies.
pub(crate) struct Staging {
    /// Whose runtime allocated it, unless it is pageable.
    pinned_by: Option<&'static Gpu>,
    bytes: *mut [u8],
}

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Staging {}
// SAFETY: a shared reference gives only its address.
unsafe impl Sync for Staging {}

impl Staging {
    /// Copies run at full speed, but allocating or freeing it can wait for every running kernel.
    pub(crate) fn pinned(gpu: &'static Gpu, len: usize) -> Result<Self> {
        check_staging_len(len)?;
        let _entered = gpu.enter()?;
        // SAFETY: the pointer is writable, and so are the `len` bytes that it receives.
        unsafe {
            let start = out(|start| gpu.api.alloc_pinned(start, len, PORTABLE))?.cast::<u8>();
            start.write_bytes(0, len);
            Ok(Self { pinned_by: Some(gpu), bytes: ptr::slice_from_raw_parts_mut(start, len) })
        }
    }

    pub(crate) fn pageable(len: usize) -> Result<Self> {
        check_staging_len(len)?;
        Ok(Self { pinned_by: None, bytes: Box::into_raw(vec![0; len].into_boxed_slice()) })
    }

    pub(crate) fn as_ptr(&self) -> *mut [u8] {
        self.bytes
    }
}

fn check_staging_len(len: usize) -> Result<()> {
    if !(1..=isize::MAX as usize).contains(&len) {
        return Err(Error::invalid(format_args!("{len} bytes cannot be the staging memory")));
    }
    Ok(())
}

impl Drop for Staging {
    fn drop(&mut self) {
        let Some(gpu) = self.pinned_by else {
            // SAFETY: pageable bytes come from a box, and the owner has waited for every copy.
            return drop(unsafe { Box::from_raw(self.bytes) });
        };
        let _entered = gpu.enter();
        // SAFETY: the owner has waited for every copy.
        let _ = unsafe { gpu.api.free_pinned(self.bytes.cast()) };
    }
}
