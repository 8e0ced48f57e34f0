//! The memory monitor: it makes a region dead when any of its pages is unmapped.
//!
//! A card would pin the old pages. Here the address could come to name other memory, so requests
//! get a protection error instead. Where the kernel refuses userfaultfd, no region is watched.
//!
//! Whole VMAs are watched, since watching a part would split them.
//!
//! A process that gets `SIGSTOP` while it unmaps watched memory may never be reported as stopped,
//! since the unmapping thread waits for the reader, which has stopped already. It does not run
//! meanwhile, and `SIGCONT` resumes it.

mod budget;
mod intervals;
mod reader;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use budget::Budget;
use intervals::{Entry, Intervals};
use reader::Reader;
use rustix::io::Errno;

use super::Region;
use crate::error::Result;
use crate::host::Host;
use crate::os::fork::PerProcess;
use crate::os::{Placement, Userfault, maps, unpoisoned};

/// VMAs of up to this size stop being watched as soon as their last region goes.
const SMALL: usize = 2 << 20;

#[derive(Default)]
struct Monitor {
    /// Taken before `state`, and never by the reader.
    running: Mutex<Option<(Reader, Budget)>>,
    /// A thread that unmaps waits for the reader, and may hold malloc's lock meanwhile. The reader
    /// waits for this lock. So its holder must not allocate, free or unmap.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The regions and windows in private memory, watched or not. The dead ones are retired.
    regions: Intervals<Arc<Region>>,
    userfault: Option<Arc<Userfault>>,
    /// Ranges whose VMAs may have no region left. The next event ends their watch.
    idle: [Option<Range<usize>>; 16],
}

static MONITOR: PerProcess<Monitor> = PerProcess::new();

fn state() -> MutexGuard<'static, State> {
    unpoisoned(MONITOR.get().state.lock())
}

/// Starts with the host, so that a server at `ulimit -n` can still register memory. Fails only for
/// a shortage, which may pass.
pub(crate) fn start(host: &Arc<Host>) -> Result<()> {
    match Userfault::open() {
        Ok(userfault) => {
            let running = (Reader::start(host, userfault)?, Budget::new());
            *unpoisoned(MONITOR.get().running.lock()) = Some(running);
            Ok(())
        }
        Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => Err(errno.into()),
        Err(_) => Ok(()),
    }
}

/// Ends the thread and closes the descriptors, once all regions are gone.
pub(crate) fn stop() {
    let Some((reader, _)) = unpoisoned(MONITOR.get().running.lock()).take() else { return };
    let mut state = state();
    // Closing would do the same, unless a child that bypassed `fork` has the descriptor.
    state.unwatch_idle();
    let userfault = state.userfault.take();
    drop(state);
    drop(userfault);
    reader.stop();
}

/// Watches a region of private memory, and calls `publish`, which must not allocate.
pub(super) fn add(region: &Arc<Region>, placement: &Placement, publish: impl FnOnce()) {
    let entry = Entry::new(&placement.pages, region.key, Arc::clone(region));
    let mut running = unpoisoned(MONITOR.get().running.lock());
    let may_watch = running.as_mut().is_some_and(|(_, budget)| budget.take(placement));
    let mut state = settled_state();
    if let Some(userfault) = state.userfault.as_ref().filter(|_| may_watch) {
        // Another thread may have changed the VMAs since. Both fail for another userfaultfd's
        // memory, and on older kernels for a file's.
        let _ = userfault.watch(&placement.vmas).or_else(|_| userfault.watch(&placement.pages));
    }
    state.regions.insert(entry);
    publish();
}

/// Waits for the unmapping that is under way. Its event could name an address that has been mapped
/// again already, and would make a new region there dead.
fn settled_state() -> MutexGuard<'static, State> {
    loop {
        let state = state();
        if !state.userfault.as_ref().is_some_and(|userfault| userfault.is_unmapping()) {
            return state;
        }
        drop(state);
        thread::sleep(Duration::from_micros(20));
    }
}

