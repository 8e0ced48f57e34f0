//! RoCEv2 packets: what a UDP datagram to port 4791 holds.
//!
//! A packet is a [`Header`], a payload padded to four bytes, and a checksum, the [ICRC](Envelope).

mod header;
mod icrc;
mod opcode;

pub use header::{Extra, Header, Malformed, Syndrome};
pub use icrc::{Envelope, Icrc};
pub use opcode::{Operation, Service};

/// The UDP port of RoCEv2.
pub const PORT: u16 = 4791;
/// The most bytes that IP, UDP and RoCE add to a payload.
pub const MAX_OVERHEAD: u32 = 40 + 8 + 12 + 4 + 16 + 4 + 4;
