//! A queue pair's view of the registered regions.
//!
//! A hit costs no atomic operation. Deregistration evicts the region under the queue pair's lock,
//! which is also how it waits for a copy in progress. Windows are never cached: they are
//! invalidated by a queue pair, which cannot wait for another's lock.

use std::convert::Infallible;
use std::sync::Arc;

use anyverbs_sys::{IBV_ACCESS_LOCAL_WRITE, ibv_access_flags};

use super::indirect::Walk;
use super::staging::{Role, Staging};
use super::{Memory, Region};
use crate::limits::key_index;
use crate::os::Span;
use crate::types::{AccessError, Sge};

const ENTRIES: usize = 64;

pub(crate) struct MrCache {
    memory: Arc<Memory>,
    pub(crate) qp_num: u32,
    pd: u32,
    /// The domain of its receives, which is a shared receive queue's own.
    recv_pd: u32,
    entries: [Option<Arc<Region>>; ENTRIES],
    pub(super) staging: Staging,
}

impl MrCache {
    pub(crate) fn new(memory: Arc<Memory>, qp_num: u32, pd: u32, recv_pd: u32) -> Self {
        Self {
            memory,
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
    pub(crate) fn region(&mut self, key: u32) -> Result<&Region, AccessError> {
        let index = key_index(key) % ENTRIES;
        if self.entries[index].as_ref().is_none_or(|region| region.key != key) {
            self.fetch(index, key)?;
        }
        self.entries[index].as_deref().ok_or(AccessError::Key)
    }

    #[cold]
    fn fetch(&mut self, index: usize, key: u32) -> Result<(), AccessError> {
        let region = self.memory.region(key);
        let region =
            region.filter(|region| region.window.is_none() && region.add_user(self.qp_num));
        if let Some(evicted) = self.entries[index].replace(region.ok_or(AccessError::Key)?) {
            self.staging.leave(evicted.key);
            evicted.remove_user(self.qp_num);
        }
        Ok(())
    }

    /// The memory that `sge` names, if its key allows `access`.
    #[inline(always)]
    pub(crate) fn span(
        &mut self,
        sge: Sge,
        access: ibv_access_flags,
    ) -> Result<Span<'_>, AccessError> {
        self.span_in(self.pd, sge, access)
    }

    #[inline(always)]
    fn span_in(
        &mut self,
        pd: u32,
        sge: Sge,
        access: ibv_access_flags,
    ) -> Result<Span<'_>, AccessError> {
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
        work: impl FnOnce(&Region, u64, &mut Staging) -> Result<T, AccessError>,
    ) -> Result<T, AccessError> {
        let window;
        let region = if self.region(range.key).is_ok() {
            &self.entries[key_index(range.key) % ENTRIES]
        } else {
            window = self.memory.window(range.key);
            &window
        };
        let (region, through) =
            (region.as_deref().ok_or(AccessError::Key)?, (self.pd, self.qp_num));
        let start = region.permissions.check(through, access, range.addr, range.len.into())?;
        offset.checked_add(len).filter(|&end| end <= range.len).ok_or(AccessError::Bounds)?;
        work(region, start + u64::from(offset), &mut self.staging)
    }

    /// The memory of a receive's entry, if it can be written without further ado.
    #[inline(always)]
    pub(crate) fn receive_span(&self, sge: Sge) -> Option<Span<'_>> {
        self.cached_span(self.recv_pd, sge, IBV_ACCESS_LOCAL_WRITE)
    }

    /// The same for a send request's entry, which needs `access`.
    #[inline(always)]
    pub(crate) fn send_span(&self, sge: Sge, access: ibv_access_flags) -> Option<Span<'_>> {
        self.cached_span(self.pd, sge, access)
    }

    #[inline(always)]
    fn cached_span(&self, pd: u32, sge: Sge, access: ibv_access_flags) -> Option<Span<'_>> {
        let region = self.entries[key_index(sge.key) % ENTRIES].as_deref()?;
        let permissions = &region.permissions;
        let is_allowed =
            region.key == sge.key && permissions.pd == pd && access & !permissions.access == 0;
        let offset = sge.addr.wrapping_sub(permissions.iova) as usize;
        is_allowed.then(|| region.memory.resident().get(offset, sge.len as usize))?
    }

    /// Checks the keys and bounds of a list that may never be copied.
    pub(crate) fn check(
        &mut self,
        list: &[Sge],
        access: ibv_access_flags,
    ) -> Result<(), AccessError> {
        let through = (self.pd, 0);
        list.iter().filter(|sge| sge.len > 0).try_for_each(|sge| {
            let region = self.region(sge.key)?;
            region.permissions.check(through, access, sge.addr, sge.len.into())?;
            if region.is_dead() { Err(region.access_error()) } else { Ok(()) }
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
    ) -> Result<(), AccessError> {
        if let [only] = *list
            && (1..=only.len.saturating_sub(offset) as usize).contains(&flat.len())
            && let addr = only.addr.wrapping_add(offset.into())
            && let Ok(listed) = self.span_in(
                self.domain_of(role),
                Sge { addr, len: flat.len() as u32, ..only },
                access,
            )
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
    ) -> Result<(), AccessError> {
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
    pub(crate) fn gather(
        &mut self,
        list: &[Sge],
        offset: u32,
        target: Span,
    ) -> Result<(), AccessError> {
        self.zip((Role::Requester, 0), list, offset, target, |listed, flat| flat.copy_from(listed))
    }

    /// Spreads `source` over `list`, starting `offset` bytes in.
    #[inline(always)]
    pub(crate) fn scatter(
        &mut self,
        list: &[Sge],
        offset: u32,
        source: Span,
    ) -> Result<(), AccessError> {
        let access = (Role::Requester, IBV_ACCESS_LOCAL_WRITE);
        self.zip(access, list, offset, source, |listed, flat| listed.copy_from(flat))
    }

    /// Spreads a whole message over the list of a receive.
    #[inline(always)]
    pub(crate) fn receive(&mut self, list: &[Sge], source: Span) -> Result<(), AccessError> {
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

    /// Lets go of every region.
    pub(crate) fn clear(&mut self) {
        for region in self.entries.iter_mut().filter_map(Option::take) {
            region.remove_user(self.qp_num);
        }
    }
}

impl Drop for MrCache {
    fn drop(&mut self) {
        // Copies that are in flight end before deregistration stops waiting for this QP.
        self.abandon();
        self.clear();
    }
}
