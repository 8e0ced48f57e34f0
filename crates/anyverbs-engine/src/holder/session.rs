//! The protocol with one owner, over any number of connections in turn.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use anyverbs::Status;
use tokio::sync::Notify;

use super::Context;
use super::gpu_copies::{Copied, GpuCopies};
use super::job::{Job, Outcome, Unposted, Work};
use super::jobs::Jobs;
use super::link::Batch;
use super::rails::Rails;
use crate::control::message::{Direction, Grant, JobId, MAX_MESSAGE, Refusal, Reply, Request};
use crate::control::{Inbox, Wire};
use crate::ticket::Proof;
use crate::{Error, ErrorKind, PeerReport, Result, Ticket};

/// How many jobs are looked at for one whose rails have room.
const LOOKAHEAD: usize = 16;
/// How often a job is tried when a device refuses its bytes.
const MAX_REFUSALS: u32 = 3;
/// Fewer bytes are copied by the time that another thread has woken.
const WORTH_HELP: usize = 512 << 10;
const RANGES_PER_REPORT: usize = 8192;

pub(super) struct Session {
    context: Arc<Context>,
    connection: Result<Connection, Error>,
    jobs: Jobs,
    rails: Rails,
    copies: GpuCopies,
    /// When a slice last landed, a job succeeded, a ticket was refused, or there was no job.
    progress_at: Instant,
    counters: PeerReport,
}

struct Connection {
    wire: Arc<Wire>,
    inbox: Inbox,
    is_welcome: bool,
    leases: HashMap<Proof, Lease>,
    /// By their numbers. Only the first has been sent.
    notices: BTreeSet<(u64, JobId)>,
    sent_notice: Option<JobId>,
    /// The jobs that wait for the rails to settle.
    connects: BTreeSet<JobId>,
}

enum Lease {
    Opening,
    Open(Grant),
    /// It is released once its last job has ended.
    Revoked,
}

