//! The connected services over a network that loses, doubles and reorders packets.
//!
//! A [`Requester`] and a [`Responder`] decide which packets to send and which to accept. The queue
//! or the target that they are given copies the payload, and tells the time, counted from any
//! fixed moment. The connections to one peer share a [`Congestion`] controller.
//!
//! With a card the protocol is the standard one, go-back-N. Two `soft0`s that have seen each
//! other's [mark](Header::is_extended) keep the packets that come early, report them in selective
//! acknowledgements (SACKs), and send only the missing ones again. They also give each other
//! [`Credits`] for UC and UD.

mod congestion;
mod credits;
mod early;
mod loss;
mod message;
mod pace;
mod recovery;
mod request;
mod requester;
mod responder;
mod responses;
mod retry;
mod round_trip;
mod sack;
mod scoreboard;
mod throttle;
mod window;

use std::time::Duration;

pub use congestion::Congestion;
pub use credits::{Credits, Receipts};
pub use request::{Request, SendQueue};
pub use requester::Requester;
pub use responder::{Ack, Responder};
pub use responses::{Refusal, Target};

use crate::Psn;
use crate::packet::{Header, Operation, Service};

/// A `soft0` asks for a long READ in parts of at most this many bytes, and answers such a part at
/// once.
const READ_PART: u32 = 512 << 10;

/// The attributes of a queue pair that the protocol depends on.
#[derive(Clone, Copy, Debug)]
pub struct TransportParams {
    /// RC, UC or XRC.
    pub service: Service,
    /// The peer's queue pair.
    pub dest_qp: u32,
    /// Our partition key.
    pub pkey: u16,
    /// Whether our path is in the Migrated state.
    pub is_migrated: bool,
    /// Whether the peer looks like a `soft0`, so that our packets are to offer it the extensions.
    pub offers_extensions: bool,
    /// Whether [`SendQueue::take_tokens`] may hold packets back.
    pub is_paced: bool,
    /// The payload of a full packet, in bytes: a power of two that never changes.
    pub mtu: u32,
    /// How many reads and atomics may be in flight.
    pub max_rd_atomic: u8,
    /// The code of the pause that our RNR NAKs ask for.
    pub min_rnr_timer: u8,
    /// How many RNR NAKs a request survives; 7 is any number.
    pub rnr_retry: u8,
    /// How long the peer may be silent, over all retries.
    pub total_timeout: Option<Duration>,
    /// The longest pause between two retries.
    pub timeout: Duration,
}

impl TransportParams {
    /// How many packets a message of `len` bytes takes.
    fn packets(&self, len: u32) -> u64 {
        (u64::from(len.saturating_sub(1)) >> self.mtu.trailing_zeros()) + 1
    }

    /// The `detail` of the `nth` packet, of `count` that carry a WRITE or answer a READ. In a short
    /// run the first packet's longer headers would cut most batches in two or three.
    fn detail(&self, is_peer_extended: bool, nth: u64, count: u64) -> u8 {
        match self.offers_extensions {
            true if is_peer_extended && nth > 0 && count <= 256 => Header::CONTINUED,
            true => Header::EXTENDED,
            false => 0,
        }
    }

    /// A packet to the peer that is a message by itself.
    pub fn header(&self, operation: Operation, psn: Psn) -> Header {
        Header {
            service: self.service,
            operation,
            is_first: true,
            is_last: true,
            migrated: self.is_migrated,
            pkey: self.pkey,
            dest_qp: self.dest_qp,
            detail: self.detail(false, 0, 1),
            psn,
            ..Header::default()
        }
    }
}
