//! The protocol with one owner, over any number of connections in turn.

use std::fmt::Display;
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use tokio::sync::Notify;

use super::Context;
use super::connection::{Connection, Lease};
use super::gpu_copies::{Copied, GpuCopies};
use super::job::{Job, Outcome, Work};
use super::jobs::Jobs;
use super::link::Batch;
use super::rails::Rails;
use crate::control::Wire;
use crate::control::message::{JobId, MAX_MESSAGE, Refusal, Reply};
use crate::ticket::Proof;
use crate::{Error, ErrorKind, PeerReport, Result, Ticket};

/// How many jobs are looked at for one whose rails have room.
const LOOKAHEAD: usize = 16;
/// Of the control connection in one turn. A revocation may wait behind thousands of grants.
const MAX_READS: usize = 256;
/// Fewer bytes are copied by the time that another thread has woken.
const WORTH_HELP: usize = 512 << 10;

pub(super) struct Session {
    context: Arc<Context>,
    /// Or why there is none.
    connection: Result<Connection>,
    jobs: Jobs,
    rails: Rails,
    copies: GpuCopies,
}

/// What has come of looking for a slice to start.
pub(super) enum Started {
    Nothing,
    /// There is nothing to post, but looking again may find more.
    Other,
    Batch(Batch),
}

impl Started {
    /// The session's lock must have been released.
    pub(super) fn post(self) {
        if let Self::Batch(batch) = self {
            batch.post();
        }
    }
}

