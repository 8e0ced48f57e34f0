//! Reaching the peer's memory from this side, without its help.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::link::Link;
use crate::memory::{Denial, Sge};
use crate::node::Peer;
use crate::os::process::{self, Direction};
use crate::os::{Mapping, Span};
use crate::shm::{Home, Listing, Target, Turn};

/// The most that is copied in one turn, which bounds how long the owner waits to deregister.
pub(super) const CHUNK: u32 = 2 << 20;
/// What an access counts as, at least, towards a turn's length.
const LEAST_COST: u32 = CHUNK / 256;

const MAPPINGS: usize = 16;

/// Why an access did not happen.
pub(super) enum Miss {
    /// The key does not allow it.
    Denied(Denial),
    /// Only the owner can do it.
    Served,
    /// The peer's queue pair or process is gone.
    Down,
    Failed(Cause),
}

/// The lane that is held, and the peer's allocations that were used lately.
#[derive(Default)]
pub(super) struct Reach {
    turn: Option<Turn>,
    spent: u32,
    mappings: [Option<(u64, Arc<Mapping>)>; MAPPINGS],
}

impl Reach {
    /// The `len` bytes at `offset` in a region of library memory.
    #[inline(always)]
    fn span(&mut self, peer: &Peer, home: Home, offset: u64, len: usize) -> Result<Span<'_>, Miss> {
        let hash = home.offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - MAPPINGS.ilog2());
        let entry = &mut self.mappings[hash as usize];
        if entry.as_ref().is_none_or(|(cached, _)| *cached != home.offset) {
            *entry = peer.map(home.offset, home.len).map(|mapping| (home.offset, mapping));
        }
        let start = home.start.wrapping_add(offset) as usize;
        entry.as_ref().and_then(|(_, mapping)| mapping.span().get(start, len)).ok_or(Miss::Served)
    }
}

impl Link {
    /// Whether the peer's queue pair lets us carry out `access` by ourselves.
    #[inline(always)]
    pub(super) fn allows(&self, access: ibv_access_flags) -> bool {
        self.inbox.terms.direct_access.load(Relaxed) & access != 0
    }

    /// Whether an access through `key` is likely to need no help.
    pub(super) fn can_reach(&self, key: u32, access: ibv_access_flags) -> bool {
        let by_kernel = access != IBV_ACCESS_REMOTE_ATOMIC && self.peer.reachable_pid().is_some();
        let listing = self.peer.directory.key(key).lookup(key);
        listing.is_some_and(|listing| listing.home.is_some() || by_kernel)
    }

    /// Must be called before waiting for anything, and before the queue pair's lock is released.
    #[inline(always)]
    pub(super) fn leave_lane(&mut self) {
        if let Some(turn) = self.reach.turn.take() {
            self.peer.lanes.leave(turn);
        }
    }

    /// Enters a lane, unless one is held, and checks `range`. Returns its offset in its region.
    #[inline(always)]
    fn admit(
        &mut self,
        range: Sge,
        access: ibv_access_flags,
        cost: u32,
    ) -> Result<(Turn, Listing, u64), Miss> {
        if self.reach.spent >= CHUNK {
            self.leave_lane();
        }
        let turn = match self.reach.turn {
            Some(turn) => turn,
            None => {
                self.reach.spent = 0;
                *self.reach.turn.insert(self.peer.lanes.enter(self.qp_num).ok_or(Miss::Served)?)
            }
        };
        self.reach.spent += cost.max(LEAST_COST);
        let writes = access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        self.peer.lanes.aim(turn, Target { key: range.key, qp_num: self.qp_num, writes });
        if !self.inbox.is_open() {
            return Err(Miss::Down);
        }
        let listing = self.peer.directory.key(range.key).lookup(range.key);
        let listing = listing.ok_or(Miss::Denied(Denial::Key))?;
        let pd = self.inbox.terms.pd.load(Relaxed);
        let offset =
            listing.grant.check(pd, access, range.addr, range.len).map_err(Miss::Denied)?;
        Ok((turn, listing, offset))
    }

