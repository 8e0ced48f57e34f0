//! The holder's end of one control connection, and what has been asked or granted on it.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::job::{Job, Work};
use super::jobs::Jobs;
use crate::control::message::{Direction, Grant, JobId, Request};
use crate::control::{Inbox, Wire};
use crate::ticket::Proof;
use crate::{Error, Result, Ticket};

/// So that a report fits in a message.
const RANGES_PER_REPORT: usize = 8192;

pub(super) struct Connection {
    pub(super) wire: Arc<Wire>,
    pub(super) inbox: Inbox,
    /// How many ports the owner has, once it has accepted a ticket.
    pub(super) peer_ports: Option<usize>,
    leases: BTreeMap<Proof, Lease>,
    /// Those that have yet to be sent, by their numbers.
    notices: BTreeMap<u64, JobId>,
    /// A lease remembers only our last notice, so one is unanswered at a time.
    sent_notice: Option<JobId>,
}

pub(super) enum Lease {
    Opening,
    Open(Grant),
    /// It is released once its last job has ended.
    Revoked,
}

impl Connection {
    pub(super) fn new(wire: &Arc<Wire>, name: u64) -> Self {
        wire.send(&Request::Hello(name));
        Self {
            wire: wire.clone(),
            inbox: Inbox::default(),
            peer_ports: None,
            leases: BTreeMap::new(),
            notices: BTreeMap::new(),
            sent_notice: None,
        }
    }

    /// Opens it, if it is not known.
    pub(super) fn lease(&mut self, proof: Proof) -> &Lease {
        self.leases.entry(proof).or_insert_with(|| {
            self.wire.send(&Request::Open(proof));
            Lease::Opening
        })
    }

    pub(super) fn grant(&self, proof: Proof) -> Option<&Grant> {
        if let Some(Lease::Open(grant)) = self.leases.get(&proof) { Some(grant) } else { None }
    }

    pub(super) fn on_grant(&mut self, proof: Proof, grant: Grant) -> Result<()> {
        let is_whole = self.peer_ports.is_some_and(|ports| grant.is_whole(ports));
        match self.leases.get_mut(&proof) {
            Some(lease @ Lease::Opening) if is_whole => *lease = Lease::Open(grant),
            _ => return Err(Error::protocol("the peer has sent a faulty grant")),
        }
        Ok(())
    }

    pub(super) fn on_refuse(&mut self, proof: Proof) {
        self.leases.remove(&proof);
    }

    pub(super) fn on_revoke(&mut self, proof: Proof) {
        self.leases.insert(proof, Lease::Revoked);
    }

    /// Confirms a revocation, if there is one, for a ticket that has no job left.
    pub(super) fn release(&mut self, proof: Proof) {
        if let Some(Lease::Revoked) = self.leases.get(&proof) {
            self.leases.remove(&proof);
            self.wire.send(&Request::Release(proof));
        }
    }

    /// Tells the owner that the bytes of `ticket` have been moved, or only asks whether its lease lives.
    pub(super) fn report(&self, job: JobId, direction: Direction, ticket: Option<&Ticket>) {
        let whole = ticket.filter(|it| it.part_layout().is_none() && !it.is_empty());
        let part = ticket.and_then(Ticket::part_layout).into_iter().flat_map(|part| part.ranges());
        let (mut all, mut is_last) =
            (whole.map(|it| 0..it.len()).into_iter().chain(part).peekable(), false);
        while !is_last {
            let ranges = all.by_ref().take(RANGES_PER_REPORT).collect();
            is_last = all.peek().is_none();
            self.wire.send(&Request::Report { job, direction, ranges, is_last });
        }
    }

    pub(super) fn queue_notice(&mut self, id: JobId) {
        self.notices.insert(id.number, id);
    }

    pub(super) fn send_notice(&mut self, jobs: &mut Jobs) {
        while self.sent_notice.is_none()
            && let Some((_, id)) = self.notices.pop_first()
        {
            if let Some(Job { work: Work::Notice(notice), awaits_answer, .. }) = jobs.get(id) {
                self.wire.send(&Request::Notice(id, notice.clone()));
                (self.sent_notice, *awaits_answer) = (Some(id), true);
            }
        }
    }

    pub(super) fn on_done(&mut self, id: JobId) {
        self.sent_notice.take_if(|sent| *sent == id);
    }
}
