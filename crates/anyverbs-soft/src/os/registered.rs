//! Memory that a program has lent to the device.

use std::ptr;
use std::sync::Arc;

use rustix::io::Errno;

use super::{Mapping, Placement, Span};
use crate::extensions::Copier;
use crate::limits::CHUNK;

pub(crate) struct Registered {
    start: *mut u8,
    /// How many bytes are known to be there: all or none.
    resident: usize,
    paging: Paging,
}

enum Paging {
    Pinned,
    /// The same, but out of peers' reach.
    Exported,
    /// Pages may come and go, so each access asks for its own. This is the length.
    OnDemand(usize),
    /// Wherever it is read it gives this mapping's first half, and writes go to the second.
    Void(Mapping),
    /// Only copies reach it. If `start` is not null, the kernel can make them.
    Copied(Box<Copied>),
}

struct Copied {
    copier: Arc<dyn Copier>,
    /// Where the memory starts in the copier's.
    base: usize,
    len: usize,
}

// SAFETY: the memory belongs to no thread, and is reached only by `Span`.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    pub(crate) const EMPTY: Self =
        Self { start: ptr::null_mut(), resident: 0, paging: Paging::Pinned };

    /// Memory that the library has mapped.
    ///
    /// # Safety
    /// The range stays mapped, and may be accessed as its region allows, until deregistration.
    pub(crate) unsafe fn pinned(start: *mut u8, len: usize) -> Self {
        Self { start, resident: len, paging: Paging::Pinned }
    }

    /// Memory that the program has mapped, if all of it can be read, or written. No page is faulted
    /// in until it is used.
    ///
    /// # Safety
    /// As for [`Self::pinned`].
    pub(crate) unsafe fn private(start: *mut u8, len: usize, writable: bool) -> Option<Self> {
        let is_usable = len == 0 || Placement::check(start.addr(), len, writable).is_some();
        is_usable.then_some(Self { start, resident: len, paging: Paging::Pinned })
    }

    /// # Safety
    /// Whatever is mapped in the range may be accessed as its region allows, and is not unmapped
    /// during an access, until deregistration.
    pub(crate) unsafe fn on_demand(start: *mut u8, len: usize) -> Self {
        Self { start, resident: 0, paging: Paging::OnDemand(len) }
    }

    /// Memory that reads as zeroes and forgets what is written.
    pub(crate) fn void() -> Result<Self, Errno> {
        Ok(Self { paging: Paging::Void(Mapping::blank(2 * CHUNK as usize)?), ..Self::EMPTY })
    }

    /// Memory that `copier` reaches, and the kernel too if it has an `address`.
    pub(crate) fn copied(copier: Arc<dyn Copier>, address: Option<u64>, len: usize) -> Self {
        let start = ptr::without_provenance_mut(address.unwrap_or(0) as usize);
        Self {
            start,
            resident: 0,
            paging: Paging::Copied(Box::new(Copied { copier, base: 0, len })),
        }
    }

    /// Memory of a driver's, which the kernel can neither fault in nor copy for a peer.
    ///
    /// # Safety
    /// As for [`Self::pinned`].
    pub(crate) unsafe fn exported(start: *mut u8, len: usize) -> Self {
        Self { start, resident: len, paging: Paging::Exported }
    }

    /// Whether a peer that knows the address could copy to and from it.
    pub(crate) fn has_address(&self) -> bool {
        match self.paging {
            Paging::Pinned | Paging::OnDemand(_) => true,
            Paging::Void(_) | Paging::Exported => false,
            Paging::Copied(_) => !self.start.is_null(),
        }
    }

    /// If only copies reach it, what makes them and the offset at which it starts for them.
    pub(crate) fn copier(&self) -> Option<(&Arc<dyn Copier>, usize)> {
        match &self.paging {
            Paging::Copied(copied) => Some((&copied.copier, copied.base)),
            _ => None,
        }
    }

    /// A part, which the caller stops using before the whole is deregistered.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Option<Self> {
        let (whole, resident, paging) = match &self.paging {
            Paging::Pinned => (self.resident, len, Paging::Pinned),
            Paging::Exported => (self.resident, len, Paging::Exported),
            Paging::OnDemand(whole) => (*whole, 0, Paging::OnDemand(len)),
            Paging::Void(_) => return None,
            Paging::Copied(whole) => {
                let (copier, base) = (Arc::clone(&whole.copier), whole.base.checked_add(offset)?);
                (whole.len, 0, Paging::Copied(Box::new(Copied { copier, base, len })))
            }
        };
        let is_placed = self.has_address() || resident > 0;
        let start = self.start.wrapping_add(if is_placed { offset } else { 0 });
        (len <= whole.checked_sub(offset)?).then_some(Self { start, resident, paging })
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// The bytes that can be accessed without asking.
    #[inline(always)]
    pub(crate) fn resident(&self) -> Span<'_> {
        // SAFETY: the promise made to `pinned`.
        unsafe { Span::new(self.start, self.resident) }
    }

    /// The `len` bytes at `offset`, unless they are not there.
    #[inline(always)]
    pub(crate) fn get(&self, offset: usize, len: usize, writes: bool) -> Option<Span<'_>> {
        if let Some(span) = self.resident().get(offset, len) {
            return Some(span);
        }
        // SAFETY: the bytes are there now, and the promise made to `on_demand` keeps them so.
        self.page_in(offset, len, writes).map(|start| unsafe { Span::new(start, len) })
    }

    /// Returns where the bytes start. A whole `Span` would come back through the stack.
    #[cold]
    fn page_in(&self, offset: usize, len: usize, writes: bool) -> Option<*mut u8> {
        match &self.paging {
            Paging::Pinned | Paging::Exported | Paging::Copied(_) => None,
            Paging::OnDemand(_) => {
                let start = ptr::with_exposed_provenance_mut(self.part(offset, len)?.start.addr());
                // SAFETY: this span is only given to the kernel, which checks it.
                unsafe { Span::new(start, len) }.populate(writes).then_some(start)
            }
            Paging::Void(mapping) => {
                let half = usize::from(writes) * CHUNK as usize;
                (len <= CHUNK as usize).then(|| mapping.as_ptr().wrapping_add(half))
            }
        }
    }
}
