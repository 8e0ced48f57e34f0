//! The counters of the host's ports, which all of a user's processes add to.
//!
//! A process counts privately. It adds its counts to a shared file when it is asked to, and when
//! it closes its last context or exits.
//!
//! The counters never restart. Their packets are the fewest that could carry the messages. A
//! process that is killed or calls `_exit` loses what it has counted since the last request.

use std::fs::OpenOptions;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use zerocopy::{FromBytes, FromZeros};

use crate::error::Result;
use crate::extensions::PortCounter;
use crate::limits::MAX_HOST_PORTS;
use crate::os::fork::PerProcess;
use crate::os::{NetnsLocks, Shared};

/// By host port and [`PortCounter`].
#[derive(FromBytes)]
#[repr(C)]
struct Table([[AtomicU64; PortCounter::COUNT]; MAX_HOST_PORTS as usize + 1]);

impl Default for Table {
    fn default() -> Self {
        Self::new_zeroed()
    }
}

static UNPUBLISHED: PerProcess<Table> = PerProcess::new();
static FOLDER: OnceLock<PathBuf> = OnceLock::new();

/// Has the ports' counters kept, in a file in `folder`.
pub fn keep_port_counters(folder: PathBuf) {
    let _ = FOLDER.set(folder);
}

pub(crate) fn are_kept() -> bool {
    FOLDER.get().is_some()
}

pub(super) fn add(host_port: u8, counter: PortCounter, count: u64) {
    if are_kept() && count > 0 {
        UNPUBLISHED.get().0[usize::from(host_port)][counter as usize].fetch_add(count, Relaxed);
    }
}

/// One file for each host and network namespace, since a home folder may be shared between them.
fn map_shared() -> Option<Shared<Table>> {
    let namespace = NetnsLocks::open().and_then(|locks| locks.namespace()).unwrap_or(0);
    let name = format!("counters-{:x}-{namespace}", super::attributes::guid(0));
    let path = FOLDER.get()?.join(name);
    let map = || -> Result<_> {
        let mut options = OpenOptions::new();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        // With holes in the file, a full disk would raise SIGBUS.
        let size = size_of::<Table>() as u64;
        match fallocate(&file, FallocateFlags::empty(), 0, size) {
            Err(Errno::OPNOTSUPP) => file.set_len(size)?,
            allocated => allocated?,
        }
        Ok(Shared::map(file.as_fd(), 0)?)
    };
    map().ok()
}

/// Moves this process's counts to the file.
pub(crate) fn publish() {
    let own = UNPUBLISHED.get().0.as_flattened();
    if own.iter().any(|count| count.load(Relaxed) > 0)
        && let Some(shared) = map_shared()
    {
        for (count, total) in own.iter().zip(shared.0.as_flattened()) {
            total.fetch_add(count.swap(0, Relaxed), Relaxed);
        }
    }
}

/// What has been published.
pub(crate) fn read(host_port: u8, counter: PortCounter) -> u64 {
    map_shared().map_or(0, |it| it.0[usize::from(host_port)][counter as usize].load(Relaxed))
}
