//! The work queues that complete on a completion queue.
//!
//! Queue pairs come and go on any thread. They leave word in the [`Registry`], and the polling
//! side takes it into its own [`Queues`], which need no lock.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{iter, mem};

use super::Completion;
use crate::Device;
use crate::raw::{Report, Wc};
use crate::slots::{self, Consumer, Producer, WrId};
use crate::sys::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};

struct Queue {
    slots: Consumer,
    qp_num: u32,
}

#[derive(Default)]
pub(crate) struct Registry {
    has_news: AtomicBool,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    opened: Vec<(usize, Queue)>,
    closed: Vec<usize>,
    /// Indices to use again, each with the position where its last ring ended.
    free: Vec<(usize, u64)>,
    len: usize,
}

impl Registry {
    fn book(&self) -> MutexGuard<'_, Book> {
        self.book.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn open(&self, qp_num: u32, is_receive: bool, depth: u32) -> Producer {
        let mut book = self.book();
        // Starting at 1 keeps a zeroed completion from naming a request.
        let (index, start) = book.free.pop().unwrap_or_else(|| (book.len, 1));
        book.len = book.len.max(index + 1);
        assert!(book.len <= WrId::RINGS, "the completion queue has too many work queues");
        let (producer, slots) = slots::ring(index, is_receive, depth, start);
        book.opened.push((index, Queue { slots, qp_num }));
        self.has_news.store(true, Ordering::Release);
        producer
    }

    /// The work queue's buffers are dropped at the next poll, or now if there has been none.
    pub(crate) fn close(&self, ring: &Producer) {
        let mut book = self.book();
        match book.opened.iter().rposition(|(index, _)| *index == ring.index()) {
            Some(place) => {
                let (index, queue) = book.opened.swap_remove(place);
                book.free.push((index, queue.slots.end()));
            }
            None => book.closed.push(ring.index()),
        }
        self.has_news.store(true, Ordering::Release);
    }
}

pub(super) struct Queues {
    by_index: Vec<Option<Queue>>,
    timestamps: bool,
}

impl Queues {
    pub(super) fn new(timestamps: bool) -> Self {
        Self { by_index: Vec::new(), timestamps }
    }
    #[inline]
    pub(super) fn update(&mut self, registry: &Registry) {
        if registry.has_news.load(Ordering::Acquire) {
            self.take_news(registry);
        }
    }

    #[cold]
    fn take_news(&mut self, registry: &Registry) {
        // Declared first and so dropped after the lock, since freeing buffers runs users' code.
        let mut closed = Vec::new();
        let mut book = registry.book();
        registry.has_news.store(false, Ordering::Relaxed);
        self.by_index.resize_with(book.len, || None);
        for index in mem::take(&mut book.closed) {
            if let Some(queue) = self.by_index[index].take() {
                book.free.push((index, queue.slots.end()));
                closed.push(queue);
            }
        }
        for (index, queue) in book.opened.drain(..) {
            self.by_index[index] = Some(queue);
        }
    }

    #[inline]
    fn get(&mut self, ring: usize) -> Option<&mut Queue> {
        self.by_index.get_mut(ring)?.as_mut()
    }

    /// Whether no completion is sure to come, since a quiet request may have succeeded long ago.
    pub(super) fn has_only_quiet(&mut self, ring: usize) -> bool {
        self.get(ring).is_none_or(|queue| queue.slots.has_only_quiet())
    }

    /// Completes the oldest request that `wc` proves done, and says whether that is its own. The
    /// ones before its own were not signaled, so they succeeded. Gives nothing once `wc` is spent.
    #[inline(always)]
    pub(super) fn complete_through(
        &mut self,
        wc: &Wc,
        device: &Device,
    ) -> Option<(Completion, bool)> {
        let timestamps = self.timestamps;
        let queue = self.get(wc.wr_id().ring())?;
        let (slot, is_own) = queue.slots.take_through(wc.wr_id())?;
        let report = if is_own { wc.report(timestamps) } else { Report::bare(IBV_WC_SUCCESS) };
        if slot.is_quiet() && report.status == IBV_WC_SUCCESS {
            slot.held.release();
            return None;
        }
        Some((Completion::new(slot, report, queue.qp_num, device), is_own))
    }

    /// Quiet requests are dropped, as nothing says whether they succeeded.
    pub(super) fn flush_oldest(&mut self, ring: usize, device: &Device) -> Option<Completion> {
        let queue = self.get(ring)?;
        let mut slots = iter::from_fn(|| queue.slots.take_through(queue.slots.oldest()?));
        let (slot, _) = slots.find(|(slot, _)| !slot.is_quiet())?;
        Some(Completion::new(slot, Report::bare(IBV_WC_WR_FLUSH_ERR), queue.qp_num, device))
    }
}
