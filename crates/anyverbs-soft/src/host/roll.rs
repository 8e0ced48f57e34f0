//! Finding the processes that share an interest, without a daemon or a file.
//!
//! A process signs a topic's roll by binding one of its numbered abstract sockets. Trying every
//! number takes a few milliseconds.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketType};

use super::handshake::{RANGES, socket};
use super::names::{self, Names};

const KIND: SocketType = SocketType::DGRAM;

/// A signature, which lasts until it is dropped or its process ends.
pub(crate) struct Roll(OwnedFd);

fn name(topic: &str, line: u32) -> String {
    names::own(format_args!("{topic}/{line}"))
}

impl Roll {
    pub(crate) const LINES: RangeInclusive<u32> = 1..=RANGES;

    /// Signs on the first of `lines` that is free.
    pub(crate) fn sign(topic: &str, lines: RangeInclusive<u32>) -> Result<Self, Errno> {
        names::bind_first(KIND, socket, lines, |line| name(topic, line)).map(|(_, it)| Self(it))
    }

    /// The lines that are signed, perhaps with some that another user has taken.
    pub(crate) fn call(topic: &str) -> Result<Vec<u32>, Errno> {
        Self::call_among(&Names::current(KIND)?, topic)
    }

    /// Whether this user has signed any.
    pub(crate) fn is_signed(topic: &str) -> Result<bool, Errno> {
        Ok(!Self::call_among(&Names::checked(KIND)?, topic)?.is_empty())
    }

    fn call_among(names: &Names, topic: &str) -> Result<Vec<u32>, Errno> {
        let socket = socket(KIND)?;
        let is_signed = |&line: &u32| {
            names.find(&name(topic, line)).and_then(|to| net::connect(&socket, &to)).is_ok()
        };
        Ok(Self::LINES.filter(is_signed).collect())
    }

    /// Gives news to all who have signed. One whose queue is full has some already.
    pub(super) fn tell(topic: &str) -> Result<(), Errno> {
        let names = Names::current(KIND)?;
        for line in Self::call_among(&names, topic)? {
            let to = names.find(&name(topic, line))?;
            let _ = net::sendto(socket(KIND)?, &[0], SendFlags::NOSIGNAL, &to);
        }
        Ok(())
    }

    pub(super) fn take_news(&self) -> bool {
        let news =
            Self::LINES.take_while(|_| net::recv(&self.0, &mut [0], RecvFlags::empty()).is_ok());
        news.count() > 0
    }
}