impl Session {
    pub(super) fn new(context: &Arc<Context>, task: &Arc<Notify>, address: SocketAddr) -> Self {
        Self {
            context: context.clone(),
            connection: Err(late("it has yet to answer")),
            jobs: Jobs::new(address),
            rails: Rails::new(context, task),
            copies: GpuCopies::new(&context.runtime, task),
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

    pub(super) fn take_ended(&mut self) -> Vec<(Arc<Outcome>, Result<()>)> {
        self.jobs.take_ended()
    }

    pub(super) fn connect(&mut self, wire: &Arc<Wire>, name: u64, address: SocketAddr) {
        tracing::debug!(peer = %address, "connected");
        self.connection = Ok(Connection::new(wire, name));
        self.jobs.counters.address = address;
        self.jobs.counters.connections += 1;
        self.jobs.ids().into_iter().for_each(|id| self.advance(id));
    }

    /// The jobs fail with `why` if it `is_final`, and otherwise wait for another connection.
    pub(super) fn disconnect(&mut self, why: Error, is_final: bool) {
        // The owner takes the end of the connection for the release of every lease.
        self.rails.reset();
        self.copies.reset(&mut self.rails.returns);
        if let Ok(connection) = mem::replace(&mut self.connection, Err(why.clone())) {
            tracing::debug!(peer = %self.jobs.counters.address, %why, "disconnected");
            connection.wire.close();
        }
        self.jobs.rewind();
        self.take_returns();
        if is_final {
            self.stop_all(&why);
        }
    }

    pub(super) fn submit(&mut self, ticket: &Ticket, work: Work, outcome: &Arc<Outcome>) -> JobId {
        let number = self.context.next_job.fetch_add(1, Ordering::Relaxed);
        let id = JobId { proof: ticket.proof(), number };
        if !matches!(work, Work::Notice(_)) {
            self.rails.hope_again();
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

    fn for_jobs_with(&mut self, proof: Proof, act: impl Fn(&mut Self, JobId)) {
        Vec::from_iter(self.jobs.ids_with(proof)).into_iter().for_each(|id| act(self, id));
    }

    /// Takes a job's next step, whatever has changed.
    fn advance(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id) else { return };
        if job.failure.is_some() {
            let error = job.failure.take_if(|_| job.slices_in_flight == 0);
            return error.into_iter().for_each(|error| self.end(id, Err(error)));
        }
        let Ok(connection) = &mut self.connection else { return };
        match (connection.lease(id.proof), &job.work) {
            (Lease::Opening, _) => {}
            (Lease::Revoked, _) => self.stop(id, Refusal::Revoked.into()),
            (Lease::Open(_), Work::Notice(_)) => connection.queue_notice(id),
            (Lease::Open(_), Work::Connect) => _ = self.jobs.connects.insert(id),
            (Lease::Open(grant), &Work::Move { direction, .. }) => {
                let wants_reports = grant.wants_reports;
                if job.ticket.layout().check_within(grant.len, "the peer's memory").is_err() {
                    self.stop(id, Refusal::Forged.into());
                } else if job.unposted().is_some() {
                    self.jobs.enqueue(id);
                } else if job.slices_in_flight > 0 || job.awaits_answer {
                    // It goes on when they return, or when that comes.
                } else if wants_reports || job.needs_confirmation {
                    job.awaits_answer = true;
                    connection.report(id, direction, wants_reports.then_some(&job.ticket));
                } else {
                    self.end(id, Ok(()));
                }
            }
        }
    }

    fn end(&mut self, id: JobId, result: Result<()>) {
        self.jobs.end(id, result);
        self.release_if_unused(id.proof);
    }

    fn release_if_unused(&mut self, proof: Proof) {
        if let (Ok(connection), None) = (&mut self.connection, self.jobs.ids_with(proof).next()) {
            connection.release(proof);
        }
    }

    /// Does all that is due but posting. Returns whether anything has come in.
    pub(super) fn poll(&mut self, reads: bool) -> bool {
        let mut has_progressed = reads && (0..MAX_READS).take_while(|_| self.receive()).count() > 0;
        let now = Instant::now();
        self.keep_deadlines(now);
        let Ok(connection) = &mut self.connection else { return has_progressed };
        if connection.peer_ports.is_some() && !self.jobs.is_empty() {
            self.rails.revive(now);
        }
        connection.send_notice(&mut self.jobs);
        has_progressed |= self.rails.poll(&connection.wire, now);
        self.take_returns();
        while let Some(&id) = self.jobs.connects.first() {
            match self.rails.hopeless() {
                Some(error) => self.end(id, Err(error)),
                None if self.rails.are_settled() => self.end(id, Ok(())),
                None => break,
            }
        }
        self.jobs.progress_at.get_or_insert(now);
        has_progressed
    }

    /// Whether there is enough copying left for a second thread.
    pub(super) fn wants_help(&mut self) -> bool {
        let mut unposted = (0..LOOKAHEAD).map_while(|index| self.jobs.queued(index)?.1.unposted());
        let mut left = 0_usize;
        let wants_help = unposted.any(|range| {
            left = left.saturating_add(range.len());
            left >= WORTH_HELP
        }) && self.rails.are_synchronous();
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
            Err(error) => (late(format_args!("the connection has ended ({error})")), false),
        };
        self.disconnect(why, is_final);
        true
    }

    fn take_replies(&mut self) -> Result<()> {
        while let Ok(connection) = &mut self.connection
            && let Some(reply) = connection.inbox.next(MAX_MESSAGE)?
        {
            match reply {
                Reply::Welcome(ports) => {
                    self.rails.welcome(&ports)?;
                    connection.peer_ports = Some(ports.len());
                }
                Reply::Grant(proof, grant) => {
                    connection.on_grant(proof, grant)?;
                    self.for_jobs_with(proof, Self::advance);
                }
                Reply::Refuse(proof, refusal) => {
                    connection.on_refuse(proof);
                    self.jobs.progress_at = None;
                    self.for_jobs_with(proof, |this, id| this.stop(id, refusal.into()));
                }
                Reply::Revoke(proof) => {
                    connection.on_revoke(proof);
                    self.copies.on_revoke(proof);
                    self.for_jobs_with(proof, |this, id| this.stop(id, Refusal::Revoked.into()));
                    self.release_if_unused(proof);
                }
                Reply::Linked(rail, linked) => self.rails.on_linked(rail, linked)?,
                Reply::Unlinked(rail) => self.rails.on_unlinked(rail),
                Reply::Done(id, result) => {
                    connection.on_done(id);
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
        if self.has_jobs() && now >= *self.jobs.progress_at.get_or_insert(now) + timeout {
            let error =
                self.lateness(format_args!("the peer has made no progress for {timeout:?}"));
            self.jobs.progress_at = Some(now);
            self.stop_all(&error);
        }
        while let Some((_, id)) = self.jobs.next_deadline().filter(|&(deadline, _)| deadline <= now)
        {
            self.jobs.set_deadline(id, None);
            match (self.jobs.get(id).is_some_and(|job| job.failure.is_some()), &self.connection) {
                (false, _) => self.stop(id, self.lateness("its deadline has passed")),
                // Only the end of the connection takes a copy back from the owner.
                (true, _) if self.copies.has_slice_of(id) => {
                    self.disconnect(late("the peer did not end a copy in time"), false);
                }
                (true, Ok(connection)) => self.rails.abandon(id, &connection.wire),
                (true, Err(_)) => {}
            }
        }
    }

    /// With what holds the peer up, if that is known.
    fn lateness(&self, what: impl Display) -> Error {
        match self.connection.as_ref().err().cloned().or_else(|| self.rails.why_none()) {
            Some(cause) => cause.causing(ErrorKind::TimedOut, what),
            None => late(what),
        }
    }

    /// When a turn is due even if nothing happens.
    pub(super) fn next_timer(&self) -> Option<Instant> {
        let can_link = self.connection.as_ref().is_ok_and(|it| it.peer_ports.is_some());
        let timers = [
            self.jobs.next_deadline().map(|(deadline, _)| deadline),
            self.rails.next_retry().filter(|_| can_link),
            Some(self.jobs.progress_at.unwrap_or_else(Instant::now) + self.context.timeouts.peer),
        ];
        timers.into_iter().flatten().min().filter(|_| self.has_jobs())
    }

    /// Starts a slice of at most `limit` bytes, if any can be.
    pub(super) fn next_slice(&mut self, limit: usize) -> Started {
        let Ok(connection) = &self.connection else { return Started::Nothing };
        // A batch would keep its link locked while their wakers run.
        if self.jobs.has_ended() {
            return Started::Other;
        }
        for index in 0..LOOKAHEAD {
            let Some((id, job)) = self.jobs.queued(index) else { break };
            let unposted = connection.grant(id.proof).and_then(|grant| job.next(id, grant, limit));
            let unposted =
                unposted.expect("a job is queued with a grant, and fails when that ends");
            let (started, end) =
                match self.copies.post(&unposted, &connection.wire, &mut self.rails.returns) {
                    Copied::Until(end) => (Started::Other, end),
                    Copied::Later => continue,
                    Copied::Never => match self.rails.prepare(&unposted) {
                        Some((batch, end)) => (Started::Batch(batch), end),
                        None => {
                            let Some(error) = self.rails.hopeless() else { continue };
                            self.stop(id, error);
                            return Started::Other;
                        }
                    },
                };
            // No fence stops a copy between GPUs, so only the owner knows whether it was in time.
            job.needs_confirmation |= matches!(started, Started::Other);
            job.posted(end);
            return started;
        }
        Started::Nothing
    }

    fn take_returns(&mut self) {
        let mut returns = mem::take(&mut self.rails.returns);
        for (slice, result) in returns.drain(..) {
            let Some(job) = self.jobs.get(slice.job) else { continue };
            job.slices_in_flight -= 1;
            match result.map_err(|error| job.lose(slice.range, error)) {
                Ok(()) => self.jobs.progress_at = None,
                Err(Some(error)) => self.stop(slice.job, error),
                Err(None) => {}
            }
            self.advance(slice.job);
        }
        self.rails.returns = returns;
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
            ..self.jobs.counters
        }
    }
}

fn late(reason: impl Display) -> Error {
    Error::new(ErrorKind::TimedOut, reason)
}
