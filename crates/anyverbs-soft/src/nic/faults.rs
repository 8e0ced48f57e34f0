//! A context's faults of ports, requests, calls and the whole device.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};

use anyverbs_proto::Cause;

use crate::os::unpoisoned;

#[derive(Default)]
pub(crate) struct Faults {
    /// A bit for each port that is down.
    down: AtomicU16,
    is_dead: AtomicBool,
    fails_requests: AtomicBool,
    requests: Mutex<Countdown<Cause>>,
    calls: Mutex<HashMap<&'static str, Countdown<i32>>>,
}

/// Counts events, and has a fault for some.
struct Countdown<T> {
    count: u64,
    faults: HashMap<u64, T>,
}

impl<T> Default for Countdown<T> {
    fn default() -> Self {
        Self { count: 0, faults: HashMap::new() }
    }
}

impl<T> Countdown<T> {
    fn add(&mut self, nth: u64, fault: T) {
        self.faults.insert(self.count.saturating_add(nth), fault);
    }

    fn next(&mut self) -> Option<T> {
        self.count += 1;
        self.faults.remove(&self.count)
    }
}

impl Faults {
    #[inline]
    pub(crate) fn is_down(&self, port: u8) -> bool {
        self.down.load(Relaxed).unbounded_shr(port.into()) & 1 != 0
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.is_dead.load(Relaxed)
    }

    pub(crate) fn fails_requests(&self) -> bool {
        self.fails_requests.load(Relaxed)
    }

    /// Returns whether that is a change.
    pub(crate) fn set_down(&self, port: u8, is_down: bool) -> bool {
        let (down, bit) = (&self.down, 1 << port);
        let before =
            if is_down { down.fetch_or(bit, Relaxed) } else { down.fetch_and(!bit, Relaxed) };
        (before & bit != 0) != is_down
    }

    /// Returns false if the device was dead already.
    pub(crate) fn kill(&self) -> bool {
        !self.is_dead.swap(true, Relaxed)
    }

    pub(crate) fn fail_request(&self, nth: u64, cause: Cause) {
        unpoisoned(self.requests.lock()).add(nth, cause);
        self.fails_requests.store(true, Relaxed);
    }

    pub(crate) fn fail_call(&self, verb: &'static str, nth: u64, errno: i32) {
        unpoisoned(self.calls.lock()).entry(verb).or_default().add(nth, errno);
    }

    /// Counts a send request, and gives the cause with which it is to fail.
    pub(crate) fn next_request(&self) -> Option<Cause> {
        unpoisoned(self.requests.lock()).next()
    }

    /// Counts a call, and gives the errno with which it is to fail.
    pub(crate) fn next_call(&self, verb: &str) -> Option<i32> {
        unpoisoned(self.calls.lock()).get_mut(verb)?.next()
    }
}
