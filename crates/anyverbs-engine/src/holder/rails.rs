//! All pairs of our ports and one peer's, and which of them takes the next slice.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::Notify;

use super::Context;
use super::job::Slice;
use super::rail::{MAX_SEGMENTS, Rail, Returns};
use crate::control::Wire;
use crate::control::message::{Direction, Grant, JobId, PortInfo, RailId};
use crate::layout::{Pairing, Segment};
use crate::ports::MAX_PORTS;
use crate::region::Region;
use crate::{Error, ErrorKind, RailReport, Result};

/// How often each pair is tried before a peer counts as having no rail.
const ATTEMPTS: u32 = 3;

pub(super) struct Rails {
    context: Arc<Context>,
    task: Arc<Notify>,
    all: Vec<Rail>,
    peer_ports: usize,
    segments: Vec<Segment>,
    pub(super) returns: Returns,
}

/// The next bytes of a job, and how to reach them.
pub(super) struct Unposted<'a> {
    pub(super) job: JobId,
    pub(super) range: Range<usize>,
    pub(super) pairing: Pairing<'a>,
    pub(super) direction: Direction,
    pub(super) region: &'a Arc<Region>,
    pub(super) grant: &'a Grant,
}

impl Rails {
    pub(super) fn new(context: &Arc<Context>, task: &Arc<Notify>) -> Self {
        let (context, task) = (context.clone(), task.clone());
        Self {
            context,
            task,
            all: Vec::new(),
            peer_ports: 0,
            segments: Vec::new(),
            returns: Vec::new(),
        }
    }

    /// An engine's ports never change, so later connections keep the rails' histories.
    pub(super) fn welcome(&mut self, theirs: &[PortInfo]) -> Result<()> {
        if !(1..=MAX_PORTS).contains(&theirs.len()) || ![0, theirs.len()].contains(&self.peer_ports)
        {
            return Err(Error::protocol(format_args!("the peer claims {} ports", theirs.len())));
        }
        if self.all.is_empty() {
            self.peer_ports = theirs.len();
            for (holder, ours) in (0..).zip(self.context.ports.iter()) {
                let rail =
                    |(owner, theirs)| Rail::new(RailId { holder, owner }, &ours.name, theirs);
                self.all.extend((0..).zip(theirs).map(rail));
            }
        }
        Ok(())
    }

    pub(super) fn peer_ports(&self) -> usize {
        self.peer_ports
    }

    pub(super) fn get(&mut self, id: RailId) -> Result<&mut Rail> {
        let rail = self.all.iter_mut().find(|rail| rail.id == id);
        rail.ok_or_else(|| Error::protocol("the peer names a rail that does not exist"))
    }

    /// Tries again those that are down, if their time has come.
    pub(super) fn revive(&mut self, now: Instant, wire: &Wire) {
        let due =
            self.all.iter_mut().filter(|rail| rail.retry_at().is_some_and(|time| time <= now));
        due.for_each(|rail| rail.ask(&self.context, &self.task, wire));
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.all.iter().filter_map(Rail::retry_at).min()
    }

    /// Posts one slice from the start of `unposted`, and returns where it ends, unless no rail has room.
    pub(super) fn post(&mut self, unposted: &Unposted, wire: &Wire) -> Option<usize> {
        let &Unposted { job, ref range, pairing, direction, region, grant } = unposted;
        // Bytes of a lost slice must not land on top of newer ones.
        if self.all.iter().any(Rail::may_land_lost_bytes) {
            return None;
        }
        let ends = |rail: &Rail| {
            (&region.ports[usize::from(rail.id.holder)], &grant.keys[usize::from(rail.id.owner)])
        };
        let distance = |rail: &Rail| ends(rail).0.distance + ends(rail).1.distance;
        let nearest = self
            .all
            .iter()
            .filter(|rail| rail.window().is_some())
            .map(|it| distance(it).pci)
            .min()?;
        let usable =
            self.all.iter_mut().filter(|rail| rail.has_room() && distance(rail).pci == nearest);
        let rail =
            usable.min_by_key(|rail| (distance(rail).numa, rail.window().map(|it| it.load())))?;

        let limited = range.start..range.end.min(range.start + rail.window()?.slice_len());
        let boundaries = [ends(rail).0.shift, ends(rail).1.shift].map(|shift| 1 << shift);
        let end = pairing.walk(limited, boundaries, MAX_SEGMENTS, &mut self.segments);
        let (slice, port) = (
            Slice { job, range: range.start..end },
            &self.context.ports[usize::from(rail.id.holder)],
        );
        if let Err(error) =
            rail.post((slice, &self.segments), (direction, region, grant), || port.sink())
        {
            rail.fail(error, wire, &mut self.returns);
        }
        Some(end)
    }

    /// Takes all completions, and says whether there were any.
    pub(super) fn poll(&mut self, wire: &Wire) -> bool {
        let mut has_any = false;
        for rail in &mut self.all {
            has_any |=
                rail.poll(&mut self.returns).map_err(|it| rail.fail(it, wire, &mut self.returns))
                    != Ok(false);
        }
        has_any
    }

    pub(super) fn arm(&mut self, wire: &Wire) {
        for rail in &mut self.all {
            rail.arm().unwrap_or_else(|error| rail.fail(error, wire, &mut self.returns));
        }
    }

    /// Fails those that have a slice of the job.
    pub(super) fn abandon(&mut self, job: JobId, wire: &Wire) {
        for rail in self.all.iter_mut().filter(|rail| rail.slices().any(|slice| slice.job == job)) {
            let error = Error::new(
                ErrorKind::TimedOut,
                "the requests of a cancelled transfer did not complete in time",
            );
            rail.fail(error, wire, &mut self.returns);
        }
    }

    pub(super) fn reset(&mut self) {
        self.all.iter_mut().for_each(|rail| rail.reset(&mut self.returns));
    }

    pub(super) fn has_slices(&self) -> bool {
        self.all.iter().any(|rail| rail.slices().next().is_some())
    }

    pub(super) fn is_probing(&self) -> bool {
        self.all.iter().any(Rail::is_probing)
    }

    /// Whether one is up, and each other has been tried.
    pub(super) fn are_settled(&self) -> bool {
        let is_up = |rail: &Rail| rail.window().is_some();
        self.all.iter().any(is_up)
            && self.all.iter().all(|rail| is_up(rail) || rail.failures_in_a_row > 0)
    }

    /// Why a rail is down, unless another is up.
    pub(super) fn why_none(&self) -> Option<Error> {
        let has_none = self.all.iter().all(|rail| rail.window().is_none());
        self.all.iter().filter(|_| has_none).max_by_key(|rail| rail.has_worked)?.failure.clone()
    }

    /// The error for a peer that none has ever reached, once each has been tried enough.
    pub(super) fn hopeless(&self) -> Option<Error> {
        let is_hopeless =
            self.all.iter().all(|rail| !rail.has_worked && rail.failures_in_a_row >= ATTEMPTS);
        let effect =
            format_args!("none of the {} pairs of ports carries a message", self.all.len());
        is_hopeless.then(|| self.why_none())?.map(|why| why.causing(ErrorKind::NoRail, effect))
    }

    pub(super) fn report(&self) -> Vec<RailReport> {
        self.all.iter().map(Rail::report).collect()
    }
}
