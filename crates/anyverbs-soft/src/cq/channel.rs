//! A completion channel, whose waiting thread does the service thread's work when it can.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::error::Result;
use crate::host::Host;
use crate::nic::{EventQueue, Source};

pub(crate) struct Channel {
    pub(crate) events: EventQueue<()>,
    pub(crate) host: Arc<Host>,
    /// How many threads may be asleep as the direct waiter. One that is cancelled stays counted.
    sleepers: AtomicU32,
    /// Is [`OPEN`] while a waiter works, and [`FILLED`] once there is an event for it.
    handoff: AtomicU32,
}

const OPEN: u32 = 1;
const FILLED: u32 = 2;

impl Channel {
    pub(crate) fn new(host: &Arc<Host>) -> Result<Self> {
        let (events, host) = (EventQueue::new()?, Arc::clone(host));
        Ok(Self { events, host, sleepers: 0.into(), handoff: 0.into() })
    }

    /// Frees the descriptor now. The service thread holds a destroyed queue pair, and through its
    /// completion queues this channel, until its next tick.
    pub(crate) fn close(&self) {
        self.events.close();
    }

    pub(super) fn push(&self, source: &Arc<Source>) {
        if !self.events.push_uncounted(source, ())
            || self.handoff.compare_exchange(OPEN, FILLED, SeqCst, SeqCst).is_ok()
        {
            return;
        }
        self.events.count();
        if self.sleepers.load(SeqCst) > 0 {
            self.host.directory.waiter.cancel();
        }
    }

    /// Makes this thread the waiter and returns its token, unless there is an event or a waiter.
    pub(crate) fn prepare_wait(&self) -> Option<u32> {
        static TOKENS: AtomicU32 = AtomicU32::new(1);
        if !self.events.is_empty() {
            return None;
        }
        let (waiter, token) = (&self.host.directory.waiter, TOKENS.fetch_add(2, Relaxed));
        self.sleepers.fetch_add(1, SeqCst);
        // An event from now on sees this count, and cancels the sleep.
        if waiter.register(token) && self.events.is_empty() {
            return Some(token);
        }
        waiter.unregister(token);
        self.sleepers.fetch_sub(1, SeqCst);
        None
    }

    /// Ends the wait, and does the work for which the thread may have been woken. Returns whether
    /// there is an event that the descriptor does not show, and the thread must take.
    pub(crate) fn finish_wait(&self, token: u32, serve_qps: impl FnOnce()) -> bool {
        let host = &self.host;
        host.directory.waiter.unregister(token);
        self.sleepers.fetch_sub(1, SeqCst);
        let has_handoff = self.handoff.compare_exchange(0, OPEN, SeqCst, SeqCst).is_ok();
        serve_qps();
        let has_event = has_handoff && self.handoff.swap(0, SeqCst) == FILLED;
        if has_event {
            self.events.promise();
        }
        has_event
    }
}
