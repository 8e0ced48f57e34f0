//! Finding the members of a topic, without a daemon or a file.
//!
//! A process joins a topic by binding one of its numbered abstract sockets, its *slots*. Trying
//! every slot takes a few milliseconds.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};

use super::handshake::{RANGES, socket};
use super::names::{self, Names};

const KIND: SocketType = SocketType::DGRAM;

/// It lasts until it is dropped or its process ends.
pub(crate) struct Membership(OwnedFd);

fn name(topic: &str, slot: u32) -> String {
    names::own(format_args!("{topic}/{slot}"))
}

impl Membership {
    pub(crate) const SLOTS: RangeInclusive<u32> = 1..=RANGES;

    /// Joins in the first of `slots` that is free.
    pub(crate) fn join(topic: &str, slots: RangeInclusive<u32>) -> Result<Self, Errno> {
        names::bind_first(KIND, socket, slots, |slot| name(topic, slot)).map(|(_, it)| Self(it))
    }

    /// The slots that are in use, perhaps with some that another user has taken.
    pub(crate) fn list(topic: &str) -> Result<Vec<u32>, Errno> {
        Self::list_among(&Names::current(KIND)?, topic)
    }

    /// Whether any process of this user is a member.
    pub(crate) fn has_members(topic: &str) -> Result<bool, Errno> {
        Ok(!Self::list_among(&Names::checked(KIND)?, topic)?.is_empty())
    }

    fn list_among(names: &Names, topic: &str) -> Result<Vec<u32>, Errno> {
        let socket = socket(KIND)?;
        let is_used = |&slot: &u32| {
            names.find(&name(topic, slot)).and_then(|to| net::connect(&socket, &to)).is_ok()
        };
        Ok(Self::SLOTS.filter(is_used).collect())
    }

    /// Notifies every member. One whose queue is full has an unread notification already.
    pub(super) fn notify_members(topic: &str) -> Result<(), Errno> {
        let names = Names::current(KIND)?;
        for slot in Self::list_among(&names, topic)? {
            let to = names.find(&name(topic, slot))?;
            let _ = net::sendto(socket(KIND)?, &[0], SendFlags::NOSIGNAL, &to);
        }
        Ok(())
    }

    pub(super) fn take_notifications(&self) -> bool {
        let received =
            Self::SLOTS.take_while(|_| net::recv(&self.0, &mut [0], RecvFlags::empty()).is_ok());
        received.count() > 0
    }
}
