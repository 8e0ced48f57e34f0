//! A pool's memory, registered.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::Arc;

use super::region::Region;
use super::{Buffer, ExposedRange, Loan, RemoteMemory, index};
use crate::pools::Allocation;
use crate::raw::Mr;
use crate::{Error, ErrorKind, Refused, Result, sys};

/// An [`Allocation`] that requests and peers can use, from
/// [`register_allocation`](crate::ProtectionDomain::register_allocation).
///
/// Dropping it deregisters the memory, once none of its [ranges](Self::range) is left. If the
/// device refuses, the memory stays out of its pool until a later try succeeds.
///
/// # When data can be used
///
/// Data has arrived when the completion of its receive or READ has been polled. For the peer's
/// WRITEs, that is the completion of any later message on the same connection.
///
/// | It is then visible to | On a card | On `soft0` |
/// |---|---|---|
/// | [`Allocation::read_at`], and kernels that are launched afterwards | At once | At once |
/// | A CUDA kernel that is running already | After [`flush`](Self::flush) | At once |
/// | A HIP kernel that is running already | Not promised, and `flush` fails | Not promised |
///
/// A kernel must not poll a message's last byte: a GPU's memory is written in no set order.
/// No request waits for a kernel either, so first synchronize with the kernels, copies and
/// memsets that use its bytes.
#[doc(alias = "ibv_mr")]
pub struct Registration {
    /// Never dereferenced, and never handed out but as a range.
    buffer: Arc<Buffer>,
    allocation: Allocation,
    /// Whether the device writes it by DMA, without the GPU's runtime, as a card does.
    is_direct: bool,
}

impl Registration {
    /// # Safety
    /// `mr` holds `bytes`, which are the allocation's.
    pub(crate) unsafe fn new(
        mr: Mr,
        bytes: NonNull<[u8]>,
        allocation: Allocation,
        is_direct: bool,
    ) -> Self {
        let region = Arc::new(Region::keeping(mr, allocation.clone()));
        // SAFETY: the bytes lie in the region, and no reference to them is ever made.
        Self { buffer: Arc::new(unsafe { Buffer::new(region, bytes) }), allocation, is_direct }
    }

    /// The same registration for a part of it, which cannot be deregistered by itself.
    pub(crate) fn narrowed(&self, part: Allocation) -> Self {
        let start = part.as_ptr().addr().wrapping_sub(self.allocation.as_ptr().addr());
        let bytes = self.range(start..start.saturating_add(part.len())).0.piece().bytes();
        let region = Arc::new(Region::within(&self.buffer, part.clone()));
        // SAFETY: the bytes lie in the whole region, and no reference to them is ever made.
        let buffer = Arc::new(unsafe { Buffer::new(region, bytes) });
        Self { buffer, allocation: part, is_direct: self.is_direct }
    }

    /// The memory, to copy to and from or to pass to a kernel.
    pub fn allocation(&self) -> &Allocation {
        &self.allocation
    }

    /// What a peer needs in order to reach these bytes.
    pub fn remote(&self) -> RemoteMemory {
        let (start, len) = (self.allocation.as_ptr().addr(), self.allocation.len());
        RemoteMemory::new(start as u64, len as u64, self.buffer.mr().rkey)
    }

    /// A part for a local request to use.
    ///
    /// # Panics
    /// If `range` does not lie within the allocation.
    #[inline]
    #[track_caller]
    pub fn range(&self, range: impl RangeBounds<usize>) -> ExposedRange {
        let range = index(range, self.allocation.len());
        ExposedRange(Loan { buffer: Arc::clone(&self.buffer), range })
    }

    /// Makes the data that has [arrived](Self#when-data-can-be-used) visible to running kernels. It
    /// does nothing where the GPU or the device has no need of it, and fails on HIP with a card.
    #[doc(alias = "cuFlushGPUDirectRDMAWrites")]
    pub fn flush(&self) -> Result<()> {
        if self.is_direct { Ok(self.allocation.flush()?) } else { Ok(()) }
    }

    /// Ends all access, and returns the allocation once no byte can land any more.
    ///
    /// Fails while a [range](Self::range) exists, or if the device refuses, and can be tried again.
    #[doc(alias("ibv_dereg_mr", "revoke"))]
    pub fn deregister(mut self) -> Result<Allocation, Refused<Self>> {
        let ranges = Arc::strong_count(&self.buffer) - 1;
        let released = match Arc::get_mut(&mut self.buffer).and_then(Buffer::sole_region) {
            Some(region) => region.release(),
            None => {
                let reason = format!("{ranges} ranges of it are in use; poll their requests first");
                Err(Error::new(ErrorKind::Busy, "deregister memory", reason))
            }
        };
        match released {
            Ok(_) => Ok(self.allocation),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// The C object, which is valid until deregistration.
    pub fn as_raw(&self) -> *mut sys::ibv_mr {
        self.buffer.as_raw()
    }
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registration")
            .field("location", &self.allocation.location())
            .field("remote", &self.remote())
            .finish()
    }
}
