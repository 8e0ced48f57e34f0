//! Library memory, which peers can map: allocated in the arena, or in a sealed file.

use std::sync::Weak;

use crate::error::Result;
use crate::limits::CHECK;
use crate::node::Node;
use crate::os::Mapping;
use crate::shm::{Extent, Home};

pub(crate) struct Allocation {
    node: Weak<Node>,
    mapping: Mapping,
    /// What peers find it by: its name in the arena, or a [file's](crate::shm::FileNote).
    name: u64,
    /// Absent in a file.
    extent: Option<Extent>,
}

impl Allocation {
    pub(super) fn new(node: &Node, size: usize) -> Result<Self> {
        // The arena is sparse, so only this check stands between an absurd size and the OOM killer.
        let machine = rustix::system::sysinfo();
        CHECK.within("size", size, 1..=machine.totalram * u64::from(machine.mem_unit))?;
        let extent = node.arena.allocate(size)?;
        let mapping = extent.file().map_bytes(extent.name, extent.len)?;
        Ok(Self { node: node.this.clone(), mapping, name: extent.name, extent: Some(extent) })
    }

    pub(super) fn in_file(node: &Node, mapping: Mapping, name: u64) -> Self {
        Self { node: node.this.clone(), mapping, name, extent: None }
    }

    pub(super) fn is_file(&self) -> bool {
        self.extent.is_none()
    }

    /// Its name and length in the arena.
    pub(super) fn extent(&self) -> Option<(u64, u64)> {
        self.extent.as_ref().map(|extent| (extent.name, extent.len))
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    /// Where a range lies in this allocation, if it does.
    pub(crate) fn home_of(&self, address: u64, len: u64) -> Option<Home> {
        let start = address.checked_sub(self.as_ptr().addr() as u64)?;
        let whole = self.mapping.span().len() as u64;
        (len <= whole.checked_sub(start)?).then_some(Home { offset: self.name, len: whole, start })
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.node.upgrade().inspect(|node| node.announce_free(self.name));
    }
}