impl Session {
    pub(super) fn new(context: &Arc<Context>, task: &Arc<Notify>, address: SocketAddr) -> Self {
        Self {
            context: context.clone(),
            connection: Err(Error::new(ErrorKind::TimedOut, "it has yet to answer")),
            jobs: Jobs::default(),
            rails: Rails::new(context, task),
            copies: GpuCopies::new(&context.runtime, task),
            progress_at: Instant::now(),
            counters: PeerReport::new(address),
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.connection.is_ok()
    }

    pub(super) fn has_jobs(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Whether something must be polled or timed.
    pub(super) fn is_busy(&self) -> bool {
        self.has_jobs() || self.rails.is_probing()
    }

    pub(super) fn has_slices(&self) -> bool {
        self.rails.has_slices() || self.copies.has_slices()
    }

    pub(super) fn has_ended_jobs(&self) -> bool {
        self.jobs.has_ended()
    }

    pub(super) fn take_ended(&mut self) -> Vec<(Arc<Outcome>, Result<()>)> {
        self.jobs.take_ended()
    }

    pub(super) fn connect(&mut self, wire: &Arc<Wire>, name: u64, address: SocketAddr) {
        tracing::debug!(peer = %address, "connected");
        wire.send(&Request::Hello(name));
        self.connection = Ok(Connection {
            wire: wire.clone(),
            inbox: Inbox::default(),
            is_welcome: false,
            leases: HashMap::new(),
            notices: BTreeSet::new(),
            sent_notice: None,
            connects: BTreeSet::new(),
        });
        self.counters.address = address;
        self.counters.connections += 1;
        self.jobs.ids().into_iter().for_each(|id| self.advance(id));
    }

    /// The jobs fail with `why` if it `is_final`, and otherwise wait for another connection.
    pub(super) fn disconnect(&mut self, why: Error, is_final: bool) {
        // The owner takes the end of the connection for the release of every lease.
        self.rails.reset();
        self.copies.reset(&mut self.rails.returns);
        if let Ok(connection) = mem::replace(&mut self.connection, Err(why.clone())) {
            tracing::debug!(peer = %self.counters.address, %why, "disconnected");
            connection.wire.close();
        }
        self.jobs.rewind();
        self.take_returns();
        if is_final {
            self.stop_all(&why);
        }
    }

    pub(super) fn submit(&mut self, ticket: &Ticket, work: Work, outcome: &Arc<Outcome>) -> JobId {
        let id = JobId {
            proof: ticket.proof(),
            number: self.context.next_job.fetch_add(1, Ordering::Relaxed),
        };
        if self.jobs.is_empty() {
            self.progress_at = Instant::now();
        }
        self.jobs.add(id, Job::new(ticket, work, outcome));
        self.advance(id);
        id
    }

    pub(super) fn set_deadline(&mut self, id: JobId, deadline: Option<Instant>) {
        if self.jobs.get(id).is_some_and(|job| job.failure.is_none()) {
            self.jobs.set_deadline(id, deadline);
        }
    }

    /// Has a job post no more, and fail once its slices are back or have been abandoned.
    pub(super) fn stop(&mut self, id: JobId, error: Error) {
        let Some(job) = self.jobs.get(id).filter(|job| job.failure.is_none()) else { return };
        job.failure = Some(error);
        self.jobs.set_deadline(id, Some(Instant::now() + self.context.timeouts.grace));
        self.advance(id);
    }

    fn stop_all(&mut self, error: &Error) {
        self.jobs.ids().into_iter().for_each(|id| self.stop(id, error.clone()));
    }

    fn stop_all_with(&mut self, proof: Proof, error: &Error) {
        Vec::from_iter(self.jobs.ids_with(proof))
            .into_iter()
            .for_each(|id| self.stop(id, error.clone()));
    }

    /// Takes a job's next step, whatever has changed.
    fn advance(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id) else { return };
        if let Some(error) = &job.failure {
            let ending = (job.slices_in_flight == 0).then(|| error.clone());
            return ending.into_iter().for_each(|error| self.end(id, Err(error)));
        }
        let Ok(Connection { wire, leases, notices, connects, .. }) = &mut self.connection else {
            return;
        };
        let lease = leases.entry(id.proof).or_insert_with(|| {
            wire.send(&Request::Open(id.proof));
            Lease::Opening
        });
        match (lease, &job.work) {
            (Lease::Opening, _) => {}
            (Lease::Revoked, _) => self.stop(id, Refusal::Revoked.into()),
            (Lease::Open(_), Work::Notice(_)) => _ = notices.insert((id.number, id)),
            (Lease::Open(_), Work::Connect) => _ = connects.insert(id),
            (Lease::Open(grant), &Work::Move { direction, .. }) => {
                if job.ticket.layout().check_within(grant.len, "the peer's memory").is_err() {
                    self.stop(id, Refusal::Forged.into());
                } else if job.unposted().is_some() {
                    self.jobs.enqueue(id);
                } else if job.slices_in_flight > 0 || job.awaits_answer {
                    // It goes on when they return, or when that comes.
                } else if grant.wants_reports || job.needs_confirmation {
                    job.awaits_answer = true;
                    report(wire, id, direction, Some(&job.ticket).filter(|_| grant.wants_reports));
                } else {
                    self.end(id, Ok(()));
                }
            }
        }
    }

    fn end(&mut self, id: JobId, result: Result<()>) {
        let Some(job) = self.jobs.get(id) else { return };
        let (peer, counters) = (self.counters.address, &mut self.counters);
        let result = match &job.work {
            Work::Move { direction: Direction::Read, region, .. } => {
                result.and_then(|()| region.flush())
            }
            _ => result,
        };
        let result = result.map_err(|error| error.during(job.work.action(peer)).with_peer(peer));
        match (&result, &job.work) {
            (Err(error), _) => tracing::debug!(%error, "a transfer has failed"),
            (_, Work::Move { direction: Direction::Write, layout, .. }) => {
                counters.bytes_written += layout.len() as u64
            }
            (_, Work::Move { layout, .. }) => counters.bytes_read += layout.len() as u64,
            _ => {}
        }
        if result.is_ok() {
            counters.succeeded += 1;
            self.progress_at = Instant::now();
        } else {
            counters.failed += 1;
        }
        self.jobs.end(id, result);
        self.release_if_unused(id.proof);
    }

    fn release_if_unused(&mut self, proof: Proof) {
        if let Ok(Connection { wire, leases, .. }) = &mut self.connection
            && self.jobs.ids_with(proof).next().is_none()
            && matches!(leases.get(&proof), Some(Lease::Revoked))
        {
            leases.remove(&proof);
            wire.send(&Request::Release(proof));
        }
    }

    /// Does all that is due but posting. Returns whether anything has come in.
    pub(super) fn poll(&mut self, reads: bool) -> bool {
        let mut has_progressed = reads && self.receive();
        let now = Instant::now();
        self.keep_deadlines(now);
        let Ok(Connection { wire, is_welcome, .. }) = &self.connection else {
            return has_progressed;
        };
        if *is_welcome && !self.jobs.is_empty() {
            self.rails.revive(now, wire);
        }
        has_progressed |= self.rails.poll(wire);
        self.take_returns();
        self.send_notice();
        self.end_connects();
        has_progressed
    }

    /// Whether there is enough copying left for a second thread.
    pub(super) fn wants_help(&mut self) -> bool {
        let unposted = self.jobs.queued(0).and_then(|(_, job)| job.unposted());
        let wants_help =
            unposted.is_some_and(|it| it.len() >= WORTH_HELP) && self.rails.are_synchronous();
        if wants_help {
            self.rails.add_twin();
        }
        wants_help
    }

    fn receive(&mut self) -> bool {
        let Ok(Connection { wire, inbox, .. }) = &mut self.connection else { return false };
        let (why, is_final) = match inbox.receive(wire) {
            Ok(false) => return false,
            Ok(true) => match self.take_replies() {
                Ok(()) => return true,
                Err(error) => (error, true),
            },
            Err(error) => (
                Error::new(ErrorKind::TimedOut, format_args!("the connection has ended ({error})")),
                false,
            ),
        };
        self.disconnect(why, is_final);
        true
    }

    fn take_replies(&mut self) -> Result<()> {
        while let Ok(connection) = &mut self.connection
            && let Some(reply) = connection.inbox.next(MAX_MESSAGE)?
        {
            let Connection { wire, leases, .. } = connection;
            match reply {
                Reply::Welcome(ports) => {
                    connection.is_welcome = self.rails.welcome(&ports).map(|()| true)?
                }
                Reply::Grant(proof, grant) => {
                    let is_sound = connection.is_welcome && grant.is_whole(self.rails.peer_ports());
                    let lease = leases
                        .get_mut(&proof)
                        .filter(|it| is_sound && matches!(it, Lease::Opening));
                    *lease.ok_or_else(|| Error::protocol("the peer has sent a faulty grant"))? =
                        Lease::Open(grant);
                    Vec::from_iter(self.jobs.ids_with(proof))
                        .into_iter()
                        .for_each(|id| self.advance(id));
                }
                Reply::Refuse(proof, refusal) => {
                    leases.remove(&proof);
                    self.progress_at = Instant::now();
                    self.stop_all_with(proof, &refusal.into());
                }
                Reply::Revoke(proof) => {
                    leases.insert(proof, Lease::Revoked);
                    self.copies.on_revoke(proof);
                    self.stop_all_with(proof, &Refusal::Revoked.into());
                    self.release_if_unused(proof);
                }
                Reply::Linked(rail, linked) => {
                    self.rails.get(rail)?.on_linked(linked, &self.context, wire)?
                }
                Reply::Unlinked(rail) => {
                    self.rails.get(rail)?.on_unlinked();
                    self.rails.hopeless().inspect(|error| self.stop_all(error));
                }
                Reply::Done(id, result) => {
                    connection.sent_notice.take_if(|sent| *sent == id);
                    if self.jobs.get(id).is_some_and(|job| job.awaits_answer) {
                        self.end(id, result.map_err(Error::from));
                    }
                }
                Reply::Offer(offer) => self.copies.on_offer(offer),
                Reply::Imported(memory, result) => self.copies.on_imported(memory, result),
                Reply::Copied(result) => self.copies.on_copied(result, &mut self.rails.returns)?,
                Reply::Forget(memory) => self.copies.on_forget(memory),
            }
        }
        Ok(())
    }

    fn keep_deadlines(&mut self, now: Instant) {
        let timeout = self.context.timeouts.peer;
        if self.has_jobs() && now >= self.progress_at + timeout {
            self.progress_at = now;
            self.stop_all(
                &self.lateness(format_args!("the peer has made no progress for {timeout:?}")),
            );
        }
        while let Some((_, id)) = self.jobs.next_deadline().filter(|&(deadline, _)| deadline <= now)
        {
            self.jobs.set_deadline(id, None);
            match (self.jobs.get(id).is_some_and(|job| job.failure.is_some()), &self.connection) {
                (false, _) => self.stop(id, self.lateness("its deadline has passed")),
                // Only the end of the connection takes a copy back from the owner.
                (true, _) if self.copies.has_slice_of(id) => {
                    self.disconnect(
                        Error::new(ErrorKind::TimedOut, "the peer did not end a copy in time"),
                        false,
                    );
                }
                (true, Ok(connection)) => self.rails.abandon(id, &connection.wire),
                (true, Err(_)) => {}
            }
        }
    }

    /// With what holds the peer up, if that is known.
    fn lateness(&self, what: impl std::fmt::Display) -> Error {
        match self
            .connection
            .as_ref()
            .map_or_else(|why| Some(why.clone()), |_| self.rails.why_none())
        {
            Some(cause) => cause.causing(ErrorKind::TimedOut, what),
            None => Error::new(ErrorKind::TimedOut, what),
        }
    }

    /// When a turn is due even if nothing happens.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let is_welcome = self.connection.as_ref().is_ok_and(|connection| connection.is_welcome);
        let retry = self.rails.next_retry().filter(|_| is_welcome);
        let timers = [
            self.jobs.next_deadline().map(|it| it.0),
            retry,
            Some(self.progress_at + self.context.timeouts.peer),
        ];
        timers.into_iter().flatten().min().filter(|_| self.has_jobs())
    }

