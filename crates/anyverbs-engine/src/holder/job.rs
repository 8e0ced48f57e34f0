//! One transfer, notice or wait for the rails.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyverbs::Status;
use event_listener::Event;

use crate::control::message::{Direction, Grant, JobId};
use crate::layout::{Pairing, Segment};
use crate::region::Region;
use crate::{Error, Layout, Result, Ticket};

/// How often a job is tried when a device refuses its bytes.
const MAX_REFUSALS: u32 = 3;

pub(crate) enum Work {
    Move { direction: Direction, region: Arc<Region>, layout: Layout },
    Notice(Vec<u8>),
    Connect,
}

impl Work {
    /// What it is called in an error.
    pub(crate) fn action(&self, peer: SocketAddr) -> String {
        match self {
            Self::Move { direction: Direction::Write, layout, .. } => {
                format!("write {} bytes to {peer}", layout.len())
            }
            Self::Move { layout, .. } => format!("read {} bytes from {peer}", layout.len()),
            Self::Notice(_) => format!("send a notice to {peer}"),
            Self::Connect => format!("connect to {peer}"),
        }
    }
}

/// How a job has ended, for the program to wait for.
#[derive(Default)]
pub(crate) struct Outcome {
    pub(crate) result: OnceLock<Result<()>>,
    pub(crate) event: Event,
    /// Set once a caller has run out of work for it. Later waits then sleep without spinning.
    pub(super) has_stalled: AtomicBool,
}

impl AsRef<Event> for Outcome {
    fn as_ref(&self) -> &Event {
        &self.event
    }
}

impl Outcome {
    pub(crate) fn set(&self, result: Result<()>) {
        let _ = self.result.set(result);
        self.event.notify(usize::MAX);
    }
}

/// Some of a job's bytes, which go one way and are posted together.
pub(super) struct Slice {
    pub(super) job: JobId,
    pub(super) range: Range<usize>,
}

/// The slices that have come back: landed, or else lost, the first of a rail with its error.
pub(super) type Returns = Vec<(Slice, Result<(), Option<Error>>)>;

/// The next bytes of a job, and how to reach them.
pub(super) struct Unposted<'a> {
    pub(super) job: JobId,
    range: Range<usize>,
    pairing: Pairing<'a>,
    pub(super) direction: Direction,
    pub(super) region: &'a Arc<Region>,
    pub(super) grant: &'a Grant,
}

impl Unposted<'_> {
    /// The first slice within these limits, whose [segments](Pairing::walk) replace `segments`.
    pub(super) fn slice(
        &self,
        (max_len, max_segments): (usize, usize),
        boundaries: [usize; 2],
        segments: &mut Vec<Segment>,
    ) -> Slice {
        let Range { start, end } = self.range;
        let range = start..end.min(start + max_len);
        let end = self.pairing.walk(range, boundaries, max_segments, segments);
        Slice { job: self.job, range: start..end }
    }
}

pub(super) struct Job {
    pub(super) ticket: Ticket,
    pub(super) work: Work,
    pub(super) outcome: Arc<Outcome>,
    /// The bytes that have never been posted.
    pub(super) fresh: Range<usize>,
    /// Those whose rail has failed.
    pub(super) lost: Vec<Range<usize>>,
    pub(super) slices_in_flight: usize,
    /// How often a device has refused its bytes, rather than failed to deliver them.
    refusals: u32,
    /// It ends with this once no slice is in flight.
    pub(super) failure: Option<Error>,
    pub(super) deadline: Option<Instant>,
    pub(super) is_queued: bool,
    /// Whether the owner has to confirm that the lease outlived it, even if it wants no reports.
    pub(super) needs_confirmation: bool,
    /// Whether it has been sent or reported on this connection.
    pub(super) awaits_answer: bool,
}

impl Job {
    pub(super) fn new(ticket: &Ticket, work: Work, outcome: &Arc<Outcome>) -> Self {
        Self {
            ticket: ticket.clone(),
            fresh: 0..if matches!(work, Work::Move { .. }) { ticket.len() } else { 0 },
            work,
            outcome: outcome.clone(),
            lost: Vec::new(),
            slices_in_flight: 0,
            refusals: 0,
            failure: None,
            deadline: None,
            is_queued: false,
            needs_confirmation: false,
            awaits_answer: false,
        }
    }

    /// The bytes to post next.
    pub(super) fn unposted(&self) -> Option<Range<usize>> {
        let range = self.lost.last().unwrap_or(&self.fresh);
        (!range.is_empty() && self.failure.is_none()).then(|| range.clone())
    }

    /// The same, up to `limit`, with how to reach them.
    pub(super) fn next<'a>(
        &'a self,
        job: JobId,
        grant: &'a Grant,
        limit: usize,
    ) -> Option<Unposted<'a>> {
        let &Work::Move { direction, ref region, ref layout } = &self.work else { return None };
        let Range { start, end } = self.unposted()?;
        let (range, pairing) =
            (start..end.min(start.saturating_add(limit)), self.ticket.paired_with(layout));
        Some(Unposted { job, range, pairing, direction, region, grant })
    }

    /// Has a slice's bytes posted again. Returns its error, if the job is to give up.
    pub(super) fn lose(&mut self, range: Range<usize>, error: Option<Error>) -> Option<Error> {
        use Status::{Fatal, Flushed, RetryExceeded};
        self.lost.push(range);
        // Another rail would probably meet any other status too.
        let is_refusal = |status| !matches!(status, RetryExceeded | Flushed | Fatal);
        self.refusals += u32::from(error.as_ref()?.status().is_some_and(is_refusal));
        error.filter(|_| self.refusals >= MAX_REFUSALS)
    }

    /// Counts a slice that has taken those up to `end`.
    pub(super) fn posted(&mut self, end: usize) {
        self.lost.last_mut().unwrap_or(&mut self.fresh).start = end;
        self.lost.pop_if(|range| range.start == range.end);
        self.slices_in_flight += 1;
    }
}
