//! Keeps watching from using up `vm.max_map_count`.
//!
//! The kernel does not merge a watched VMA with memory that is mapped beside it later, and often
//! not even once the watch has ended. So each end of a watched range can cost one VMA.

use std::collections::BTreeSet;

use crate::error::announce;
use crate::os::{Placement, maps, max_map_count};

pub(super) struct Budget {
    limit: usize,
    /// The addresses at which watching may be keeping two VMAs apart.
    edges: BTreeSet<usize>,
    /// How many more requests come before it is worth reading all VMAs again.
    until_recount: usize,
    has_refused: bool,
}

impl Budget {
    pub(super) fn new() -> Self {
        let limit = max_map_count() / 16;
        Self { limit, edges: BTreeSet::new(), until_recount: 0, has_refused: false }
    }

    /// Counts the ends of a range that is about to be watched, unless they exceed the limit.
    pub(super) fn take(&mut self, Placement { vmas, can_merge, .. }: &Placement) -> bool {
        let ends = || [vmas.start, vmas.end].into_iter().zip(can_merge).filter(|it| *it.1);
        let fits = |this: &Self| {
            let added = ends().filter(|(end, _)| !this.edges.contains(end)).count();
            this.edges.len() + added <= this.limit
        };
        self.until_recount = self.until_recount.saturating_sub(1);
        if !fits(self) && self.until_recount == 0 {
            self.recount();
        }
        let fits = fits(self);
        if fits {
            self.edges.extend(ends().map(|(end, _)| end));
        } else if !std::mem::replace(&mut self.has_refused, true) {
            announce(format_args!(
                "cannot watch more registered memory for unmapping: that would take over {} \
                 mappings, a sixteenth of vm.max_map_count; raise it, or register from fewer mappings",
                self.limit
            ));
        }
        fits
    }

    /// Forgets the edges at which no VMA starts or ends any more.
    #[cold]
    fn recount(&mut self) {
        let (mut kept, mut vmas) = (BTreeSet::new(), 0);
        let listed = maps::for_each(0..usize::MAX, 0, |vma| {
            let ends = [vma.range.start, vma.range.end];
            kept.extend(ends.into_iter().filter(|end| self.edges.contains(end)));
            vmas += 1;
        });
        if listed.is_ok() {
            self.edges = kept;
        }
        self.until_recount = vmas / 8;
    }
}
