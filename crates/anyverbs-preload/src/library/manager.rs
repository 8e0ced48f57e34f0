//! Whose connection manager a process gets.
//!
//! An event channel is made before any address is known, so the choice is the whole process's:
//! rdma-core's if it lists a card and `ANYVERBS_NETDEV` is unset, and otherwise `soft0`'s.

use std::ffi::{CStr, CString};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicU8, Ordering};

use anyverbs_sys::CmVerbs;

use super::next::{Next, file_of};
use super::{devices, keeping_errno, report, variable};

/// `soft0`'s manager, with its failures reported.
pub(super) fn soft() -> &'static CmVerbs {
    super::soft();
    anyverbs_soft::EXTENSIONS.cm
}

/// If so, rdma-core's librdmacm is loaded behind us. Threads that race come to the same answer.
pub(super) fn is_on_cards() -> bool {
    const UNDECIDED: u8 = 2;
    static CHOICE: AtomicU8 = AtomicU8::new(UNDECIDED);
    if CHOICE.load(Ordering::Acquire) == UNDECIDED {
        let choice = keeping_errno(|| {
            variable("ANYVERBS_NETDEV").trim().is_empty() && devices::has_card() && load().is_some()
        });
        CHOICE.store(choice.into(), Ordering::Release);
    }
    CHOICE.load(Ordering::Acquire) != 0
}

/// By its path beside rdma-core's libibverbs, since its name alone now means this library.
fn load() -> Option<()> {
    static VERBS: Next = Next::new("ibv_get_device_list\0");
    let path = file_of(VERBS.address()?.as_ptr())?.with_file_name(CmVerbs::SONAME);
    let path = CString::new(path.into_os_string().into_vec()).ok()?;
    // SAFETY: the path is a C string, and so is the loader's message after a failure.
    unsafe {
        if libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
            let why = CStr::from_ptr(libc::dlerror()).to_string_lossy();
            report::failure(0, &format!("only soft0 has a connection manager: {why}"));
            return None;
        }
    }
    Some(())
}
