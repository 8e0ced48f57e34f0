//! A description of a peer's memory.

use std::ops::RangeBounds;

use super::resolve;
use crate::encoding::{Encoded, Reader, encodable};
use crate::{Error, Result};

/// Where a peer's bytes are, and the key that opens them. The peer's device checks every use.
///
/// It travels as [bytes](Self::to_bytes), as text (`Display` and `FromStr`) or through serde, in a
/// versioned form that later releases will read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteMemory {
    addr: u64,
    len: u64,
    rkey: u32,
}

impl RemoteMemory {
    /// Describes the memory of a peer that does not use this crate.
    #[inline]
    pub fn new(addr: u64, len: u64, rkey: u32) -> Self {
        Self { addr, len, rkey }
    }

    /// The address of the first byte.
    #[inline]
    pub fn addr(&self) -> u64 {
        self.addr
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The remote key.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// A part of these bytes. Fails if `range` does not lie within them.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = resolve(range, self.len.try_into().unwrap_or(usize::MAX));
        let range = range.map_err(|reason| Error::invalid("slice remote memory", reason))?;
        Ok(Self::new(self.addr.wrapping_add(range.start as u64), range.len() as u64, self.rkey))
    }
}

impl Encoded for RemoteMemory {
    const NAME: &str = "a memory descriptor";
    const KIND: u8 = b'M';

    fn encode(&self) -> Vec<u8> {
        [&self.addr.to_be_bytes()[..], &self.len.to_be_bytes(), &self.rkey.to_be_bytes()].concat()
    }

    fn decode(body: &mut Reader) -> Result<Self, String> {
        let (addr, len) = (u64::from_be_bytes(body.take()?), u64::from_be_bytes(body.take()?));
        Ok(Self::new(addr, len, u32::from_be_bytes(body.take()?)))
    }
}

encodable!(RemoteMemory);
