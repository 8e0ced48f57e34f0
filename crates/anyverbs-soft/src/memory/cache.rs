//! A queue pair's view of the registered regions.
//!
//! A hit costs no atomic operation. Deregistration evicts the region under the queue pair's lock,
//! which is also how it waits for a copy in progress. Windows are never cached: they are
//! invalidated by a queue pair, which cannot wait for another's lock.

use std::convert::Infallible;
use std::sync::Arc;

use anyverbs_sys::{IBV_ACCESS_LOCAL_WRITE, ibv_access_flags};
use zerocopy::{FromBytes, IntoBytes};

use super::indirect::Walk;
use super::staging::{Role, Staging};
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
    /// The domain of its receives, which is a shared receive queue's own.
    recv_pd: u32,
    entries: [Option<Arc<Region>>; ENTRIES],
    pub(super) staging: Staging,
}

impl RegionCache {
    pub(crate) fn new(node: Arc<Node>, qp_num: u32, pd: u32, recv_pd: u32) -> Self {
        Self {
            node,
            qp_num,
            pd,
            recv_pd,
            entries: [const { None }; _],
            staging: Staging::default(),
        }
    }

    #[inline(always)]
    pub(super) fn domain_of(&self, role: Role) -> u32 {
        match role {
            Role::Requester => self.pd,
            Role::Responder => self.recv_pd,
        }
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
        let region = self.node.memory.region(key);
        let region =
            region.filter(|region| region.window.is_none() && region.add_user(self.qp_num));
        if let Some(evicted) = self.entries[index].replace(region.ok_or(Denial::Key)?) {
            self.staging.leave(evicted.key);
            evicted.remove_user(self.qp_num);
        }
        Ok(())
    }

    /// The memory that `sge` names, if its key allows `access`.
    #[inline(always)]
    pub(crate) fn span(&mut self, sge: Sge, access: ibv_access_flags) -> Result<Span<'_>, Denial> {
        self.span_in(self.pd, sge, access)
    }

    #[inline(always)]
    fn span_in(&mut self, pd: u32, sge: Sge, access: ibv_access_flags) -> Result<Span<'_>, Denial> {
        self.region(sge.key)?.local_span(pd, sge, access)
    }

    /// Checks that a region's or a window's key lets the peer `access` all of `range`, and gives
    /// `work` the region and where the `len` bytes at `offset` in the range start in that.
    /// Invalidating a window waits for `work`.
    #[inline(always)]
    pub(super) fn admit<T>(
        &mut self,
        range: Sge,
        access: ibv_access_flags,
        (offset, len): (u32, u32),
        work: impl FnOnce(&Region, u64, &mut Staging) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let window;
        let region = if self.region(range.key).is_ok() {
            &self.entries[key_index(range.key) % ENTRIES]
        } else {
            window = self.node.memory.window(range.key);
            &window
        };
        let (region, through) = (region.as_deref().ok_or(Denial::Key)?, (self.pd, self.qp_num));
        let start = region.grant.check(through, access, range.addr, range.len.into())?;
        offset.checked_add(len).filter(|&end| end <= range.len).ok_or(Denial::Bounds)?;
        work(region, start + u64::from(offset), &mut self.staging)
    }

    /// A region's resident bytes and their first address, if receives may write them.
    #[inline(always)]
    pub(crate) fn writable(&mut self, key: u32) -> Option<(u64, Span<'_>)> {
        let (pd, region) = (self.recv_pd, self.region(key).ok()?);
        region.grant.check((pd, 0), IBV_ACCESS_LOCAL_WRITE, region.grant.iova, 0).ok()?;
        Some((region.grant.iova, region.memory.resident()))
    }

    /// Checks the keys and bounds of a list that may never be copied.
    pub(crate) fn check(&mut self, list: &[Sge], access: ibv_access_flags) -> Result<(), Denial> {
        let through = (self.pd, 0);
        list.iter().filter(|sge| sge.len > 0).try_for_each(|sge| {
            let region = self.region(sge.key)?;
            region.grant.check(through, access, sge.addr, sge.len.into())?;
            if region.is_dead() { Err(region.absence()) } else { Ok(()) }
        })
    }

    /// Calls `each` on the pieces of `list` from `offset` on, and the matching pieces of `flat`.
    #[inline(always)]
    fn zip(
        &mut self,
        (role, access): (Role, ibv_access_flags),
        list: &[Sge],
        offset: u32,
        flat: Span,
        each: impl Fn(Span, Span),
    ) -> Result<(), Denial> {
        if let [only] = *list
            && offset == 0
            && (1..=only.len as usize).contains(&flat.len())
            && let Ok(listed) =
                self.span_in(self.domain_of(role), Sge { len: flat.len() as u32, ..only }, access)
        {
            each(listed, flat);
            return Ok(());
        }
        self.zip_pieces((role, access), list, offset, flat, each)
    }

    #[inline(never)]
    fn zip_pieces(
        &mut self,
        (role, access): (Role, ibv_access_flags),
        list: &[Sge],
        offset: u32,
        flat: Span,
        each: impl Fn(Span, Span),
    ) -> Result<(), Denial> {
        // A receive is given its whole message here, and a request's list ends with its message.
        let (len, is_last) = (flat.len() as u32, matches!(role, Role::Responder));
        let Ok(()) =
            self.walk(list, Walk { role, access, offset, len, is_last }, |listed, at| {
                flat.get(at as usize, listed.len()).into_iter().for_each(|flat| each(listed, flat));
                Ok::<_, Infallible>(())
            })?;
        Ok(())
    }

    /// Fills `target` from `list`, starting `offset` bytes in.
    #[inline(always)]
    pub(crate) fn gather(&mut self, list: &[Sge], offset: u32, target: Span) -> Result<(), Denial> {
        self.zip((Role::Requester, 0), list, offset, target, |listed, flat| flat.copy_from(listed))
    }

    /// Spreads `source` over `list`, starting `offset` bytes in.
    #[inline(always)]
    pub(crate) fn scatter(
        &mut self,
        list: &[Sge],
        offset: u32,
        source: Span,
    ) -> Result<(), Denial> {
        let access = (Role::Requester, IBV_ACCESS_LOCAL_WRITE);
        self.zip(access, list, offset, source, |listed, flat| listed.copy_from(flat))
    }

    /// Spreads a whole message over the list of a receive.
    #[inline(always)]
    pub(crate) fn receive(&mut self, list: &[Sge], source: Span) -> Result<(), Denial> {
        let access = (Role::Responder, IBV_ACCESS_LOCAL_WRITE);
        self.zip(access, list, 0, source, |listed, flat| listed.copy_from(flat))
    }

    /// Gives up the messages that are being staged, and waits for their copies.
    pub(crate) fn abandon(&mut self) {
        self.staging = Staging::default();
    }

    pub(crate) fn forget(&mut self, key: u32) {
        self.staging.leave(key);
        self.entries[key_index(key) % ENTRIES].take_if(|region| region.key == key);
    }

    /// Ends all that the queue pair has to do with regions and windows, at its destruction.
    pub(crate) fn clear(&mut self) {
        self.node.orphan_windows(self.qp_num);
        for region in self.entries.iter_mut().filter_map(Option::take) {
            region.remove_user(self.qp_num);
        }
    }
}
