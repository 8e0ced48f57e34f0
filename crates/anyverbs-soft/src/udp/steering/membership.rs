//! What members publish, as abstract socket names that can be read while their owner is stopped.
//!
//! A member's id is the number of its range of QP numbers, or the next free one. Each name also
//! carries a mark: a socket that is connected to itself refuses others with `EPERM`. Unlike a
//! close, that works while a forked child has the socket too.
//!
//! | Name | Says that the member | Marked |
//! |---|---|---|
//! | `TOPIC/ID` | exists | It is busy |
//! | `TOPIC/ID/for/RANGE` | wants these packets | It has left |
//! | `TOPIC/ID/INDEX` | claims this index | It has moved |

use std::fmt::Display;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrAny, SocketType};
use rustix::process::{Pid, getpid};

use crate::host::handshake::{RANGES, socket};
use crate::host::names::{self, Names};

const KIND: SocketType = SocketType::DGRAM;

struct Name {
    socket: OwnedFd,
    address: SocketAddrAny,
}

impl Name {
    fn take(name: impl Display) -> Result<Self, Errno> {
        let socket = names::bind(KIND, socket, name)?;
        Ok(Self { address: net::getsockname(&socket)?, socket })
    }

    fn mark(&self, is_marked: bool) -> Result<(), Errno> {
        if is_marked {
            net::connect(&self.socket, &self.address)
        } else {
            net::connect_unspec(&self.socket)
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Claim {
    pub(super) index: u32,
    pub(super) range: u32,
    /// False if only a forked child keeps the socket.
    pub(super) is_wanted: bool,
}

/// Our entries, and the means to read the others'.
pub(super) struct Membership {
    topic: String,
    id: u32,
    range: (u32, Name),
    presence: Name,
    index: Option<(u32, Name)>,
    reader: OwnedFd,
    owner: Pid,
}

impl Membership {
    pub(super) fn publish(topic: &str, id: u32, range: u32) -> Result<Self, Errno> {
        Ok(Self {
            topic: topic.into(),
            id,
            range: (range, Name::take(format_args!("{topic}/{id}/for/{range}"))?),
            presence: Name::take(format_args!("{topic}/{id}"))?,
            index: None,
            reader: socket(KIND)?,
            owner: getpid(),
        })
    }

    pub(super) fn names(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let numbered = self.index.iter().chain([&self.range]).map(|(_, name)| name);
        numbered.chain([&self.presence]).map(|name| name.socket.as_fd())
    }

    pub(super) fn set_busy(&self, is_busy: bool) -> Result<(), Errno> {
        self.presence.mark(is_busy)
    }

    pub(super) fn own_claim(&self) -> Option<Claim> {
        let (index, _) = self.index.as_ref()?;
        Some(Claim { index: *index, range: self.range.0, is_wanted: true })
    }

    pub(super) fn claim(&mut self, index: u32) -> Result<(), Errno> {
        let name = Name::take(format_args!("{}/{}/{index}", self.topic, self.id))?;
        self.index.replace((index, name)).map_or(Ok(()), |(_, old)| old.mark(true))
    }

    /// Whether the name is marked, if it exists.
    fn read(&self, names: &Names, name: impl Display) -> Option<bool> {
        let address = names.find(&names::own(format_args!("{}/{name}", self.topic))).ok()?;
        match net::connect(&self.reader, &address) {
            Ok(()) => Some(false),
            Err(Errno::PERM) => Some(true),
            Err(_) => None,
        }
    }

    /// The other members' ids, and whether each is busy. This takes a millisecond or two.
    pub(super) fn list(&self) -> impl Iterator<Item = (u32, bool)> {
        let others = (1..=RANGES).filter(|&id| id != self.id);
        let names = Names::current(KIND).unwrap_or_default();
        others.filter_map(move |id| Some((id, self.read(&names, id)?)))
    }

    /// What the member `id` claims. It is found soonest if it is `likely`, or has a slightly lower
    /// index.
    pub(super) fn claim_of(&self, id: u32, likely: Claim) -> Option<Claim> {
        let near = |hint: u32| (0..=hint).rev().chain(hint + 1..=RANGES);
        let names = Names::current(KIND).unwrap_or_default();
        let index = near(likely.index)
            .find(|index| self.read(&names, format_args!("{id}/{index}")) == Some(false))?;
        near(likely.range).find_map(|range| {
            let has_left = self.read(&names, format_args!("{id}/for/{range}"))?;
            Some(Claim { index, range, is_wanted: !has_left })
        })
    }
}

impl Drop for Membership {
    /// Frees the range for a new socket, even if a forked child keeps this one.
    fn drop(&mut self) {
        if self.owner == getpid() {
            let _ = self.range.1.mark(true);
        }
    }
}
