//! The RX segment: everything that a QP reads from its peer.
//!
//! It lies in its reader's arena, so messages and ACKs outlive their writer. It serves one
//! connection: a QP that is reset, or whose peer was, takes a new one.

use super::atomic::Ordering::{Acquire, Release};
use super::atomic::{AtomicU32, AtomicU64};

use zerocopy::FromBytes;

use super::CachePadded;
use super::copy_request::CopyRequest;
use super::ring::{FRAGMENT, Ring};

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct RxSegment {
    pub(crate) attrs: CachePadded<PublishedAttrs>,
    /// Its name in the arena, by which a peer knows that it has not been freed.
    pub(super) name: CachePadded<AtomicU64>,
    pub(crate) producer: CachePadded<ProducerInfo>,
    /// The PSN of the peer's next request. The peer counts it up.
    pub(crate) psn: CachePadded<AtomicU32>,
    /// The peer's ACK word. Datagrams have no way back, so their segment holds its owner's instead.
    ack: CachePadded<AtomicU64>,
    /// At a shared receiver, the name of the newest segment that it has yet to accept, or zero.
    pub(crate) pending_attach: CachePadded<AtomicU64>,
    pub(crate) sender: CachePadded<SenderInfo>,
    pub(crate) copy_request: CachePadded<CopyRequest>,
    pub(crate) requests: Ring,
    /// A ring of their own, so that a request which waits for a receive does not block them.
    pub(crate) responses: Ring,
    /// Where the owner puts a piece of its own message that the peer has failed to fetch.
    pub(crate) bounce_buffer: [AtomicU64; FRAGMENT as usize / 8],
}

/// What the owner tells its peer.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct PublishedAttrs {
    /// Zero once the segment is closed. It changes with `path`, so one load checks both.
    pub(crate) epoch: AtomicU32,
    pub(crate) peer_qp_num: AtomicU32,
    pub(crate) pd: AtomicU32,
    /// The remote operations that the peer may carry out by itself, as access flags.
    pub(crate) direct_access: AtomicU32,
    /// Whether the owner will fetch a message from the peer's memory.
    pub(crate) allows_rendezvous: AtomicU32,
    pub(crate) send_cq: AtomicU32,
    pub(crate) recv_cq: AtomicU32,
    pub(super) notify_mode: AtomicU32,
    /// The number of the QP that reads the segment.
    pub(crate) qp_num: AtomicU32,
    pub(crate) qp_type: AtomicU32,
    /// In a sender channel, its bit in the [receiver's set](super::Directory::active_senders).
    pub(crate) sender_bit: AtomicU64,
    /// A [`PathEnd`](super::PathEnd).
    pub(crate) path: AtomicU64,
    /// These three are for XRC, where the sender applies the receive QP's rules.
    pub(crate) domain: AtomicU64,
    pub(crate) access: AtomicU32,
    pub(crate) min_rnr_timer: AtomicU32,
}

/// What the peer tells the owner.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct ProducerInfo {
    /// The name of the peer's own segment, or zero while there is no peer.
    pub(crate) segment: AtomicU64,
    pub(crate) rnr_retry: AtomicU32,
    /// Whether the kernel lets the peer read the owner's private memory.
    pub(crate) reads_private: AtomicU32,
    /// The code of the cause for which an XRC receive QP is to fail, or zero.
    pub(crate) violation: AtomicU32,
    /// How many of the owner's messages have found no receive.
    pub(crate) rnrs: AtomicU32,
    /// Set whenever one of them is found to be waiting still. The owner clears it.
    pub(crate) is_waiting: AtomicU32,
    /// An XRC sender's [`PathEnd`](super::PathEnd), since its target has no link to it.
    pub(crate) path: AtomicU64,
}

/// What a sender says of itself, in the segment that it has made at a shared receiver.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct SenderInfo {
    /// The next segment in the list of [`RxSegment::pending_attach`].
    pub(crate) next: AtomicU64,
    /// The nonce of the sender's process.
    pub(crate) nonce: AtomicU64,
    pub(crate) qp_num: AtomicU32,
    /// The XRC receive QP that it is connected to.
    pub(crate) target: AtomicU32,
    pub(crate) min_rnr_timer: AtomicU32,
    pub(crate) is_detached: AtomicU32,
}

/// How far a QP has got with what its peer wrote: a cumulative ACK, with a NAK code.
///
/// From the lowest bit: [`requests`](Self::requests), [`responses`](Self::responses),
/// [`nak`](Self::nak), and a byte that [`bump`](Self::bump) changes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct AckWord {
    /// How many request slots are consumed.
    pub(crate) requests: u32,
    /// The low bits of how many response slots are consumed.
    pub(crate) responses: u16,
    /// The code of the cause for which the next request is refused, or zero.
    pub(crate) nak: u8,
    bumps: u8,
}

impl AckWord {
    #[inline(always)]
    pub(crate) fn with_requests(self, requests: u32) -> Self {
        Self { requests, ..self }
    }

    /// Makes the word differ: there are new responses, or the peer wants a sign of life.
    pub(crate) fn bump(&mut self) {
        self.bumps = self.bumps.wrapping_add(1);
    }

    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        let Self { requests, responses, nak, bumps } = self;
        u64::from(requests)
            | u64::from(responses) << 32
            | u64::from(nak) << 48
            | u64::from(bumps) << 56
    }

    #[inline]
    pub(crate) fn from_bits(bits: u64) -> Self {
        let (nak, bumps) = ((bits >> 48) as u8, (bits >> 56) as u8);
        Self { requests: bits as u32, responses: (bits >> 32) as u16, nak, bumps }
    }
}

impl RxSegment {
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        self.attrs.epoch.load(Acquire) != 0
    }

    /// The bits of the [`AckWord`].
    #[inline]
    pub(crate) fn ack(&self) -> u64 {
        self.ack.load(Acquire)
    }

    #[inline]
    pub(crate) fn store_ack(&self, ack: AckWord) {
        self.ack.store(ack.to_bits(), Release);
    }
}
