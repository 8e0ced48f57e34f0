//! A queue pair's view of the registered regions.
//!
//! A hit costs no atomic operation. Deregistration evicts the region under the queue pair's lock,
//! which is also how it waits for a copy in progress.

use std::sync::Arc;

use anyverbs_sys::{IBV_ACCESS_LOCAL_WRITE, ibv_access_flags};
use zerocopy::{FromBytes, IntoBytes};

use super::{Denial, Region, key_index};
use crate::node::Node;
use crate::os::Span;

const ENTRIES: usize = 64;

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

pub(crate) struct RegionCache {
    node: Arc<Node>,
    qp_num: u32,
    pd: u32,
    entries: [Option<Arc<Region>>; ENTRIES],
}

impl RegionCache {
    pub(crate) fn new(node: Arc<Node>, qp_num: u32, pd: u32) -> Self {
        Self { node, qp_num, pd, entries: [const { None }; _] }
    }

    #[inline(always)]
    pub(crate) fn region(&mut self, key: u32) -> Result<&Region, Denial> {
        let index = key_index(key) % ENTRIES;
        if self.entries[index].as_ref().is_none_or(|region| region.key != key) {
            self.fetch(index, key)?;
        }
        self.entries[index].as_deref().ok_or(Denial::Key)
    }

    #[cold]
    fn fetch(&mut self, index: usize, key: u32) -> Result<(), Denial> {
        let region = self.node.memory.region(key).filter(|region| region.add_user(self.qp_num));
        if let Some(evicted) = self.entries[index].replace(region.ok_or(Denial::Key)?) {
            evicted.remove_user(self.qp_num);
        }
        Ok(())
    }

    /// The memory that `sge` names, if its key allows `access`.
    #[inline(always)]
    pub(crate) fn span(&mut self, sge: Sge, access: ibv_access_flags) -> Result<Span<'_>, Denial> {
        let pd = self.pd;
        let region = self.region(sge.key)?;
        let offset = region.grant.check(pd, access, sge.addr, sge.len)?;
        region.memory.span().get(offset as usize, sge.len as usize).ok_or(Denial::Bounds)
    }

    /// A whole region and its first address, if receives may write it.
    #[inline(always)]
    pub(crate) fn writable(&mut self, key: u32) -> Option<(u64, Span<'_>)> {
        let (pd, region) = (self.pd, self.region(key).ok()?);
        region.grant.check(pd, IBV_ACCESS_LOCAL_WRITE, region.grant.iova, 0).ok()?;
        Some((region.grant.iova, region.memory.span()))
    }

    /// Calls `each` on the pieces of `list` from `offset` on, and the matching pieces of `flat`.
    #[inline(always)]
    pub(crate) fn zip(
        &mut self,
        list: &[Sge],
        offset: u32,
        access: ibv_access_flags,
        flat: Span,
        each: impl Fn(Span, Span),
    ) -> Result<(), Denial> {
        match *list {
            [only] if offset == 0 && (1..=only.len as usize).contains(&flat.len()) => {
                each(self.span(Sge { len: flat.len() as u32, ..only }, access)?, flat);
                Ok(())
            }
            _ => self.zip_pieces(list, offset, access, flat, each),
        }
    }

    #[inline(never)]
    fn zip_pieces(
        &mut self,
        list: &[Sge],
        offset: u32,
        access: ibv_access_flags,
        flat: Span,
        each: impl Fn(Span, Span),
    ) -> Result<(), Denial> {
        let (mut done, len) = (0, flat.len() as u32);
        while done < len {
            let piece = Sge::piece(list, offset + done, len - done).ok_or(Denial::Bounds)?;
            let other = flat.get(done as usize, piece.len as usize).ok_or(Denial::Bounds)?;
            each(self.span(piece, access)?, other);
            done += piece.len;
        }
        Ok(())
    }

    /// Fills `target` from `list`, starting `offset` bytes in.
    #[inline(always)]
    pub(crate) fn gather(&mut self, list: &[Sge], offset: u32, target: Span) -> Result<(), Denial> {
        self.zip(list, offset, 0, target, |listed, flat| flat.copy_from(listed))
    }

    /// Spreads `source` over `list`, starting `offset` bytes in.
    #[inline(always)]
    pub(crate) fn scatter(
        &mut self,
        list: &[Sge],
        offset: u32,
        source: Span,
    ) -> Result<(), Denial> {
        self.zip(list, offset, IBV_ACCESS_LOCAL_WRITE, source, |listed, flat| {
            listed.copy_from(flat)
        })
    }

    pub(crate) fn forget(&mut self, key: u32) {
        self.entries[key_index(key) % ENTRIES].take_if(|region| region.key == key);
    }

    pub(crate) fn clear(&mut self) {
        for region in self.entries.iter_mut().filter_map(Option::take) {
            region.remove_user(self.qp_num);
        }
    }
}
