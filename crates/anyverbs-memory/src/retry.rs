//! Releases that a device or a runtime has refused, and the thread that tries them again.
//!
//! The thread exists only while a release is waiting.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::time::Duration;
use std::{mem, process, thread};

use crate::lock;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Returns true once it has succeeded.
pub type Release = Box<dyn FnMut() -> bool + Send>;

struct Waiting {
    releases: Vec<Release>,
    /// The process that the other two fields belong to.
    pid: u32,
    has_thread: bool,
}

static WAITING: Mutex<Waiting> =
    Mutex::new(Waiting { releases: Vec::new(), pid: 0, has_thread: false });

/// Calls `release` on another thread until it returns true, and only then drops what it owns.
pub fn retry_later(release: impl FnMut() -> bool + Send + 'static) {
    let mut waiting = lock(&WAITING);
    if mem::replace(&mut waiting.pid, process::id()) != process::id() {
        // After a fork, those releases and the thread are the parent's.
        mem::forget(mem::take(&mut waiting.releases));
        waiting.has_thread = false;
    }
    waiting.releases.push(Box::new(release));
    if !waiting.has_thread {
        // If no thread can start now, the next call tries again.
        let builder = thread::Builder::new().name("anyverbs-retry".into());
        waiting.has_thread = builder.spawn(run).is_ok();
    }
}

fn run() {
    let mut pause = FIRST_PAUSE;
    loop {
        thread::sleep(pause);
        pause = (2 * pause).min(LONGEST_PAUSE);
        // Outside the lock, since a release can call `retry_later` for another object.
        let releases = mem::take(&mut lock(&WAITING).releases);
        let refused: Vec<_> = releases.into_iter().filter_map(try_once).collect();
        let mut waiting = lock(&WAITING);
        waiting.releases.extend(refused);
        if waiting.releases.is_empty() {
            waiting.has_thread = false;
            return;
        }
    }
}

/// Returns the release if it is refused again. A panic in a program's destructor ends only this one.
pub fn try_once(mut release: Release) -> Option<Release> {
    catch_unwind(AssertUnwindSafe(move || (!release()).then_some(release))).ok().flatten()
}
