//! Which holder has which lease open. A revocation ends when no holder has.

use std::collections::HashMap;
use std::mem;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use super::holder::Holder;
use super::status::Status;
use crate::control::Wire;
use crate::control::message::{Direction, JobId, Refusal, Reply};
use crate::region::Region;
use crate::ticket::Proof;
use crate::{Error, Report, Result};

#[derive(Default)]
pub(super) struct Ledger {
    leases: HashMap<u64, Lease>,
    next_lease: u64,
    holders: HashMap<u64, Holder>,
    fences: u64,
    is_closed: bool,
    changed: Vec<Arc<Status>>,
    fenced: Vec<Holder>,
}

struct Lease {
    proof: Proof,
    region: Arc<Region>,
    status: Arc<Status>,
    holders: Vec<u64>,
    is_revoking: bool,
    /// Set if a device would not fence a holder.
    failure: Option<Error>,
}

impl Ledger {
    /// The statuses to notify and the holders to drop.
    pub(super) fn take_deferred(&mut self) -> (Vec<Arc<Status>>, Vec<Holder>) {
        (mem::take(&mut self.changed), mem::take(&mut self.fenced))
    }

    pub(super) fn next_lease(&mut self) -> u64 {
        self.next_lease += 1;
        self.next_lease
    }

    pub(super) fn add_lease(
        &mut self,
        proof: Proof,
        region: &Arc<Region>,
        status: &Arc<Status>,
    ) -> Result<()> {
        if self.is_closed {
            return Err(Error::closed());
        }
        let (region, status) = (region.clone(), status.clone());
        let lease =
            Lease { proof, region, status, holders: Vec::new(), is_revoking: false, failure: None };
        self.leases.insert(proof.lease, lease);
        Ok(())
    }

    fn lease(&self, proof: Proof) -> Result<&Lease, Refusal> {
        match self.leases.get(&proof.lease) {
            Some(lease) if lease.proof != proof => Err(Refusal::Forged),
            Some(lease) if !lease.is_revoking => Ok(lease),
            _ if (1..=self.next_lease).contains(&proof.lease) => Err(Refusal::Revoked),
            _ => Err(Refusal::Forged),
        }
    }

    /// The memory of a live lease that allows `direction`.
    pub(super) fn region(
        &self,
        proof: Proof,
        direction: Direction,
    ) -> Result<&Arc<Region>, Refusal> {
        let lease = self.lease(proof)?;
        lease
            .status
            .access
            .contains(direction.access())
            .then_some(&lease.region)
            .ok_or(Refusal::Forged)
    }

    /// Returns whether this has begun to wait for holders.
    pub(super) fn ask_for_release(&mut self, id: u64) -> bool {
        let Some(lease) = self.leases.get_mut(&id).filter(|it| !it.is_revoking) else {
            return false;
        };
        lease.is_revoking = true;
        for holder in &lease.holders {
            self.holders[holder].wire.send(&Reply::Revoke(lease.proof));
        }
        !self.end_if_released(id)
    }

    fn end_if_released(&mut self, id: u64) -> bool {
        let is_released =
            self.leases.get(&id).is_some_and(|it| it.is_revoking && it.holders.is_empty());
        if is_released && let Some(Lease { region, status, failure, .. }) = self.leases.remove(&id)
        {
            // The program's own reference is to be the last, and it goes once the status is set.
            drop(region);
            status.set_revoked(failure.map_or(Ok(()), |error| Err(error.during("revoke a lease"))));
            self.changed.push(status);
            tracing::debug!(lease = id, "revoked");
        }
        is_released
    }

    pub(super) fn fence_holders_of(&mut self, id: u64) {
        for holder in self.leases.get(&id).map(|lease| lease.holders.clone()).unwrap_or_default() {
            let address = self.holders[&holder].counters.address;
            tracing::warn!(lease = id, holder = %address, "cutting off a holder that has not confirmed a revocation");
            self.fences += 1;
            self.fence(holder);
        }
    }

