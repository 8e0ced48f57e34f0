//! The functions that return a path, or that open paths inside the C library.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::set_errno;

use super::{HAS_ENTERED, Use, may_be_ours, redirect, store};

/// Turns a path in the real tree into the one that programs are to see, in place.
///
/// # Safety
/// `path` is null, or a C string that is writable.
pub(in crate::library) unsafe fn show(path: *mut c_char) -> *mut c_char {
    if !path.is_null() && HAS_ENTERED.load(Relaxed) {
        // SAFETY: the path is a writable C string, and what is moved to its start is its own end.
        unsafe {
            let whole = CStr::from_ptr(path).to_bytes_with_nul();
            if let Some((length, kept)) = store::shown(whole).map(|it| (whole.len(), it.len())) {
                path.copy_from(path.add(length - kept), kept);
            }
        }
    }
    path
}

/// glibc's `glob_t`.
#[repr(C)]
pub(in crate::library) struct Glob {
    results: [usize; 3],
    flags: c_int,
    closedir: unsafe extern "C" fn(*mut libc::DIR) -> c_int,
    readdir: unsafe extern "C" fn(*mut libc::DIR) -> *mut libc::dirent,
    opendir: unsafe extern "C" fn(*const c_char) -> *mut libc::DIR,
    lstat: unsafe extern "C" fn(*const c_char, *mut c_void) -> c_int,
    stat: unsafe extern "C" fn(*const c_char, *mut c_void) -> c_int,
}

/// Has `glob` use this library's functions if `pattern` may be ours, and returns its new flags.
///
/// # Safety
/// `pattern` is null or a C string, and `glob` is null or writable.
pub(in crate::library) unsafe fn prepare_glob(
    pattern: *const c_char,
    flags: c_int,
    glob: *mut Glob,
) -> c_int {
    // SAFETY: the pattern is null or a C string, and `glob` is writable since it is not null.
    unsafe {
        if glob.is_null() || flags & libc::GLOB_ALTDIRFUNC != 0 || !may_be_ours(pattern) {
            return flags;
        }
        ((*glob).opendir, (*glob).readdir) = (libc::opendir, libc::readdir);
        (*glob).closedir = libc::closedir;
        ((*glob).stat, (*glob).lstat) = (stat::<0>, stat::<{ libc::AT_SYMLINK_NOFOLLOW }>);
    }
    flags | libc::GLOB_ALTDIRFUNC
}

/// A system call, since glibc has no symbol `stat` before 2.33.
unsafe extern "C" fn stat<const FLAGS: c_int>(path: *const c_char, status: *mut c_void) -> c_int {
    // SAFETY: `glob` passes a C string, and room for the result.
    unsafe {
        redirect((libc::AT_FDCWD, path), (Use::Looks, -1), |path, _| {
            libc::syscall(libc::SYS_newfstatat, libc::AT_FDCWD, path, status, FLAGS) as c_int
        })
    }
}

/// `ibv_read_sysfs_file`: the text without its newline, and its length, or -1 if it does not fit.
pub(in crate::library) unsafe fn read_file(
    folder: *const c_char,
    file: *const c_char,
    buffer: *mut c_char,
    size: usize,
) -> c_int {
    if folder.is_null() || file.is_null() || buffer.is_null() {
        set_errno(libc::EINVAL);
        return -1;
    }
    // SAFETY: the names are C strings.
    let [folder, file] = [folder, file].map(|name| unsafe { CStr::from_ptr(name) }.to_bytes());
    let mut text = Vec::new();
    // This `open` is the library's own, so it finds `soft0`'s files too.
    let opened = File::open(OsStr::from_bytes(&[folder, file].join(&b'/')));
    if opened.and_then(|file| file.take(size as u64).read_to_end(&mut text)).is_err() {
        return -1;
    }
    let text = text.strip_suffix(b"\n").unwrap_or(&text);
    if text.len() >= size {
        set_errno(libc::EOVERFLOW);
        return -1;
    }
    // SAFETY: the buffer has `size` bytes, which is more than the text.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    text.len() as c_int
}
