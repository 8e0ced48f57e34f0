//! A pool that is registered once, and its allocations.

use std::ops::{Deref, RangeBounds};

use anyverbs_memory::internal::whole;

use super::{Allocation, Pool, Registration};
use crate::{Access, ExposedRange, ProtectionDomain, Refused, RemoteMemory, Result};

impl ProtectionDomain {
    /// Registers all of a pool, as [`register_allocation`](Self::register_allocation) does, and
    /// leaves it free to allocate from. Its allocations then need no registration of their own.
    ///
    /// They all have one key, so a peer that knows of one can reach the whole pool.
    ///
    /// ```
    /// # use anyverbs::{Access, Device, pools::*};
    /// # let pd = Device::open_best()?.alloc_pd()?;
    /// let pool = Pool::new(Location::Host, 1 << 20, HandleType::None)?;
    /// let cache = pd.register_pool(&pool, Access::READ)?;
    /// let page = cache.alloc(4096)?;
    /// page.write_at(0, b"keys and values")?;
    /// let (for_a_request, for_the_peer) = (page.range(..), page.remote());
    /// # Ok::<(), anyverbs::Error>(())
    /// ```
    pub fn register_pool(&self, pool: &Pool, access: Access) -> Result<RegisteredPool> {
        Ok(RegisteredPool {
            whole: self.register_allocation(&whole(pool), access)?,
            pool: pool.clone(),
        })
    }
}

/// A [`Pool`] whose memory requests and peers can use, from
/// [`register_pool`](ProtectionDomain::register_pool). It is deregistered once it and all its
/// allocations are gone.
#[derive(Debug)]
pub struct RegisteredPool {
    pool: Pool,
    whole: Registration,
}

impl RegisteredPool {
    /// Allocates as [`Pool::alloc`] does, without a call to the device.
    pub fn alloc(&self, len: usize) -> Result<RegisteredAllocation> {
        Ok(RegisteredAllocation(self.whole.narrowed(self.pool.alloc(len)?)))
    }

    /// The pool.
    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// All of its memory, in which each allocation lies at its [offset](Allocation::offset). A range
    /// of this does not keep an allocation from being handed out again.
    pub fn registration(&self) -> &Registration {
        &self.whole
    }

    /// Ends all access, and returns the pool once no byte can land any more.
    ///
    /// Fails while an allocation or a range exists, or if the device refuses, and can be tried again.
    pub fn deregister(self) -> Result<Pool, Refused<Self>> {
        let Self { pool, whole } = self;
        match whole.deregister().map_err(Refused::into_parts) {
            Ok(_) => Ok(pool),
            Err((error, whole)) => Err(Refused::new(error, Self { pool, whole })),
        }
    }
}

/// An [`Allocation`] of a [`RegisteredPool`].
///
/// Its bytes go back to the pool when it and its [ranges](Self::range) are gone. So even a request
/// that was cancelled cannot land in a later allocation. A peer's request still can.
#[derive(Debug)]
pub struct RegisteredAllocation(Registration);

impl RegisteredAllocation {
    /// What a peer needs in order to reach these bytes.
    pub fn remote(&self) -> RemoteMemory {
        self.0.remote()
    }

    /// A part for a local request to use.
    ///
    /// # Panics
    /// If `range` does not lie within the allocation.
    #[inline]
    #[track_caller]
    pub fn range(&self, range: impl RangeBounds<usize>) -> ExposedRange {
        self.0.range(range)
    }

    /// As [`Registration::flush`].
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }
}

impl Deref for RegisteredAllocation {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        self.0.allocation()
    }
}