    /// Copies between `local`, at most a chunk, and the start of `range`. The key must allow all of
    /// `range`, so that a message which ends out of bounds does not begin to land.
    #[inline(always)]
    pub(super) fn copy(
        &mut self,
        range: Sge,
        access: ibv_access_flags,
        local: Span,
    ) -> Result<(), Miss> {
        let direction =
            if access == IBV_ACCESS_REMOTE_WRITE { Direction::Write } else { Direction::Read };
        // A void copy is made again, which checks the key anew.
        for _ in 0..3 {
            let (turn, listing, offset) = self.admit(range, access, local.len() as u32)?;
            let copied = match listing.home {
                Some(home) => {
                    self.reach.span(&self.peer, home, offset, local.len()).map(|remote| {
                        match direction {
                            Direction::Write => remote.copy_from(local),
                            Direction::Read => local.copy_from(remote),
                        }
                    })
                }
                None => self.copy_by_kernel(
                    turn,
                    listing.address.wrapping_add(offset),
                    direction,
                    local,
                ),
            };
            if self.peer.is_gone() {
                return Err(Miss::Down);
            }
            if !self.peer.lanes.is_revoked(turn) {
                return copied;
            }
            self.leave_lane();
        }
        Err(Miss::Served)
    }

    #[inline(never)]
    fn copy_by_kernel(
        &self,
        turn: Turn,
        address: u64,
        direction: Direction,
        local: Span,
    ) -> Result<(), Miss> {
        let pid = self.peer.reachable_pid().ok_or(Miss::Served)?;
        let remote = self.peer.lanes.stage(turn, address, local.len()).ok_or(Miss::Served)?;
        match process::copy(pid, direction, local, remote) {
            Ok(moved) if moved == local.len() => Ok(()),
            Ok(_) | Err(Errno::FAULT) if local.is_mapped() => {
                Err(Miss::Failed(Cause::RemoteUnmapped))
            }
            Ok(_) | Err(Errno::FAULT) => Err(Miss::Failed(Cause::LocalUnmapped)),
            Err(_) => {
                self.peer.mark_unreachable();
                Err(Miss::Served)
            }
        }
    }

    /// Carries out an atomic on library memory, and returns the word's earlier value.
    pub(super) fn atomic(
        &mut self,
        range: Sge,
        opcode: ibv_wr_opcode,
        operands: [u64; 2],
    ) -> Result<u64, Miss> {
        let (turn, listing, offset) = self.admit(range, IBV_ACCESS_REMOTE_ATOMIC, 0)?;
        let target = self.reach.span(&self.peer, listing.home.ok_or(Miss::Served)?, offset, 8)?;
        let before = apply_atomic(target, opcode, operands).ok_or(Miss::Served)?;
        // It cannot be made again, since it may have counted.
        if self.peer.lanes.is_revoked(turn) {
            return Err(Miss::Failed(Cause::RemoteFailure));
        }
        Ok(before)
    }
}

/// Returns the word's earlier value, or nothing if `target` is not an aligned word.
pub(super) fn apply_atomic(target: Span, opcode: ibv_wr_opcode, operands: [u64; 2]) -> Option<u64> {
    let word = target.as_word()?;
    Some(if opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
        word.fetch_add(operands[0], SeqCst)
    } else {
        word.compare_exchange(operands[0], operands[1], SeqCst, SeqCst).unwrap_or_else(|seen| seen)
    })
}

/// The access that a request needs of the peer's queue pair and region. A SEND needs none.
#[inline(always)]
pub(super) fn remote_access(opcode: ibv_wr_opcode) -> ibv_access_flags {
    match opcode {
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_ACCESS_REMOTE_WRITE,
        IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_ACCESS_REMOTE_ATOMIC,
        _ => 0,
    }
}
