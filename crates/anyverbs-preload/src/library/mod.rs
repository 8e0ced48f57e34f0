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
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use anyverbs_sys::Verbs;

/// `soft0`'s verbs, with their failures reported.
fn soft() -> &'static Verbs {
    static IS_LISTENING: AtomicBool = AtomicBool::new(false);
    if !IS_LISTENING.load(Ordering::Acquire) {
        // SAFETY: the listener takes any sentence on any thread, and calls no verb.
        unsafe { (anyverbs_soft::EXTENSIONS.set_error_listener)(report::listener) };
        own_folder().into_iter().for_each(anyverbs_soft::keep_port_counters);
        anyverbs_soft::variables::report_unknown_variables();
        IS_LISTENING.store(true, Ordering::Release);
    }
    &anyverbs_soft::VERBS
}

/// The folder of this library, where it keeps its files.
fn own_folder() -> Option<PathBuf> {
    std::path::absolute(next::file_of(own_folder as *const _)?.parent()?).ok()
}

/// Its value, which is empty if it is unset.
fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

fn is_on(name: &str) -> bool {
    anyverbs_proto::parse_switch(&variable(name)) == Some(true)
}

fn hides_cards() -> bool {
    is_on("ANYVERBS_HIDE_CARDS")
}

/// Runs `work`, and puts `errno` back as it was.
fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    let errno: c_int = std::io::Error::last_os_error().raw_os_error().unwrap_or(0);
    let result = work();
    anyverbs_sys::set_errno(errno);
    result
}
