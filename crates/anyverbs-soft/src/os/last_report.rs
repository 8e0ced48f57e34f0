//! Making a report before the process dies of a signal, or calls `_exit`.
//!
//! Neither place may lock or allocate. So a thread of ours makes the report, and they wait for it.
//! A signal is caught only while its action is the default, and the process still dies of it.

use std::ffi::c_int;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{mem, ptr};

use rustix::thread::futex;

use super::process::{last_errno, spawn_without_signals};

const SIGNALS: [c_int; 3] = [libc::SIGTERM, libc::SIGINT, libc::SIGABRT];

/// How long a thread waits for the report, if the process ends when it goes on.
const LAST_WAIT: Duration = Duration::from_secs(5);
/// How long a thread that `SIGTERM` or `SIGINT` has interrupted waits. It may hold a lock that the
/// report needs, so it then runs on until the reporting thread ends the process.
const SHORT_WAIT: Duration = Duration::from_millis(200);

/// The process that has the thread. A forked child inherits the handlers, but no thread.
static OWNER: AtomicU32 = AtomicU32::new(0);
/// One of the three below, or the signal that the thread is to end the process with.
static STATE: AtomicU32 = AtomicU32::new(IDLE);
const IDLE: u32 = 0;
const REQUESTED: u32 = 1 << 8;
const DONE: u32 = 1 << 9;

/// Has `report` called once if this process ends in one of those ways.
pub(crate) fn register(report: fn()) {
    if OWNER.swap(std::process::id(), SeqCst) == std::process::id() {
        return;
    }
    STATE.store(IDLE, SeqCst);
    let thread = spawn_without_signals("anyverbs-stats", move || {
        while STATE.load(SeqCst) == IDLE {
            let _ = futex::wait(&STATE, futex::Flags::PRIVATE, IDLE, None);
        }
        let _ = std::panic::catch_unwind(report);
        let request = STATE.load(SeqCst);
        if request != REQUESTED {
            set_action(request as c_int, libc::SIG_DFL);
            // SAFETY: it takes only numbers.
            unsafe { libc::kill(libc::getpid(), request as c_int) };
        }
        set_state(DONE);
    });
    match thread {
        Ok(_) => SIGNALS.into_iter().for_each(catch_if_default),
        Err(_) => OWNER.store(0, SeqCst),
    }
}

pub(crate) fn is_registered() -> bool {
    OWNER.load(SeqCst) == std::process::id()
}

/// Catches `signal` if that is wanted and its action is the default. A program that handles a
/// signal often restores the default and raises it again. This is safe in a signal handler.
pub fn catch_if_default(signal: c_int) {
    let is_wanted = SIGNALS.contains(&signal) && is_registered() && STATE.load(SeqCst) == IDLE;
    if is_wanted && action(signal) == libc::SIG_DFL {
        set_action(signal, handler());
    }
}

/// Has the report made, and returns whether there is one. This is safe in a signal handler.
pub(crate) fn make() -> bool {
    if is_registered() {
        request(REQUESTED);
        wait(LAST_WAIT);
    }
    is_registered()
}

fn set_state(state: u32) {
    STATE.store(state, SeqCst);
    let _ = futex::wake(&STATE, futex::Flags::PRIVATE, i32::MAX as u32);
}

/// Returns whether this is the first request.
fn request(state: u32) -> bool {
    let is_first = STATE.compare_exchange(IDLE, state, SeqCst, SeqCst).is_ok();
    let _ = futex::wake(&STATE, futex::Flags::PRIVATE, i32::MAX as u32);
    is_first
}

/// Returns whether the report is done.
fn wait(limit: Duration) -> bool {
    let deadline = Instant::now() + limit;
    loop {
        let (state, left) = (STATE.load(SeqCst), deadline - Instant::now());
        if state == DONE || left.is_zero() {
            return state == DONE;
        }
        let _ = futex::wait(&STATE, futex::Flags::PRIVATE, state, left.try_into().ok().as_ref());
    }
}

extern "C" fn on_signal(signal: c_int) {
    // A later handler may call the one that it has replaced, and then does not mean to die.
    if ![handler(), libc::SIG_DFL].contains(&action(signal)) {
        return;
    }
    let errno = last_errno();
    let runs_on = is_registered() && signal != libc::SIGABRT && request(signal as u32);
    if runs_on && !wait(SHORT_WAIT) {
        return anyverbs_sys::set_errno(errno.raw_os_error());
    }
    make();
    set_action(signal, libc::SIG_DFL);
    // SAFETY: it takes only a number. The signal arrives when this handler returns.
    unsafe { libc::raise(signal) };
}

fn handler() -> libc::sighandler_t {
    on_signal as extern "C" fn(c_int) as libc::sighandler_t
}

fn action(signal: c_int) -> libc::sighandler_t {
    // SAFETY: zeroes are a valid action, and the call only fills it in.
    unsafe {
        let mut current: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut current);
        current.sa_sigaction
    }
}

fn set_action(signal: c_int, handler: libc::sighandler_t) {
    // SAFETY: zeroes are a valid action, and the handler is the default or `on_signal`, which
    // only uses atomics and system calls. Our code is never unloaded.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        (action.sa_sigaction, action.sa_flags) = (handler, libc::SA_RESTART | libc::SA_ONSTACK);
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}
