//! What runs inside the user's program.
//!
//! Every `unsafe fn` here has the contract of the C function that it implements. The library is in
//! every child process too, so it does next to nothing until a verb is called.
#![allow(unsafe_code)]

#[macro_use]
mod next;

mod buffers;
mod devices;
mod exports;
mod kernel;
mod log_dedup;
mod manager;
mod names;
mod owner;
mod private;
mod rates;
mod report;
mod sysfs;
mod userfault;
mod waits;

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use anyverbs_sys::Verbs;

/// `soft0`'s verbs, with their failures reported.
fn soft() -> &'static Verbs {
    static IS_LISTENING: AtomicBool = AtomicBool::new(false);
    if !IS_LISTENING.load(Ordering::Acquire) {
        // SAFETY: the listener takes any sentence on any thread, and calls no verb.
        unsafe { (anyverbs_soft::EXTENSIONS.set_error_listener)(report::listener) };
        IS_LISTENING.store(true, Ordering::Release);
    }
    &anyverbs_soft::VERBS
}

/// The interface that the user has chosen for `soft0`'s first port.
fn netdev() -> Option<String> {
    let name = std::env::var("ANYVERBS_NETDEV").ok()?;
    Some(name.split(',').next()?.trim().to_owned()).filter(|name| !name.is_empty())
}

/// Runs `work`, and puts `errno` back as it was.
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno: c_int = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let result = work();
    anyverbs_sys::set_errno(errno);
    result
}
