//! The process's registered regions, and how access to them is taken back.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use anyverbs_sys::*;
use rustix::io::Errno;

use super::file::Files;
use super::grant::REMOTE_WRITES;
use super::keys::KeyTable;
use super::window::Window;
use super::{Allocation, Denial, Grant, Sge, monitor};
use crate::error::{Error, Result, announce, known_bits};
use crate::limits::{CHECK, MAX_MR_SIZE};
use crate::node::Node;
use crate::os::{Registered, Span, unpoisoned};
use crate::shm::{Home, Listing};

/// What one key gives access to. A window is a region too, made anew at each binding.
pub(crate) struct Region {
    /// Both the lkey and the rkey.
    pub(crate) key: u32,
    pub(crate) grant: Grant,
    /// The context that registered it.
    pub(crate) context: u64,
    pub(super) memory: Registered,
    pub(super) window: Option<Window>,
    /// How many windows are bound to it.
    pub(super) windows: AtomicU32,
    home: Option<Arc<Allocation>>,
    withdrawn: AtomicBool,
    is_death_reported: AtomicBool,
    /// The numbers of the queue pairs whose caches hold this region.
    users: Mutex<HashSet<u32>>,
}

impl Region {
    pub(super) fn new(key: u32, context: u64, memory: Registered, grant: Grant) -> Self {
        Self {
            key,
            grant,
            context,
            memory,
            window: None,
            windows: 0.into(),
            home: None,
            withdrawn: false.into(),
            is_death_reported: false.into(),
            users: Mutex::default(),
        }
    }

    /// Checks the arguments of a registration.
    pub(crate) fn check(iova: u64, len: usize, access: ibv_access_flags) -> Result<()> {
        const OPTIONAL: u32 = (1 << 30) - IBV_ACCESS_OPTIONAL_FIRST;
        if access & (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT) != 0 {
            return Err(Error::unsupported("flush access"));
        }
        known_bits("access", access, (IBV_ACCESS_FLUSH_GLOBAL - 1) | OPTIONAL)?;
        if access & REMOTE_WRITES != 0 && access & IBV_ACCESS_LOCAL_WRITE == 0 {
            return Err(Error::invalid(
                "remote write and atomic access need local write access too",
            ));
        }
        if (iova, len) == (0, usize::MAX) && access & IBV_ACCESS_ON_DEMAND != 0 {
            // The whole address space.
            return Ok(());
        }
        Ok(CHECK.at_most("length", len, MAX_MR_SIZE.min(u64::MAX - iova))?)
    }

    /// The bytes of an access that the grant has allowed.
    #[inline(always)]
    pub(super) fn span(
        &self,
        offset: u64,
        len: u32,
        access: ibv_access_flags,
    ) -> Result<Span<'_>, Denial> {
        let writes = access & (IBV_ACCESS_LOCAL_WRITE | REMOTE_WRITES) != 0;
        self.memory.get(offset as usize, len as usize, writes).ok_or_else(|| self.absence())
    }

    /// The bytes that an entry with its key names, if a queue pair of `pd` may `access` them.
    #[inline(always)]
    pub(crate) fn local_span(
        &self,
        pd: u32,
        sge: Sge,
        access: ibv_access_flags,
    ) -> Result<Span<'_>, Denial> {
        self.span(self.grant.check((pd, 0), access, sge.addr, sge.len.into())?, sge.len, access)
    }

    #[cold]
    pub(super) fn absence(&self) -> Denial {
        if self.memory.is_marked_dead() && !self.is_death_reported.swap(true, Ordering::Relaxed) {
            let (key, len, address) = (self.key, self.grant.len, self.memory.address());
            announce(format_args!(
                "cannot use the key {key:#x} for the {len} bytes at {address:#x}: the region's \
                 memory was freed or unmapped while it was registered; deregister before freeing"
            ));
        }
        if self.memory.copier().is_some() { Denial::Indirect } else { Denial::Unmapped }
    }

    /// Whether any of its memory has been unmapped. That of an on-demand region may be.
    #[inline(always)]
    pub(crate) fn is_dead(&self) -> bool {
        self.memory.is_dead()
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Ordering::Relaxed)
    }

    /// Whether peers may find it. The addresses of a null region or a GPU's name nothing to them.
    pub(super) fn is_listed(&self) -> bool {
        self.memory.has_address()
    }

    /// Whether a receiver is to fetch a piece itself. `reaches` says that it can do so through the
    /// kernel, and `is_long` that even that would pay.
    pub(crate) fn lends(&self, reaches: bool, is_long: bool) -> bool {
        match &self.home {
            // The receiver may be unable to open a file.
            Some(home) => reaches || !home.is_file(),
            None => reaches && is_long && self.is_listed(),
        }
    }

    /// Notes that a queue pair caches the region, unless deregistration has begun.
    pub(super) fn add_user(&self, qp_num: u32) -> bool {
        let mut users = unpoisoned(self.users.lock());
        !self.is_withdrawn() && {
            users.insert(qp_num);
            true
        }
    }

    pub(super) fn remove_user(&self, qp_num: u32) {
        unpoisoned(self.users.lock()).remove(&qp_num);
    }
}

/// A process's regions and library memory.
pub(crate) struct Memory {
    pub(super) regions: KeyTable,
    /// Held while a window is bound or unbound, and while a region is found to have none. It
    /// has the queue pair's number and the key of each type 2 window that serves one.
    pub(super) binding: Mutex<BTreeSet<(u32, u32)>>,
    /// By address.
    allocations: RwLock<BTreeMap<u64, Arc<Allocation>>>,
    pub(super) files: Files,
}

