//! The process's registered regions, and how access to them is taken back.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, RwLock};

use anyverbs_sys::*;
use rustix::io::Errno;

use super::{Allocation, Grant};
use crate::error::{Error, Result, known_bits};
use crate::limits::{CHECK, MAX_MR, MAX_MR_SIZE};
use crate::node::{Node, Table};
use crate::os::{self, Registered, unpoisoned};
use crate::shm::{Listing, Target};

/// The low bits of a key are random, and the rest index the table.
const TAG_BITS: u32 = u32::BITS - MAX_MR.ilog2();

#[inline]
pub(crate) fn key_index(key: u32) -> usize {
    (key >> TAG_BITS) as usize
}

pub(crate) struct Region {
    /// Both the lkey and the rkey.
    pub(crate) key: u32,
    pub(crate) grant: Grant,
    /// The context that registered it.
    pub(crate) context: u64,
    pub(super) memory: Registered,
    home: Option<Arc<Allocation>>,
    withdrawn: AtomicBool,
    /// The numbers of the queue pairs whose caches hold this region.
    users: Mutex<HashSet<u32>>,
}

impl Region {
    /// Checks the arguments of a registration.
    pub(crate) fn check(iova: u64, len: usize, access: ibv_access_flags) -> Result<()> {
        const OPTIONAL: u32 = (1 << 30) - IBV_ACCESS_OPTIONAL_FIRST;
        const WRITES: u32 = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
        const HINTS: u32 = IBV_ACCESS_HUGETLB | IBV_ACCESS_MW_BIND | OPTIONAL;
        if access & (IBV_ACCESS_ON_DEMAND | IBV_ACCESS_ZERO_BASED) != 0 {
            return Err(Error::unsupported("on-demand or zero-based regions"));
        }
        known_bits(
            "access",
            access,
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | WRITES | HINTS,
        )?;
        if access & WRITES != 0 && access & IBV_ACCESS_LOCAL_WRITE == 0 {
            return Err(Error::invalid(
                "remote write and atomic access need local write access too",
            ));
        }
        Ok(CHECK.at_most("length", len, MAX_MR_SIZE.min(u64::MAX - iova))?)
    }

    /// Whether peers can map the region.
    #[inline]
    pub(crate) fn is_library(&self) -> bool {
        self.home.as_ref().is_some_and(|home| home.is_shared())
    }

    /// Notes that a queue pair caches the region, unless deregistration has begun.
    pub(super) fn add_user(&self, qp_num: u32) -> bool {
        let mut users = unpoisoned(self.users.lock());
        !self.withdrawn.load(Ordering::Relaxed) && {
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
    pub(crate) regions: Table<Region>,
    /// By address.
    allocations: RwLock<BTreeMap<u64, Arc<Allocation>>>,
}

impl Memory {
    pub(crate) fn new() -> Self {
        Self { regions: Table::new("memory regions", MAX_MR), allocations: RwLock::default() }
    }

    pub(super) fn region(&self, key: u32) -> Option<Arc<Region>> {
        self.regions.get(key_index(key)).filter(|region| region.key == key)
    }
}

impl Node {
    pub(crate) fn allocate(&self, size: usize) -> Result<Arc<Allocation>> {
        let allocation = Arc::new(Allocation::new(self, size)?);
        let address = allocation.as_ptr().addr() as u64;
        unpoisoned(self.memory.allocations.write()).insert(address, Arc::clone(&allocation));
        Ok(allocation)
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
        let address = memory.address();
        // Held to the end, so that an allocation cannot stop being shared in between.
        let allocations = unpoisoned(self.memory.allocations.read());
        let found = allocations.range(..=address).next_back().and_then(|(_, allocation)| {
            Some((Arc::clone(allocation), allocation.home_of(address, grant.len)?))
        });
        let (allocation, home) = found.unzip();
        let tag = 1 + os::random() as u32 % ((1 << TAG_BITS) - 1);
        let region = self.memory.regions.insert(|index| {
            Ok(Region {
                key: (index as u32) << TAG_BITS | tag,
                grant,
                context,
                memory,
                home: allocation,
                withdrawn: false.into(),
                users: Mutex::default(),
            })
        })?;
        let home = home.filter(|_| region.is_library());
        self.directory.key(region.key).publish(region.key, Listing { grant, address, home });
        Ok(region)
    }

    /// Once this succeeds, nothing touches the region's memory.
    pub(crate) fn deregister(&self, region: &Region) -> Result<()> {
        self.directory.key(region.key).withdraw();
        let users = {
            let mut users = unpoisoned(region.users.lock());
            region.withdrawn.store(true, Ordering::Relaxed);
            std::mem::take(&mut *users)
        };
        for qp in users.into_iter().filter_map(|qp_num| self.qp(qp_num)) {
            qp.forget_region(region.key);
        }
        self.shut_out(|target| target.key == region.key)?;
        self.memory.regions.remove(key_index(region.key));
        Ok(())
    }

    /// Ends the accesses by peers that `matters` selects. The caller has withdrawn the key or
    /// closed the inbox that allowed them.
    pub(crate) fn shut_out(&self, matters: impl Fn(Target) -> bool) -> Result<()> {
        for straggler in self.guests.wait_out(matters) {
            let region = self.memory.region(straggler.key);
            match region
                .as_ref()
                .filter(|region| region.is_library())
                .and_then(|it| it.home.as_ref())
            {
                Some(allocation) => self.take_back(allocation)?,
                None if straggler.stopped => {}
                None => {
                    let reason = "a peer has been stuck in a copy to this memory for seconds";
                    return Err(Error::new(Errno::BUSY, reason));
                }
            }
        }
        Ok(())
    }

    /// Makes library memory private, because a peer will resume a write to it some day.
    fn take_back(&self, allocation: &Arc<Allocation>) -> Result<()> {
        let keys: HashSet<u32> = {
            let _no_registration = unpoisoned(self.memory.allocations.write());
            if !allocation.stop_sharing() {
                return Ok(());
            }
            let inside = |region: &Region| {
                region.home.as_ref().is_some_and(|home| Arc::ptr_eq(home, allocation))
            };
            let regions = self.memory.regions.matching(inside);
            regions.iter().map(|region| region.key).collect()
        };
        for &key in &keys {
            self.directory.key(key).disown_home();
        }
        self.guests.wait_out(|target| keys.contains(&target.key));
        allocation.make_private()
    }
}
