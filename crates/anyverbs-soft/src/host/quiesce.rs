//! Waiting until inbound peers can no longer touch memory that has been withdrawn.
//!
//! An access is short, so this mostly waits for its end. A slow access is revoked, and counts as
//! ended once `/proc` shows that its thread can store nothing more.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{hint, thread};

use super::Host;
use super::inbound::InboundPeer;
use crate::error::Result;
use crate::os::threads::{ThreadStatus, Threads};
use crate::os::{Shared, unpoisoned};
use crate::shm::{AccessSlot, AccessTarget, Arena, ArenaFile, InboundArea};

/// How long the owner spins before it sleeps.
const SPIN: Duration = Duration::from_micros(20);
/// An access that lasts this long is revoked.
const SLOW: Duration = Duration::from_millis(2);

/// What an inbound peer uses to access our memory. It is dropped once the peer has left.
pub(super) struct InboundAccess {
    arena: Arc<Arena>,
    area: Arc<Shared<InboundArea>>,
    threads: Threads,
    /// By slot, the name and length of the allocation that its last revoked access was reading.
    /// That read may go on after the allocation is freed, and so bring pages back.
    abandoned_reads: Mutex<Vec<(usize, (u64, u64))>>,
}

impl InboundAccess {
    /// A file for [`Self::new`], to give to the peer as well.
    pub(super) fn create_file() -> Result<ArenaFile> {
        Ok(ArenaFile::create("anyverbs-lanes", size_of::<InboundArea>() as u64)?)
    }

    pub(super) fn new(host: &Host, file: &ArenaFile, threads: Threads) -> Result<Self> {
        let (arena, area) = (Arc::clone(&host.arena), Arc::new(file.map(0)?));
        arena.add_inbound(Arc::clone(&area));
        Ok(Self { arena, area, threads, abandoned_reads: Mutex::default() })
    }

    pub(super) fn maps_memory(&self) -> bool {
        self.area.maps_memory.load(Ordering::SeqCst) != 0
    }

    fn abandon_read(&self, slot: usize, allocation: (u64, u64)) {
        let mut reads = unpoisoned(self.abandoned_reads.lock());
        for (_, (name, len)) in reads.extract_if(.., |(earlier, _)| *earlier == slot) {
            self.arena.sweep(name, len);
        }
        reads.push((slot, allocation));
    }
}

impl Drop for InboundAccess {
    fn drop(&mut self) {
        self.arena.remove_inbound(&self.area);
        for &(_, (name, len)) in unpoisoned(self.abandoned_reads.get_mut()).iter() {
            self.arena.sweep(name, len);
        }
    }
}

/// An access that was in progress when the wait began.
struct Pending {
    peer: Arc<InboundPeer>,
    slot: usize,
    id: u32,
    /// Its thread's status when that was last read, after the revocation.
    seen: Option<ThreadStatus>,
}

impl Pending {
    fn slot(&self) -> &AccessSlot {
        &self.peer.access.area.slots.0[self.slot]
    }

    fn has_ended(&self) -> bool {
        self.slot().holder() != Some(self.id)
    }

    /// Revokes the access, and returns whether it must still be waited for.
    fn revoke(
        &mut self,
        host: &Host,
        extent_of: impl Fn(u32) -> Option<(u64, u64)>,
        matters: impl Fn(AccessTarget) -> bool,
    ) -> bool {
        let (slot, access) = (self.slot(), &self.peer.access);
        let is_staged = slot.revoke(self.id);
        let Some(thread) = slot.thread(self.id) else { return false };
        let target = slot.target();
        let now = host.reserve.attempt(|| access.threads.status(thread)).ok();
        if let Some(allocation) = extent_of(target.key).filter(|_| !target.writes) {
            access.abandon_read(self.slot, allocation);
        }
        if self.seen.zip(now).is_some_and(|(before, now)| is_fenced(before, now, is_staged)) {
            slot.mark_fenced(self.id);
            return false;
        }
        // A revoked reader throws away what it has read. Its status is read a second time only so
        // that a stopped one does not delay every later wait.
        let is_first_reading = std::mem::replace(&mut self.seen, now).is_none() && now.is_some();
        is_first_reading || (target.writes && matters(target))
    }
}

/// Whether a thread that was seen twice since its access was revoked can store nothing more.
fn is_fenced(before: ThreadStatus, now: ThreadStatus, is_staged: bool) -> bool {
    // A thread shows as asleep just before it leaves its CPU, and may be woken before it has. So
    // one reading does not show that its sequence will restart.
    let will_restart = before.switches != now.switches || !(before.is_runnable || now.is_runnable);
    // A copy that has entered the kernel goes on to its end.
    will_restart && (now.is_stopped || !is_staged)
}

/// Waits for the copy that the kernel is making for an access, or cancels it if its thread is
/// stopped.
fn end_kernel_copy(host: &Host, peer: &InboundPeer, slot: &AccessSlot, id: u32) {
    let start = Instant::now();
    while slot.is_staged(id) {
        if slot.is_revoked(id) || start.elapsed() >= SLOW {
            slot.revoke(id);
            let status = |id| host.reserve.try_attempt(|| peer.access.threads.status(id)).ok();
            let is_stopped = || slot.thread(id).and_then(status).is_some_and(|it| it.is_stopped);
            // A revoked reader throws away what it has read.
            if !slot.target().writes || peer.has_left() || is_stopped() {
                return;
            }
        }
        thread::sleep((start.elapsed() / 4).clamp(SPIN, SLOW));
    }
}

impl Host {
    /// Runs `work` while the kernel copies nothing for any peer. This does not allocate, and waits
    /// for nobody who does.
    pub(crate) fn without_kernel_copies(&self, work: impl FnOnce()) {
        self.directory.suspend_kernel_copies(|| {
            self.inbound.for_each_without_allocating(|peer| {
                for (slot, id) in peer.access.area.slots.in_progress() {
                    end_kernel_copy(self, peer, &peer.access.area.slots.0[slot], id);
                }
            });
            work();
        });
    }

    /// Ends the accesses by peers that `matters` selects. The caller has withdrawn the key or
    /// closed the RX segment that allowed them, and holds no access slot itself. `extent_of` gives
    /// the name and length of the allocation that holds a key's region.
    pub(crate) fn quiesce(
        &self,
        extent_of: impl Fn(u32) -> Option<(u64, u64)>,
        matters: impl Fn(AccessTarget) -> bool,
    ) {
        let mut pending = Vec::new();
        for peer in
            self.inbound.matching(|peer| peer.access.area.slots.in_progress().next().is_some())
        {
            let of = |(slot, id)| Pending { peer: Arc::clone(&peer), slot, id, seen: None };
            pending.extend(peer.access.area.slots.in_progress().map(of));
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
                    && (waited < SPIN || !it.peer.has_left())
                    && (waited < SLOW || it.revoke(self, &extent_of, &matters))
            });
        }
    }
}
