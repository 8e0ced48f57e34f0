//! Scatter/gather entries.

use zerocopy::{FromBytes, IntoBytes};

/// A scatter/gather entry, laid out as `ibv_sge`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Sge {
    pub(crate) addr: u64,
    pub(crate) len: u32,
    pub(crate) key: u32,
}

impl Sge {
    /// The part of `list` that starts `offset` bytes in, as far as one entry and `limit` reach.
    #[inline(always)]
    pub(crate) fn piece(list: &[Self], mut offset: u32, limit: u32) -> Option<Self> {
        for sge in list {
            if offset < sge.len {
                let (addr, len) = (sge.addr.wrapping_add(offset.into()), sge.len - offset);
                return Some(Self { addr, len: len.min(limit), key: sge.key });
            }
            offset -= sge.len;
        }
        None
    }
}
