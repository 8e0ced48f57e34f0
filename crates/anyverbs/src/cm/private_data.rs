//! The bytes that a handshake's messages carry for the program, and the library's one notice.

use std::fmt;

use anyverbs_proto::limits::Checker;

use crate::{Error, Result};

/// Ends the private data of a side whose device would take a keepalive's WRITE for a violation.
const NO_WRITES: [u8; 8] = *b"av\x01nowrt";

/// A message of the handshake, and how many bytes of the program's it can carry.
pub(super) type Room = (&'static str, u8);

pub(super) const REQUEST: Room = ("a request", 56);
pub(super) const ACCEPTANCE: Room = ("an acceptance", 196);
pub(super) const REJECTION: Room = ("a rejection", 148);

pub(super) fn check_room(action: &str, len: usize, (message, most): Room) -> Result<()> {
    let checked = Checker(message).at_most("the private data's length", len, most);
    checked.map_err(|reason| Error::invalid(action, reason))
}

/// A copy of private data. One that is too long keeps its length, and is refused when it is used.
#[derive(Clone, Copy)]
pub(crate) struct PrivateData {
    bytes: [u8; ACCEPTANCE.1 as usize],
    len: usize,
}

impl PrivateData {
    pub(crate) fn new(data: &[u8]) -> Self {
        let bytes = std::array::from_fn(|at| data.get(at).copied().unwrap_or(0));
        Self { bytes, len: data.len() }
    }

    /// The bytes to send. The notice goes with them if it is due, and they leave room for it.
    pub(super) fn encode(&self, action: &str, room: Room, refuses_probes: bool) -> Result<Vec<u8>> {
        check_room(action, self.len, room)?;
        let (mut bytes, start) = (self.bytes[..self.len].to_vec(), notice_start(room));
        if refuses_probes && self.len <= start {
            bytes.resize(start, 0);
            bytes.extend(NO_WRITES);
        }
        Ok(bytes)
    }
}

fn notice_start((_, most): Room) -> usize {
    usize::from(most) - NO_WRITES.len()
}

/// Replaces the notice in a peer's message with zeros, and says whether it was there.
pub(super) fn take_notice(bytes: &mut [u8], room: Room) -> bool {
    let notice = bytes.get_mut(notice_start(room)..room.1.into()).filter(|it| **it == NO_WRITES);
    notice.map(|notice| notice.fill(0)).is_some()
}

impl fmt::Debug for PrivateData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len)
    }
}
