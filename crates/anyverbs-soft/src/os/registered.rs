//! Memory that a program has registered with the device.

use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, Mutex};

use rustix::io::Errno;

use super::fork::PerProcess;
use super::{Mapping, Placement, Span, unpoisoned};
use crate::extensions::Copier;
use crate::limits::CHUNK;

/// Every resident length is masked with this, which is zero while accesses are suspended.
static RESIDENT_MASK: AtomicUsize = AtomicUsize::new(usize::MAX);
/// Held for that time. Its holders do not allocate.
static SUSPENSION: PerProcess<Mutex<()>> = PerProcess::new();

/// Has new accesses to private memory wait until `work` is done.
pub(crate) fn suspend_accesses(work: impl FnOnce()) {
    let _suspension = unpoisoned(SUSPENSION.get().lock());
    RESIDENT_MASK.store(0, SeqCst);
    work();
    RESIDENT_MASK.store(usize::MAX, Release);
}

#[cold]
fn wait_while_suspended() {
    if RESIDENT_MASK.load(Acquire) == 0 {
        let _suspension = unpoisoned(SUSPENSION.get().lock());
        // A child that was forked during a suspension has nobody else to end it.
        RESIDENT_MASK.store(usize::MAX, Release);
    }
}

pub(crate) struct Registered {
    start: *mut u8,
    /// How many bytes are known to be mapped: all or none.
    resident: AtomicUsize,
    paging: Paging,
}

enum Paging {
    Pinned,
    /// The same, but out of peers' reach.
    Exported,
    /// The program's own. `resident` becomes zero when any of it is unmapped. A part keeps the
    /// placement of the whole.
    Private(Box<Placement>),
    /// Pages may come and go, so each access asks for its own. This is the length.
    OnDemand(usize),
    /// A null MR. Reads come from this mapping's first half, and writes go to the second.
    Null(Mapping),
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
// SAFETY: a `Span` allows access from several threads at once, and `resident` is atomic.
unsafe impl Sync for Registered {}

impl Registered {
    pub(crate) fn empty() -> Self {
        Self { start: ptr::null_mut(), resident: 0.into(), paging: Paging::Pinned }
    }

    /// Memory that the library has mapped.
    ///
    /// # Safety
    /// The range stays mapped, and may be accessed as its region allows, until deregistration.
    pub(crate) unsafe fn pinned(start: *mut u8, len: usize) -> Self {
        Self { start, resident: len.into(), paging: Paging::Pinned }
    }

    /// Memory that the program has mapped, if all of it can be read, or written. No page is faulted
    /// in until it is used.
    ///
    /// # Safety
    /// The range may be accessed as its region allows until deregistration, and is not unmapped
    /// during an access.
    pub(crate) unsafe fn private(start: *mut u8, len: usize, writable: bool) -> Option<Self> {
        let paging = match len {
            0 => Paging::Pinned,
            _ => Paging::Private(Box::new(Placement::check(start.addr(), len, writable)?)),
        };
        Some(Self { start, resident: len.into(), paging })
    }

    /// # Safety
    /// Whatever is mapped in the range may be accessed as its region allows, and is not unmapped
    /// during an access, until deregistration.
    pub(crate) unsafe fn on_demand(start: *mut u8, len: usize) -> Self {
        Self { start, resident: 0.into(), paging: Paging::OnDemand(len) }
    }

    /// Memory that reads as zeroes and discards what is written.
    pub(crate) fn null() -> Result<Self, Errno> {
        Ok(Self { paging: Paging::Null(Mapping::blank(2 * CHUNK as usize)?), ..Self::empty() })
    }

    /// Memory that `copier` reaches, and the kernel too if it has an `address`.
    pub(crate) fn copied(copier: Arc<dyn Copier>, address: Option<u64>, len: usize) -> Self {
        let start = ptr::without_provenance_mut(address.unwrap_or(0) as usize);
        Self {
            start,
            resident: 0.into(),
            paging: Paging::Copied(Box::new(Copied { copier, base: 0, len })),
        }
    }

