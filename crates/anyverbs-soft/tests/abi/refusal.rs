//! The ways in which verbs report failure, as results.

use std::ffi::{CStr, c_int};
use std::io;

use anyverbs_soft::EXTENSIONS;

/// A failed verb's errno and explanation.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) errno: c_int,
    pub(crate) reason: String,
}

impl Refusal {
    /// That of the verb which has just failed on this thread.
    pub(crate) fn last() -> Self {
        let errno = io::Error::last_os_error().raw_os_error().unwrap();
        // SAFETY: the text is null, or valid until this thread's next verb.
        let reason = unsafe {
            let text = (EXTENSIONS.take_last_error)();
            assert!(!text.is_null(), "errno {errno} came without a reason");
            CStr::from_ptr(text).to_str().unwrap().to_owned()
        };
        Self { errno, reason }
    }

    #[track_caller]
    pub(crate) fn assert(&self, errno: c_int, words: &str) {
        assert!(self.errno == errno && self.reason.contains(words), "no {words:?}: {self:?}");
    }
}

/// The outcome of a verb that returns 0 or an errno.
pub(crate) fn status(code: c_int) -> Result<(), Refusal> {
    if code == 0 { Ok(()) } else { Err(Refusal { errno: code, ..Refusal::last() }) }
}

/// The outcome of a verb that returns 0 or -1.
pub(crate) fn minus_one(code: c_int) -> Result<(), Refusal> {
    assert!(matches!(code, 0 | -1), "the verb returned {code}");
    if code == 0 { Ok(()) } else { Err(Refusal::last()) }
}

/// The outcome of a verb that returns an object or null.
pub(crate) fn object<T>(pointer: *mut T) -> Result<*mut T, Refusal> {
    if pointer.is_null() { Err(Refusal::last()) } else { Ok(pointer) }
}
