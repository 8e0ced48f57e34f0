//! Eventfds, timerfds, and testing one descriptor for readiness.

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{self, EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::io::{self, Result};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

pub(crate) fn eventfd() -> Result<OwnedFd> {
    event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
}

/// Adds one to an eventfd. Returns whether it could.
pub(crate) fn signal(eventfd: &OwnedFd) -> bool {
    io::write(eventfd, &1_u64.to_ne_bytes()).is_ok()
}

pub(crate) fn timerfd() -> Result<OwnedFd> {
    time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK)
}

/// Has a timerfd expire once at `deadline`, or stops it. This clears earlier expirations.
pub(crate) fn set_timer(timerfd: &OwnedFd, deadline: Option<Instant>) {
    // Zero would stop the timer.
    let wait = deadline.map(|at| (at - Instant::now()).max(Duration::from_nanos(1)));
    let it_value = wait.and_then(|wait| wait.try_into().ok()).unwrap_or_default();
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    let _ = time::timerfd_settime(timerfd, TimerfdTimerFlags::empty(), &once);
}

/// Waits up to `timeout` for `wanted`, an error or a hang-up, and returns which have come.
pub(crate) fn poll(fd: impl AsFd, wanted: PollFlags, timeout: Duration) -> Result<PollFlags> {
    let mut fds = [PollFd::new(&fd, wanted)];
    event::poll(&mut fds, timeout.try_into().ok().as_ref()).map(|_| fds[0].revents())
}
