//! The jobs for one peer: the order in which they are posted, their deadlines, and their ends.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use super::job::{Job, Outcome, Work};
use crate::control::message::{Direction, JobId};
use crate::ticket::Proof;
use crate::{PeerReport, Result};

pub(super) struct Jobs {
    all: BTreeMap<JobId, Job>,
    /// Those with a grant and with bytes to post, oldest first.
    queue: VecDeque<JobId>,
    /// Those that wait for the rails to settle.
    pub(super) connects: BTreeSet<JobId>,
    deadlines: BTreeSet<(Instant, JobId)>,
    ended: Vec<(Arc<Outcome>, Result<()>)>,
    /// When a slice last landed, a job succeeded, a ticket was refused, or there was no job. It is
    /// absent until the poll in which that happened ends, so that a poll reads the clock only once.
    pub(super) progress_at: Option<Instant>,
    pub(super) counters: PeerReport,
}

impl Jobs {
    pub(super) fn new(peer: SocketAddr) -> Self {
        Self {
            all: BTreeMap::new(),
            queue: VecDeque::new(),
            connects: BTreeSet::new(),
            deadlines: BTreeSet::new(),
            ended: Vec::new(),
            progress_at: None,
            counters: PeerReport::new(peer),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub(super) fn add(&mut self, id: JobId, job: Job) {
        if self.is_empty() {
            self.progress_at = None;
        }
        self.all.insert(id, job);
    }

    pub(super) fn get(&mut self, id: JobId) -> Option<&mut Job> {
        self.all.get_mut(&id)
    }

    /// Oldest first.
    pub(super) fn ids(&self) -> Vec<JobId> {
        let mut ids = Vec::from_iter(self.all.keys().copied());
        ids.sort_unstable_by_key(|id| id.number);
        ids
    }

    pub(super) fn ids_with(&self, proof: Proof) -> impl Iterator<Item = JobId> {
        let [first, last] = [0, u64::MAX].map(|number| JobId { proof, number });
        self.all.range(first..=last).map(|(&id, _)| id)
    }

    pub(super) fn enqueue(&mut self, id: JobId) {
        let Some(job) = self.all.get_mut(&id).filter(|job| !job.is_queued) else { return };
        job.is_queued = true;
        if job.lost.is_empty() { self.queue.push_back(id) } else { self.queue.push_front(id) }
    }

    /// The job at this place in the queue, once those with nothing to post have left it.
    pub(super) fn queued(&mut self, index: usize) -> Option<(JobId, &mut Job)> {
        loop {
            let id = *self.queue.get(index)?;
            match self.all.get_mut(&id) {
                Some(job) if job.unposted().is_some() => {
                    return self.all.get_mut(&id).map(|job| (id, job));
                }
                Some(job) => job.is_queued = false,
                None => {}
            }
            self.queue.remove(index);
        }
    }

    /// Forgets what was asked or granted on a connection that has ended.
    pub(super) fn rewind(&mut self) {
        self.queue.clear();
        self.connects.clear();
        for job in self.all.values_mut() {
            (job.is_queued, job.awaits_answer) = (false, false);
        }
    }

    pub(super) fn set_deadline(&mut self, id: JobId, deadline: Option<Instant>) {
        let Some(job) = self.all.get_mut(&id) else { return };
        if let Some(earlier) = mem::replace(&mut job.deadline, deadline) {
            self.deadlines.remove(&(earlier, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }

    pub(super) fn next_deadline(&self) -> Option<(Instant, JobId)> {
        self.deadlines.first().copied()
    }

    /// Its memory is let go before the program learns of the end.
    pub(super) fn end(&mut self, id: JobId, result: Result<()>) {
        self.set_deadline(id, None);
        self.connects.remove(&id);
        let Some(Job { work, outcome, .. }) = self.all.remove(&id) else { return };
        let (peer, counters) = (self.counters.address, &mut self.counters);
        let result = result.and_then(|()| match &work {
            Work::Move { direction: Direction::Write, layout, .. } => {
                counters.bytes_written += layout.len() as u64;
                Ok(())
            }
            Work::Move { region, layout, .. } => {
                region.flush().map(|()| counters.bytes_read += layout.len() as u64)
            }
            _ => Ok(()),
        });
        let result = result.map_err(|error| error.during(work.action(peer)).with_peer(peer));
        if let Err(error) = &result {
            tracing::debug!(%error, "a transfer has failed");
            counters.failed += 1;
        } else {
            counters.succeeded += 1;
            self.progress_at = None;
        }
        self.ended.push((outcome, result));
    }

    pub(super) fn has_ended(&self) -> bool {
        !self.ended.is_empty()
    }

    pub(super) fn take_ended(&mut self) -> Vec<(Arc<Outcome>, Result<()>)> {
        mem::take(&mut self.ended)
    }
}
