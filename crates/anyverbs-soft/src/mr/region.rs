//! One memory region (MR).

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use anyverbs_sys::*;

use super::Allocation;
use super::window::Window;
use crate::error::{Error, Result, announce, known_bits};
use crate::limits::{CHECK, MAX_MR_SIZE};
use crate::os::{Registered, Span, unpoisoned};
use crate::types::{AccessError, MrPermissions, REMOTE_WRITES, Sge};

/// What one key gives access to. A window is a region too, made anew at each binding.
pub(crate) struct Region {
    /// Both the lkey and the rkey.
    pub(crate) key: u32,
    pub(crate) permissions: MrPermissions,
    /// The context that registered it.
    pub(crate) context: u64,
    pub(super) memory: Registered,
    pub(super) window: Option<Window>,
    /// How many windows are bound to it.
    pub(super) windows: AtomicU32,
    pub(super) backing: Option<Arc<Allocation>>,
    withdrawn: AtomicBool,
    is_death_reported: AtomicBool,
    /// How many caches of each QP hold this region.
    users: Mutex<HashMap<u32, u32>>,
}

impl Region {
    pub(super) fn new(
        key: u32,
        context: u64,
        memory: Registered,
        permissions: MrPermissions,
    ) -> Self {
        Self {
            key,
            permissions,
            context,
            memory,
            window: None,
            windows: 0.into(),
            backing: None,
            withdrawn: false.into(),
            is_death_reported: false.into(),
            users: Mutex::default(),
        }
    }

    /// Checks the arguments of a registration.
    pub(crate) fn check(iova: u64, len: usize, access: ibv_access_flags) -> Result<()> {
        const OPTIONAL: u32 = (1 << 30) - IBV_ACCESS_OPTIONAL_FIRST;
        if access & (IBV_ACCESS_FLUSH_GLOBAL | IBV_ACCESS_FLUSH_PERSISTENT) != 0 {
            return Err(Error::unsupported("flush access"));
        }
        known_bits("access", access, (IBV_ACCESS_FLUSH_GLOBAL - 1) | OPTIONAL)?;
        if access & REMOTE_WRITES != 0 && access & IBV_ACCESS_LOCAL_WRITE == 0 {
            return Err(Error::invalid(
                "remote write and atomic access need local write access too",
            ));
        }
        if (iova, len) == (0, usize::MAX) && access & IBV_ACCESS_ON_DEMAND != 0 {
            // The whole address space.
            return Ok(());
        }
        Ok(CHECK.at_most("length", len, MAX_MR_SIZE.min(u64::MAX - iova))?)
    }

    /// The bytes of an access that the permissions have allowed.
    #[inline(always)]
    pub(super) fn span(
        &self,
        offset: u64,
        len: u32,
        access: ibv_access_flags,
    ) -> Result<Span<'_>, AccessError> {
        let writes = access & (IBV_ACCESS_LOCAL_WRITE | REMOTE_WRITES) != 0;
        self.memory.get(offset as usize, len as usize, writes).ok_or_else(|| self.access_error())
    }

    /// The bytes that an entry with its key names, if a queue pair of `pd` may `access` them.
    #[inline(always)]
    pub(crate) fn local_span(
        &self,
        pd: u32,
        sge: Sge,
        access: ibv_access_flags,
    ) -> Result<Span<'_>, AccessError> {
        let offset = self.permissions.check((pd, 0), access, sge.addr, sge.len.into())?;
        self.span(offset, sge.len, access)
    }

    #[cold]
    pub(super) fn access_error(&self) -> AccessError {
        if self.memory.is_marked_dead() && !self.is_death_reported.swap(true, Ordering::Relaxed) {
            let (key, len, address) = (self.key, self.permissions.len, self.memory.address());
            announce(format_args!(
                "cannot use the key {key:#x} for the {len} bytes at {address:#x}: the region's \
                 memory was freed or unmapped while it was registered; deregister before freeing"
            ));
        }
        if self.memory.copier().is_some() { AccessError::Indirect } else { AccessError::Unmapped }
    }

    /// Whether any of its memory has been unmapped. That of an on-demand region may be.
    #[inline(always)]
    pub(crate) fn is_dead(&self) -> bool {
        self.memory.is_dead()
    }

    pub(super) fn is_withdrawn(&self) -> bool {
        self.withdrawn.load(Ordering::Relaxed)
    }

    /// Whether peers may find it. The addresses of a null region or a GPU's name nothing to them.
    pub(super) fn is_listed(&self) -> bool {
        self.memory.has_address()
    }

    pub(crate) fn is_in_arena(&self) -> bool {
        self.backing.as_ref().is_some_and(|backing| !backing.is_file())
    }

    /// Whether a receiver is to fetch a piece itself. `reads_private` says that it can do so
    /// through the kernel, and `kernel_copy_pays` whether that is faster than the ring.
    pub(crate) fn allows_rendezvous(
        &self,
        reads_private: bool,
        kernel_copy_pays: impl FnOnce() -> bool,
    ) -> bool {
        match &self.backing {
            // The receiver may be unable to open a file.
            Some(backing) => reads_private || !backing.is_file(),
            None => reads_private && self.is_listed() && kernel_copy_pays(),
        }
    }

    /// Notes that a queue pair caches the region, unless deregistration has begun.
    pub(super) fn add_user(&self, qp_num: u32) -> bool {
        let mut users = unpoisoned(self.users.lock());
        !self.is_withdrawn() && {
            *users.entry(qp_num).or_default() += 1;
            true
        }
    }

    pub(super) fn remove_user(&self, qp_num: u32) {
        let mut users = unpoisoned(self.users.lock());
        if let Some(count @ 2..) = users.remove(&qp_num) {
            users.insert(qp_num, count - 1);
        }
    }

    /// Lets no QP cache it from now on, and returns those that do.
    pub(super) fn withdraw(&self) -> HashMap<u32, u32> {
        let mut users = unpoisoned(self.users.lock());
        self.withdrawn.store(true, Ordering::Relaxed);
        std::mem::take(&mut *users)
    }
}
