//! All pairs of our ports and one peer's, and which of them takes the next slice.

use std::sync::Arc;
use std::time::Instant;

use anyverbs::{Endpoint, RemoteMemory};
use tokio::sync::Notify;

use super::Context;
use super::job::{Returns, Unposted};
use super::link::{Batch, MAX_SEGMENTS};
use super::rail::Rail;
use crate::control::Wire;
use crate::control::message::{JobId, PortInfo, RailId};
use crate::layout::Segment;
use crate::ports::MAX_PORTS;
use crate::{Error, ErrorKind, RailReport, Result};

/// How often each pair is tried before a peer counts as having no rail.
const ATTEMPTS: u32 = 3;

pub(super) struct Rails {
    context: Arc<Context>,
    task: Arc<Notify>,
    all: Vec<Rail>,
    segments: Vec<Segment>,
    pub(super) returns: Returns,
}

impl Rails {
    pub(super) fn new(context: &Arc<Context>, task: &Arc<Notify>) -> Self {
        let (context, task) = (context.clone(), task.clone());
        Self { context, task, all: Vec::new(), segments: Vec::new(), returns: Vec::new() }
    }

    /// An engine's ports never change, so later connections keep the rails' histories.
    pub(super) fn welcome(&mut self, theirs: &[PortInfo]) -> Result<()> {
        let known = self.all.iter().map(|rail| usize::from(rail.id.owner) + 1).max();
        if !(1..=MAX_PORTS).contains(&theirs.len()) || known.is_some_and(|it| it != theirs.len()) {
            return Err(Error::protocol(format_args!("the peer claims {} ports", theirs.len())));
        }
        if self.all.is_empty() {
            for (holder, ours) in (0..).zip(self.context.ports.iter()) {
                let rail = |(owner, theirs): (_, &PortInfo)| {
                    let name = format!("{} -> {}", ours.name, theirs.name);
                    Rail::new(RailId { holder, owner, is_twin: false }, name, theirs.is_card)
                };
                self.all.extend((0..).zip(theirs).map(rail));
            }
        }
        Ok(())
    }

    pub(super) fn on_linked(
        &mut self,
        id: RailId,
        linked: Result<(Endpoint, RemoteMemory), String>,
    ) -> Result<()> {
        let rail = self.all.iter_mut().find(|rail| rail.id == id);
        let rail =
            rail.ok_or_else(|| Error::protocol("the peer links a rail that does not exist"))?;
        rail.on_linked(linked, (&self.context, &self.task))
    }

    pub(super) fn on_unlinked(&mut self, id: RailId) {
        self.all.iter_mut().filter(|rail| rail.id == id).for_each(Rail::on_unlinked);
    }

    /// Tries again those that are down, if their time has come.
    pub(super) fn revive(&mut self, now: Instant) {
        let due =
            self.all.iter_mut().filter(|rail| rail.retry_at().is_some_and(|time| time <= now));
        due.for_each(|rail| rail.ask((&self.context, &self.task)));
    }

    pub(super) fn next_retry(&self) -> Option<Instant> {
        self.all.iter().filter_map(Rail::retry_at).min()
    }

    /// Prepares a slice from the start of `unposted`, and says where it ends, unless no rail has room.
    pub(super) fn prepare(&mut self, unposted: &Unposted) -> Option<(Batch, usize)> {
        let Unposted { region, grant, .. } = unposted;
        // Bytes of a lost slice must not land on top of newer ones.
        if self.all.iter().any(Rail::may_land_lost_bytes) {
            return None;
        }
        let ends = |id: RailId| {
            (&region.ports[usize::from(id.holder)], &grant.keys[usize::from(id.owner)])
        };
        let distance = |id| ends(id).0.distance + ends(id).1.distance;
        let nearest =
            self.all.iter().filter(|rail| rail.is_up()).map(|it| distance(it.id).pci).min()?;
        let links = self
            .all
            .iter_mut()
            .filter_map(|rail| Some((rail.id, rail.is_to_card, rail.link_mut()?)));
        let now = Instant::now();
        let usable = links.filter(|(id, _, link)| distance(*id).pci == nearest && link.has_room());
        let (id, is_to_card, link) = usable.min_by_key(|(id, _, link)| {
            (distance(*id).numa, link.window.load(now - link.posted_at), link.posted_at)
        })?;

        let boundaries = [ends(id).0.shift, ends(id).1.shift].map(|shift| 1 << shift);
        let limits = (link.window.slice_len(), MAX_SEGMENTS);
        let slice = unposted.slice(limits, boundaries, &mut self.segments);
        let (end, port) = (slice.range.end, &self.context.ports[usize::from(id.holder)]);
        Some((
            link.prepare((slice, &self.segments), unposted, id, is_to_card.then_some(port), now),
            end,
        ))
    }

    /// Whether the device copies as it posts, so that a second thread is of use.
    pub(super) fn are_synchronous(&self) -> bool {
        self.all.iter().any(|rail| rail.link().is_some_and(|link| link.is_synchronous))
    }

    /// Gives the only rail that is up a twin, unless there is one.
    pub(super) fn add_twin(&mut self) {
        let mut up = self.all.iter().filter(|rail| rail.is_up());
        if let (Some(only), None) = (up.next(), up.next())
            && !self.all.iter().any(|rail| rail.id.is_twin)
        {
            self.all.push(only.twin());
        }
    }

    /// Takes all completions, and says whether there were any.
    pub(super) fn poll(&mut self, wire: &Wire, now: Instant) -> bool {
        let mut has_any = false;
        for rail in &mut self.all {
            has_any |= rail
                .poll(wire, &mut self.returns, now)
                .map_err(|it| rail.fail(it, wire, &mut self.returns))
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
        self.all.iter().any(Rail::is_up)
            && self.all.iter().all(|rail| rail.is_up() || rail.failures_in_a_row > 0)
    }

    /// Why a rail is down, unless another is up.
    pub(super) fn why_none(&self) -> Option<Error> {
        let has_none = !self.all.iter().any(Rail::is_up);
        self.all.iter().filter(|_| has_none).max_by_key(|rail| rail.has_worked)?.failure()
    }

    /// The error for a peer that none has ever reached, once each has been tried enough.
    pub(super) fn hopeless(&self) -> Option<Error> {
        let is_hopeless =
            self.all.iter().all(|rail| !rail.has_worked && rail.failures_in_a_row >= ATTEMPTS);
        let (why, count) = (is_hopeless.then(|| self.why_none())??, self.all.len());
        let effect = format!("none of the {count} pairs of ports carries a message");
        Some(why.causing(ErrorKind::NoRail, effect))
    }

    /// Gives each pair of such a peer one more try, so that a new job gets a fresh answer soon.
    pub(super) fn hope_again(&mut self) {
        if self.hopeless().is_some() {
            self.all.iter_mut().for_each(|rail| rail.forgive(ATTEMPTS - 1));
        }
    }

    /// A twin's bytes count as its rail's.
    pub(super) fn report(&self) -> Vec<RailReport> {
        let report = |rail: &Rail| {
            let (mut report, twin) = (rail.report(), RailId { is_twin: true, ..rail.id });
            if let Some(twin) = self.all.last().filter(|it| it.id == twin).map(Rail::report) {
                report.bytes += twin.bytes;
                report.requests += twin.requests;
            }
            report
        };
        self.all.iter().filter(|rail| !rail.id.is_twin).map(report).collect()
    }
}
