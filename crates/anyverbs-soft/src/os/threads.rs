//! What `/proc` shows of another process's threads.

use std::cell::Cell;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::process::Pid;

use super::fork;

/// The kernel functions in which a frozen thread sleeps. The first is inlined into the second in
/// some kernels, and the third is cgroup v1's.
const FREEZERS: [&str; 3] = ["do_freezer_trap", "get_signal", "__refrigerator"];

/// The calling thread's id in this process's `/proc`, or zero if there is no `/proc`. That may be
/// of another pid namespace than `gettid`.
#[inline(always)]
pub(crate) fn own_id() -> u32 {
    thread_local! {
        /// The generation in which it was read, plus one, and the id.
        static KNOWN: Cell<(u32, u32)> = const { Cell::new((0, 0)) };
    }
    #[cold]
    fn read() -> u32 {
        let path = std::fs::read_link("/proc/thread-self").unwrap_or_default();
        let id = path.file_name().and_then(|id| id.to_str()?.parse().ok()).unwrap_or(0);
        KNOWN.set((fork::generation().wrapping_add(1), id));
        id
    }
    let (generation, id) = KNOWN.get();
    if generation == fork::generation().wrapping_add(1) { id } else { read() }
}

/// A process's `task` directory.
pub(crate) enum Threads {
    /// It is in our own `/proc`, and so takes no descriptor.
    At(Pid),
    Open(OwnedFd),
    Hidden,
}

/// One look at a thread.
#[derive(Clone, Copy)]
pub(crate) struct ThreadStatus {
    /// It is on a CPU, or waits for one.
    pub(crate) is_runnable: bool,
    /// It is stopped, traced, frozen or gone, and so outside any system call.
    pub(crate) is_stopped: bool,
    /// How often it has left a CPU.
    pub(crate) switches: u64,
}

impl Threads {
    /// This process's own directory, to give to a process that may be in another pid namespace.
    pub(crate) fn open_own() -> rustix::io::Result<OwnedFd> {
        fs::open("/proc/self/task", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    }

    /// From what [`Self::open_own`] gave the process that is `pid` to us.
    pub(crate) fn new(directory: Option<OwnedFd>, pid: Option<Pid>) -> Self {
        let Some(directory) = directory else { return Self::Hidden };
        let identity = |stat: Stat| (stat.st_dev, stat.st_ino);
        let theirs = fs::fstat(&directory).map(identity);
        let is_same = |pid: &Pid| {
            let ours = fs::stat(format!("/proc/{}/task", pid.as_raw_pid())).map(identity);
            ours.is_ok() && ours == theirs
        };
        pid.filter(is_same).map_or(Self::Open(directory), Self::At)
    }

    /// It takes a descriptor for a moment, and fails with `MFILE` if there is none.
    pub(crate) fn status(&self, id: u32) -> Result<ThreadStatus, Errno> {
        let (base, tasks) = match self {
            Self::At(pid) => (CWD, format!("/proc/{}/task", pid.as_raw_pid())),
            Self::Open(directory) => (directory.as_fd(), ".".to_owned()),
            Self::Hidden => return Err(Errno::ACCESS),
        };
        let read = |name: &str| -> Result<String, Errno> {
            let (path, mut bytes) = (format!("{tasks}/{id}/{name}"), Vec::with_capacity(4096));
            let file = fs::openat(base, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            File::from(file).read_to_end(&mut bytes).map_err(|_| Errno::IO)?;
            // The thread's name may hold any bytes.
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        };
        let status = match read("status") {
            // With `hidepid`, a live thread is not found either, but then nor is the directory.
            Err(Errno::NOENT) => {
                fs::statat(base, format!("{tasks}/."), AtFlags::empty())?;
                return Ok(ThreadStatus { is_runnable: false, is_stopped: true, switches: 0 });
            }
            status => status?,
        };
        let field = |name| status.lines().find_map(|line| Some(line.strip_prefix(name)?.trim()));
        let count = |name| field(name).and_then(|it| it.parse::<u64>().ok()).ok_or(Errno::IO);
        let state = field("State:").and_then(|it| it.chars().next()).ok_or(Errno::IO)?;
        let is_frozen = || read("wchan").is_ok_and(|it| FREEZERS.iter().any(|f| it.starts_with(f)));
        Ok(ThreadStatus {
            is_runnable: state == 'R',
            is_stopped: "TtZX".contains(state) || ("SD".contains(state) && is_frozen()),
            switches: count("voluntary_ctxt_switches:")? + count("nonvoluntary_ctxt_switches:")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_running_thread_and_an_ended_one_are_told_apart_with_or_without_a_pid() {
        let ended = thread::spawn(own_id).join().unwrap();
        for pid in [Some(rustix::process::getpid()), None] {
            let threads = Threads::new(Threads::open_own().ok(), pid);
            assert_eq!(matches!(threads, Threads::At(_)), pid.is_some());
            let running = threads.status(own_id()).unwrap();
            assert!(running.is_runnable && !running.is_stopped);
            // A join returns just before the thread is gone.
            while !threads.status(ended).is_ok_and(|it| it.is_stopped) {
                thread::yield_now();
            }
        }
    }
}