impl Memory {
    pub(crate) fn new() -> Self {
        Self {
            regions: KeyTable::default(),
            binding: Mutex::default(),
            allocations: RwLock::default(),
            files: Files::default(),
        }
    }

    pub(super) fn region(&self, key: u32) -> Option<Arc<Region>> {
        self.regions.get(key).filter(|region| region.key == key)
    }

    /// The library memory that holds all of a range, and the range's place in it.
    fn home_of(&self, address: u64, len: u64) -> Option<(Arc<Allocation>, Home)> {
        let allocations = unpoisoned(self.allocations.read());
        let (_, allocation) = allocations.range(..=address).next_back()?;
        allocation.home_of(address, len).map(|home| (Arc::clone(allocation), home))
    }

    pub(crate) fn is_library(&self, address: u64, len: u64) -> bool {
        self.home_of(address, len).is_some()
    }

    /// The name and length of the part of the arena that holds a region.
    pub(crate) fn extent_of(&self, key: u32) -> Option<(u64, u64)> {
        self.region(key)?.home.as_ref()?.extent()
    }

    /// Checks a range of an on-demand region, and brings its pages in if `fault` says so.
    pub(crate) fn prefetch(
        &self,
        pd: u32,
        sge: Sge,
        access: ibv_access_flags,
        fault: bool,
    ) -> Result<()> {
        let refuse = |denial: Denial| Error::new(Errno::FAULT, denial.local());
        let region = self.region(sge.key).ok_or_else(|| refuse(Denial::Key))?;
        if region.grant.pd != pd {
            return Err(Error::new(Errno::PERM, Denial::Domain.local()));
        }
        if region.grant.access & IBV_ACCESS_ON_DEMAND == 0 {
            return Err(Error::invalid(format_args!(
                "the key {:#x} is not an on-demand region's",
                sge.key
            )));
        }
        let offset =
            region.grant.check((pd, 0), access, sge.addr, sge.len.into()).map_err(refuse)?;
        if fault {
            region.span(offset, sge.len, access).map_err(refuse)?;
        }
        Ok(())
    }
}

impl Node {
    pub(crate) fn allocate(&self, size: usize) -> Result<Arc<Allocation>> {
        Ok(self.adopt(Allocation::new(self, size)?))
    }

    /// Makes library memory of the regions that come to lie in `allocation`.
    pub(super) fn adopt(&self, allocation: Allocation) -> Arc<Allocation> {
        let (address, allocation) = (allocation.as_ptr().addr() as u64, Arc::new(allocation));
        unpoisoned(self.memory.allocations.write()).insert(address, Arc::clone(&allocation));
        allocation
    }

    /// The pages go when the last region in them does.
    pub(crate) fn free(&self, allocation: &Allocation) {
        unpoisoned(self.memory.allocations.write()).remove(&(allocation.as_ptr().addr() as u64));
    }

    pub(crate) fn register(
        &self,
        context: u64,
        memory: Registered,
        grant: Grant,
    ) -> Result<Arc<Region>> {
        let key = self.memory.regions.new_key()?;
        Ok(self.list(Region::new(key, context, memory, grant)))
    }

    /// Puts a region in the place of whatever has its index, and lets peers find it.
    pub(super) fn list(&self, mut region: Region) -> Arc<Region> {
        let (grant, address) = (region.grant, region.memory.address());
        let home;
        (region.home, home) = self.memory.home_of(address, grant.len).unzip();
        let region = Arc::new(region);
        self.memory.regions.put(Arc::clone(&region));
        let publish = || self.directory.publish(region.key, Listing { grant, home }, address);
        match (region.memory.placement(), region.bound_to()) {
            (Some(placement), None) => monitor::add(&region, placement, publish),
            (Some(placement), Some(whole)) => {
                monitor::add_window(&region, whole, placement, publish)
            }
            (None, _) if region.is_listed() => publish(),
            (None, _) => {}
        }
        region
    }

    /// Gives a region's key other memory or another grant.
    pub(crate) fn reregister(
        &self,
        old: &Region,
        memory: Registered,
        grant: Grant,
    ) -> Result<Arc<Region>> {
        self.withdraw(old)?;
        Ok(self.list(Region::new(old.key, old.context, memory, grant)))
    }

    pub(crate) fn deregister(&self, region: &Region) -> Result<()> {
        self.withdraw(region)?;
        self.memory.regions.remove(region.key);
        Ok(())
    }

    /// Takes back all that a context has registered or bound.
    pub(crate) fn deregister_all(&self, context: u64) {
        let is_window = |region: &Region| region.context == context && region.window.is_some();
        let windows: Vec<u32> =
            self.memory.regions.matching(is_window).iter().map(|it| it.key).collect();
        for key in windows {
            self.dealloc_window(key);
        }
        for region in self.memory.regions.matching(|region| region.context == context) {
            let _ = self.deregister(&region);
        }
    }

    /// Once this succeeds, nothing touches the region's memory.
    fn withdraw(&self, region: &Region) -> Result<()> {
        let users = {
            let _no_binding = unpoisoned(self.memory.binding.lock());
            if let windows @ 1.. = region.windows.load(Ordering::Relaxed) {
                let reason =
                    format!("windows are still bound to it ({windows}); unbind them first");
                return Err(Error::new(Errno::BUSY, reason));
            }
            let mut users = unpoisoned(region.users.lock());
            region.withdrawn.store(true, Ordering::Relaxed);
            std::mem::take(&mut *users)
        };
        self.directory.key(region.key).withdraw();
        for qp in users.into_iter().filter_map(|qp_num| self.qp(qp_num)) {
            qp.forget_region(region.key);
        }
        self.shut_out(|target| target.key == region.key);
        monitor::remove(region);
        Ok(())
    }
}
