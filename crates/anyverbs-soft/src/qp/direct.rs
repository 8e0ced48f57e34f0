//! Reaching the peer's memory from this side, without its help.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::link::Link;
use crate::limits::CHUNK;
use crate::memory::{Denial, Sge};
use crate::node::{Peer, PeerMapping};
use crate::os::process::{self, Direction};
use crate::os::restartable::{Atomic, Permit, Restartable};
use crate::os::{Span, threads};
use crate::shm::{BATCH, Home, Lanes, Listing, Target, Turn};

/// What an access counts as, at least, towards a turn's length.
pub(super) const LEAST_COST: u32 = CHUNK / 256;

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
    mappings: [Option<(u64, Arc<PeerMapping>)>; MAPPINGS],
}

impl Reach {
    /// The `len` bytes at `offset` in a region of library memory.
    #[inline(always)]
    fn span(
        &mut self,
        peer: &Arc<Peer>,
        home: Home,
        offset: u64,
        len: usize,
    ) -> Result<Span<'_>, Miss> {
        let hash = home.offset.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - MAPPINGS.ilog2());
        let entry = &mut self.mappings[hash as usize];
        if entry.as_ref().is_none_or(|(cached, _)| *cached != home.offset) {
            *entry = peer.map(home).map(|mapping| (home.offset, mapping));
        }
        let start = home.start.wrapping_add(offset) as usize;
        entry.as_ref().and_then(|(_, mapping)| mapping.span().get(start, len)).ok_or(Miss::Served)
    }

    pub(super) fn prune(&mut self) {
        for entry in &mut self.mappings {
            entry.take_if(|(_, mapping)| mapping.is_evicted());
        }
    }
}

/// Copies to or from mapped memory of the peer's, during one turn.
#[derive(Clone, Copy)]
pub(super) enum Copier<'a> {
    Write(Restartable, Permit<'a>),
    /// A read harms nobody, so it is a plain copy that is checked afterwards.
    Read,
}

impl<'a> Copier<'a> {
    /// Gives nothing if this thread cannot write in a way that the owner can stop.
    #[inline(always)]
    fn new(lanes: &'a Lanes, turn: Turn, direction: Direction) -> Option<Self> {
        match direction {
            Direction::Write => {
                Some(Self::Write(Restartable::for_this_thread()?, lanes.permit(turn)))
            }
            Direction::Read => Some(Self::Read),
        }
    }

    /// Returns false if a write was stopped before its last byte.
    #[inline(always)]
    pub(super) fn copy(self, local: Span, remote: Span) -> bool {
        match self {
            Self::Write(restartable, permit) => restartable.copy(permit, remote, local),
            Self::Read => {
                local.copy_from(remote);
                true
            }
        }
    }
}

impl Link {
    /// Whether the peer's queue pair lets us carry out `access` by ourselves.
    #[inline(always)]
    pub(super) fn allows(&self, access: ibv_access_flags) -> bool {
        self.inbox.terms.direct_access.load(Relaxed) & access != 0
    }

    /// Whether an access through `key` is likely to need no help.
    pub(super) fn can_reach(&self, key: u32, opcode: ibv_wr_opcode) -> bool {
        let by_kernel = !is_atomic(opcode) && self.peer.reachable_pid().is_some();
        let can_map = opcode == IBV_WR_RDMA_READ || Restartable::for_this_thread().is_some();
        let listing = self.peer.directory.key(key).lookup(key);
        listing.is_some_and(|listing| (listing.home.is_some() && can_map) || by_kernel)
    }

    /// Whether we have a way to read the region of `key`, if there is one.
    pub(super) fn can_read(&mut self, key: u32) -> bool {
        let is_mapped = |home| self.reach.span(&self.peer, home, 0, 0).is_ok();
        self.peer.reachable_pid().is_some()
            || self
                .peer
                .directory
                .key(key)
                .lookup(key)
                .is_none_or(|it| it.home.is_some_and(is_mapped))
    }

    /// Whether `key` names private memory that the kernel will copy for us.
    #[inline(always)]
    pub(super) fn needs_kernel(&self, key: u32) -> bool {
        self.peer.directory.key(key).lookup(key).is_some_and(|listing| listing.home.is_none())
            && self.peer.reachable_pid().is_some()
    }

