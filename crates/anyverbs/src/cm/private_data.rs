//! The bytes that a handshake's messages carry for the program, and the library's one flag.

use std::fmt;

use anyverbs_proto::limits::Checker;

use crate::{Error, Result};

/// Ends the private data of a side whose device would refuse a keepalive's WRITE.
const NO_WRITES: [u8; 8] = *b"av\x01nowrt";

/// A message of the handshake, and how many bytes of the program's it can carry.
pub(super) type Capacity = (&'static str, u8);

pub(super) const REQUEST: Capacity = ("a request", 56);
pub(super) const ACCEPTANCE: Capacity = ("an acceptance", 196);
pub(super) const REJECTION: Capacity = ("a rejection", 148);

pub(super) fn check_capacity(action: &str, len: usize, (message, most): Capacity) -> Result<()> {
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

    /// The bytes to send. [`NO_WRITES`] follows them if it applies and fits.
    pub(super) fn encode(
        &self,
        action: &str,
        capacity: Capacity,
        refuses_probes: bool,
    ) -> Result<Vec<u8>> {
        check_capacity(action, self.len, capacity)?;
        let (mut bytes, start) = (self.bytes[..self.len].to_vec(), flag_offset(capacity));
        if refuses_probes && self.len <= start {
            bytes.resize(start, 0);
            bytes.extend(NO_WRITES);
        }
        Ok(bytes)
    }
}

fn flag_offset((_, most): Capacity) -> usize {
    usize::from(most) - NO_WRITES.len()
}

/// Replaces [`NO_WRITES`] in a peer's message with zeros, and says whether it was there.
pub(super) fn take_no_writes_flag(bytes: &mut [u8], capacity: Capacity) -> bool {
    let flag =
        bytes.get_mut(flag_offset(capacity)..capacity.1.into()).filter(|it| **it == NO_WRITES);
    flag.map(|flag| flag.fill(0)).is_some()
}

impl fmt::Debug for PrivateData {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len)
    }
}