    /// Ends all access of a holder, which thereby releases its leases.
    pub(super) fn fence(&mut self, id: u64) {
        let Some(mut holder) = self.holders.remove(&id) else { return };
        let failure = holder.fence().err();
        for &lease in &holder.leases {
            self.remove_holder_of(lease, id, failure.clone());
        }
        self.fenced.push(holder);
    }

    fn remove_holder_of(&mut self, id: u64, holder: u64, failure: Option<Error>) {
        if let Some(lease) = self.leases.get_mut(&id) {
            lease.holders.retain(|&it| it != holder);
            lease.failure = lease.failure.take().or(failure);
            self.end_if_released(id);
        }
    }

    /// Makes a stranger a holder, if its ticket is valid.
    pub(super) fn admit(
        &mut self,
        id: u64,
        proof: Proof,
        wire: &Arc<Wire>,
        address: SocketAddr,
    ) -> Result<(), Refusal> {
        self.lease(proof)?;
        self.fence(id);
        self.holders.insert(id, Holder::new(wire.clone(), address));
        Ok(())
    }

    /// Whether the holder's connection is still this one. The methods below need that.
    pub(super) fn is_current(&self, id: u64, wire: &Arc<Wire>) -> bool {
        self.holders.get(&id).is_some_and(|holder| Arc::ptr_eq(&holder.wire, wire))
    }

    pub(super) fn holder(&mut self, id: u64) -> &mut Holder {
        self.holders.get_mut(&id).expect("the holder is current")
    }

    pub(super) fn open(&mut self, holder: u64, proof: Proof) -> Reply {
        let grant = match self.lease(proof) {
            Ok(lease) => lease.region.grant(lease.status.wants_reports),
            Err(refusal) => return Reply::Refuse(proof, refusal),
        };
        if self.holder(holder).leases.insert(proof.lease) {
            self.leases.entry(proof.lease).and_modify(|lease| lease.holders.push(holder));
        }
        Reply::Grant(proof, grant)
    }

    pub(super) fn release(&mut self, holder: u64, lease: u64) {
        self.holder(holder).leases.remove(&lease);
        self.remove_holder_of(lease, holder, None);
    }

    pub(super) fn report(
        &mut self,
        holder: u64,
        proof: Proof,
        direction: Direction,
        ranges: Vec<Range<usize>>,
    ) -> Result<(), Refusal> {
        let (region, status) = (self.region(proof, direction)?, self.lease(proof)?.status.clone());
        if !ranges.iter().all(|range| range.start < range.end && range.end <= status.len) {
            return Err(Refusal::Forged);
        }
        let bytes = ranges.iter().fold(0_u64, |sum, range| sum.wrapping_add(range.len() as u64));
        status.add_moved(direction, ranges, || region.flush());
        self.changed.push(status);
        let counters = &mut self.holder(holder).counters;
        let counter = match direction {
            Direction::Write => &mut counters.bytes_written,
            Direction::Read => &mut counters.bytes_read,
        };
        *counter = counter.wrapping_add(bytes);
        Ok(())
    }

    pub(super) fn notice(
        &mut self,
        holder: u64,
        job: JobId,
        notice: Vec<u8>,
    ) -> Result<(), Refusal> {
        let status = self.lease(job.proof)?.status.clone();
        status.add_notice(holder, job.number, notice)?;
        self.changed.push(status);
        Ok(())
    }

    pub(super) fn close(&mut self) {
        self.is_closed = true;
        Vec::from_iter(self.holders.keys().copied()).into_iter().for_each(|id| self.fence(id));
        for id in Vec::from_iter(self.leases.keys().copied()) {
            self.ask_for_release(id);
        }
    }

    pub(super) fn explain(&self, report: &mut Report) {
        report.holders = self.holders.values().map(Holder::report).collect();
        report.holders.sort_by_key(|holder| holder.address);
        (report.leases, report.fences) = (self.leases.len(), self.fences);
    }
}
