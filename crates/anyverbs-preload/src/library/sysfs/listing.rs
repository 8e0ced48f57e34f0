//! Adding our folders to listings of the system's folders that hold them, such as `/sys/class`.

use std::cell::Cell;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use libc::{DIR, dirent64};

use super::tree::ROOTS;
use super::{IS_BYPASSED, folder_of, without_redirection};
use crate::library::keeping_errno;

thread_local! {
    /// The stream that is being added to, and how many of the roots it has had.
    static PLACE: Cell<(*mut DIR, usize)> = const { Cell::new((null_mut(), 0)) };
    static ENTRY: Cell<MaybeUninit<dirent64>> = const { Cell::new(MaybeUninit::zeroed()) };
}

/// The next entry of a stream whose real entries have run out, or null. It lasts until the thread's
/// next call.
///
/// # Safety
/// `stream` is open.
#[cold]
pub(in crate::library) unsafe fn next_entry(stream: *mut DIR) -> *mut dirent64 {
    keeping_errno(|| {
        let room = &mut [0; 32];
        // SAFETY: the stream is open.
        let folder = folder_of(unsafe { libc::dirfd(stream) }, room).unwrap_or_default();
        let is_missing = |root: &Path| {
            root.parent().is_some_and(|it| it.as_os_str().as_bytes() == folder) && !exists(root)
        };
        let (last, count) = PLACE.get();
        let mut roots =
            (1..).zip(ROOTS.map(Path::new)).skip(if last == stream { count } else { 0 });
        let Some((count, root)) = roots.find(|(_, root)| is_missing(root) && !IS_BYPASSED.get())
        else {
            if last == stream {
                PLACE.set((null_mut(), 0));
            }
            return null_mut();
        };
        PLACE.set((stream, count));
        let mut d_name = [0; _];
        let name = root.file_name().unwrap_or_default().as_bytes();
        d_name.iter_mut().zip(name).for_each(|(to, &from)| *to = from as c_char);
        let (d_reclen, d_type) = (size_of::<dirent64>() as u16, libc::DT_DIR);
        let entry = dirent64 { d_ino: count as u64, d_off: 0, d_reclen, d_type, d_name };
        ENTRY.set(MaybeUninit::new(entry));
        ENTRY.with(Cell::as_ptr).cast()
    })
}

/// Whether the system itself has it, and so has listed it already.
fn exists(path: &Path) -> bool {
    without_redirection(|| path.exists())
}
