//! Waiting until guests can no longer touch memory that has been withdrawn.
//!
//! A turn in a lane is short, so this mostly waits for its end. A slow turn is revoked, and counts
//! as ended once `/proc` shows that its thread can store nothing more.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::Host;
use super::guest::Guest;
use crate::error::Result;
use crate::os::threads::{ThreadStatus, Threads};
use crate::os::{Shared, unpoisoned};
use crate::shm::{AccessSlot, AccessTarget, Arena, ArenaFile, GuestArea};

/// How long the owner spins before it sleeps.
const SPIN: Duration = Duration::from_micros(20);
/// A turn that lasts this long is revoked.
const SLOW: Duration = Duration::from_millis(2);

/// A guest's means of reaching our memory. It is dropped once the guest has left.
pub(super) struct GuestAccess {
    arena: Arc<Arena>,
    area: Arc<Shared<GuestArea>>,
    threads: Threads,
    /// By lane, the name and length of the allocation that its last revoked turn was reading.
    /// That read may go on after the allocation is freed, and so bring pages back.
    abandoned_reads: Mutex<Vec<(usize, (u64, u64))>>,
}

impl GuestAccess {
    /// A file for [`Self::new`], to give to the guest as well.
    pub(super) fn create_file() -> Result<ArenaFile> {
        Ok(ArenaFile::create("anyverbs-lanes", size_of::<GuestArea>() as u64)?)
    }

    pub(super) fn new(host: &Host, file: &ArenaFile, threads: Threads) -> Result<Self> {
        let (arena, area) = (Arc::clone(&host.arena), Arc::new(file.map(0)?));
        arena.add_guest(Arc::clone(&area));
        Ok(Self { arena, area, threads, abandoned_reads: Mutex::default() })
    }

    pub(super) fn maps_memory(&self) -> bool {
        self.area.maps_memory.load(Ordering::SeqCst) != 0
    }

    fn abandon_read(&self, lane: usize, allocation: (u64, u64)) {
        let mut reads = unpoisoned(self.abandoned_reads.lock());
        for (_, (name, len)) in reads.extract_if(.., |(earlier, _)| *earlier == lane) {
            self.arena.sweep(name, len);
        }
        reads.push((lane, allocation));
    }
}

impl Drop for GuestAccess {
    fn drop(&mut self) {
        self.arena.remove_guest(&self.area);
        for &(_, (name, len)) in unpoisoned(self.abandoned_reads.get_mut()).iter() {
            self.arena.sweep(name, len);
        }
    }
}

/// A turn that was in progress when the wait began.
struct Pending {
    guest: Arc<Guest>,
    lane: usize,
    turn: u32,
    /// Its thread at the last look since it was revoked.
    seen: Option<ThreadStatus>,
}

impl Pending {
    fn lane(&self) -> &AccessSlot {
        &self.guest.access.area.lanes.0[self.lane]
    }

    fn has_ended(&self) -> bool {
        self.lane().holder() != Some(self.turn)
    }

    /// Revokes the turn, and returns whether it must still be waited for.
    fn revoke(
        &mut self,
        host: &Host,
        extent_of: impl Fn(u32) -> Option<(u64, u64)>,
        matters: impl Fn(AccessTarget) -> bool,
    ) -> bool {
        let (lane, access) = (self.lane(), &self.guest.access);
        let is_staged = lane.revoke(self.turn);
        let Some(thread) = lane.thread(self.turn) else { return false };
        let target = lane.target();
        let now = host.reserve.attempt(|| access.threads.status(thread)).ok();
        if let Some(allocation) = extent_of(target.key).filter(|_| !target.writes) {
            access.abandon_read(self.lane, allocation);
        }
        if self.seen.zip(now).is_some_and(|(before, now)| is_fenced(before, now, is_staged)) {
            lane.mark_fenced(self.turn);
            return false;
        }
        // A revoked reader throws away what it has read. It gets its second look only so that a
        // stopped one does not delay every later wait.
        let is_first_look = std::mem::replace(&mut self.seen, now).is_none() && now.is_some();
        is_first_look || (target.writes && matters(target))
    }
}

/// Whether a thread that was seen twice since its turn was revoked can store nothing more.
fn is_fenced(before: ThreadStatus, now: ThreadStatus, is_staged: bool) -> bool {
    // A thread shows as asleep just before it leaves its CPU, and may be woken before it has. So
    // one look does not show that its sequence will restart.
    let will_restart = before.switches != now.switches || !(before.is_runnable || now.is_runnable);
    // A copy that has entered the kernel goes on to its end.
    will_restart && (now.is_stopped || !is_staged)
}

/// Waits for the copy that the kernel is making for a turn, or cancels it if its thread is stopped.
fn end_kernel_copy(host: &Host, guest: &Guest, lane: &AccessSlot, turn: u32) {
    let start = Instant::now();
    while lane.is_staged(turn) {
        if lane.is_revoked(turn) || start.elapsed() >= SLOW {
            lane.revoke(turn);
            let status = |id| host.reserve.try_attempt(|| guest.access.threads.status(id)).ok();
            let is_stopped = || lane.thread(turn).and_then(status).is_some_and(|it| it.is_stopped);
            // A revoked reader throws away what it has read.
            if !lane.target().writes || guest.has_left() || is_stopped() {
                return;
            }
        }
        thread::sleep((start.elapsed() / 4).clamp(SPIN, SLOW));
    }
}

impl Host {
    /// Runs `work` while the kernel copies nothing for any guest. This does not allocate, and waits
    /// for nobody who does.
    pub(crate) fn without_kernel_copies(&self, work: impl FnOnce()) {
        self.directory.suspend_kernel_copies(|| {
            self.inbound.for_each_without_allocating(|guest| {
                for (lane, turn) in guest.access.area.lanes.in_progress() {
                    end_kernel_copy(self, guest, &guest.access.area.lanes.0[lane], turn);
                }
            });
            work();
        });
    }

    /// Ends the accesses by peers that `matters` selects. The caller has withdrawn the key or
    /// closed the inbox that allowed them, and holds no access slot itself. `extent_of` gives the
    /// name and length of the allocation that holds a key's region.
    pub(crate) fn quiesce(
        &self,
        extent_of: impl Fn(u32) -> Option<(u64, u64)>,
        matters: impl Fn(AccessTarget) -> bool,
    ) {
        let mut pending = Vec::new();
        for guest in
            self.inbound.matching(|guest| guest.access.area.lanes.in_progress().next().is_some())
        {
            let of = |(lane, turn)| Pending { guest: Arc::clone(&guest), lane, turn, seen: None };
            pending.extend(guest.access.area.lanes.in_progress().map(of));
        }
        let mut start = None;
        while !pending.is_empty() {
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            if waited < SPIN {
                hint::spin_loop();
            } else {
                thread::sleep((waited / 4).min(SLOW));
            }
            pending.retain_mut(|it| {
                !it.has_ended()
                    && (waited < SPIN || !it.guest.has_left())
                    && (waited < SLOW || it.revoke(self, &extent_of, &matters))
            });
        }
    }
}