    /// Starts a slice of at most `limit` bytes, if any can be. One for a rail has yet to be posted.
    pub(super) fn next_slice(&mut self, limit: usize) -> Option<Option<Batch>> {
        let Connection { wire, leases, .. } = self.connection.as_ref().ok()?;
        for index in 0..LOOKAHEAD {
            let (id, job) = self.jobs.queued(index)?;
            let (
                Work::Move { direction, region, layout },
                Some(Lease::Open(grant)),
                Some(mut range),
            ) = (&job.work, leases.get(&id.proof), job.unposted())
            else {
                unreachable!("a job is queued with a grant, and fails when that ends");
            };
            range.end = range.end.min(range.start.saturating_add(limit));
            let (direction, pairing) = (*direction, job.ticket.paired_with(layout));
            let unposted = Unposted { job: id, range, pairing, direction, region, grant };
            let started = match self.copies.post(&unposted, wire, &mut self.rails.returns) {
                Copied::Until(end) => Some((None, end)),
                Copied::Later => None,
                Copied::Never => {
                    self.rails.prepare(&unposted).map(|(batch, end)| (Some(batch), end))
                }
            };
            if let Some((batch, end)) = started {
                // No fence stops our own copy, so only the owner knows whether it was in time.
                job.needs_confirmation |= batch.is_none();
                job.posted(end);
                return Some(batch);
            }
        }
        None
    }

