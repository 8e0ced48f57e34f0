//! Queues of events behind a descriptor: a context's asynchronous events, and completion channels.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};
use std::sync::{Arc, Condvar, Mutex};

use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::os::{Semaphore, unpoisoned};

/// The object that an event is about.
#[derive(Default)]
pub(crate) struct Source {
    /// Its C structure.
    handle: AtomicPtr<()>,
    /// Whether the program has that. Otherwise its events are dropped.
    is_attached: AtomicBool,
    unacknowledged: Mutex<u32>,
    acknowledged: Condvar,
}

impl Source {
    /// Its handle is the port's number, or zero for the whole device.
    pub(crate) fn of_port(port: u8) -> Arc<Self> {
        let source = Self::default();
        source.attach(std::ptr::without_provenance_mut::<()>(port.into()));
        Arc::new(source)
    }

    pub(crate) fn attach<C>(&self, handle: *mut C) {
        self.handle.store(handle.cast(), Relaxed);
        self.is_attached.store(true, Relaxed);
    }

    pub(crate) fn handle<C>(&self) -> *mut C {
        self.handle.load(Relaxed).cast()
    }

    pub(crate) fn acknowledge(&self, events: u32) {
        let mut unacknowledged = unpoisoned(self.unacknowledged.lock());
        *unacknowledged = unacknowledged.saturating_sub(events);
        // This is a system call, and nobody waits while the object is attached.
        if !self.is_attached.load(Relaxed) {
            self.acknowledged.notify_all();
        }
    }

    /// Destruction waits here, so that an event that a thread has taken never names a freed object.
    pub(crate) fn wait_for_acknowledgements(&self) {
        self.is_attached.store(false, Relaxed);
        let unacknowledged = unpoisoned(self.unacknowledged.lock());
        drop(self.acknowledged.wait_while(unacknowledged, |count| *count > 0));
    }
}

pub(crate) struct EventQueue<T> {
    /// Counts the events, until the queue is closed.
    semaphore: Mutex<Option<Arc<Semaphore>>>,
    /// Counts in its place those that a thread is about to take, which saves two system calls.
    promised: AtomicU32,
    events: Mutex<VecDeque<(Arc<Source>, T)>>,
}

impl<T> EventQueue<T> {
    pub(crate) fn new() -> Result<Self> {
        let semaphore = Mutex::new(Some(Arc::new(Semaphore::new()?)));
        Ok(Self { semaphore, promised: 0.into(), events: Mutex::default() })
    }

    fn semaphore(&self) -> Option<Arc<Semaphore>> {
        unpoisoned(self.semaphore.lock()).clone()
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.semaphore().map_or(-1, |semaphore| semaphore.fd())
    }

    /// Frees the descriptors, whoever still holds the queue.
    pub(crate) fn close(&self) {
        unpoisoned(self.semaphore.lock()).take();
    }

    #[inline(never)]
    pub(crate) fn push(&self, source: &Arc<Source>, event: T) {
        if self.push_uncounted(source, event) {
            self.count();
        }
    }

    /// Returns whether the event was kept, in which case it must be counted or promised.
    pub(crate) fn push_uncounted(&self, source: &Arc<Source>, event: T) -> bool {
        let mut events = unpoisoned(self.events.lock());
        let is_kept = source.is_attached.load(Relaxed);
        events.extend(is_kept.then(|| (Arc::clone(source), event)));
        is_kept
    }

    pub(crate) fn count(&self) {
        if let Some(semaphore) = self.semaphore() {
            semaphore.post();
        }
    }

    /// The calling thread pops next.
    pub(crate) fn promise(&self) {
        self.promised.fetch_add(1, Relaxed);
    }

    pub(crate) fn is_empty(&self) -> bool {
        unpoisoned(self.events.lock()).is_empty()
    }

    /// Takes the next event, which the program must then acknowledge.
    pub(crate) fn pop(&self) -> Result<(Arc<Source>, T)> {
        loop {
            if self.promised.fetch_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_err() {
                self.semaphore().ok_or(Errno::BADF)?.wait().map_err(Error::of_wait)?;
            }
            let mut events = unpoisoned(self.events.lock());
            if let Some((source, event)) = events.pop_front() {
                *unpoisoned(source.unacknowledged.lock()) += 1;
                return Ok((source, event));
            }
        }
    }

    /// Drops the unread events of an object that is being destroyed, and any that are yet to come.
    pub(crate) fn purge(&self, source: &Arc<Source>) {
        source.is_attached.store(false, Relaxed);
        unpoisoned(self.events.lock()).retain(|(other, _)| {
            let purged = Arc::ptr_eq(other, source);
            if purged && let Some(semaphore) = self.semaphore() {
                semaphore.try_wait();
            }
            !purged
        });
    }
}
