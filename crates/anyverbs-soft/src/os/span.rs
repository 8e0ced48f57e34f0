//! Ranges of memory that the device copies between while others may be using them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MsyncFlags};
use rustix::param::page_size;

/// A range of mapped bytes. Unlike a slice it promises nothing about who else writes them.
#[derive(Clone, Copy)]
pub(crate) struct Span<'a> {
    start: *mut u8,
    len: usize,
    mapped: PhantomData<&'a [AtomicU8]>,
}

impl<'a> Span<'a> {
    /// # Safety
    /// The range stays mapped for `'a`, and allows each access that is made through the span.
    #[inline(always)]
    pub(crate) unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len, mapped: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn of_words(words: &'a [AtomicU64]) -> Self {
        // SAFETY: atomics may be written through a shared reference.
        unsafe { Self::new(words.as_ptr().cast_mut().cast(), size_of_val(words)) }
    }

    #[inline(always)]
    pub(crate) fn of_bytes(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the bytes are borrowed mutably for as long as the span lives.
        unsafe { Self::new(bytes.as_mut_ptr(), bytes.len()) }
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`, if they lie within the span.
    #[inline(always)]
    pub(crate) fn get(self, offset: usize, len: usize) -> Option<Self> {
        (len <= self.len.checked_sub(offset)?).then(|| Self {
            start: self.start.wrapping_add(offset),
            len,
            ..self
        })
    }

    /// Copies as many bytes as both spans have. Programs poll a message's end to learn that it has
    /// arrived, so the last word or byte is stored last.
    #[inline(always)]
    pub(crate) fn copy_from(self, source: Span) {
        let len = self.len.min(source.len);
        let (to, from) = (self.start, source.start);
        // SAFETY: both ranges are mapped for `len` bytes, and the word's alignment is checked.
        unsafe {
            if len >= 8 && (to.addr() + len).is_multiple_of(8) {
                let last = from.add(len - 8).cast::<u64>().read_unaligned();
                if len > 8 {
                    ptr::copy(from, to, len - 8);
                }
                AtomicU64::from_ptr(to.add(len - 8).cast()).store(last, Ordering::Release);
            } else if len > 0 {
                let last = from.add(len - 1).read();
                ptr::copy(from, to, len - 1);
                AtomicU8::from_ptr(to.add(len - 1)).store(last, Ordering::Release);
            }
        }
    }

    /// The span as an atomic, if it is one aligned word.
    #[inline(always)]
    pub(crate) fn as_word(self) -> Option<&'a AtomicU64> {
        let word = self.start.cast::<u64>();
        // SAFETY: the word is mapped for `'a` and aligned.
        (self.len == 8 && word.is_aligned()).then(|| unsafe { AtomicU64::from_ptr(word) })
    }

    /// Whether the pages are still there. A C program may have unmapped registered memory.
    pub(crate) fn is_mapped(self) -> bool {
        // SAFETY: this changes no contents.
        self.pages()
            .is_some_and(|(start, len)| unsafe { mm::msync(start, len, MsyncFlags::ASYNC) }.is_ok())
    }

    /// The range from the start of its first page.
    fn pages(self) -> Option<(*mut c_void, usize)> {
        let skew = self.start.addr() % page_size();
        Some((self.start.wrapping_sub(skew).cast(), self.len.checked_add(skew)?))
    }

    pub(super) fn as_iovec(self) -> libc::iovec {
        libc::iovec { iov_base: self.start.cast(), iov_len: self.len }
    }
}

/// Memory that a program has lent to the device.
pub(crate) struct Registered {
    start: *mut u8,
    len: usize,
}

// SAFETY: the memory belongs to no thread, and is reached only by `Span`.
unsafe impl Send for Registered {}
// SAFETY: as above.
unsafe impl Sync for Registered {}

impl Registered {
    /// Checks the range and faults it in, as a card does when it pins pages.
    ///
    /// # Safety
    /// The range stays mapped, and may be accessed as its region allows, until deregistration.
    pub(crate) unsafe fn new(start: *mut u8, len: usize, writable: bool) -> Result<Self, Errno> {
        let memory = Self { start, len };
        if len == 0 {
            return Ok(memory);
        }
        let (pages, reach) =
            memory.span().pages().filter(|_| memory.span().is_mapped()).ok_or(Errno::FAULT)?;
        let populate =
            if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: this advice changes no contents.
        let populate = |len| unsafe { mm::madvise(pages, len, populate) }.is_ok();
        // Linux before 5.14 refuses the advice even for no pages.
        if populate(reach) || !populate(0) { Ok(memory) } else { Err(Errno::FAULT) }
    }

    pub(crate) fn address(&self) -> u64 {
        self.start.expose_provenance() as u64
    }

    #[inline(always)]
    pub(crate) fn span(&self) -> Span<'_> {
        // SAFETY: the promise made to `new`.
        unsafe { Span::new(self.start, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_is_exact_at_every_length_and_alignment() {
        let mut source: Vec<u8> = (1..=40).collect();
        for (offset, len) in (0..9).flat_map(|offset| (0..=40).map(move |len| (offset, len))) {
            let mut target = [0; 50];
            let span = Span::of_bytes(&mut target).get(offset, len).unwrap();
            span.copy_from(Span::of_bytes(&mut source));
            let expected = [&vec![0; offset], &source[..len], &vec![0; 50 - offset - len]].concat();
            assert_eq!(target[..], expected);
        }
    }

    #[test]
    fn part_cannot_leave_its_span() {
        let mut bytes = [0; 8];
        let span = Span::of_bytes(&mut bytes);
        assert!(span.get(8, 0).is_some());
        for (offset, len) in [(8, 1), (9, 0), (1, usize::MAX), (usize::MAX, 2)] {
            assert!(span.get(offset, len).is_none());
        }
    }
}
