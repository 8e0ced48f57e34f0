//! The entries in `/sys` and `/dev` that the kernel would give the software devices.
//!
//! Each C function that takes a path has it redirected here first. A folder or a link becomes its
//! copy in a real tree beside this library, so listing and entering it are the kernel's work. A
//! file that is opened becomes a memfd with its present text.
//!
//! | Module | Job |
//! |---|---|
//! | `tree` | The entries and their contents |
//! | `walk` | Which entry a path leads to |
//! | `store` | The real tree, and the memfds |
//! | `listing` | Our folders in listings of their parents |
//! | `calls` | The functions that need more than another path |

pub(super) mod calls;
pub(super) mod listing;
mod store;
mod tree;
mod walk;

use std::cell::Cell;
use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::set_errno;
use tree::{Node, Tree};
use walk::Destination;

use super::keeping_errno;

/// Every path of ours has this in it.
const KEYWORD: &CStr = c"infiniband";
const PATH_MAX: usize = libc::PATH_MAX as usize;

/// Whether the process may have a descriptor or its working folder in the real tree. Only then does
/// each relative path cost a look at where it starts.
static HAS_ENTERED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_BYPASSED: Cell<bool> = const { Cell::new(false) };
}

/// Whether a call reads a file, or only looks at it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Opens,
    Looks,
}

/// Notes whether the process has been started in the real tree.
pub(super) fn check_working_folder() {
    let folder = &mut [0_u8; PATH_MAX];
    // SAFETY: the buffer has the length given.
    let length = unsafe { libc::syscall(libc::SYS_getcwd, folder.as_mut_ptr(), PATH_MAX) };
    if usize::try_from(length).is_ok_and(|length| store::shown(&folder[..length]).is_some()) {
        HAS_ENTERED.store(true, Relaxed);
    }
}

/// Runs `work` with this thread's paths left as they are.
pub(super) fn without_redirection<T>(work: impl FnOnce() -> T) -> T {
    let before = IS_BYPASSED.replace(true);
    let result = work();
    IS_BYPASSED.set(before);
    result
}

/// # Safety
/// `path` is null or a C string.
#[inline(always)]
unsafe fn may_be_ours(path: *const c_char) -> bool {
    // SAFETY: the path is a C string, since it is not null.
    unsafe {
        !path.is_null()
            && *path != 0
            && (!libc::strstr(path, KEYWORD.as_ptr()).is_null()
                || (*path != b'/' as c_char && HAS_ENTERED.load(Relaxed)))
    }
}

/// Calls `function` with `path`, or with what stands in for it, and with the flags of `open` that
/// still apply. A path that cannot be ours is as safe in a signal handler or an allocator as it
/// was, and its call can be cancelled.
///
/// # Safety
/// `path` is null or a C string.
#[inline(always)]
pub(super) unsafe fn redirect<T: Copy>(
    (at, path): (c_int, *const c_char),
    (kind, failure): (Use, T),
    function: impl FnOnce(*const c_char, c_int) -> T + Copy,
) -> T {
    // SAFETY: the path is a C string if it may be ours.
    let redirected = unsafe { may_be_ours(path).then(|| CStr::from_ptr(path)) }
        .and_then(|path| call_redirected((at, path), (kind, failure), function));
    redirected.unwrap_or_else(|| function(path, !0))
}

/// Gives nothing if the path is not ours after all.
#[cold]
#[inline(never)]
fn call_redirected<T>(
    (at, path): (c_int, &CStr),
    (kind, failure): (Use, T),
    function: impl FnOnce(*const c_char, c_int) -> T,
) -> Option<T> {
    unsafe extern "C" {
        fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
    }
    const DISABLE: c_int = 1;

    let (path, room) = (path.to_bytes(), &mut [0; PATH_MAX]);
    let [start, path] = keeping_errno(|| from_root(at, path, room))?;
    if IS_BYPASSED.get() {
        return None;
    }
    // The C library must not cancel the thread while Rust values are waiting to be dropped.
    let mut state = 0;
    // SAFETY: `state` is writable.
    unsafe { pthread_setcancelstate(DISABLE, &mut state) };
    let find = || std::panic::catch_unwind(|| stand_in(start, path, kind)).unwrap_or(Ok(None));
    let result = match keeping_errno(|| without_redirection(find)) {
        Ok(None) => None,
        Ok(Some(found)) => {
            // The name of a memfd is a link.
            let flags = if found.1.is_some() { !libc::O_NOFOLLOW } else { !0 };
            let result = function(found.0.as_ptr(), flags);
            keeping_errno(|| drop(found));
            Some(result)
        }
        Err(error) => {
            set_errno(error.raw_os_error().unwrap_or(libc::EIO));
            Some(failure)
        }
    };
    // SAFETY: `state` is writable, and holds the value that the first call returned.
    unsafe { pthread_setcancelstate(state, &mut state) };
    result
}

/// The folder at which `path` starts and the rest, both as programs are to see them, if they can
/// lead to an entry of ours. It allocates nothing.
fn from_root<'a>(at: c_int, path: &'a [u8], room: &'a mut [u8]) -> Option<[&'a [u8]; 2]> {
    let shown = |path| store::shown(path).filter(|_| HAS_ENTERED.load(Relaxed)).unwrap_or(path);
    let (start, path) = match path {
        [b'/', ..] => (&b"/"[..], shown(path)),
        _ => (shown(folder_of(at, room)?), path),
    };
    let has = |word: &[u8]| {
        [start, path].iter().any(|part| part.windows(word.len()).any(|it| it == word))
    };
    (has(KEYWORD.to_bytes()) && (has(b"sys") || has(b"dev"))).then_some([start, path])
}

/// The path of the folder `at`, or of the working folder.
fn folder_of(at: c_int, room: &mut [u8]) -> Option<&[u8]> {
    let link = &mut [0_u8; 40];
    let _ = match at {
        libc::AT_FDCWD => write!(&mut link[..], "/proc/thread-self/cwd"),
        _ => write!(&mut link[..], "/proc/thread-self/fd/{at}"),
    };
    let (here, target) = (libc::AT_FDCWD, room.as_mut_ptr());
    // SAFETY: the link's name ends with a zero, and the target has the length given.
    let length =
        unsafe { libc::syscall(libc::SYS_readlinkat, here, link.as_ptr(), target, room.len()) };
    room.get(..usize::try_from(length).ok()?)
}

/// The path to use instead, and the file that must stay open meanwhile.
fn stand_in(start: &[u8], path: &[u8], kind: Use) -> io::Result<Option<(CString, Option<File>)>> {
    let follows_link = path.ends_with(b"/") || path.ends_with(b"/.");
    let path = Path::new(OsStr::from_bytes(start)).join(OsStr::from_bytes(path));
    let tree = std::cell::LazyCell::new(Tree::read);
    let (path, file) = match walk::walk(&path, follows_link, |entry| tree.get(entry))? {
        Destination::Elsewhere => return Ok(None),
        Destination::Real(path) => (path, None),
        Destination::Entry(_, Node::Device) => ("/dev/null".into(), None),
        Destination::Entry(_, Node::File(text)) if kind == Use::Opens => {
            let file = store::memfd(&text.read()?)?;
            (format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into(), Some(file))
        }
        Destination::Entry(entry, _) => {
            HAS_ENTERED.store(true, Relaxed);
            (store::real_path(&tree, &entry)?, None)
        }
    };
    Ok(Some((CString::new(path.into_os_string().into_vec())?, file)))
}
