//! What a holder and an owner say to each other. Any change raises the version in [`greeting`].

use std::ops::Range;

use anyverbs::{Access, Endpoint, RemoteMemory};
use serde::{Deserialize, Serialize};

use crate::ports::Distance;
use crate::ticket::Proof;
use crate::{Error, ErrorKind};

/// The most bytes in a message.
pub(crate) const MAX_MESSAGE: usize = 256 << 10;
/// The same before a valid ticket has been shown.
pub(crate) const MAX_FIRST_MESSAGE: usize = 64;

/// The most bytes in a notice.
pub const MAX_NOTICE: usize = 4096;
/// How many notices can wait in a lease.
pub const MAX_UNREAD_NOTICES: usize = 1024;

/// What an owner sends first, to anyone: a name, the protocol's version and its incarnation.
pub(crate) fn greeting(incarnation: u64) -> [u8; 16] {
    let mut bytes = *b"avengin\x01........";
    bytes[8..].copy_from_slice(&incarnation.to_be_bytes());
    bytes
}

/// From the holder.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    /// Names the holder. The owner fences its earlier connection before it grants anything.
    Hello(u64),
    /// Answered by `Grant` or `Refuse`.
    Open(Proof),
    /// Confirms a `Revoke`: no request for the lease is left on any linked rail.
    Release(Proof),
    /// Answered by `Linked`.
    Link(RailId, Endpoint),
    /// Has the owner fence a rail. Answered by `Unlinked`.
    Unlink(RailId),
    /// These bytes of the lease have been moved. The last report of a job is answered by `Done`.
    Report { job: JobId, direction: Direction, ranges: Vec<Range<usize>>, is_last: bool },
    /// Answered by `Done`. A holder has one unanswered at a time.
    Notice(JobId, Vec<u8>),
    /// Has the owner import a GPU's memory. Answered by `Imported`.
    Offer(Offer),
    /// Asks for an `Offer` of the lease's memory.
    Export(Proof),
    /// Has the owner copy from an imported memory. Answered by `Copied`.
    Copy { proof: Proof, source: u64, pieces: Vec<(usize, usize, usize)> },
    /// The memory of an `Offer` has been released.
    Forget(u64),
}

/// From the owner.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// Comes before the first `Grant`.
    Welcome(Vec<PortInfo>),
    Grant(Proof, Grant),
    Refuse(Proof, Refusal),
    Revoke(Proof),
    /// The owner's endpoint, and memory to probe the rail with.
    Linked(RailId, Result<(Endpoint, RemoteMemory), String>),
    Unlinked(RailId),
    Done(JobId, Result<(), Refusal>),
    Offer(Offer),
    Imported(u64, Result<(), String>),
    Copied(Result<(), String>),
    Forget(u64),
}

/// The index of a port of each side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct RailId {
    pub(crate) holder: u8,
    pub(crate) owner: u8,
    /// Marks a second queue pair between them, for a second thread.
    pub(crate) is_twin: bool,
}

/// The jobs of one ticket sort together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct JobId {
    pub(crate) proof: Proof,
    pub(crate) number: u64,
}

/// As the holder sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Direction {
    Write,
    Read,
}

impl Direction {
    pub(crate) fn access(self) -> Access {
        match self {
            Self::Write => Access::WRITE,
            Self::Read => Access::READ,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PortInfo {
    pub(crate) name: String,
    pub(crate) is_card: bool,
}

/// How to reach a lease's memory.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub(crate) memory: u64,
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) is_on_gpu: bool,
    pub(crate) wants_reports: bool,
    /// For each of the owner's ports.
    pub(crate) keys: Vec<Keys>,
}

/// A memory's keys on one port. Each is for 2 to the power `shift` bytes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Keys {
    pub(crate) shift: u32,
    pub(crate) rkeys: Vec<u32>,
    pub(crate) distance: Distance,
}

impl Grant {
    /// Whether each of its bytes has a key on each of `ports`.
    pub(crate) fn is_whole(&self, ports: usize) -> bool {
        let covers = |keys: &Keys| {
            (12..usize::BITS).contains(&keys.shift)
                && keys.rkeys.len() == self.len.div_ceil(1 << keys.shift)
        };
        self.keys.len() == ports && self.keys.iter().all(covers)
    }
}

/// Where the handle of a GPU's memory can be fetched on this host.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Offer {
    pub(crate) memory: u64,
    pub(crate) socket: [u8; 16],
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Refusal {
    Forged,
    Revoked,
    Full,
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Forged => {
                Self::new(ErrorKind::Forged, "the engine there did not issue this ticket")
            }
            Refusal::Revoked => Self::new(ErrorKind::Revoked, "the lease has been revoked"),
            Refusal::Full => Self::new(
                ErrorKind::Full,
                format_args!(
                    "the lease has {MAX_UNREAD_NOTICES} unread notices, which is the limit"
                ),
            ),
        }
    }
}
