//! A userfaultfd that reports unmapping and nothing else.
//!
//! Ranges are registered in write-protect mode and never protected, so no page fault comes to it.
//! A thread that unmaps such a range sleeps until its event has been read.

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::{self, Errno};
use rustix::ioctl::{self, Opcode, Updater, opcode};
use rustix::mm::{self, UserfaultfdFlags};
use zerocopy::IntoBytes;

use super::CloseOnFork;

/// Each request's structure is a few words.
const API: Opcode = opcode::read_write::<[u64; 3]>(0xaa, 0x3f);
const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(0xaa, 0);
const UNREGISTER: Opcode = opcode::read::<[u64; 2]>(0xaa, 1);
const WRITEPROTECT: Opcode = opcode::read_write::<[u64; 3]>(0xaa, 6);

const API_VERSION: u64 = 0xaa;
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const REGISTER_MODE_WP: u64 = 1 << 1;

const FEATURE_WP: u64 = 1 << 0;
const FEATURE_EVENT_REMAP: u64 = 1 << 2;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
/// From Linux 6.7. Without it only anonymous memory can be registered, and from 5.19 shared memory.
const FEATURE_WP_ASYNC: u64 = 1 << 15;

const EVENT_REMAP: u8 = 0x14;
const EVENT_UNMAP: u8 = 0x16;

pub(crate) struct Userfault(CloseOnFork);

pub(crate) struct Unmapped {
    pub(crate) range: Range<usize>,
    /// Where `mremap` has put the pages, which are still watched there.
    pub(crate) moved_to: Option<usize>,
}

impl Userfault {
    /// Fails with `EOPNOTSUPP` if the kernel has userfaultfd, but not its write-protect mode.
    pub(crate) fn open() -> Result<Self, Errno> {
        // Valgrind runs one thread at a time, so nobody would read the event that `munmap` awaits.
        let preloaded = std::env::var_os("LD_PRELOAD").unwrap_or_default();
        if preloaded.to_string_lossy().contains("vgpreload_core") {
            return Err(Errno::NOSYS);
        }
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK;
        // SAFETY: the descriptor never protects or fills a page, so it changes no memory.
        let open = |flags| unsafe { mm::userfaultfd(flags) };
        let this = Self(CloseOnFork::new(match open(flags | USER_MODE_ONLY) {
            // Before Linux 5.11.
            Err(Errno::INVAL) => open(flags)?,
            opened => opened?,
        }));
        let enable = |more: u64| {
            let features = FEATURE_EVENT_UNMAP | FEATURE_EVENT_REMAP | more;
            this.request::<API, _>([API_VERSION, features, 0])
        };
        let [_, offered, _] = enable(FEATURE_WP_ASYNC).or_else(|_| enable(0))?;
        if offered & FEATURE_WP == 0 { Err(Errno::OPNOTSUPP) } else { Ok(this) }
    }

    fn request<const CODE: Opcode, const N: usize>(
        &self,
        mut words: [u64; N],
    ) -> Result<[u64; N], Errno> {
        const { assert!(CODE >> 16 & 0xff == 8 * N as Opcode) };
        // SAFETY: the array has the size that the request's code states, and the kernel does not
        // dereference the addresses in it.
        unsafe { ioctl::ioctl(self, Updater::<CODE, _>::new(&mut words))? };
        Ok(words)
    }

    /// Fails with `EBUSY` if another userfaultfd has any of the pages.
    pub(crate) fn watch(&self, pages: &Range<usize>) -> Result<(), Errno> {
        let words = [pages.start as u64, pages.len() as u64, REGISTER_MODE_WP, 0];
        self.request::<REGISTER, _>(words).map(drop)
    }

    /// Takes time in proportion to the resident pages.
    pub(crate) fn unwatch(&self, pages: &Range<usize>) {
        // Older kernels would unregister another userfaultfd's pages too.
        if self.watch(pages).is_ok() {
            let _ = self.request::<UNREGISTER, _>([pages.start as u64, pages.len() as u64]);
        }
    }

    /// Whether a thread has unmapped watched pages and not yet resumed. This is true even before
    /// its event can be read.
    pub(crate) fn is_unmapping(&self) -> bool {
        // The kernel checks for that before it refuses the empty range.
        self.request::<WRITEPROTECT, _>([0; 3]) == Err(Errno::AGAIN)
    }

    /// Reads one event, which lets its thread resume.
    pub(crate) fn read(&self) -> Option<Unmapped> {
        let mut message = [0_usize; 4];
        io::read(self, message.as_mut_bytes()).ok()?;
        match (message.as_bytes()[0], message) {
            (EVENT_UNMAP, [_, start, end, _]) => {
                Some(Unmapped { range: start..end, moved_to: None })
            }
            (EVENT_REMAP, [_, from, to, len]) => {
                Some(Unmapped { range: from..from + len, moved_to: Some(to) })
            }
            _ => None,
        }
    }
}

impl AsFd for Userfault {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
