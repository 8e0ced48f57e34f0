//! Picking one work queue's completions out from among the others.
//!
//! They stay among the fetched ones until the last step, so a drain that fails leaves them to be
//! polled.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::{Completion, CompletionQueue, SPIN};
use crate::Result;
use crate::raw::Wc;
use crate::recv_pool::Pool;
use crate::sys::{IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR, ibv_wc_status};
use crate::wr_id::WrId;

/// After this many failed polls in a row, a queue counts as overrun.
const FAILED_POLLS: u32 = 8;

/// The requests of one work queue.
#[derive(Clone, Copy)]
pub(crate) enum Requests<'a> {
    Ring(usize),
    /// The receives in the own pool of the queue pair with this number.
    Pooled(u32, &'a Pool),
    /// Those that the queue pair with this number has taken from a shared receive queue.
    Shared(u32),
}

impl Requests<'_> {
    fn has(self, wc: &Wc) -> bool {
        let wr_id = wc.wr_id();
        match self {
            Self::Ring(ring) => wr_id.ring() == ring,
            Self::Pooled(qp_num, _) | Self::Shared(qp_num) => {
                wr_id.is_pooled() && wr_id.is_receive() && wc.qp_num() == qp_num
            }
        }
    }
}

impl CompletionQueue {
    /// Fetches until the device has reported all of `requests` that it is sure to, or `timeout`
    /// has passed. Their queue pair is in Error or Reset.
    pub(crate) fn await_flush(&mut self, requests: Requests, timeout: Duration) {
        match requests {
            Requests::Ring(ring) => {
                // A quiet request may have succeeded long ago, and then nothing reports it.
                let all = self.queues.in_flight(ring, &self.registry);
                let last = all.iter().rposition(|(_, is_quiet)| !is_quiet);
                let ends: HashSet<_> = all[last.unwrap_or(0)..].iter().map(|it| it.0).collect();
                let timeout = if last.is_some() { timeout } else { Duration::ZERO };
                self.fetch_until(timeout, |wc| ends.contains(&wc.wr_id()));
            }
            Requests::Pooled(_, pool) => {
                let mut left = HashSet::<_>::from_iter(pool.in_flight());
                let timeout = if left.is_empty() { Duration::ZERO } else { timeout };
                self.fetch_until(timeout, |wc| left.remove(&wc.wr_id()) && left.is_empty());
            }
            Requests::Shared(_) => self.fetch_until(Duration::ZERO, |_| false),
        }
    }

    /// Ends at a completion that `is_last`, or when the device has no more and `timeout` has
    /// passed.
    fn fetch_until(&mut self, timeout: Duration, mut is_last: impl FnMut(&Wc) -> bool) {
        let (start, mut seen, mut failures) = (Instant::now(), self.taken, 0);
        while !self.fetched[seen..].iter().any(&mut is_last) && failures < FAILED_POLLS {
            seen = self.fetched.len();
            let is_late = start.elapsed() >= timeout;
            failures = if self.fetch().is_ok() { 0 } else { failures + 1 };
            if self.fetched.len() == seen {
                if is_late && failures == 0 {
                    return;
                }
                std::thread::sleep(SPIN);
            }
        }
    }

    /// Adds a flushed completion for each of `requests`, whose queue pair has been reset. Where the
    /// device has made one, that comes first and the added one frees nothing.
    pub(crate) fn flush(&mut self, requests: Requests) {
        self.queues.update(&self.registry);
        match requests {
            Requests::Ring(ring) => {
                // No CQE says whether a quiet request succeeded, so it gets no completion.
                let status = |is_quiet| if is_quiet { IBV_WC_SUCCESS } else { IBV_WC_WR_FLUSH_ERR };
                let all = self.queues.in_flight(ring, &self.registry).into_iter();
                self.fetched.extend(all.map(|(wr_id, quiet)| Wc::of(wr_id, status(quiet), 0)));
            }
            Requests::Pooled(qp_num, pool) => {
                let flushed = |wr_id| Wc::of(wr_id, IBV_WC_WR_FLUSH_ERR, qp_num);
                self.fetched.extend(pool.in_flight().into_iter().map(flushed));
            }
            Requests::Shared(_) => {}
        }
    }

    /// Takes out the completions of `requests`, which have been [flushed](Self::flush).
    pub(crate) fn extract(&mut self, requests: Requests, into: &mut Vec<Completion>) {
        for mut wc in self.fetched.extract_if(self.taken.., |wc| requests.has(wc)) {
            self.queues.unpool(&mut wc, &self.device);
            while let Some((completion, _)) = self.queues.complete_through(&wc, &self.device) {
                into.push(completion);
            }
        }
        if let Requests::Ring(ring) = requests {
            self.queues.disown(ring, &self.registry);
        }
    }

    /// The status of the completion `wr_id`, if the device has reported it and it is yet to be
    /// polled. It stays in its place.
    pub(crate) fn peek(&mut self, wr_id: WrId) -> Result<Option<ibv_wc_status>> {
        let mut seen = self.taken;
        loop {
            if let Some(wc) = self.fetched[seen..].iter().find(|wc| wc.wr_id() == wr_id) {
                return Ok(Some(wc.status()));
            }
            seen = self.fetched.len();
            self.fetch()?;
            if self.fetched.len() == seen {
                return Ok(None);
            }
        }
    }
}
