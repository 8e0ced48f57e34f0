//! Registered memory, and views of it.

use std::fmt;
use std::sync::Arc;

use anyverbs::Access;
use anyverbs::pools::Allocation;

use crate::owner::Owner;
use crate::ports::Port;
use crate::region::Region;
use crate::{Error, Layout, Lease, Result};

/// Memory that is [registered](crate::Engine::register) on all of an engine's ports.
///
/// Clones are the same registration, which ends with the last clone, view, lease and transfer.
#[derive(Clone)]
pub struct Memory {
    pub(crate) region: Arc<Region>,
    /// Tells its engine from others.
    pub(crate) ports: Arc<[Port]>,
    /// Absent if the engine does not listen.
    pub(crate) owner: Option<Arc<Owner>>,
}

/// Some of a [`Memory`]'s bytes, as the local side of a transfer.
#[derive(Clone, Debug)]
pub struct View {
    pub(crate) memory: Memory,
    pub(crate) layout: Layout,
}

impl Memory {
    /// The bytes, to copy to and from or to pass to a kernel.
    pub fn allocation(&self) -> &Allocation {
        &self.region.allocation
    }

    /// The local side of a transfer, which checks the layout.
    pub fn view(&self, layout: impl Into<Layout>) -> View {
        View { memory: self.clone(), layout: layout.into() }
    }

    /// Lends some bytes for writing, for reading or for both.
    ///
    /// The layout must lie within the memory, and for writing must not have a byte twice. The
    /// engine must [listen](crate::EngineBuilder::listen).
    pub fn lease(&self, layout: impl Into<Layout>, access: Access) -> Result<Lease> {
        self.lend(layout.into(), access, true).map_err(|error| error.during("lend memory"))
    }

    /// Like [`lease`](Self::lease), for many small transfers with one ticket. They are not reported,
    /// which saves each a round trip over TCP, so [`filled`](Lease::filled) and
    /// [`fetched`](Lease::fetched) fail.
    pub fn share(&self, layout: impl Into<Layout>, access: Access) -> Result<Lease> {
        self.lend(layout.into(), access, false).map_err(|error| error.during("share memory"))
    }

    fn lend(&self, layout: Layout, access: Access, wants_reports: bool) -> Result<Lease> {
        let no_listener =
            || Error::invalid("the engine does not listen; start it with a `listen` address");
        let owner = self.owner.clone().ok_or_else(no_listener)?;
        if !(Access::READ | Access::WRITE).contains(access) {
            return Err(Error::invalid(format_args!(
                "it has {access:?}, but can have only READ and WRITE"
            )));
        }
        self.check(&layout, access.contains(Access::WRITE))?;
        let (ticket, status) = owner.lend(&self.region, layout, access, wants_reports)?;
        Ok(Lease { owner, ticket, status, _region: self.region.clone() })
    }

    pub(crate) fn check(&self, layout: &Layout, is_target: bool) -> Result<()> {
        layout.check_within(self.allocation().len(), "the memory")?;
        match is_target {
            true if self.allocation().is_read_only() => {
                Err(Error::invalid("the memory is read-only, so it cannot be a target"))
            }
            true => layout.check_disjoint(),
            false => Ok(()),
        }
    }
}

/// All of it.
impl From<&Memory> for View {
    fn from(memory: &Memory) -> Self {
        memory.view(0..memory.allocation().len())
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(self.allocation()).finish()
    }
}
