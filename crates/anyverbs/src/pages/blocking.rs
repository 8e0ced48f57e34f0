//! A paged transfer on a queue pair: keeping its send queue full, and emptying it after a failure.

use std::time::{Duration, Instant};

use super::{PagedMemory, PagedRequest};
use crate::{Buffer, Completion, CompletionQueue, Error, QueuePair, Refused, Result};

/// The most requests that are posted at once.
const BATCH: usize = 64;
/// How long a wait lasts when room may come without a completion, from quiet requests.
const ROOM_POLL_INTERVAL: Duration = Duration::from_millis(1);
/// How long a device gets to flush the send queue.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// How often in a row a verb may fail meanwhile.
const RETRIES: u32 = 8;

impl QueuePair {
    /// Carries out a paged transfer, and returns its local memory once all of it is done.
    ///
    /// `cq` is the queue that this one's sends complete on. Completions of other requests that come
    /// meanwhile go to `others`, for which `drop` will do if there can be none.
    ///
    /// # Errors
    ///
    /// A transfer that is refused before anything moves, as for a page out of range, harms nothing.
    /// Any other failure, or a [timeout](PagedRequest::timeout), leaves the queue pair in Error,
    /// and is returned once the device has let go of every page. The error holds a [`Buffer`] that
    /// was given, unless `cq` has failed or the device flushes nothing for 5 s.
    #[doc(alias("write_pages", "read_pages"))]
    pub fn transfer_pages<M: PagedMemory>(
        &mut self,
        request: PagedRequest<M>,
        cq: &mut CompletionQueue,
        others: impl FnMut(Completion),
    ) -> Result<M, Refused<Vec<Buffer>>> {
        let mut flight = Flight { qp: self, cq, others, ours: 0, has_begun: false };
        let outcome = flight.fly(&request).inspect_err(|_| flight.abort());
        request.finish(outcome)
    }

    #[allow(unsafe_code)]
    fn completes_sends_on(&self, cq: &CompletionQueue) -> bool {
        // SAFETY: the queue pair lives, and this field never changes.
        unsafe { (*self.as_raw()).send_cq == cq.as_raw() }
    }
}

struct Flight<'a, F> {
    qp: &'a mut QueuePair,
    cq: &'a mut CompletionQueue,
    others: F,
    /// How many of the requests in the send queue are the transfer's. They are the newest.
    ours: usize,
    has_begun: bool,
}

impl<F: FnMut(Completion)> Flight<'_, F> {
    fn depth(&self) -> usize {
        self.qp.capacity().max_send_wr as usize
    }

    fn fly<M: PagedMemory>(&mut self, request: &PagedRequest<M>) -> Result<()> {
        let mut requests = request.requests(self.qp.device())?;
        let invalid = |reason| Err(Error::invalid(request.action(), reason));
        if !self.qp.completes_sends_on(self.cq) {
            return invalid("the queue pair's sends complete on another queue than the one given");
        }
        if self.depth() == 0 {
            return invalid("max_send_wr is 0, but must be at least 1");
        }
        // This fails for a queue that cannot be waited on, before anything is posted.
        self.take(Duration::ZERO)?;

        let deadline = request.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let batch = (self.depth() / 4).clamp(1, BATCH);
        while requests.len() + self.ours > 0 {
            let left =
                deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
            let (wanted, room) = (batch.min(requests.len()), self.qp.send_room());
            if left.is_zero() {
                return Err(request.timed_out());
            } else if wanted > 0 && (room >= wanted || (room > 0 && self.ours == 0)) {
                let before = self.qp.sends_in_flight();
                let posted = self.qp.post_sends(requests.by_ref().take(wanted.min(room)));
                self.ours += self.qp.sends_in_flight() - before;
                self.has_begun |= self.ours > 0;
                posted?;
            } else {
                self.take(if self.ours == 0 { left.min(ROOM_POLL_INTERVAL) } else { left })?;
            }
        }
        Ok(())
    }

    /// Waits for one completion, and fails if it is that of a page which failed.
    fn take(&mut self, timeout: Duration) -> Result<()> {
        let Some(completion) = self.cq.wait_timeout(timeout)? else { return Ok(()) };
        // User data could be the program's too, but a send queue empties in order.
        if self.qp.sends_in_flight() >= self.ours {
            (self.others)(completion);
            return Ok(());
        }
        self.ours -= 1;
        completion.result().map(drop)
    }

    fn abort(&mut self) {
        if !self.has_begun {
            return;
        }
        // A device that refuses the move every time has failed, and flushes by itself.
        let _ = (0..RETRIES).find(|_| self.qp.set_error().is_ok());
        let (start, mut failures) = (Instant::now(), 0);
        while self.ours > 0 && start.elapsed() < FLUSH_TIMEOUT && failures < RETRIES {
            let before = self.ours;
            let has_failed = self.take(ROOM_POLL_INTERVAL).is_err() && self.ours == before;
            failures = if has_failed { failures + 1 } else { 0 };
        }
    }
}
