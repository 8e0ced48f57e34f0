//! Strict mode and injected faults of requests, which look at each request as it is posted.
//!
//! Strict mode keeps a slot until a later completion has been polled, starts nothing inside the
//! post, and compares each request's source with what it was then.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyverbs_proto::completion::operation_name;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::QpCore;
use crate::cq::Cqe;
use crate::error::{Error, Result, say};
use crate::mr::MrCache;
use crate::os::Span;
use crate::types::Sge;
use crate::wq::{SendQueue, SendWqe};

/// How many changed sources a queue pair reports. It counts the rest.
const REPORTS: u64 = 3;
/// A wait for a receive that is reported.
const LONG_RNR: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Strict {
    /// How many requests have been posted.
    posted: u32,
    /// How many of them have had their slots freed.
    freed: u32,
    /// For each that has not completed: its source, and the checksum of that if it has one.
    sources: VecDeque<(Vec<Sge>, Option<u32>)>,
    /// The count of the last request that found no receive, and when it first did.
    rnr: Option<(u32, Instant)>,
    has_reported_rnr: bool,
}

impl Strict {
    /// How many of the posted requests have completed.
    fn completed(&self) -> u32 {
        self.posted.wrapping_sub(self.sources.len() as u32)
    }

    /// Ignores a count from before a Reset, which has freed more.
    fn note_freed(&mut self, freed: u32) {
        if freed.wrapping_sub(self.freed) <= self.posted.wrapping_sub(self.freed) {
            self.freed = freed;
        }
    }
}

fn checksum(mrs: &mut MrCache, list: &[Sge], len: u32) -> Option<u32> {
    const STEP: u32 = 64 << 10;
    let (mut hasher, mut room) = (crc32fast::Hasher::new(), vec![0; len.min(STEP) as usize]);
    for offset in (0..len).step_by(STEP as usize) {
        let part = &mut room[..STEP.min(len - offset) as usize];
        mrs.gather(list, offset, Span::of_bytes(part)).ok()?;
        hasher.update(part);
    }
    Some(hasher.finalize())
}

impl QpCore {
    pub(crate) fn is_strict(&self) -> bool {
        self.strict.is_some()
    }

    pub(super) fn inspects_requests(&self) -> bool {
        self.is_strict() || self.config.nic.faults.fails_requests()
    }

    /// Has `fill` add requests to the send queue. In strict mode, the program has polled the
    /// completion of the request that made `freed` in all.
    pub(crate) fn enqueue(
        &mut self,
        freed: u32,
        fill: impl FnOnce(&mut SendQueue) -> Result<()>,
    ) -> Result<()> {
        let earlier = self.sq.len();
        if let Some(strict) = &mut self.strict {
            strict.note_freed(freed);
            let taken = strict.posted.wrapping_sub(strict.freed);
            self.sq.reserve_slots(taken.saturating_sub(strict.sources.len() as u32));
        }
        let mut posted = fill(&mut self.sq);
        if self.inspects_requests() {
            self.inspect(earlier, posted.as_mut().err());
        }
        if self.attr.qp_state == IBV_QPS_SQD {
            self.sq.suspend(self.sq.len() - earlier);
        }
        posted
    }

    /// Looks at the requests that a post has added after the `earlier`, and at its `failure`.
    #[cold]
    fn inspect(&mut self, earlier: u32, failure: Option<&mut Error>) {
        let Self { config, strict, sq, mrs, rng, .. } = self;
        sq.reserve_slots(0);
        for index in earlier..sq.len() {
            let (wqe, data) = sq.get(index);
            wqe.injected_error = config.nic.faults.next_request().map_or(0, |cause| cause as u8);
            rng.hits.fetch_add((wqe.injected_error != 0).into(), Relaxed);
            if let Some(strict) = strict {
                // A fence is there so that an earlier READ can fill the source.
                let list =
                    if wqe.fetches() || wqe.has(IBV_SEND_FENCE) { &[] } else { wqe.list(data) };
                let sum = (!list.is_empty()).then(|| checksum(mrs, list, wqe.len)).flatten();
                strict.sources.push_back((list.to_vec(), sum));
                strict.posted = strict.posted.wrapping_add(1);
                wqe.flags |= SendWqe::STRICT as u8;
            }
        }
        if let Some(Error(error)) =
            failure.filter(|it| strict.is_some() && it.0.errno == Errno::NOMEM)
        {
            let depth = config.cap.max_send_wr;
            error.reason = format!(
                "the queue is full, as max_send_wr is {depth} and a slot is free only once its \
                 completion or a later one has been polled; signal some requests, and poll"
            )
            .into();
        }
    }

    /// The completion of a request that has left the queue of a strict queue pair.
    #[cold]
    pub(super) fn end_strict(&mut self, wqe: &SendWqe, has_succeeded: bool) -> Cqe {
        let Self { strict: Some(strict), mrs, counters, .. } = self else {
            return wqe.completion();
        };
        if let Some((list, Some(then))) = strict.sources.pop_front().filter(|_| has_succeeded)
            && checksum(mrs, &list, wqe.len).is_some_and(|now| now != then)
        {
            counters.changed_sources += 1;
            let operation = operation_name(ibv_wc_opcode(wqe.completion().opcode.into()));
            if counters.changed_sources <= REPORTS {
                say(format_args!(
                    "strict: the {} bytes at {:#x} changed while the {operation} with wr_id {} on \
                     queue pair {:#x} was in flight; wait for its completion, or send it inline",
                    wqe.len, list[0].addr, wqe.wr_id, self.config.qp_num
                ));
            }
        }
        Cqe { tags: strict.completed().into(), ..wqe.completion() }
    }

    /// Notes that the peer has no receive for the oldest request, and reports the first long wait.
    pub(crate) fn note_rnr(&mut self, now: Instant) {
        let Some(strict) = self.strict.as_mut().filter(|it| !it.has_reported_rnr) else { return };
        let oldest = strict.completed();
        strict.rnr.take_if(|(request, _)| *request != oldest);
        if now - strict.rnr.get_or_insert((oldest, now)).1 >= LONG_RNR {
            strict.has_reported_rnr = true;
            let (wqe, ibv_qp_attr { dest_qp_num, .. }) = (self.sq.wqe(0), self.attr);
            let operation = operation_name(ibv_wc_opcode(wqe.completion().opcode.into()));
            say(format_args!(
                "strict: the {operation} with wr_id {} on queue pair {:#x} has waited for over \
                 {LONG_RNR:?} for a receive; post one on the peer's queue pair {dest_qp_num:#x}",
                wqe.wr_id, self.config.qp_num
            ));
        }
    }

    /// Reset frees every slot.
    pub(super) fn reset_strict(&mut self) {
        if let Some(strict) = &mut self.strict {
            strict.sources.clear();
            strict.freed = strict.posted;
        }
    }
}
