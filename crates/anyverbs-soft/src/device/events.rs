//! Queues of events behind a descriptor: a context's asynchronous events, and completion channels.

use std::collections::VecDeque;
use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, Condvar, Mutex};

use rustix::event::{EventfdFlags, eventfd};
use rustix::io::{Errno, ReadWriteFlags};

use crate::error::Result;
use crate::os::unpoisoned;

/// The object that an event is about.
#[derive(Default)]
pub(crate) struct Source {
    /// Its C structure.
    pub(crate) handle: AtomicPtr<()>,
    unacknowledged: Mutex<u32>,
    acknowledged: Condvar,
}

impl Source {
    pub(crate) fn acknowledge(&self, events: u32) {
        let mut unacknowledged = unpoisoned(self.unacknowledged.lock());
        *unacknowledged = unacknowledged.saturating_sub(events);
        self.acknowledged.notify_all();
    }

    /// Destruction waits here, so that an event in a thread's hands never names a freed object.
    pub(crate) fn wait_for_acknowledgements(&self) {
        let unacknowledged = unpoisoned(self.unacknowledged.lock());
        drop(self.acknowledged.wait_while(unacknowledged, |count| *count > 0));
    }
}

pub(crate) struct EventQueue<T> {
    /// Counts the events. The program decides whether it blocks.
    semaphore: OwnedFd,
    events: Mutex<VecDeque<(Arc<Source>, T)>>,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Result<Self> {
        let semaphore = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?;
        Ok(Self { semaphore, events: Mutex::default() })
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.semaphore.as_raw_fd()
    }

    #[inline(never)]
    pub(crate) fn push(&self, source: &Arc<Source>, event: T) {
        unpoisoned(self.events.lock()).push_back((Arc::clone(source), event));
        let _ = rustix::io::write(&self.semaphore, &1_u64.to_ne_bytes());
    }

    /// Takes the next event, which the program must then acknowledge.
    pub(crate) fn pop(&self) -> Result<(Arc<Source>, T), Errno> {
        loop {
            rustix::io::read(&self.semaphore, &mut [0; 8])?;
            let mut events = unpoisoned(self.events.lock());
            if let Some((source, event)) = events.pop_front() {
                *unpoisoned(source.unacknowledged.lock()) += 1;
                return Ok((source, event));
            }
        }
    }

    /// Drops the unread events of an object that is being destroyed.
    pub(crate) fn purge(&self, source: &Arc<Source>) {
        unpoisoned(self.events.lock()).retain(|(other, _)| {
            let purged = Arc::ptr_eq(other, source);
            if purged {
                let (count, here) = (&mut [0; 8], u64::MAX);
                let count = &mut [IoSliceMut::new(count)];
                let _ = rustix::io::preadv2(&self.semaphore, count, here, ReadWriteFlags::NOWAIT);
            }
            !purged
        });
    }
}
