//! The one check of domain, access and bounds, for local and remote keys alike.

use anyverbs_proto::Cause;
use anyverbs_sys::*;

const REMOTE: ibv_access_flags = IBV_ACCESS_REMOTE_READ | REMOTE_WRITES;
pub(crate) const REMOTE_WRITES: ibv_access_flags =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

/// What a key allows.
#[derive(Clone, Copy, Default)]
pub(crate) struct MrPermissions {
    pub(crate) pd: u32,
    /// The one queue pair that a type 2 window serves, or zero.
    pub(crate) qp_num: u32,
    pub(crate) access: ibv_access_flags,
    /// The address by which requests name the first byte.
    pub(crate) iova: u64,
    pub(crate) len: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum AccessError {
    Key,
    Domain,
    QueuePair,
    Access,
    Bounds,
    Unmapped,
    /// The processor cannot touch the memory, so it must be staged.
    Indirect,
    /// Staging it has failed.
    Copy,
}

impl MrPermissions {
    /// Checks an access through the queue pair `qp_num` of `pd`, and returns its offset.
    #[inline(always)]
    pub(crate) fn check(
        &self,
        (pd, qp_num): (u32, u32),
        access: ibv_access_flags,
        addr: u64,
        len: u64,
    ) -> Result<u64, AccessError> {
        let offset = addr.wrapping_sub(self.iova);
        if pd != self.pd {
            Err(AccessError::Domain)
        } else if access & REMOTE != 0 && self.qp_num != 0 && self.qp_num != qp_num {
            Err(AccessError::QueuePair)
        } else if access & !self.access != 0 {
            Err(AccessError::Access)
        } else if offset > self.len || len > self.len - offset {
            Err(AccessError::Bounds)
        } else {
            Ok(offset)
        }
    }
}

impl AccessError {
    pub(crate) fn local(self) -> Cause {
        match self {
            Self::Key | Self::QueuePair => Cause::LocalKey,
            Self::Unmapped => Cause::LocalUnmapped,
            Self::Indirect | Self::Copy => Cause::LocalCopy,
            Self::Domain => Cause::LocalDomain,
            Self::Access => Cause::LocalAccess,
            Self::Bounds => Cause::LocalBounds,
        }
    }

    pub(crate) fn remote(self) -> Cause {
        match self {
            Self::Key => Cause::RemoteKey,
            Self::QueuePair => Cause::RemoteWindowElsewhere,
            Self::Unmapped => Cause::RemoteUnmapped,
            Self::Indirect | Self::Copy => Cause::RemoteCopy,
            Self::Domain => Cause::RemoteDomain,
            Self::Access => Cause::RemoteAccess,
            Self::Bounds => Cause::RemoteBounds,
        }
    }
}

/// The access that a request needs of the peer's queue pair and region. A SEND needs none.
#[inline(always)]
pub(crate) fn remote_access(opcode: ibv_wr_opcode) -> ibv_access_flags {
    match opcode {
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_ATOMIC_WRITE => {
            IBV_ACCESS_REMOTE_WRITE
        }
        IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_ACCESS_REMOTE_ATOMIC,
        _ => 0,
    }
}