/// Like [`add`], for a window. It dies with its region, whose placement it has.
pub(super) fn add_window(
    window: &Arc<Region>,
    region: &Region,
    placement: &Placement,
    publish: impl FnOnce(),
) {
    let entry = Entry::new(&placement.pages, window.key, Arc::clone(window));
    let mut state = state();
    if region.memory.is_marked_dead() {
        window.memory.mark_dead();
        // The entry is freed after this.
        drop(state);
    } else {
        state.regions.insert(entry);
        publish();
    }
}

/// Forgets a region or a window.
pub(super) fn remove(region: &Region) {
    let Some(placement) = region.memory.placement() else { return };
    let mut state = state();
    let entry = state.regions.remove(placement.pages.start, region.key);
    if entry.is_some() && !region.memory.is_marked_dead() {
        state.release(placement);
    }
    drop(state);
    drop(entry);
}

impl State {
    /// Ends the watch that a region needed, where no other does.
    fn release(&mut self, Placement { pages, vmas, .. }: &Placement) {
        if !self.regions.overlaps(vmas) {
            // Ending it takes time in proportion to the VMAs, which may be a whole heap.
            let is_cheap = vmas.len() <= SMALL.max(2 * pages.len());
            return if is_cheap { self.unwatch(vmas, maps::FEW_LINES) } else { self.defer(vmas) };
        }
        let ends = [pages.start..pages.start + 1, pages.end - 1..pages.end];
        if !ends.iter().all(|end| self.regions.overlaps(end)) {
            // Its VMAs may have been split from those of the other regions.
            self.defer(pages);
        }
    }

    fn defer(&mut self, range: &Range<usize>) {
        match self.idle.iter_mut().find(|idle| idle.as_ref().is_none_or(|idle| idle == range)) {
            Some(idle) => *idle = Some(range.clone()),
            None => self.unwatch(range, maps::FEW_LINES),
        }
    }

    fn unwatch_idle(&mut self) {
        for range in std::mem::take(&mut self.idle).iter().flatten() {
            self.unwatch(range, usize::MAX);
        }
    }

    /// Ends the watch of the VMAs that overlap `range` and hold no live region.
    fn unwatch(&self, range: &Range<usize>, max_lines: usize) {
        let Some(userfault) = &self.userfault else { return };
        let unwatch = |range: &Range<usize>| {
            if !self.regions.overlaps(range) {
                userfault.unwatch(range);
            }
        };
        if maps::for_each(range.clone(), max_lines, |vma| unwatch(&vma.range)).is_err() {
            unwatch(range);
        }
    }
}

/// Runs `register`, which gives `pages` to a userfaultfd of the program's, and returns its errno.
///
/// A VMA takes only one userfaultfd, so `soft0` stops watching those pages. Registered pages are
/// mapped first, as a card would have done: registration caches do not expect faults on them.
pub fn yield_to_userfaultfd(
    pages: Range<usize>,
    register: &dyn Fn() -> Result<(), i32>,
) -> Result<(), i32> {
    let mut rest = pages.clone();
    while !rest.is_empty() {
        let found = state().regions.first_in(&rest).and_then(|it| it.memory.placement().cloned());
        let Some(placement) = found else { break };
        placement.populate(&rest).map_err(Errno::raw_os_error)?;
        rest.start = placement.pages.end;
    }
    match register() {
        Err(libc::EBUSY) => {}
        outcome => return outcome,
    }
    // Held to the end, so that no registration takes the pages back in between.
    let state = state();
    if let Some(userfault) = &state.userfault {
        // Some of the VMAs may be the program's userfaultfd's already.
        let listed = maps::for_each(pages.clone(), usize::MAX, |vma| {
            userfault.unwatch(&(vma.range.start.max(pages.start)..vma.range.end.min(pages.end)));
        });
        if listed.is_err() {
            userfault.unwatch(&pages);
        }
    }
    register()
}

/// Whether the kernel lets this process see that registered memory is unmapped.
pub fn check_unmap_events() -> std::io::Result<()> {
    Ok(Userfault::open().map(drop)?)
}
