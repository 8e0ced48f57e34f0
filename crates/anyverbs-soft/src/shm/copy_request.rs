//! A receiver's request that the sender copy a part of a long message.

use super::atomic::AtomicU64;
use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use zerocopy::FromBytes;

use crate::types::Sge;

/// The low bits of the state. The rest count requests, so that a late sender changes no later one.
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

/// Identifies one request.
#[derive(Clone, Copy)]
pub(crate) struct CopyId(u64);

/// The receiver's side.
impl CopyRequest {
    pub(crate) fn open(&self, source: Sge, target: Sge) -> CopyId {
        for ([addr, rest], range) in self.ranges.iter().zip([source, target]) {
            addr.store(range.addr, Relaxed);
            rest.store(u64::from(range.len) << 32 | u64::from(range.key), Relaxed);
        }
        let id = CopyId((self.state.load(Relaxed) | PHASE).wrapping_add(1));
        self.state.store(id.0 | OPEN, Release);
        id
    }

    /// Returns false if the sender has taken it.
    pub(crate) fn withdraw(&self, id: CopyId) -> bool {
        self.advance(id, OPEN, CLOSED)
    }

    pub(crate) fn is_open(&self, id: CopyId) -> bool {
        self.state.load(Acquire) == id.0 | OPEN
    }

    /// Whether the sender has copied it all, once it is no longer copying.
    pub(crate) fn outcome(&self, id: CopyId) -> Option<bool> {
        let state = self.state.load(Acquire);
        (state != id.0 | TAKEN).then_some(state == id.0 | DONE)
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

    pub(crate) fn take(&self, id: CopyId) -> bool {
        self.advance(id, OPEN, TAKEN)
    }

    pub(crate) fn end(&self, id: CopyId, is_done: bool) {
        self.advance(id, TAKEN, if is_done { DONE } else { CLOSED });
    }

    fn advance(&self, id: CopyId, from: u64, to: u64) -> bool {
        self.state.compare_exchange(id.0 | from, id.0 | to, SeqCst, Relaxed).is_ok()
    }
}
