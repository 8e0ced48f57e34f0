//! The process's table of MRs, and how access to them is revoked.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, RwLock};

use anyverbs_sys::*;
use rustix::io::Errno;

use super::file::Files;
use super::keys::KeyTable;
use super::{Allocation, Region, monitor};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::os::{Registered, unpoisoned};
use crate::shm::{AccessTarget, MrEntry, ShmBacking};
use crate::types::{AccessError, MrPermissions, Sge};

/// Given a QP's number and a key, has that QP drop the MR from its cache.
type Evict<'a> = &'a dyn Fn(u32, u32);

/// A process's regions and library memory.
pub(crate) struct Memory {
    pub(super) host: Arc<Host>,
    pub(super) regions: KeyTable,
    /// Held while a window is bound or unbound, and while a region is found to have none. It
    /// has the queue pair's number and the key of each type 2 window that serves one.
    pub(super) binding: Mutex<BTreeSet<(u32, u32)>>,
    /// By address.
    allocations: RwLock<BTreeMap<u64, Arc<Allocation>>>,
    pub(super) files: Files,
}

impl Memory {
    pub(crate) fn new(host: &Arc<Host>) -> Self {
        Self {
            host: Arc::clone(host),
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
    fn backing_of(&self, address: u64, len: u64) -> Option<(Arc<Allocation>, ShmBacking)> {
        let allocations = unpoisoned(self.allocations.read());
        let (_, allocation) = allocations.range(..=address).next_back()?;
        allocation.backing_of(address, len).map(|backing| (Arc::clone(allocation), backing))
    }

    pub(crate) fn is_library(&self, address: u64, len: u64) -> bool {
        self.backing_of(address, len).is_some()
    }

    /// Ends the peers' accesses that `matters` selects, as [`Host::quiesce`] does.
    pub(crate) fn quiesce(&self, matters: impl Fn(AccessTarget) -> bool) {
        self.host.quiesce(|key| self.region(key)?.backing.as_ref()?.extent(), matters);
    }

    /// Checks a range of an on-demand region, and brings its pages in if `fault` says so.
    pub(crate) fn prefetch(
        &self,
        pd: u32,
        sge: Sge,
        access: ibv_access_flags,
        fault: bool,
    ) -> Result<()> {
        let refuse = |error: AccessError| Error::new(Errno::FAULT, error.local());
        let region = self.region(sge.key).ok_or_else(|| refuse(AccessError::Key))?;
        if region.permissions.pd != pd {
            return Err(Error::new(Errno::PERM, AccessError::Domain.local()));
        }
        if region.permissions.access & IBV_ACCESS_ON_DEMAND == 0 {
            return Err(Error::invalid(format_args!(
                "the key {:#x} is not an on-demand region's",
                sge.key
            )));
        }
        let offset =
            region.permissions.check((pd, 0), access, sge.addr, sge.len.into()).map_err(refuse)?;
        if fault {
            region.span(offset, sge.len, access).map_err(refuse)?;
        }
        Ok(())
    }

    pub(crate) fn allocate(&self, size: usize) -> Result<Arc<Allocation>> {
        Ok(self.adopt(Allocation::new(&self.host, size)?))
    }

    /// Makes `allocation` library memory, for the regions that are later registered in it.
    pub(super) fn adopt(&self, allocation: Allocation) -> Arc<Allocation> {
        let (address, allocation) = (allocation.as_ptr().addr() as u64, Arc::new(allocation));
        unpoisoned(self.allocations.write()).insert(address, Arc::clone(&allocation));
        allocation
    }

    /// The pages go when the last region in them does.
    pub(crate) fn free(&self, allocation: &Allocation) {
        unpoisoned(self.allocations.write()).remove(&(allocation.as_ptr().addr() as u64));
    }

    pub(crate) fn register(
        &self,
        context: u64,
        memory: Registered,
        permissions: MrPermissions,
    ) -> Result<Arc<Region>> {
        let key = self.regions.new_key()?;
        Ok(self.list(Region::new(key, context, memory, permissions)))
    }

    /// Puts a region in the place of whatever has its index, and lets peers find it.
    pub(super) fn list(&self, mut region: Region) -> Arc<Region> {
        let (permissions, address) = (region.permissions, region.memory.address());
        let backing;
        (region.backing, backing) = self.backing_of(address, permissions.len).unzip();
        let region = Arc::new(region);
        self.regions.put(Arc::clone(&region));
        let publish =
            || self.host.directory.publish(region.key, MrEntry { permissions, backing }, address);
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

    /// Gives a region's key other memory or other permissions.
    pub(crate) fn reregister(
        &self,
        old: &Region,
        memory: Registered,
        permissions: MrPermissions,
        evict: Evict,
    ) -> Result<Arc<Region>> {
        self.withdraw(old, evict)?;
        Ok(self.list(Region::new(old.key, old.context, memory, permissions)))
    }

    pub(crate) fn deregister(&self, region: &Region, evict: Evict) -> Result<()> {
        self.withdraw(region, evict)?;
        self.regions.remove(region.key);
        Ok(())
    }

    /// Deregisters all that a context has registered or bound.
    pub(crate) fn deregister_all(&self, context: u64, evict: Evict) {
        let is_window = |region: &Region| region.context == context && region.window.is_some();
        let windows: Vec<u32> = self.regions.matching(is_window).iter().map(|it| it.key).collect();
        for key in windows {
            self.dealloc_window(key);
        }
        for region in self.regions.matching(|region| region.context == context) {
            let _ = self.deregister(&region, evict);
        }
    }

    /// Once this succeeds, nothing touches the region's memory.
    fn withdraw(&self, region: &Region, evict: Evict) -> Result<()> {
        let users = {
            let _no_binding = unpoisoned(self.binding.lock());
            if let windows @ 1.. = region.windows.load(Ordering::Relaxed) {
                let reason =
                    format!("windows are still bound to it ({windows}); unbind them first");
                return Err(Error::new(Errno::BUSY, reason));
            }
            region.withdraw()
        };
        self.host.directory.key(region.key).withdraw();
        users.into_keys().for_each(|qp_num| evict(qp_num, region.key));
        self.quiesce(|target| target.key == region.key);
        monitor::remove(region);
        Ok(())
    }
}
