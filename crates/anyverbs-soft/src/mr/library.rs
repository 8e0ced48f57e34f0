//! Library memory, which peers can map: allocated in the arena, or in a sealed file.

use std::sync::Weak;

use crate::error::Result;
use crate::host::Host;
use crate::limits::CHECK;
use crate::os::{CopiedOnFork, Mapping};
use crate::shm::{Extent, ShmBacking};

pub(crate) struct Allocation {
    host: Weak<Host>,
    /// What peers find it by: its name in the arena, or a [file's](crate::shm::FdRecord).
    name: u64,
    pages: Pages,
}

enum Pages {
    Arena(CopiedOnFork, Extent),
    File(Mapping),
}

impl Allocation {
    pub(super) fn new(host: &Host, size: usize) -> Result<Self> {
        // The arena is sparse, so only this check stands between an absurd size and the OOM killer.
        let machine = rustix::system::sysinfo();
        CHECK.within("size", size, 1..=machine.totalram * u64::from(machine.mem_unit))?;
        let extent = host.arena.allocate(size)?;
        let (name, pages) = (extent.name, Pages::Arena(extent.map_for_program()?, extent));
        Ok(Self { host: host.this.clone(), name, pages })
    }

    pub(super) fn in_file(host: &Host, mapping: Mapping, name: u64) -> Self {
        Self { host: host.this.clone(), name, pages: Pages::File(mapping) }
    }

    pub(super) fn is_file(&self) -> bool {
        matches!(self.pages, Pages::File(_))
    }

    /// Its name and length in the arena.
    pub(super) fn extent(&self) -> Option<(u64, u64)> {
        match &self.pages {
            Pages::Arena(_, extent) => Some((extent.name, extent.len)),
            Pages::File(_) => None,
        }
    }

    fn mapping(&self) -> &Mapping {
        match &self.pages {
            Pages::Arena(mapping, _) => mapping,
            Pages::File(mapping) => mapping,
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.mapping().as_ptr()
    }

    /// Where a range lies in this allocation, if it does.
    pub(crate) fn backing_of(&self, address: u64, len: u64) -> Option<ShmBacking> {
        let start = address.checked_sub(self.as_ptr().addr() as u64)?;
        let whole = self.mapping().span().len() as u64;
        (len <= whole.checked_sub(start)?).then_some(ShmBacking {
            offset: self.name,
            len: whole,
            start,
        })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.host.upgrade().inspect(|host| host.announce_free(self.name));
    }
}