    fn take_returns(&mut self) {
        let mut returns = mem::take(&mut self.rails.returns);
        for (slice, result) in returns.drain(..) {
            let Some(job) = self.jobs.get(slice.job) else { continue };
            job.slices_in_flight -= 1;
            match result {
                Ok(()) => self.progress_at = Instant::now(),
                Err(error) => {
                    job.lost.push(slice.range);
                    job.refusals += u32::from(error.as_ref().is_some_and(is_refusal));
                    if let Some(error) = error.filter(|_| job.refusals >= MAX_REFUSALS) {
                        self.stop(slice.job, error);
                    }
                }
            }
            self.advance(slice.job);
        }
        self.rails.returns = returns;
    }

    fn send_notice(&mut self) {
        let Ok(Connection { wire, notices, sent_notice, .. }) = &mut self.connection else {
            return;
        };
        while sent_notice.is_none()
            && let Some((_, id)) = notices.pop_first()
        {
            if let Some(Job { work: Work::Notice(notice), awaits_answer, .. }) = self.jobs.get(id) {
                wire.send(&Request::Notice(id, notice.clone()));
                (*sent_notice, *awaits_answer) = (Some(id), true);
            }
        }
    }

    fn end_connects(&mut self) {
        while let Ok(Connection { connects, .. }) = &mut self.connection
            && !connects.is_empty()
            && self.rails.are_settled()
            && let Some(id) = connects.pop_first()
        {
            self.end(id, Ok(()));
        }
    }

    /// Has the next completion wake the task. A turn must follow.
    pub(super) fn arm(&mut self) {
        self.connection.iter().for_each(|connection| self.rails.arm(&connection.wire));
    }

    pub(super) fn report(&self) -> PeerReport {
        PeerReport {
            why_disconnected: self.connection.as_ref().err().map(Error::to_string),
            bytes_between_gpus: self.copies.bytes,
            why_not_between_gpus: self.copies.why_not.clone(),
            rails: self.rails.report(),
            ..self.counters
        }
    }
}

/// Tells the owner that the bytes of `ticket` have been moved, or only asks whether its lease lives.
fn report(wire: &Wire, job: JobId, direction: Direction, ticket: Option<&Ticket>) {
    let whole =
        ticket.filter(|it| it.part_layout().is_none() && !it.is_empty()).map(|it| 0..it.len());
    let parts = ticket.and_then(Ticket::part_layout).into_iter().flat_map(|part| part.ranges());
    let (mut all, mut is_last) = (whole.into_iter().chain(parts).peekable(), false);
    while !is_last {
        let ranges = all.by_ref().take(RANGES_PER_REPORT).collect();
        is_last = all.peek().is_none();
        wire.send(&Request::Report { job, direction, ranges, is_last });
    }
}

/// Whether another rail would probably fail in the same way.
fn is_refusal(error: &Error) -> bool {
    use Status::{Fatal, Flushed, RetryExceeded};
    matches!(error.status(), Some(status) if !matches!(status, RetryExceeded | Flushed | Fatal))
}
