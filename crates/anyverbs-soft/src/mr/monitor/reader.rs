//! The thread that reads unmap events. It never allocates or frees while a VMA is watched.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io;

use super::{State, state};
use crate::error::{Error, Result};
use crate::host::Host;
use crate::os::{self, CloseOnFork, Unmapped, Userfault, process};

pub(super) struct Reader {
    shared: Arc<Shared>,
    thread: JoinHandle<()>,
}

struct Shared {
    is_ready: AtomicBool,
    /// Readable once the thread is to end.
    stop: CloseOnFork,
}

impl Reader {
    pub(super) fn start(host: &Arc<Host>, userfault: Userfault) -> Result<Self> {
        let userfault = Arc::new(userfault);
        let stop = CloseOnFork::new(os::fd::eventfd()?);
        let shared = Arc::new(Shared { is_ready: false.into(), stop });
        let thread = process::spawn_without_signals("soft0-unmap", {
            let (host, userfault, shared) = (host.clone(), userfault.clone(), shared.clone());
            move || {
                // Its first call allocates.
                os::suspend_accesses(|| ());
                shared.is_ready.store(true, Release);
                while has_event(&userfault, &shared.stop) {
                    state().read_event(&host, &userfault);
                }
                // Before anything is freed. Closing it releases any thread that waits for us.
                drop(userfault);
            }
        });
        let thread = thread.map_err(|_| Error::no_thread())?;
        // A thread allocates as it starts, so nothing may be watched yet.
        while !shared.is_ready.load(Acquire) && !thread.is_finished() {
            thread::sleep(Duration::from_micros(20));
        }
        state().userfault = Some(userfault);
        Ok(Self { shared, thread })
    }

    /// The caller has dropped the state's hold on the userfaultfd.
    pub(super) fn stop(self) {
        if os::fd::signal(&self.shared.stop) {
            let _ = self.thread.join();
        }
    }
}

/// Sleeps until there may be an event. Returns false when the thread is to end.
fn has_event(userfault: &Userfault, stop: &OwnedFd) -> bool {
    let mut fds = [PollFd::new(userfault, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
    if poll(&mut fds, None).is_err() {
        // It fails for good under `ulimit -n 0`, which some sandboxes set.
        thread::sleep(Duration::from_millis(1));
        return io::read(stop, &mut [0; 8]).is_err();
    }
    fds.map(|fd| fd.revents()) == [PollFlags::IN, PollFlags::empty()]
}

impl State {
    /// The unmapping thread resumes as soon as its event is read, and only the event says which
    /// regions are dead. So all access to private memory is suspended until they are marked.
    fn read_event(&mut self, host: &Host, userfault: &Userfault) {
        os::suspend_accesses(|| {
            host.without_kernel_copies(|| {
                // Now, since an `mremap` that resumed could grow a VMA while its watch ends.
                self.unwatch_idle();
                if let Some(unmapped) = userfault.read() {
                    self.mark_dead(host, unmapped);
                }
            })
        });
    }

    fn mark_dead(&mut self, host: &Host, Unmapped { range, moved_to }: Unmapped) {
        if let Some(start) = moved_to {
            self.defer(&(start..start + range.len()));
        }
        let mut watched: Range<usize> = range.clone();
        self.regions.retire(&range, &mut |region| {
            region.memory.mark_dead();
            host.directory.key(region.key).withdraw();
            if let Some(vmas) = region.memory.placement().map(|placement| &placement.vmas) {
                watched = watched.start.min(vmas.start)..watched.end.max(vmas.end);
            }
        });
        // What is left of those VMAs lies on either side.
        let page = rustix::param::page_size();
        if watched.start < range.start {
            self.defer(&(range.start - page..range.start));
        }
        if watched.end > range.end {
            self.defer(&(range.end..range.end + page));
        }
    }
}
