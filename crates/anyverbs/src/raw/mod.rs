//! Owners of the C objects, and the calls on them.
//!
//! Each keeps its parents alive. If the device refuses to destroy one, that object and whatever it
//! may still use are kept, and the verb is tried again until it succeeds.
#![allow(unsafe_code)]

mod ah;
mod cm;
mod context;
mod cq;
mod error_handle;
mod flow;
mod mr;
mod mw;
mod post;
mod provider;
mod qp;
mod srq;
mod wc;
mod xrcd;

use std::ffi::c_int;
use std::mem;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) use ah::Ah;
use anyverbs_memory::internal::retry_later;
pub(crate) use cm::{CmEvent, CmId, ConnParams, EventChannel, Token};
pub(crate) use context::{Context, Pd};
pub(crate) use cq::{Channel, Cq};
pub(crate) use error_handle::QpErrorHandle;
pub(crate) use flow::{Flow, FlowSpecs};
pub(crate) use mr::{LibraryMemory, Mr};
pub(crate) use mw::Mw;
pub(crate) use post::{Data, PostFailure, Poster, Receiver, RecvWrs, SendWrs, Sends, Via, Work};
pub(crate) use provider::Provider;
pub(crate) use qp::{Qp, QpParts};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
pub(crate) use srq::{Srq, SrqKind};
pub(crate) use wc::{Extras, Origin, Readers, Report, Tagging, Wanted, Wc};
pub(crate) use xrcd::Xrcd;

use crate::{Error, Result};

/// A pointer to a C object.
pub(crate) struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs is thread-safe, and ties no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: libibverbs locks its objects itself, and `&Handle` gives only the pointer.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Something that must outlive a C object: another one, or the memory of its requests.
pub(crate) type Parent = Arc<dyn Send + Sync + std::panic::RefUnwindSafe>;

/// A C object and what it needs, which outlives it.
pub(crate) struct Owned<T: 'static> {
    /// Absent once it is destroyed.
    handle: Option<Handle<T>>,
    destructor: unsafe extern "C" fn(*mut T) -> c_int,
    parents: Vec<Parent>,
}

impl<T> Owned<T> {
    /// # Safety
    /// Nothing else owns the object, and `destructor` is the verb that destroys it.
    unsafe fn new(
        handle: Handle<T>,
        destructor: unsafe extern "C" fn(*mut T) -> c_int,
        parents: Vec<Parent>,
    ) -> Self {
        Self { handle: Some(handle), destructor, parents }
    }

    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.handle.as_ref().map_or(std::ptr::null_mut(), Handle::get)
    }

    /// Moves the object out, and leaves one that counts as destroyed.
    fn take(&mut self) -> Self {
        Self { handle: self.handle.take(), parents: mem::take(&mut self.parents), ..*self }
    }

    /// Returns the verb's result. After a failure the object is as it was.
    fn destroy(&mut self) -> c_int {
        // SAFETY: the object lives, and its handle is forgotten on success.
        let result = self.handle.as_ref().map_or(0, |it| unsafe { (self.destructor)(it.get()) });
        self.handle.take_if(|_| result == 0);
        result
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if self.destroy() != 0 {
            let mut refused = self.take();
            retry_later(move || refused.destroy() == 0);
        }
    }
}

/// Calls `take` whenever `fd` is readable, until it gives something or `timeout` has passed.
pub(crate) fn wait_for<T>(
    fd: BorrowedFd,
    timeout: Duration,
    mut take: impl FnMut() -> Result<Option<T>>,
) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let left = timeout.saturating_sub(start.elapsed());
        let limit = Timespec::try_from(left).ok();
        match poll(&mut [PollFd::new(&fd, PollFlags::IN)], limit.as_ref()) {
            Ok(0) => return Ok(None),
            Ok(_) => {
                if let Some(taken) = take()? {
                    return Ok(Some(taken));
                }
            }
            Err(Errno::INTR) => {}
            Err(errno) => return Err(Error::io("wait for an event", errno)),
        }
    }
}
