//! Mappings of memory that other processes may write at any time.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::mem;
use std::ops::Deref;
use std::os::fd::BorrowedFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::io::{Errno, Result};
use rustix::mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use zerocopy::FromBytes;

use super::{Span, process};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
/// Unmapping this many bytes of touched pages takes about 2 ms.
const UNMAP_STEP: usize = 16 << 20;

/// How many mappings the kernel allows a process.
pub(crate) fn max_map_count() -> usize {
    let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").unwrap_or_default();
    text.trim().parse().unwrap_or(65_530)
}

/// `ulimit -l` in bytes, if every new mapping counts towards it. That is so after
/// `mlockall(MCL_FUTURE)` without `CAP_IPC_LOCK`, which only a refused mapping shows.
pub(crate) fn lock_limit() -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current?;
    let len = usize::try_from(limit).ok()?.checked_add(page_size())?;
    // SAFETY: the kernel picks an unused address.
    let probe =
        unsafe { mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::PRIVATE) };
    (probe.map(|base| Mapping::adopt(base.cast(), len)).err()? == Errno::AGAIN).then_some(limit)
}

/// `mmap` says `EAGAIN` when `ulimit -l` is reached, which callers would take for "try again".
fn shortage(errno: Errno) -> Errno {
    if errno == Errno::AGAIN { Errno::NOMEM } else { errno }
}

/// Mapped pages. Their address stays the same until the drop, whatever comes to back them.
pub(crate) struct Mapping {
    base: NonNull<u8>,
    len: usize,
    unmaps_in_background: bool,
}

// SAFETY: the pages belong to no thread, and are reached only by atomics and by `Span`.
unsafe impl Send for Mapping {}
// SAFETY: atomics and `Span` allow access from several threads at once.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps part of a file that cannot shrink. Its pages are not locked.
    pub(crate) fn shared(file: BorrowedFd, offset: u64, len: usize) -> Result<Self> {
        // SAFETY: the kernel picks an unused address.
        Self::unlocked(len, |len| unsafe {
            mm::mmap(ptr::null_mut(), len, ProtFlags::empty(), MapFlags::SHARED, file, offset)
        })
    }

    /// Maps part of any file. Whoever touches the pages sees to it that they are still there, and
    /// writes them only if they are `writable`.
    pub(crate) fn of_file(
        file: BorrowedFd,
        offset: u64,
        len: usize,
        writable: bool,
    ) -> Result<Self> {
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks an unused address.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, offset) };
        Ok(Self::adopt(base.map_err(shortage)?.cast(), len))
    }

    /// Maps zeroes, which take no memory until they are written.
    pub(crate) fn blank(len: usize) -> Result<Self> {
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel picks an unused address.
        Self::unlocked(len, |len| unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::empty(), flags)
        })
    }

    /// After `mlockall` the kernel fills and locks each new mapping, however sparse it was meant to
    /// be. It fills none that allows no access, so `reserve` makes such a one, to be unlocked
    /// first.
    fn unlocked(len: usize, reserve: impl Fn(usize) -> Result<*mut c_void>) -> Result<Self> {
        let reserve = |len| reserve(len).map(|base| Self::adopt(base.cast(), len));
        let mut this = match reserve(len) {
            // It is more than `ulimit -l` has left, but an unlocked mapping may grow.
            Err(Errno::AGAIN) => reserve(page_size()).map_err(shortage),
            reserved => reserved,
        }?;
        // SAFETY: the mapping is new, so nothing refers to it when it moves.
        unsafe {
            // A seccomp filter that refuses this has refused `mlockall` too.
            let _ = mm::munlock(this.as_ptr().cast(), this.len);
            if this.len < len {
                let base = mm::mremap(this.as_ptr().cast(), this.len, len, MremapFlags::MAYMOVE)?;
                mem::forget(mem::replace(&mut this, Self::adopt(base.cast(), len)));
            }
            mm::mprotect(this.as_ptr().cast(), len, MprotectFlags::READ | MprotectFlags::WRITE)?;
        }
        Ok(this)
    }

    fn adopt(base: *mut u8, len: usize) -> Self {
        let base = NonNull::new(base).expect("the kernel never picks address 0");
        Self { base, len, unmaps_in_background: false }
    }

    /// Keeps the drop short at any size, by leaving a large mapping to a thread of its own.
    pub(crate) fn unmapped_in_background(mut self) -> Self {
        self.unmaps_in_background = self.len > 4 * UNMAP_STEP;
        self
    }

    /// One long call would hold up every other thread that maps or unmaps.
    fn unmap_in_steps(self) {
        for start in (0..self.len).step_by(UNMAP_STEP) {
            let (at, len) = (self.as_ptr().wrapping_add(start), UNMAP_STEP.min(self.len - start));
            // SAFETY: the pages are ours, and nothing borrows them any more.
            let _ = unsafe { mm::madvise(at.cast(), len, Advice::LinuxDontNeed) };
        }
    }

    pub(crate) fn as_ptr(&self) -> *mut u8 {
        self.base.as_ptr()
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the pages stay mapped and writable while `self` is borrowed.
        unsafe { Span::new(self.as_ptr(), self.len) }
    }

    /// Moves the pages of `other`, which is as long, to this address.
    fn replace(&self, other: Self) -> Result<()> {
        let (from, to) = (other.as_ptr().cast(), self.as_ptr().cast());
        // SAFETY: this replaces only our own pages, and in one step.
        unsafe { mm::mremap_fixed(from, other.len, self.len, MremapFlags::MAYMOVE, to) }?;
        mem::forget(other);
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.unmaps_in_background {
            let pages = Self::adopt(self.as_ptr(), self.len);
            // If no thread can start, the closure's drop unmaps them here.
            let _ = process::spawn_without_signals("soft0-munmap", || pages.unmap_in_steps());
        } else {
            // SAFETY: the pages are ours, and nothing borrows them any more.
            let _ = unsafe { mm::munmap(self.as_ptr().cast(), self.len) };
        }
    }
}

