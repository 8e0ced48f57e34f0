//! Turning results and panics into what C expects.

use std::cell::{Cell, RefCell};
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use rustix::io::Errno;

use crate::error::{Error, LISTENER, Result};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
    static IS_FRESH: Cell<bool> = const { Cell::new(false) };
}

/// Runs a verb. On failure it notes why, sets `errno`, and returns that too.
#[inline(always)]
pub(super) fn attempt<T>(action: &str, verb: impl FnOnce() -> Result<T>) -> Result<T, c_int> {
    match catch_unwind(AssertUnwindSafe(verb)) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(report(action, error)),
        Err(_) => Err(report(action, Error::new(Errno::IO, "soft0 panicked; please report this"))),
    }
}

#[cold]
fn report(action: &str, Error(error): Error) -> c_int {
    let sentence =
        format!("cannot {}: {}", error.action.as_deref().unwrap_or(action), error.reason);
    let sentence = CString::new(sentence).unwrap_or_default();
    if let Some(listener) = LISTENER.get().filter(|_| !error.is_routine) {
        listener(&sentence);
    }
    // This fails only while the thread is ending.
    IS_FRESH.set(LAST_ERROR.try_with(|last| last.replace(sentence)).is_ok());
    let errno = error.errno.raw_os_error();
    anyverbs_sys::set_errno(errno);
    errno
}

/// For a verb that returns 0 or an errno.
#[inline(always)]
pub(super) fn status(action: &str, verb: impl FnOnce() -> Result<()>) -> c_int {
    attempt(action, verb).err().unwrap_or(0)
}

/// For a verb that returns 0 or -1.
pub(super) fn minus_one(action: &str, verb: impl FnOnce() -> Result<()>) -> c_int {
    attempt(action, verb).map_or(-1, |()| 0)
}

/// For a verb that returns an object or null.
pub(super) fn pointer<T>(action: &str, verb: impl FnOnce() -> Result<*mut T>) -> *mut T {
    attempt(action, verb).unwrap_or(ptr::null_mut())
}

pub(super) extern "C" fn take_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|last| last.borrow().as_ptr());
    text.ok().filter(|_| IS_FRESH.replace(false)).unwrap_or(ptr::null())
}

pub(super) unsafe extern "C" fn set_error_listener(listener: unsafe extern "C" fn(*const c_char)) {
    // SAFETY: the listener may be called from any thread, and the sentence outlives the call.
    let _ = LISTENER.set(Box::new(move |sentence| unsafe { listener(sentence.as_ptr()) }));
}

#[cold]
pub(super) fn is_null(name: &str) -> Error {
    Error::invalid(format_args!("{name} is null"))
}

/// # Safety
/// `pointer` is null or valid for `'a`.
#[inline]
pub(super) unsafe fn input<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the pointer is null, or valid for `'a`.
    unsafe { pointer.as_ref() }.ok_or_else(|| is_null(name))
}

/// # Safety
/// `pointer` is null or writable.
#[inline]
pub(super) unsafe fn output<T>(name: &str, pointer: *mut T, value: T) -> Result<()> {
    // SAFETY: the pointer is writable, since it is not null.
    ptr::NonNull::new(pointer)
        .map(|pointer| unsafe { pointer.write(value) })
        .ok_or_else(|| is_null(name))
}

/// Writes a structure for a caller who was built with another length of it.
///
/// # Safety
/// `pointer` is null or writable for `len` bytes.
pub(super) unsafe fn output_sized<T>(
    name: &str,
    pointer: *mut T,
    len: usize,
    value: T,
) -> Result<()> {
    if pointer.is_null() {
        return Err(is_null(name));
    }
    // SAFETY: the pointer is writable for `len` bytes, and no more is read than `value` has.
    unsafe {
        pointer.cast::<u8>().write_bytes(0, len);
        pointer.cast::<u8>().copy_from((&raw const value).cast(), len.min(size_of::<T>()));
    }
    Ok(())
}

/// # Safety
/// `pointer` is null or valid for `len` elements and for `'a`.
#[inline]
pub(super) unsafe fn array<'a, T>(name: &str, pointer: *const T, len: usize) -> Result<&'a [T]> {
    match len {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(is_null(name)),
        // SAFETY: the pointer is not null, so it is valid for `len` elements and for `'a`.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, len) }),
    }
}
