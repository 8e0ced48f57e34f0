//! When a member probes, claims and attaches.
//!
//! A change in the group starts a series of reviews, ever further apart, which ends as soon as our
//! claim is known to be exact and attached. One review would not do: probes can be lost, and the
//! kernel may report a death just before it closes the dead member's socket.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::liveness::Liveness;
use super::membership::Membership;
use super::probe::Prober;
use super::table::Table;
use crate::host::handshake::RANGES;

/// A stopped member can leave a hole for ever, so a series probes for two seconds only.
const ROUNDS: u32 = 10;
/// How many rounds `join` spends on each thing that it waits for.
const JOINING_ROUNDS: u32 = 3;
const STRAY_CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// From two milliseconds to a second.
fn pause(round: u32) -> Duration {
    Duration::from_millis(2 << round.min(ROUNDS - 1))
}

pub(super) struct Member {
    table: Table,
    round: u32,
    next_review: Option<Instant>,
    next_stray_check: Instant,
    /// Whether this series began with a member's end.
    has_lost_member: bool,
}

impl Member {
    pub(super) fn new(topic: &str, range: u32, epoll: Arc<OwnedFd>) -> Result<Self, Errno> {
        let join_as = |id| {
            let liveness = Liveness::new(topic, id, Arc::clone(&epoll))?;
            Ok(Table::new(liveness, Membership::publish(topic, id, range)?))
        };
        let mut tables = (range..=RANGES).chain(1..range).map(join_as);
        let table =
            tables.find(|table| !matches!(table, Err(Errno::ADDRINUSE))).ok_or(Errno::BUSY)??;
        let now = Instant::now();
        Ok(Self {
            table,
            round: 0,
            next_review: Some(now),
            next_stray_check: now,
            has_lost_member: false,
        })
    }

    /// The descriptors by which the others know that we exist.
    pub(super) fn names(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.table.membership.names().chain([self.table.liveness.name()])
    }

    /// Binds the socket and has our range steered to it.
    pub(super) fn join(&mut self, prober: &Prober, lock: Option<OwnedFd>) -> Result<(), Errno> {
        // We connect to the others first, so that they notice if we end with the socket in the
        // group.
        self.table.attach_after(prober.socket(), || prober.bind())?;
        let expected = self.table.members() - 1;
        for round in 0..JOINING_ROUNDS {
            self.sweep(prober, round);
            prober.read_probes();
            if prober.bound().is_some_and(|bound| bound <= expected) {
                break;
            }
            thread::sleep(pause(0));
        }
        prober.read_probes();
        self.table.claim(prober.bound().unwrap_or(expected))?;
        self.table.attach(prober.socket())?;
        drop(lock);
        for round in 0..JOINING_ROUNDS {
            if self.table.needs_attaching() {
                thread::sleep(pause(2 * round));
                self.table.attach(prober.socket())?;
            }
        }
        Ok(())
    }

    /// Does what is due, and returns when more will be.
    pub(super) fn handle_events(
        &mut self,
        prober: &Prober,
        has_stray_packet: &AtomicBool,
    ) -> Option<Instant> {
        let now = Instant::now();
        self.table.liveness.read_events();
        self.handle_losses(now);
        if now >= self.next_stray_check && has_stray_packet.swap(false, Ordering::Relaxed) {
            self.next_stray_check = now + STRAY_CHECK_INTERVAL;
            self.sweep(prober, 0);
            self.table.mark_outdated();
            self.next_review = Some(now);
        }
        let has_moved = prober.bound().is_some_and(|bound| Some(bound) != self.table.index());
        if has_moved || self.next_review.is_some_and(|due| due <= now) {
            let is_done = self.review(prober) == Ok(true);
            self.next_review = (!is_done).then(|| Instant::now() + pause(self.round));
            self.round = if is_done { 0 } else { self.round.saturating_add(1) };
            self.has_lost_member &= !is_done;
            self.handle_losses(now);
        }
        if self.table.liveness.has_gaps() {
            self.next_review.get_or_insert(now + pause(ROUNDS));
        }
        let stray_check = has_stray_packet.load(Ordering::Relaxed).then_some(self.next_stray_check);
        self.next_review.into_iter().chain(stray_check).min()
    }

    fn handle_losses(&mut self, now: Instant) {
        self.table.count();
        if self.table.liveness.take_loss() {
            (self.round, self.next_review, self.has_lost_member) = (0, Some(now), true);
        }
    }

    /// Returns whether the series can end.
    fn review(&mut self, prober: &Prober) -> Result<bool, Errno> {
        self.table.liveness.reconnect();
        self.table.read();
        // Without probes, we can only do as the kernel does for one close.
        let guess = self.table.hole().filter(|_| self.has_lost_member && self.table.is_last());
        if let Some(index) = prober.bound().or(guess) {
            self.table.claim(index)?;
        }
        if self.table.needs_attaching() {
            self.table.attach(prober.socket())?;
        }
        let is_exact = prober.bound().is_some() && self.table.hole().is_none();
        let may_probe = !is_exact && self.round < ROUNDS;
        // The last member has most likely moved. The rest give it time to fill the hole.
        if may_probe && (self.table.is_last() || self.round % 3 == 2) {
            self.sweep(prober, self.round);
        }
        Ok(!may_probe && !self.table.needs_attaching())
    }

    fn sweep(&self, prober: &Prober, round: u32) {
        // Until a probe arrives, look ever further: the group may hold other programs' sockets.
        prober.sweep(prober.bound().unwrap_or(self.table.members() + 8 * round));
    }
}
