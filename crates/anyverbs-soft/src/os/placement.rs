//! Checking a range of the program's memory without faulting it in.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use rustix::param::page_size;

use super::Span;
use super::maps::{self, FEW_LINES, Vma};

/// A range of up to this length is faulted in where its VMAs are unknown, or slow to find.
const SHORT: usize = 256 << 10;

/// Where a range lay when it was registered.
#[derive(Clone)]
pub(crate) struct Placement {
    /// The range, widened to whole pages.
    pub(crate) pages: Range<usize>,
    /// The same, widened to whole VMAs if those are known.
    pub(crate) vmas: Range<usize>,
    /// For each end of `vmas`, whether the kernel could merge other memory with it there.
    pub(crate) can_merge: [bool; 2],
    /// Whether it is known to be private anonymous memory.
    is_anonymous: bool,
}

impl Placement {
    /// Gives nothing unless all of the `len` bytes at `start` can be read, or written.
    pub(super) fn check(start: usize, len: usize, writable: bool) -> Option<Self> {
        let page = page_size();
        let pages = start - start % page..start.checked_add(len)?.checked_next_multiple_of(page)?;
        let Some(around) = vmas_around(&pages) else {
            let is_usable = match pages.len() {
                ..=SHORT => span(pages.clone()).populate(writable),
                _ => {
                    let ends = [pages.start..pages.start + page, pages.end - page..pages.end];
                    span(pages.clone()).is_mapped()
                        && ends.into_iter().all(|end| span(end).populate(writable))
                }
            };
            let (vmas, can_merge) = (pages.clone(), [true; 2]);
            return is_usable.then_some(Self { pages, vmas, can_merge, is_anonymous: false });
        };

        let inside = &around[around.partition_point(|vma| vma.range.end <= pages.start)..];
        let inside = &inside[..inside.partition_point(|vma| vma.range.start < pages.end)];
        let mut checked = pages.start;
        for vma in inside {
            let allows = if writable { vma.is_writable } else { vma.is_readable };
            let is_backed = || !vma.has_file || has_page_before(vma, pages.end);
            (vma.range.start <= checked && allows && is_backed()).then_some(())?;
            checked = vma.range.end;
        }
        let (first, last) = (inside.first()?, inside.last().filter(|_| checked >= pages.end)?);
        let vmas = first.range.start..last.range.end;
        let can_merge = [
            !first.has_file && around.iter().all(|vma| vma.range.end != vmas.start),
            !last.has_file && around.iter().all(|vma| vma.range.start != vmas.end),
        ];
        let is_anonymous = inside.iter().all(|vma| !vma.has_file);
        Some(Self { pages, vmas, can_merge, is_anonymous })
    }

    /// Maps its pages within `limits` for reading, unless that could take a quarter of the RAM.
    pub(crate) fn populate(&self, limits: &Range<usize>) -> Result<(), Errno> {
        let pages = self.pages.start.max(limits.start)..self.pages.end.min(limits.end);
        // Anonymous memory gets the zero page, and so takes only page tables.
        let cost = if self.is_anonymous { pages.len() / page_size() * 8 } else { pages.len() };
        let machine = rustix::system::sysinfo();
        if cost as u64 > machine.totalram * u64::from(machine.mem_unit) / 4 {
            return Err(Errno::NOMEM);
        }
        span(pages).populate(false);
        Ok(())
    }
}

/// The VMAs that overlap `pages` or touch them.
fn vmas_around(pages: &Range<usize>) -> Option<Vec<Vma>> {
    /// How many short ranges skip the list, because it was too long.
    static SKIPS: AtomicU32 = AtomicU32::new(0);
    let is_short = pages.len() <= SHORT;
    if is_short && SKIPS.fetch_update(Relaxed, Relaxed, |skips| skips.checked_sub(1)).is_ok() {
        return None;
    }
    let (mut vmas, max_lines) = (Vec::new(), if is_short { FEW_LINES } else { usize::MAX });
    let around = pages.start.saturating_sub(1)..pages.end.saturating_add(1);
    let listed = maps::for_each(around, max_lines, |vma| vmas.push(vma));
    if listed == Err(Errno::TOOBIG) {
        SKIPS.store(256, Relaxed);
    }
    listed.ok().map(|()| vmas)
}

/// Whether the file reaches as far as `end` in its VMA, and is no driver's memory.
fn has_page_before(vma: &Vma, end: usize) -> bool {
    let is_there = |end: usize| span(end - page_size()..end).populate(false);
    // Every region in a VMA tries the same page first, so that they take one page between them.
    is_there(vma.range.end) || (end < vma.range.end && is_there(end))
}

fn span(range: Range<usize>) -> Span<'static> {
    // SAFETY: these spans are only given to the kernel, which checks them.
    unsafe { Span::new(ptr::without_provenance_mut(range.start), range.len()) }
}