    /// Must be called before waiting for anything, and before the queue pair's lock is released.
    #[inline(always)]
    pub(super) fn leave_lane(&mut self) {
        if let Some(turn) = self.reach.turn.take() {
            self.peer.lanes().leave(turn);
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
        let (thread, writes) = (threads::own_id(), access & !IBV_ACCESS_REMOTE_READ != 0);
        // The owner could not tell whether such a thread has stopped.
        if writes && thread == 0 {
            return Err(Miss::Served);
        }
        let turn = match self.reach.turn {
            Some(turn) => turn,
            None => {
                self.reach.spent = 0;
                let turn = self.peer.lanes().enter(self.qp_num, thread).ok_or(Miss::Served)?;
                *self.reach.turn.insert(turn)
            }
        };
        self.reach.spent += cost.max(LEAST_COST);
        self.peer.lanes().aim(turn, Target { key: range.key, qp_num: self.qp_num, writes });
        if !self.inbox.is_open() {
            return Err(Miss::Down);
        }
        let listing = self.peer.directory.key(range.key).lookup(range.key);
        let listing = listing.ok_or(Miss::Denied(Denial::Key))?;
        let through = (self.inbox.terms.pd.load(Relaxed), self.qp_num);
        let offset = listing
            .grant
            .check(through, access, range.addr, range.len.into())
            .map_err(Miss::Denied)?;
        Ok((turn, listing, offset))
    }

    /// Lends `copy` all of the region of library memory that holds `range`, and its address, to
    /// copy at most a chunk and say what that cost. Gives nothing if what it copied is void.
    #[inline(always)]
    pub(super) fn with_region<T>(
        &mut self,
        range: Sge,
        access: ibv_access_flags,
        copy: impl FnOnce(Span, u64, Copier) -> (T, u32),
    ) -> Option<T> {
        let (turn, Listing { grant, home }, _) = self.admit(range, access, 0).ok()?;
        let region = self.reach.span(&self.peer, home?, 0, grant.len as usize).ok()?;
        let direction = direction_of(access);
        let (result, cost) =
            copy(region, grant.iova, Copier::new(self.peer.lanes(), turn, direction)?);
        self.reach.spent += cost;
        (!self.peer.is_gone() && !self.is_void(turn, direction)).then_some(result)
    }

    /// Whether a copy that ran to its end must be made again. A write never is: it landed before
    /// the owner went on, and the peer may have seen its last byte.
    #[inline(always)]
    fn is_void(&self, turn: Turn, direction: Direction) -> bool {
        direction == Direction::Read && self.peer.lanes().is_revoked(turn)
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
        // A void copy is made again, which checks the key anew.
        for _ in 0..3 {
            if self.copy_once(range, access, local, || true)? {
                return Ok(());
            }
            self.leave_lane();
        }
        Err(Miss::Served)
    }

    /// One attempt, if `may_begin` agrees once the lane is held. Returns false if it is void.
    #[inline(always)]
    pub(super) fn copy_once(
        &mut self,
        range: Sge,
        access: ibv_access_flags,
        local: Span,
        may_begin: impl FnOnce() -> bool,
    ) -> Result<bool, Miss> {
        let direction = direction_of(access);
        let (turn, listing, offset) = self.admit(range, access, local.len() as u32)?;
        if !may_begin() {
            return Ok(false);
        }
        let copied = match listing.home {
            Some(home)
                if let Some(copier) = Copier::new(self.peer.lanes(), turn, direction)
                    && let Ok(remote) = self.reach.span(&self.peer, home, offset, local.len()) =>
            {
                Ok(copier.copy(local, remote))
            }
            _ => self.copy_by_kernel(turn, (range.key, offset), direction, local),
        };
        if self.peer.is_gone() {
            return Err(Miss::Down);
        }
        if self.is_void(turn, direction) { Ok(false) } else { copied }
    }

    /// Returns false if the owner cancelled the copy.
    #[inline(never)]
    fn copy_by_kernel(
        &self,
        turn: Turn,
        (key, offset): (u32, u64),
        direction: Direction,
        local: Span,
    ) -> Result<bool, Miss> {
        let pid = self.peer.reachable_pid().ok_or(Miss::Served)?;
        let address = self.peer.directory.address(key, offset, local.len()).ok_or(Miss::Served)?;
        let range = [address, local.len() as u64];
        let copy = |remote: &_| process::copy(pid, direction, [local], remote);
        let Some(moved) = self.with_staged(turn, key, &[range], copy) else { return Ok(false) };
        match moved {
            Ok(moved) if moved == local.len() => Ok(true),
            _ if self.peer.lanes().is_cancelled(turn) => Ok(false),
            Ok(_) | Err(Errno::FAULT) if local.populate(direction == Direction::Read) => {
                Err(Miss::Failed(Cause::RemoteUnmapped))
            }
            Ok(_) | Err(Errno::FAULT) => Err(Miss::Failed(Cause::LocalUnmapped)),
            Err(_) => {
                self.peer.mark_unreachable();
                Err(Miss::Served)
            }
        }
    }

    /// Lends `copy` ranges of the region of `key` that the owner can cancel, unless it objects.
    fn with_staged<T>(
        &self,
        turn: Turn,
        key: u32,
        ranges: &[[u64; 2]],
        copy: impl FnOnce(&[[AtomicU64; 2]]) -> T,
    ) -> Option<T> {
        let staged = self.peer.lanes().stage(turn, ranges);
        let outcome = staged.filter(|_| self.peer.directory.allows_kernel_copy(key)).map(copy);
        self.peer.lanes().unstage(turn);
        outcome
    }

    /// Has the kernel copy between `ranges`, which have one key, and as many of `local`. Returns
    /// how many of them are done.
    pub(super) fn copy_batch(
        &mut self,
        ranges: &[Sge],
        access: ibv_access_flags,
        local: [Span; BATCH],
    ) -> usize {
        let cost = ranges.iter().map(|range| range.len).sum();
        let (Ok((turn, listing, _)), Some(pid)) =
            (self.admit(ranges[0], access, cost), self.peer.reachable_pid())
        else {
            return 0;
        };
        let through = (self.inbox.terms.pd.load(Relaxed), self.qp_num);
        let locate = |&Sge { addr, len, key }| {
            let offset = listing.grant.check(through, access, addr, len.into()).ok()?;
            Some([self.peer.directory.address(key, offset, len as usize)?, len.into()])
        };
        let mut located = [[0; 2]; BATCH];
        let allowed = ranges.iter().map_while(locate).zip(&mut located);
        let count = allowed.map(|(range, place)| *place = range).count();
        let copy = |remote: &_| process::copy(pid, direction_of(access), local, remote).ok();
        let moved = self.with_staged(turn, ranges[0].key, &located[..count], copy).flatten();
        if self.peer.is_gone() || self.is_void(turn, direction_of(access)) {
            return 0;
        }
        let rests = ranges.iter().scan(moved.unwrap_or(0), |rest, range| {
            rest.checked_sub(range.len as usize).map(|less| *rest = less)
        });
        rests.count()
    }

    /// Carries out an atomic on library memory, and returns the word's earlier value.
    #[inline(always)]
    pub(super) fn atomic(
        &mut self,
        range: Sge,
        opcode: ibv_wr_opcode,
        operands: [u64; 2],
    ) -> Result<u64, Miss> {
        let restartable = Restartable::for_this_thread().ok_or(Miss::Served)?;
        let (turn, listing, offset) = self.admit(range, remote_access(opcode), 0)?;
        let target = self.reach.span(&self.peer, listing.home.ok_or(Miss::Served)?, offset, 8)?;
        let word = aligned_word(target, range).ok_or(Miss::Served)?;
        restartable
            .atomic(self.peer.lanes().permit(turn), word, atomic_of(opcode, operands))
            .ok_or(Miss::Served)
    }
}

#[inline(always)]
fn direction_of(access: ibv_access_flags) -> Direction {
    if access & !IBV_ACCESS_REMOTE_READ != 0 { Direction::Write } else { Direction::Read }
}

fn is_atomic(opcode: ibv_wr_opcode) -> bool {
    opcode == IBV_WR_ATOMIC_WRITE || remote_access(opcode) == IBV_ACCESS_REMOTE_ATOMIC
}

#[inline(always)]
fn atomic_of(opcode: ibv_wr_opcode, [first, second]: [u64; 2]) -> Atomic {
    match opcode {
        IBV_WR_ATOMIC_FETCH_AND_ADD => Atomic::Add(first),
        IBV_WR_ATOMIC_WRITE => Atomic::Swap(first),
        _ => Atomic::CompareSwap { expected: first, new: second },
    }
}

/// The target of an atomic, if both it and its name are an aligned word.
#[inline(always)]
fn aligned_word(target: Span<'_>, name: Sge) -> Option<&AtomicU64> {
    target.as_word().filter(|_| name.addr.is_multiple_of(8))
}

/// Carries out an atomic on our own memory, and returns the word's earlier value.
pub(super) fn apply_atomic(
    target: Span,
    name: Sge,
    opcode: ibv_wr_opcode,
    operands: [u64; 2],
) -> Option<u64> {
    let word = aligned_word(target, name)?;
    Some(match atomic_of(opcode, operands) {
        Atomic::Add(addend) => word.fetch_add(addend, SeqCst),
        Atomic::Swap(new) => word.swap(new, SeqCst),
        Atomic::CompareSwap { expected, new } => {
            word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|seen| seen)
        }
    })
}

/// The access that a request needs of the peer's queue pair and region. A SEND needs none.
#[inline(always)]
pub(super) fn remote_access(opcode: ibv_wr_opcode) -> ibv_access_flags {
    match opcode {
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_ATOMIC_WRITE => {
            IBV_ACCESS_REMOTE_WRITE
        }
        IBV_WR_RDMA_READ => IBV_ACCESS_REMOTE_READ,
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_ACCESS_REMOTE_ATOMIC,
        _ => 0,
    }
}
