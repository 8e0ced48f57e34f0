//! Owners of the C objects, and the calls on them.
//!
//! Each keeps its parents alive. If the device refuses to destroy one, whatever it may still use
//! is leaked.
#![allow(unsafe_code)]

mod context;
mod cq;
mod mr;
mod post;
mod provider;
mod qp;
mod wc;

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

pub(crate) use context::{Context, Pd};
pub(crate) use cq::{Channel, Cq};
pub(crate) use mr::{LibraryMemory, Mr};
pub(crate) use post::{Data, Poster, Work};
pub(crate) use provider::Provider;
pub(crate) use qp::Qp;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
pub(crate) use wc::{Report, Wc};

use crate::{Error, Result};

/// A pointer to a C object.
pub(crate) struct Handle<T>(NonNull<T>);

// SAFETY: libibverbs is thread-safe, and ties no object to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    #[inline]
    pub(crate) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// Calls `take` whenever `fd` is readable, until it gives something or `timeout` has passed.
fn wait_for<T>(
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
