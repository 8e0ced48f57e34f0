//! Making way for a userfaultfd of the program's, such as that of libfabric's registration cache.

use std::ffi::{c_int, c_ulong, c_void};

use anyverbs_sys::set_errno;

const UFFDIO_REGISTER: u32 = 0xc020_aa00;

/// The C library's `ioctl`, which is given as `next`.
#[inline]
pub(super) unsafe fn ioctl(
    request: c_ulong,
    argument: *mut c_void,
    next: impl Fn() -> c_int,
) -> c_int {
    // The kernel ignores the upper half, where some callers extend the sign.
    if request as u32 != UFFDIO_REGISTER || argument.is_null() {
        return next();
    }
    // SAFETY: this request's structure begins with the start and the length of its range.
    let [start, len] = unsafe { argument.cast::<[usize; 2]>().read_unaligned() };
    let register = || match next() {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)),
    };
    let pages = start..start.saturating_add(len);
    match super::keeping_errno(|| anyverbs_soft::yield_to_userfaultfd(pages, &register)) {
        Ok(()) => 0,
        Err(errno) => {
            set_errno(errno);
            -1
        }
    }
}
