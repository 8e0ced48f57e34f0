//! Our mappings of peers' library memory, under one budget for the process.
//!
//! The budget is an eighth of `vm.max_map_count`. An owner logs what it frees, and its peers unmap
//! that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use rustix::process::Pid;

use super::Host;
use crate::os::fork::PerProcess;
use crate::os::{self, Mapping, Shared, Span, unpoisoned};
use crate::shm::{ArenaFile, ArenaHeader, FdRecord, InboundArea, ShmBacking};

/// How long unmapping waits for more of it, and for queue pairs that were busy.
const DELAY: Duration = Duration::from_millis(20);

static BUDGET: PerProcess<Budget> = PerProcess::new();

struct Budget {
    limit: usize,
    used: AtomicUsize,
    tables: Mutex<Vec<Weak<Mutex<Table>>>>,
}

impl Default for Budget {
    fn default() -> Self {
        Self { limit: os::max_map_count() / 8, used: 0.into(), tables: Mutex::default() }
    }
}

impl Budget {
    fn take(&self) -> bool {
        self.used.fetch_update(Relaxed, Relaxed, |it| (it < self.limit).then_some(it + 1)).is_ok()
    }

    /// Drops the older half of the mappings of the peer that has most.
    fn evict(&self) {
        let tables: Vec<_> =
            unpoisoned(self.tables.lock()).iter().flat_map(Weak::upgrade).collect();
        if let Some(table) = tables.iter().max_by_key(|it| unpoisoned(it.lock()).mappings.len()) {
            let mut table = unpoisoned(table.lock());
            table.evict_oldest(|len| len.div_ceil(2));
        }
    }
}

/// One allocation of a peer's. Queue pairs cache it, and drop it soon after it is evicted.
pub(crate) struct PeerMapping {
    mapping: Mapping,
    is_evicted: AtomicBool,
}

impl PeerMapping {
    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'_> {
        self.mapping.span()
    }

    pub(crate) fn is_evicted(&self) -> bool {
        self.is_evicted.load(Relaxed)
    }
}

impl Drop for PeerMapping {
    fn drop(&mut self) {
        BUDGET.get().used.fetch_sub(1, Relaxed);
    }
}

struct Table {
    host: Weak<Host>,
    /// By name, and so by age.
    mappings: BTreeMap<u64, Arc<PeerMapping>>,
    /// The files that we cannot open.
    refused: BTreeSet<u64>,
    /// How far we have read the peer's log of freed allocations.
    cursor: u64,
}

impl Table {
    fn evict(&mut self, name: u64) {
        self.refused.remove(&name);
        if let Some(Err(cached)) = self.mappings.remove(&name).map(Arc::try_unwrap) {
            cached.is_evicted.store(true, Relaxed);
            self.host.upgrade().inspect(Host::prune_mappings_soon);
        }
    }

    fn evict_oldest(&mut self, count: impl FnOnce(usize) -> usize) {
        let names: Vec<_> =
            self.mappings.keys().take(count(self.mappings.len())).copied().collect();
        names.into_iter().for_each(|name| self.evict(name));
    }
}

/// A peer's arena, and what we have mapped of it and of its sealed files.
pub(crate) struct PeerMemory {
    pub(crate) arena: ArenaFile,
    pub(crate) area: Shared<InboundArea>,
    pid: Option<Pid>,
    table: Arc<Mutex<Table>>,
    /// The indices in `area.segments` that are free again, and how many were ever used.
    segment_indices: Mutex<(Vec<usize>, usize)>,
}

impl PeerMemory {
    pub(super) fn new(
        host: &Host,
        arena: ArenaFile,
        area: Shared<InboundArea>,
        pid: Option<Pid>,
    ) -> Self {
        let (mappings, refused) = Default::default();
        let table =
            Arc::new(Mutex::new(Table { host: host.this.clone(), mappings, refused, cursor: 0 }));
        let mut tables = unpoisoned(BUDGET.get().tables.lock());
        tables.retain(|table| table.strong_count() > 0);
        tables.push(Arc::downgrade(&table));
        Self { arena, area, pid, table, segment_indices: Mutex::default() }
    }

