//! The verbs that wait for an event.
//!
//! Programs end the thread that waits with `pthread_cancel`, which must not unwind through `soft0`.
//! So the thread sleeps here, and calls `soft0` once an event is ready.

use std::ffi::{c_int, c_long, c_void};
use std::io::{Error, ErrorKind};

use anyverbs_soft::EXTENSIONS;
use anyverbs_soft::extensions::PreparedWait;
use anyverbs_sys::*;

use super::owner::Owned;
use super::{manager, soft};

const PTHREAD_CANCEL_ASYNCHRONOUS: c_int = 1;

unsafe extern "C-unwind" {
    fn pthread_setcanceltype(kind: c_int, before: *mut c_int) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    fn read(fd: c_int, buffer: *mut c_void, length: usize) -> isize;
    pub(super) fn poll(fds: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
    pub(super) fn select(
        count: c_int,
        read: *mut c_void,
        write: *mut c_void,
        except: *mut c_void,
        timeout: *mut c_void,
    ) -> c_int;
}

/// Sleeps until `soft0`'s pipe has a byte, and leaves that for `soft0` to take: a read into
/// read-only memory waits, and then fails without consuming it. Unlike `poll`, `read` honours
/// `O_NONBLOCK` and `SA_RESTART` as it does on a card.
fn is_interrupted(fd: c_int) -> bool {
    static READ_ONLY: u8 = 1;
    // SAFETY: the loader maps an immutable static read-only, so the kernel writes nothing.
    let has_failed = unsafe { read(fd, (&raw const READ_ONLY).cast_mut().cast(), 1) } < 0;
    has_failed && Error::last_os_error().kind() == ErrorKind::Interrupted
}

/// The same for a completion channel, where the thread can be woken by a peer directly.
///
/// # Safety
/// `channel` is a live one of `soft0`'s.
unsafe fn is_standby_interrupted(channel: *mut ibv_comp_channel) -> bool {
    // SAFETY: `channel` is live, and the futex lasts as long as the channel.
    unsafe {
        if libc::fcntl((*channel).fd, libc::F_GETFL) & libc::O_NONBLOCK != 0 {
            return false;
        }
        while let Some(wait) = (EXTENSIONS.prepare_wait)(channel) {
            let has_failed = sleep(wait) < 0;
            let was_interrupted = has_failed && *libc::__errno_location() == libc::EINTR;
            if (wait.finish_wait)(channel, wait.token) {
                return false;
            }
            if was_interrupted {
                *libc::__errno_location() = libc::EINTR;
                return true;
            }
        }
        is_interrupted((*channel).fd)
    }
}

/// A cancellation point, made as the C library makes its own. Its frame has nothing to clean up.
#[inline(never)]
unsafe fn sleep(PreparedWait { futex, token, .. }: PreparedWait) -> c_long {
    let (mut before, no_limit) = (0, std::ptr::null::<c_void>());
    // SAFETY: the kernel only reads the futex.
    unsafe {
        pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, &raw mut before);
        let result = syscall(libc::SYS_futex, futex.as_ptr(), libc::FUTEX_WAIT, token, no_limit);
        pthread_setcanceltype(before, &raw mut before);
        result
    }
}

pub(super) unsafe fn async_event(context: *mut ibv_context, event: *mut ibv_async_event) -> c_int {
    // SAFETY: `context` is null or open, and goes with `event` to the library that owns it.
    unsafe {
        if context.is_on_card() {
            let next = next!(ibv_get_async_event: fn(_, _) -> c_int);
            next.map_or(-1, |next| next(context, event))
        } else if !context.is_null() && !event.is_null() && is_interrupted((*context).async_fd) {
            -1
        } else {
            (soft().ibv_get_async_event)(context, event)
        }
    }
}

pub(super) unsafe fn cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    let is_whole = !channel.is_null() && !cq.is_null() && !cq_context.is_null();
    // SAFETY: `channel` is null or live, and goes with the outputs to the library that owns it.
    unsafe {
        if channel.is_on_card() {
            let next = next!(ibv_get_cq_event: fn(_, _, _) -> c_int);
            next.map_or(-1, |next| next(channel, cq, cq_context))
        } else if is_whole && is_standby_interrupted(channel) {
            -1
        } else {
            (soft().ibv_get_cq_event)(channel, cq, cq_context)
        }
    }
}

pub(super) unsafe fn cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: `channel` is read only if it is not null, and is then live.
    unsafe {
        if !channel.is_null() && !event.is_null() && is_interrupted((*channel).fd) {
            return -1;
        }
        (manager::soft().rdma_get_cm_event)(channel, event)
    }
}

pub(super) unsafe fn request(listener: *mut rdma_cm_id, id: *mut *mut rdma_cm_id) -> c_int {
    // SAFETY: `listener` is null or live, and `id` is null or writable.
    unsafe {
        let get_request = manager::soft().rdma_get_request;
        // With nowhere to put the id, it checks the listener and does not wait.
        get_request(listener, std::ptr::null_mut());
        let would_wait = Error::last_os_error().raw_os_error() == Some(libc::EFAULT);
        if !would_wait || id.is_null() || is_interrupted((*(*listener).channel).fd) {
            return -1;
        }
        get_request(listener, id)
    }
}
