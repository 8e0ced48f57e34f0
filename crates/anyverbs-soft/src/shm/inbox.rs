//! Everything that a queue pair reads from its peer.
//!
//! An inbox lies in its reader's arena, so messages and acknowledgements outlive their writer. It
//! serves one connection: a queue pair that is reset, or whose peer was, takes a fresh one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::Apart;
use super::offer::Offer;
use super::ring::{FRAGMENT, Ring};

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Inbox {
    pub(crate) terms: Apart<Terms>,
    /// Its name in the arena, by which a peer knows that it has not been freed.
    pub(super) name: Apart<AtomicU64>,
    pub(crate) claim: Apart<Claim>,
    /// The PSN that the peer's next request takes. The peer counts it up.
    pub(crate) psn: Apart<AtomicU32>,
    /// The peer's. An inbox of datagrams has no way back, and holds its owner's instead.
    receipt: Apart<AtomicU64>,
    /// The arena offset of the latest call that the owner has yet to answer, or zero.
    pub(crate) knock: Apart<AtomicU64>,
    pub(crate) call: Apart<Call>,
    pub(crate) offer: Apart<Offer>,
    pub(crate) requests: Ring,
    /// Apart from the requests, so that one which waits for a receive does not hold them up.
    pub(crate) responses: Ring,
    /// Where the owner puts a piece of its message that the peer was to fetch, and cannot.
    pub(crate) hatch: [AtomicU64; FRAGMENT as usize / 8],
}

/// What the owner tells its peer.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Terms {
    /// Zero once it is closed. Until then it changes with `path`, which one load thus checks too.
    pub(crate) open: AtomicU32,
    pub(crate) peer_qp_num: AtomicU32,
    pub(crate) pd: AtomicU32,
    /// The remote operations that the peer may carry out by itself, as access flags.
    pub(crate) direct_access: AtomicU32,
    /// Whether the owner will fetch a message from the peer's library memory.
    pub(crate) pulls: AtomicU32,
    pub(crate) send_cq: AtomicU32,
    pub(crate) recv_cq: AtomicU32,
    attention: AtomicU32,
    /// The number under which the owner is rung and woken.
    pub(crate) listener: AtomicU32,
    /// What kind of queue pair the owner is.
    pub(crate) kind: AtomicU32,
    /// These three are for XRC, where the sender applies the receive queue pair's rules.
    pub(crate) domain: AtomicU64,
    pub(crate) access: AtomicU32,
    pub(crate) min_rnr_timer: AtomicU32,
    /// A [`PathEnd`](super::PathEnd).
    pub(crate) path: AtomicU64,
}

/// What the peer tells the owner.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Claim {
    /// The arena offset of the peer's own inbox, or zero while there is no peer.
    pub(crate) claimant: AtomicU64,
    pub(crate) rnr_retry: AtomicU32,
    /// Whether the kernel lets the peer fetch a message from the owner's private memory.
    pub(crate) reaches: AtomicU32,
    /// The code of the cause for which an XRC receive queue pair is to fail, or zero.
    pub(crate) violation: AtomicU32,
    /// How many of the owner's messages have found no receive.
    pub(crate) rnrs: AtomicU32,
    /// An XRC sender's [`PathEnd`](super::PathEnd), since its target has no link to it.
    pub(crate) path: AtomicU64,
}

/// What a caller says of itself, in the inbox that it has made.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Call {
    /// The call before this one, as in [`Inbox::knock`].
    pub(crate) earlier: AtomicU64,
    /// The nonce of the caller's node.
    pub(crate) nonce: AtomicU64,
    pub(crate) qp_num: AtomicU32,
    /// The XRC receive queue pair that it comes through.
    pub(crate) target: AtomicU32,
    pub(crate) min_rnr_timer: AtomicU32,
    pub(crate) has_ended: AtomicU32,
}

/// What a writer must do to have its message noticed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attention {
    /// Nothing: a completion queue looks at the inbox whenever it is polled.
    Polled,
    /// Ring the completion queue's doorbell.
    Parked,
    /// That, and wake the service thread, since the owner has not been polling.
    Asleep,
}

/// How far a queue pair has got with what its peer wrote.
///
/// From the lowest bit: [`requests`](Self::requests), [`responses`](Self::responses),
/// [`refusal`](Self::refusal), and a byte that [`pulse`](Self::pulse) changes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Receipt(pub(crate) u64);

impl Receipt {
    /// How many request slots are done with. This is the acknowledgement.
    #[inline]
    pub(crate) fn requests(self) -> u32 {
        self.0 as u32
    }

    /// The receipt for one request slot more.
    #[inline]
    pub(crate) fn next(self) -> Self {
        self.through(self.requests().wrapping_add(1))
    }

    /// The receipt for the request slots before `position`.
    #[inline]
    pub(crate) fn through(self, position: u32) -> Self {
        Self(self.0 >> 32 << 32 | u64::from(position))
    }

    /// The low bits of how many response slots are done with.
    pub(crate) fn responses(self) -> u16 {
        (self.0 >> 32) as u16
    }

    pub(crate) fn set_responses(&mut self, responses: u16) {
        self.0 ^= u64::from(self.responses() ^ responses) << 32;
    }

    /// The code of the cause for which the next request is refused, or zero.
    pub(crate) fn refusal(self) -> u8 {
        (self.0 >> 48) as u8
    }

    pub(crate) fn refuse(&mut self, code: u8) {
        self.0 ^= u64::from(self.refusal() ^ code) << 48;
    }

    /// Makes the receipt differ: there are new responses, or the peer wants a sign of life.
    pub(crate) fn pulse(&mut self) {
        self.0 = self.0.wrapping_add(1 << 56);
    }
}

impl Inbox {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.terms.open.load(Acquire) != 0
    }

    #[inline]
    pub(crate) fn attention(&self) -> Attention {
        match self.terms.attention.load(Relaxed) {
            0 => Attention::Polled,
            1 => Attention::Parked,
            _ => Attention::Asleep,
        }
    }

    pub(crate) fn set_attention(&self, attention: Attention) {
        self.terms.attention.store(attention as u32, Relaxed);
    }

    #[inline]
    pub(crate) fn receipt(&self) -> u64 {
        self.receipt.load(Acquire)
    }

    #[inline]
    pub(crate) fn publish_receipt(&self, receipt: Receipt) {
        self.receipt.store(receipt.0, Release);
    }
}
