//! The one check of domain, access and bounds, for local and remote keys alike.

use anyverbs_proto::Cause;
use anyverbs_sys::ibv_access_flags;

/// What a key allows.
#[derive(Clone, Copy)]
pub(crate) struct Grant {
    pub(crate) pd: u32,
    pub(crate) access: ibv_access_flags,
    /// The address by which requests name the first byte.
    pub(crate) iova: u64,
    pub(crate) len: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Denial {
    Key,
    Domain,
    Access,
    Bounds,
}

impl Grant {
    /// Checks an access by a queue pair of `pd`, and returns its offset in the region.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        pd: u32,
        access: ibv_access_flags,
        addr: u64,
        len: u32,
    ) -> Result<u64, Denial> {
        let offset = addr.wrapping_sub(self.iova);
        if pd != self.pd {
            Err(Denial::Domain)
        } else if access & !self.access != 0 {
            Err(Denial::Access)
        } else if offset > self.len || u64::from(len) > self.len - offset {
            Err(Denial::Bounds)
        } else {
            Ok(offset)
        }
    }
}

impl Denial {
    pub(crate) fn local(self) -> Cause {
        match self {
            Self::Key => Cause::LocalKey,
            Self::Domain => Cause::LocalDomain,
            Self::Access => Cause::LocalAccess,
            Self::Bounds => Cause::LocalBounds,
        }
    }

    pub(crate) fn remote(self) -> Cause {
        match self {
            Self::Key => Cause::RemoteKey,
            Self::Domain => Cause::RemoteDomain,
            Self::Access => Cause::RemoteAccess,
            Self::Bounds => Cause::RemoteBounds,
        }
    }
}
