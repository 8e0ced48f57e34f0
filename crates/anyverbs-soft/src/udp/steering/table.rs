//! Keeping the attached program in step with the members' claims.
//!
//! The last program attached wins. A member may read the claims, attach a stale program much later,
//! and be stopped before it can correct that, so it is marked busy meanwhile. A member that changes
//! its claim records who is busy, and keeps attaching until it has seen each of them idle.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;

use rustix::io::Errno;

use super::liveness::Liveness;
use super::membership::{Claim, Membership};
use super::program;
use crate::os::filter;

/// The group as we last saw it.
pub(super) struct Table {
    pub(super) liveness: Liveness,
    pub(super) membership: Membership,
    /// The others', by member id.
    claims: BTreeMap<u32, Claim>,
    /// Who may yet attach a program without our claim. Anyone may, if this is unknown.
    busy_members: Option<Vec<u32>>,
    /// The most members that a program may be choosing among.
    peak: u32,
    is_outdated: bool,
}

impl Table {
    pub(super) fn new(liveness: Liveness, membership: Membership) -> Self {
        Self {
            liveness,
            membership,
            claims: BTreeMap::new(),
            busy_members: None,
            peak: 0,
            is_outdated: true,
        }
    }

    /// How many there are, with us.
    pub(super) fn members(&self) -> u32 {
        self.liveness.others().len() as u32 + 1
    }

    pub(super) fn index(&self) -> Option<u32> {
        self.membership.own_claim().map(|claim| claim.index)
    }

    pub(super) fn claim(&mut self, index: u32) -> Result<(), Errno> {
        if self.index() == Some(index) {
            return Ok(());
        }
        self.busy_members = None;
        self.membership.claim(index)
    }

    /// The lowest index below ours that nobody claims.
    ///
    /// A claim is an upper bound. Without a hole, then, the others fill every place below our
    /// claim, and it is exact.
    pub(super) fn hole(&self) -> Option<u32> {
        let mut is_claimed = vec![false; self.index()? as usize];
        for claim in self.claims.values() {
            if let Some(place) = is_claimed.get_mut(claim.index as usize) {
                *place = true;
            }
        }
        is_claimed.iter().position(|is_claimed| !is_claimed).map(|hole| hole as u32)
    }

    /// Whether nobody claims a higher index, so that ours is the socket which a close moves.
    pub(super) fn is_last(&self) -> bool {
        self.claims.values().map(|claim| claim.index).max() <= self.index()
    }

    /// Reads the claims of the members that we watch, and returns whether they have changed.
    pub(super) fn read(&mut self) -> bool {
        let last = self.members() - 1;
        let claim = |id| {
            let newcomer = Claim { index: last, range: id, is_wanted: true };
            let likely = self.claims.get(&id).copied().unwrap_or(newcomer);
            Some((id, self.membership.claim_of(id, likely)?))
        };
        let claims = self.liveness.others().filter_map(claim).collect();
        std::mem::replace(&mut self.claims, claims) != self.claims
    }

    /// Notes the group's size. Requests that are steered to an index which is gone all reach one
    /// member, so when a quarter have left, everyone who can attaches.
    pub(super) fn count(&mut self) {
        self.peak = self.peak.max(self.members());
        self.is_outdated |= 4 * self.members() <= 3 * self.peak;
    }

    pub(super) fn mark_outdated(&mut self) {
        self.is_outdated = true;
    }

    pub(super) fn needs_attaching(&self) -> bool {
        self.is_outdated
            || self.busy_members.as_ref().is_none_or(|busy_members| !busy_members.is_empty())
    }

    /// Attaches a program for all present claims.
    pub(super) fn attach(&mut self, socket: BorrowedFd) -> Result<(), Errno> {
        self.attach_after(socket, || Ok(()))
    }

    /// The same, running `prepare` once every member has been connected to.
    pub(super) fn attach_after(
        &mut self,
        socket: BorrowedFd,
        prepare: impl FnOnce() -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        self.is_outdated = true;
        self.membership.set_busy(true)?;
        self.read_members();
        let attached = prepare().and_then(|()| {
            let claims =
                self.membership.own_claim().into_iter().chain(self.claims.values().copied());
            let routes = claims.filter(|claim| claim.is_wanted).map(|it| (it.range, it.index));
            filter::steer(socket, &program::build(routes, self.members()))
        });
        self.membership.set_busy(false).and(attached)?;
        self.peak = self.members();
        // If we were slow, we can repair the damage sooner than those who wait for us.
        self.liveness.read_events();
        self.is_outdated = self.read();
        Ok(())
    }

    fn read_members(&mut self) {
        let mut busy = Vec::new();
        for (id, is_busy) in self.membership.list() {
            self.liveness.add(id);
            busy.extend(is_busy.then_some(id));
        }
        busy.retain(|id| {
            self.busy_members.as_ref().is_none_or(|busy_members| busy_members.contains(id))
        });
        self.busy_members = Some(busy);
        self.read();
    }
}
