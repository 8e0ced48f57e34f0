//! XRC domains, which processes share by naming the same file.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::thread;
use std::time::Duration;

use rustix::fs::{self, OFlags};
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::host::Membership;
use crate::os;

/// Set in the id of a file's domain.
const SHARED: u64 = 1 << 63;

pub(crate) struct XrcDomain {
    /// The same in every process that has it open, and never zero.
    pub(crate) id: u64,
    /// The domain exists while its topic has a member. The open file keeps its inode's number.
    _shared: Option<(Membership, OwnedFd)>,
}

impl XrcDomain {
    /// The errnos are Linux's.
    pub(crate) fn open(file: Option<BorrowedFd>, flags: OFlags) -> Result<Self> {
        let Some(file) = file else {
            return match flags.contains(OFlags::CREATE) {
                true => Ok(Self { id: os::random() & !SHARED | 1, _shared: None }),
                false => Err(Error::invalid("fd is -1, so oflags must have O_CREAT")),
            };
        };
        let (stat, file) = (fs::fstat(file)?, file.try_clone_to_owned()?);
        let id = (stat.st_dev.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ stat.st_ino) | SHARED;
        let topic = format!("xrc/{id:x}");
        let _lock = lock_topic(&topic);
        let exists = || Membership::has_members(&topic);
        if !flags.contains(OFlags::CREATE) && !exists()? {
            return Err(Error::new(
                Errno::AGAIN,
                "the file has no XRC domain, and oflags lacks O_CREAT",
            ));
        }
        if flags.contains(OFlags::EXCL) && exists()? {
            return Err(Error::invalid(
                "the file has an XRC domain already, and oflags has O_EXCL",
            ));
        }
        let membership =
            Membership::join(&topic, Membership::SLOTS).map_err(|errno| match errno {
                Errno::ADDRINUSE => Error::new(
                    Errno::NOMEM,
                    format_args!("it is open {} times already", Membership::SLOTS.end()),
                ),
                _ => errno.into(),
            })?;
        Ok(Self { id, _shared: Some((membership, file)) })
    }
}

/// A lock against other processes that open the domain. A stopped holder is waited for only a
/// second.
fn lock_topic(topic: &str) -> Option<Membership> {
    (0..1000).find_map(|_| {
        Membership::join(topic, 0..=0).inspect_err(|_| thread::sleep(Duration::from_millis(1))).ok()
    })
}