    /// Memory of a driver's, which the kernel can neither fault in nor copy for a peer.
    ///
    /// # Safety
    /// As for [`Self::pinned`].
    pub(crate) unsafe fn exported(start: *mut u8, len: usize) -> Self {
        Self { start, resident: len.into(), paging: Paging::Exported }
    }

    /// Whether a peer that knows the address could copy to and from it.
    pub(crate) fn has_address(&self) -> bool {
        match self.paging {
            Paging::Pinned | Paging::Private(_) | Paging::OnDemand(_) => true,
            Paging::Null(_) | Paging::Exported => false,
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
        let all = self.resident.load(Relaxed);
        let (whole, resident, paging) = match &self.paging {
            Paging::Pinned => (all, len, Paging::Pinned),
            Paging::Exported => (all, len, Paging::Exported),
            Paging::Private(placement) => (all, len, Paging::Private(placement.clone())),
            Paging::OnDemand(whole) => (*whole, 0, Paging::OnDemand(len)),
            Paging::Null(_) => return None,
            Paging::Copied(whole) => {
                let (copier, base) = (Arc::clone(&whole.copier), whole.base.checked_add(offset)?);
                (whole.len, 0, Paging::Copied(Box::new(Copied { copier, base, len })))
            }
        };
        let is_placed = self.has_address() || resident > 0;
        let start = self.start.wrapping_add(if is_placed { offset } else { 0 });
        let part = Self { start, resident: resident.into(), paging };
        (len <= whole.checked_sub(offset)?).then_some(part)
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    /// Where it lies, if it is private memory.
    pub(crate) fn placement(&self) -> Option<&Placement> {
        match &self.paging {
            Paging::Private(placement) => Some(placement),
            _ => None,
        }
    }

    /// Ends all access to private memory, because some of it has been unmapped.
    pub(crate) fn mark_dead(&self) {
        self.resident.store(0, Relaxed);
    }

    /// Unlike [`Self::is_dead`], this does not wait.
    pub(crate) fn is_marked_dead(&self) -> bool {
        self.placement().is_some() && self.resident.load(Relaxed) == 0
    }

    /// Whether it is private memory of which some has been unmapped.
    #[inline(always)]
    pub(crate) fn is_dead(&self) -> bool {
        self.resident().len() == 0 && self.placement().is_some() && {
            wait_while_suspended();
            self.is_marked_dead()
        }
    }

    /// The bytes that are known to be mapped.
    #[inline(always)]
    pub(crate) fn resident(&self) -> Span<'_> {
        let mask = RESIDENT_MASK.load(Acquire);
        // SAFETY: the constructor's caller keeps the resident bytes mapped during an access.
        unsafe { Span::new(self.start, self.resident.load(Relaxed) & mask) }
    }

    /// The `len` bytes at `offset`, unless they are not there.
    #[inline(always)]
    pub(crate) fn get(&self, offset: usize, len: usize, writes: bool) -> Option<Span<'_>> {
        if let Some(span) = self.resident().get(offset, len) {
            return Some(span);
        }
        // SAFETY: the bytes are mapped now, and the constructor's caller keeps them so meanwhile.
        self.page_in(offset, len, writes).map(|start| unsafe { Span::new(start, len) })
    }

    /// Returns where the bytes start. A whole `Span` would come back through the stack.
    #[cold]
    fn page_in(&self, offset: usize, len: usize, writes: bool) -> Option<*mut u8> {
        match &self.paging {
            Paging::Copied(_) => None,
            Paging::Private(_) if self.is_dead() => None,
            // Accesses were suspended, which these need not wait for, or have waited for.
            Paging::Pinned | Paging::Exported | Paging::Private(_) => {
                let rest = self.resident.load(Relaxed).checked_sub(offset)?;
                (len <= rest).then(|| self.start.wrapping_add(offset))
            }
            Paging::OnDemand(_) => {
                let start = ptr::with_exposed_provenance_mut(self.part(offset, len)?.start.addr());
                // SAFETY: this span is only given to the kernel, which checks it.
                unsafe { Span::new(start, len) }.populate(writes).then_some(start)
            }
            Paging::Null(mapping) => {
                let half = usize::from(writes) * CHUNK as usize;
                (len <= CHUNK as usize).then(|| mapping.as_ptr().wrapping_add(half))
            }
        }
    }
}