    /// Gives nothing if we cannot open the memory, or have no room for it just now.
    #[cold]
    pub(crate) fn map(
        &self,
        header: &ArenaHeader,
        backing: ShmBacking,
    ) -> Option<Arc<PeerMapping>> {
        let known = |table: &Table| match table.mappings.get(&backing.offset) {
            None if !table.refused.contains(&backing.offset) => None,
            mapping => Some(mapping.cloned()),
        };
        let table = unpoisoned(self.table.lock());
        if let Some(known) = known(&table) {
            return known;
        }
        drop(table);
        self.area.maps_memory.store(1, SeqCst);
        self.unmap_freed(header);
        let budget = BUDGET.get();
        if budget.used.load(Relaxed) >= budget.limit {
            budget.evict();
        }

        let mut table = unpoisoned(self.table.lock());
        known(&table).unwrap_or_else(|| {
            budget.take().then_some(())?;
            let Some(mapping) = self.open(&mut table, backing) else {
                budget.used.fetch_sub(1, Relaxed);
                return None;
            };
            let mapping = mapping.unmapped_in_background();
            let mapping = Arc::new(PeerMapping { mapping, is_evicted: false.into() });
            table.mappings.insert(backing.offset, Arc::clone(&mapping));
            Some(mapping)
        })
    }

    fn open(
        &self,
        table: &mut Table,
        ShmBacking { offset: name, len, .. }: ShmBacking,
    ) -> Option<Mapping> {
        if !FdRecord::is_name(name) {
            return self.arena.map_bytes(name, len).ok();
        }
        let record = FdRecord::find(&self.arena, name)?;
        let mapping = self.pid.and_then(|pid| record.map(pid, len));
        table.refused.extend(mapping.is_none().then_some(name));
        mapping
    }

    /// Drops the mappings of what the peer has freed. A mapping of a file would keep its pages
    /// allocated.
    pub(super) fn unmap_freed(&self, header: &ArenaHeader) {
        let mut table = unpoisoned(self.table.lock());
        let mut cursor = table.cursor;
        if !header.freed.read(&mut cursor, |name| table.evict(name)) {
            table.refused.clear();
            table.evict_oldest(|all| all);
        }
        table.cursor = cursor;
    }

    /// Keeps the peer from reusing an RX segment's space, until [`Self::release_segment`].
    pub(crate) fn hold_segment(&self, name: u64) -> Option<usize> {
        let (free, used) = &mut *unpoisoned(self.segment_indices.lock());
        let fresh =
            || (*used < crate::shm::MAX_HELD_SEGMENTS).then(|| std::mem::replace(used, *used + 1));
        let index = free.pop().or_else(fresh)?;
        self.area.segments.publish(index, [name]);
        std::sync::atomic::fence(SeqCst);
        Some(index)
    }

    pub(crate) fn release_segment(&self, index: usize) {
        self.area.segments.withdraw(index);
        unpoisoned(self.segment_indices.lock()).0.push(index);
    }
}

/// The unmapping that is put off, so that it is done for many mappings at once.
#[derive(Default)]
pub(crate) struct Unmapping {
    /// Whether each job is due.
    prunes: AtomicBool,
    announces: AtomicBool,
    /// Has the QPs drop the evicted mappings. It returns false if one was busy.
    pub(crate) prune: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
}

impl Host {
    /// Runs `job` on the service thread, once for all who ask within [`DELAY`].
    fn soon(self: &Arc<Self>, is_due: fn(&Unmapping) -> &AtomicBool, job: fn(&Arc<Self>)) {
        if !is_due(&self.unmapping).swap(true, SeqCst) {
            let host = Arc::downgrade(self);
            self.service.set_alarm(DELAY, move || {
                if let Some(host) = host.upgrade() {
                    is_due(&host.unmapping).store(false, SeqCst);
                    job(&host);
                }
            });
        }
    }

    /// Has our QPs drop the evicted mappings.
    fn prune_mappings_soon(self: &Arc<Self>) {
        self.soon(
            |due| &due.prunes,
            |host| {
                if host.unmapping.prune.get().is_some_and(|prune| !prune()) {
                    host.prune_mappings_soon();
                }
            },
        );
    }

    /// Has the inbound peers unmap the allocation called `name`.
    pub(crate) fn announce_free(self: &Arc<Self>, name: u64) {
        self.arena.log_free(name);
        if !self.inbound.matching(|inbound| inbound.access.maps_memory()).is_empty() {
            self.soon(|due| &due.announces, |host| host.inbound.announce_freed_memory());
        }
    }
}
