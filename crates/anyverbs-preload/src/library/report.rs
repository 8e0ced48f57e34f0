//! The line on stderr that says why a verb failed.

use std::ffi::{CStr, c_char, c_int};
use std::io;

use super::log_dedup::{LogDedup, Verdict};
use super::{is_on, keeping_errno};

/// What `soft0` calls with each failure's sentence.
pub(super) unsafe extern "C" fn listener(sentence: *const c_char) {
    if !sentence.is_null() {
        // SAFETY: `soft0` passes a C string that lasts for the call.
        let sentence = unsafe { CStr::from_ptr(sentence) };
        keeping_errno(|| say(sentence.to_bytes()));
    }
}

/// Fails a verb that `soft0` never sees.
#[cold]
pub(super) fn failure(errno: c_int, sentence: &str) {
    say(sentence.as_bytes());
    anyverbs_sys::set_errno(errno);
}

#[cold]
pub(super) fn unsupported(action: &str, feature: &str) {
    failure(libc::EOPNOTSUPP, &format!("cannot {action}: soft0 does not support {feature}"));
}

fn say(sentence: &[u8]) {
    static DEDUP: LogDedup = LogDedup::new();
    let ending: &[u8] = match DEDUP.check(sentence) {
        Verdict::Hide => return,
        Verdict::Show => b"\n",
        Verdict::LastOfItsKind => b" (more like this are not shown)\n",
        Verdict::LastOfAll => b" (no more failures are shown)\n",
    };
    if !is_on("ANYVERBS_QUIET") {
        write(&[b"anyverbs: ", sentence, ending].concat());
    }
}

/// One write, so that lines never mix. The C library's `write` could cancel the thread in a verb.
fn write(line: &[u8]) {
    // SAFETY: the line is readable for its length.
    while unsafe { libc::syscall(libc::SYS_write, libc::STDERR_FILENO, line.as_ptr(), line.len()) }
        < 0
        && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
    {}
}
