//! Other processes: reaching their private memory, and learning that they died.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::{array, io, mem, ptr, thread};

use rustix::io::Errno;
use rustix::process::Pid;

use super::Span;

/// Which way bytes move, seen from this process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Write,
    Read,
}

/// Whether other CPUs see the pieces of one [`copy`] land in order. The kernel has no barrier
/// between them, so that takes a processor that keeps its stores in order.
pub(crate) const COPIES_IN_ORDER: bool = cfg!(target_arch = "x86_64");

/// Copies between each of `local` and the range of `pid` that `remote` gives for it, as address and
/// length, in order. Returns the number of bytes moved, which is short if any range ends.
///
/// The kernel reads `remote` when the call begins, so an invalid length there cancels a copy that a
/// stopped process has yet to make.
pub(crate) fn copy<const N: usize>(
    pid: Pid,
    direction: Direction,
    local: [Span; N],
    remote: &[[AtomicU64; 2]],
) -> Result<usize, Errno> {
    const { assert!(size_of::<libc::iovec>() == 16, "soft0 needs a 64-bit target") };
    // The kernel copies one local piece after another, so each range's end is stored last.
    let pieces: [_; N] = array::from_fn(|index| {
        let target = match (direction, remote.get(index)) {
            (Direction::Write, Some([addr, _])) => addr.load(Ordering::Relaxed),
            _ => local[index].addr(),
        };
        local[index].split_end(target).map(Span::as_iovec)
    });
    let pieces = pieces[..remote.len()].as_flattened();
    let call = match direction {
        Direction::Write => libc::process_vm_writev,
        Direction::Read => libc::process_vm_readv,
    };
    let (pid, counts) = (pid.as_raw_pid(), [pieces.len() as _, remote.len() as _]);
    // SAFETY: in this process the kernel touches only `local`; two words are an `iovec`.
    let moved =
        unsafe { call(pid, pieces.as_ptr(), counts[0], remote.as_ptr().cast(), counts[1], 0) };
    usize::try_from(moved).map_err(|_| last_errno())
}

/// A shared word that says whether a thread lives.
///
/// It is registered as a robust futex that the thread holds, so the kernel itself marks it when the
/// process dies or calls `exec`, before anyone can wait for that process or reuse its id.
#[derive(zerocopy::FromBytes)]
#[repr(transparent)]
pub(crate) struct LivenessFutex(AtomicU32);

impl LivenessFutex {
    const OWNER_DIED: u32 = 1 << 30;

    /// To read what the process wrote last, follow this with an acquire fence.
    #[inline]
    pub(crate) fn has_died(&self) -> bool {
        self.0.load(Ordering::Relaxed) & Self::OWNER_DIED != 0
    }

    pub(crate) fn mark_dead(&self) {
        self.0.store(Self::OWNER_DIED, Ordering::Release);
    }

    /// Holds the futex while `work` runs. The calling thread must be the library's own, because
    /// this displaces the C library's list of robust mutexes.
    pub(crate) fn hold(&self, work: impl FnOnce()) {
        struct Release<'a>(&'a LivenessFutex);
        impl Drop for Release<'_> {
            fn drop(&mut self) {
                self.0.mark_dead();
                set_robust_list(ptr::null());
            }
        }

        // The list's head (next entry, distance to the word, pending entry) and its one entry
        // stay private, so that shared memory holds no pointer.
        let list: [AtomicU64; 4] = Default::default();
        let address = |word: &AtomicU64| word.as_ptr().expose_provenance() as u64;
        let (head, entry) = (address(&list[0]), address(&list[3]));
        let distance = (self.0.as_ptr().addr() as u64).wrapping_sub(entry);
        for (word, value) in list.iter().zip([entry, distance, 0, head]) {
            word.store(value, Ordering::Relaxed);
        }
        self.0.store(rustix::thread::gettid().as_raw_pid().cast_unsigned(), Ordering::Release);
        set_robust_list(list.as_ptr());
        let _release = Release(self);
        work();
    }
}

fn set_robust_list(head: *const AtomicU64) {
    // SAFETY: the kernel only notes the address, and checks it when the thread ends.
    unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()) };
}

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn_without_signals(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<thread::JoinHandle<()>> {
    // SAFETY: zeroes are a valid signal set, and the calling thread's mask is put back.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        thread
    }
}

/// The process id and user at the other end of a Unix socket. A process in another pid namespace
/// has no id.
pub(crate) fn credentials(socket: &OwnedFd) -> Result<(Option<Pid>, libc::uid_t), Errno> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: the kernel writes at most `len` bytes to `peer`.
    match unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut peer).cast(), &mut len)
    } {
        0 => Ok((Pid::from_raw(peer.pid), peer.uid)),
        _ => Err(last_errno()),
    }
}

/// Has `action` run when the process exits in an orderly way.
pub(crate) fn at_exit(action: extern "C" fn()) {
    // SAFETY: the function takes no arguments, and our code is never unloaded.
    unsafe { libc::atexit(action) };
}

/// Tells the library of `anyverbs run`, if it is loaded, that this process prints its statistics.
pub(crate) fn notify_preloaded_library() {
    // SAFETY: the name is a C string, and only that library has it, for a function of this type.
    unsafe {
        let symbol = libc::dlsym(libc::RTLD_DEFAULT, c"soft0_has_own_stats".as_ptr());
        match mem::transmute::<*mut libc::c_void, Option<extern "C" fn()>>(symbol) {
            Some(notify) => notify(),
            // The program must not take our failure for its own.
            None => _ = libc::dlerror(),
        }
    }
}

pub(super) fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}