/// A `T` in shared memory. `T` consists of atomics, so no bytes that a peer writes make it invalid.
pub(crate) struct Shared<T>(Mapping, PhantomData<T>);

impl<T: FromBytes + Sync> Shared<T> {
    pub(crate) fn map(file: BorrowedFd, offset: u64) -> Result<Self> {
        let shared = Self(Mapping::shared(file, offset, size_of::<T>())?, PhantomData);
        // A core dump would fill in every hole of these sparse tables.
        // SAFETY: this advice changes no contents.
        let _ =
            unsafe { mm::madvise(shared.0.as_ptr().cast(), shared.0.len, Advice::LinuxDontDump) };
        Ok(shared)
    }

    /// An all-zero `T` that nobody shares yet.
    pub(crate) fn blank() -> Result<Self> {
        Ok(Self(Mapping::blank(size_of::<T>())?, PhantomData))
    }

    /// Shows another `T` at the same address, so that readers need no lock.
    pub(crate) fn remap(&self, file: BorrowedFd, offset: u64) -> Result<()> {
        self.0.replace(Self::map(file, offset)?.0)
    }

    /// Shows an all-zero `T` at the same address.
    pub(crate) fn remap_blank(&self) -> Result<()> {
        self.0.replace(Self::blank()?.0)
    }

    /// Frees the whole pages of `part`, which then read as zero in every process. A sandbox may
    /// leave them as they are.
    pub(crate) fn discard<P>(&self, part: impl FnOnce(&T) -> &P) {
        let offset = ptr::from_ref(part(self)).addr().wrapping_sub(self.0.as_ptr().addr());
        self.0.span().get(offset, size_of::<P>()).expect("it is a part of the whole").discard();
    }
}

impl<T: FromBytes + Sync> Deref for Shared<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as long as `T`, for which all bytes are valid.
        unsafe { self.0.base.cast().as_ref() }
    }
}

/// A part of a [`Shared`] value, which it keeps mapped.
pub(crate) struct SharedPart<P> {
    part: NonNull<P>,
    _whole: Arc<dyn Send + Sync>,
}

// SAFETY: it gives out only shared references to a `P`, as an `Arc<P>` would.
unsafe impl<P: Sync> Send for SharedPart<P> {}
// SAFETY: it gives out only shared references to a `P`, as an `Arc<P>` would.
unsafe impl<P: Sync> Sync for SharedPart<P> {}

impl<P> SharedPart<P> {
    pub(crate) fn new<T: FromBytes + Send + Sync + 'static>(
        whole: &Arc<Shared<T>>,
        part: impl FnOnce(&T) -> &P,
    ) -> Self {
        Self { part: NonNull::from(part(whole)), _whole: Arc::clone(whole) as _ }
    }
}

impl<P> Deref for SharedPart<P> {
    type Target = P;

    #[inline(always)]
    fn deref(&self) -> &P {
        // SAFETY: the part was borrowed from the whole, which is held and is never borrowed
        // mutably.
        unsafe { self.part.as_ref() }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::time::{Duration, Instant};
    use std::{fs, thread};

    use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

    use super::*;

    #[test]
    fn a_mapping_that_is_unmapped_in_the_background_goes_and_leaves_its_file_unchanged() {
        let (file, len) = (memfd_create("background", MemfdFlags::CLOEXEC).unwrap(), 100 << 20);
        ftruncate(&file, len as u64).unwrap();
        rustix::io::pwrite(&file, b"kept", 0).unwrap();
        let is_mapped = || fs::read_to_string("/proc/self/maps").unwrap().contains(":background");
        let mapping = Mapping::shared(file.as_fd(), 0, len).unwrap().unmapped_in_background();
        assert!(is_mapped());
        drop(mapping);
        let start = Instant::now();
        while is_mapped() {
            assert!(start.elapsed() < Duration::from_secs(30));
            thread::sleep(Duration::from_millis(1));
        }
        let mut bytes = [0; 4];
        rustix::io::pread(&file, &mut bytes, 0).unwrap();
        assert_eq!(&bytes, b"kept");
    }
}
