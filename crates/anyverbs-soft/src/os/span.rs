//! Ranges of memory that the device copies between while others may be using them.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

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

    pub(crate) fn addr(self) -> u64 {
        self.start.addr() as u64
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

    /// Copies `prefix` to the start, in no set order, and returns the rest.
    #[inline(always)]
    pub(crate) fn after_prefix(self, prefix: &[u8]) -> Option<Self> {
        let rest = self.get(prefix.len(), self.len.checked_sub(prefix.len())?)?;
        // SAFETY: the span is mapped, and was just found to be at least as long as `prefix`.
        unsafe { ptr::copy(prefix.as_ptr(), self.start, prefix.len()) };
        Some(rest)
    }

    /// Splits off what programs poll, when these bytes land at the address `target`: the last word
    /// if that is aligned there, and otherwise the last byte.
    #[inline(always)]
    pub(crate) fn split_end(self, target: u64) -> [Self; 2] {
        let ends_in_word = self.len >= 8 && target.wrapping_add(self.len as u64).is_multiple_of(8);
        let len = self.len.saturating_sub(if ends_in_word { 8 } else { 1 });
        let last = Self { start: self.start.wrapping_add(len), len: self.len - len, ..self };
        [Self { len, ..self }, last]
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
                    copy(from, to, len - 8);
                }
                AtomicU64::from_ptr(to.add(len - 8).cast()).store(last, Ordering::Release);
            } else if len > 0 {
                let last = from.add(len - 1).read();
                copy(from, to, len - 1);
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

    pub(super) fn is_mapped(self) -> bool {
        // SAFETY: this changes no contents.
        self.pages()
            .is_some_and(|(start, len)| unsafe { mm::msync(start, len, MsyncFlags::ASYNC) }.is_ok())
    }

    /// Brings the pages in, as a card does when it meets a page fault. Returns whether they are all
    /// there to be read, or to be written.
    pub(crate) fn populate(self, writable: bool) -> bool {
        let Some((start, len)) = self.pages() else { return false };
        let advice = if writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
        // SAFETY: this advice changes no contents.
        let advise = |(start, len)| unsafe { mm::madvise(start, len, advice) }.is_ok();
        // Linux before 5.14 and gVisor refuse the advice even for a page of the stack.
        let is_known = || Span::of_bytes(&mut [0]).pages().is_some_and(advise);
        self.len == 0 || advise((start, len)) || (!is_known() && self.is_mapped())
    }

    /// Frees its whole pages of shared memory, which then read as zero in every process. A sandbox
    /// may leave them as they are.
    pub(crate) fn discard(self) {
        let skip = self.start.addr().wrapping_neg() % page_size();
        let len = self.len.saturating_sub(skip) / page_size() * page_size();
        // SAFETY: the pages lie within the span, whose bytes may change to any value at any time.
        let _ =
            unsafe { mm::madvise(self.start.wrapping_add(skip).cast(), len, Advice::LinuxRemove) };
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

/// The most that glibc copies without `rep movsb`. On AMD's Zen that instruction is twenty times
/// slower if its two addresses lie differently in their words.
const VECTOR_COPY: usize = 2048;

/// # Safety
/// As for [`ptr::copy`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    #[inline(never)]
    unsafe fn in_pieces(from: *const u8, to: *mut u8, len: usize) {
        for at in (0..len).step_by(VECTOR_COPY) {
            // SAFETY: the piece lies within both ranges.
            unsafe { ptr::copy(from.add(at), to.add(at), VECTOR_COPY.min(len - at)) };
        }
    }
    let is_skewed = len > VECTOR_COPY && !(from.addr() ^ to.addr()).is_multiple_of(8);
    // SAFETY: the caller passes `len` bytes that are readable at `from` and writable at `to`.
    unsafe { if is_skewed { in_pieces(from, to, len) } else { ptr::copy(from, to, len) } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_is_exact_at_every_length_and_alignment() {
        let mut source: Vec<u8> = (1..=251).cycle().take(5000).collect();
        let lengths = || (0..=40).chain(2047..2060).chain([4096, 4105, 5000]);
        for (offset, len) in (0..9).flat_map(|offset| lengths().map(move |len| (offset, len))) {
            let mut target = [0; 5010];
            let span = Span::of_bytes(&mut target).get(offset, len).unwrap();
            span.copy_from(Span::of_bytes(&mut source));
            let expected =
                [&vec![0; offset], &source[..len], &vec![0; 5010 - offset - len]].concat();
            assert_eq!(target[..], expected);
        }
    }

    #[test]
    fn end_is_a_word_only_where_that_lands_aligned() {
        let mut bytes = [0; 16];
        let span = Span::of_bytes(&mut bytes);
        for (len, target, end) in
            [(16, 64, 8), (8, 64, 8), (13, 3, 8), (16, 1, 1), (7, 1, 1), (0, 0, 0)]
        {
            let [rest, last] = span.get(0, len).unwrap().split_end(target);
            assert_eq!((rest.len(), last.len()), (len - end, end));
            assert_eq!(last.addr(), rest.addr() + rest.len() as u64);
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
