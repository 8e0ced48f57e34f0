//! A part of a long message, which its receiver invites the sender to copy.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use zerocopy::FromBytes;

use crate::types::Sge;

/// The low bits of the state. The rest count offers, so that a late sender changes no later one.
const CLOSED: u64 = 0;
const OPEN: u64 = 1;
const TAKEN: u64 = 2;
const DONE: u64 = 3;
const PHASE: u64 = 3;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct CopyRequest {
    state: AtomicU64,
    /// The address, and the length above the key, in the sender's memory and in the receiver's.
    ranges: [[AtomicU64; 2]; 2],
}

/// One offer.
#[derive(Clone, Copy)]
pub(crate) struct CopyId(u64);

/// The receiver's side.
impl CopyRequest {
    pub(crate) fn open(&self, source: Sge, target: Sge) -> CopyId {
        for ([addr, rest], range) in self.ranges.iter().zip([source, target]) {
            addr.store(range.addr, Relaxed);
            rest.store(u64::from(range.len) << 32 | u64::from(range.key), Relaxed);
        }
        let ticket = CopyId((self.state.load(Relaxed) | PHASE).wrapping_add(1));
        self.state.store(ticket.0 | OPEN, Release);
        ticket
    }

    /// Returns false if the sender has taken it.
    pub(crate) fn withdraw(&self, ticket: CopyId) -> bool {
        self.advance(ticket, OPEN, CLOSED)
    }

    pub(crate) fn is_open(&self, ticket: CopyId) -> bool {
        self.state.load(Acquire) == ticket.0 | OPEN
    }

    /// Whether the sender has copied it all, once it is no longer copying.
    pub(crate) fn outcome(&self, ticket: CopyId) -> Option<bool> {
        let state = self.state.load(Acquire);
        (state != ticket.0 | TAKEN).then_some(state == ticket.0 | DONE)
    }
}

/// The sender's side.
impl CopyRequest {
    #[inline(always)]
    pub(crate) fn is_pending(&self) -> bool {
        self.state.load(Relaxed) & PHASE == OPEN
    }

    /// The source and the target of an open request. They hold only if it can then be taken.
    pub(crate) fn peek(&self) -> Option<(CopyId, [Sge; 2])> {
        let state = Some(self.state.load(Acquire)).filter(|state| state & PHASE == OPEN)?;
        let range = |[addr, rest]: &[AtomicU64; 2]| {
            let rest = rest.load(Relaxed);
            Sge { addr: addr.load(Relaxed), len: (rest >> 32) as u32, key: rest as u32 }
        };
        Some((CopyId(state & !PHASE), self.ranges.each_ref().map(range)))
    }

    pub(crate) fn take(&self, ticket: CopyId) -> bool {
        self.advance(ticket, OPEN, TAKEN)
    }

    pub(crate) fn end(&self, ticket: CopyId, is_done: bool) {
        self.advance(ticket, TAKEN, if is_done { DONE } else { CLOSED });
    }

    fn advance(&self, ticket: CopyId, from: u64, to: u64) -> bool {
        self.state.compare_exchange(ticket.0 | from, ticket.0 | to, SeqCst, Relaxed).is_ok()
    }
}
