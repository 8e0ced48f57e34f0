//! A packet's transport headers, as one flat value.

use std::ops::Range;

use super::opcode::{self, Ending, Operation, Service};
use crate::Psn;

const BASE_LEN: usize = 12;
pub(super) const ICRC_LEN: usize = 4;

/// Why bytes are not a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// They are shorter or longer than their opcode says, or not whole words.
    #[error("the packet's length does not fit its opcode")]
    Length,
    /// The opcode or the header version is unknown.
    #[error("the packet's opcode or version is unknown")]
    Opcode,
}

/// What the last packet of a SEND or a WRITE may bring besides data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Extra {
    /// Nothing.
    #[default]
    None,
    /// An immediate, as a number.
    Immediate(u32),
    /// A key for the receiver to invalidate.
    Invalidate(u32),
}

/// What an acknowledgement says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Syndrome(pub u8);

impl Syndrome {
    /// All is well, and no credits are counted.
    pub const ACK: Self = Self(0x1f);
    /// Packets are missing, from this PSN on.
    pub const SEQUENCE: Self = Self(0x60);
    /// The request is not one that the responder takes.
    pub const INVALID_REQUEST: Self = Self(0x61);
    /// The key does not allow the request.
    pub const ACCESS: Self = Self(0x62);
    /// The responder failed.
    pub const OPERATION: Self = Self(0x63);

    /// There is no receive; try again after the time that `min_rnr_timer` encodes.
    pub fn not_ready(min_rnr_timer: u8) -> Self {
        Self(0x20 | min_rnr_timer & 31)
    }

    /// Whether it is positive.
    pub fn is_ack(self) -> bool {
        self.0 & 0x60 == 0
    }

    /// The timer's code, if it says that there is no receive.
    pub fn rnr_timer(self) -> Option<u8> {
        (self.0 & 0x60 == 0x20).then_some(self.0 & 31)
    }
}

/// The base transport header and those that follow it. A packet carries only the fields that its
/// opcode calls for; the others are ignored when it is written and zero when it is read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The queue pairs' type.
    pub service: Service,
    /// What the packet is.
    pub operation: Operation,
    /// Whether it begins its message.
    pub is_first: bool,
    /// Whether it ends its message.
    pub is_last: bool,
    /// Whether its completion is to raise a solicited event.
    pub solicited: bool,
    /// Whether the path is in the Migrated state.
    pub migrated: bool,
    /// Whether the responder must acknowledge it.
    pub ack_request: bool,
    /// The partition key.
    pub pkey: u16,
    /// The congestion marks, which switches may set and the ICRC leaves out.
    pub congestion: u8,
    /// The queue pair that it is for.
    pub dest_qp: u32,
    /// Seven bits that the standard has receivers ignore. One `soft0` tells another a fatal NAK's
    /// exact [`Cause`](crate::Cause) there, and puts [`EXTENDED`](Self::EXTENDED) in other packets.
    pub detail: u8,
    /// Its sequence number, or that of the packet that it answers.
    pub psn: Psn,
    /// The PSN of the [ACK that it carries](Self::ACKNOWLEDGES).
    pub acked: u32,
    /// A datagram's Q_Key.
    pub qkey: u32,
    /// A datagram's sender, or a credit's.
    pub src_qp: u32,
    /// An XRC request's shared receive queue.
    pub srq_num: u32,
    /// Where a one-sided request starts.
    pub remote_addr: u64,
    /// The key to that memory.
    pub rkey: u32,
    /// The length of a whole READ or WRITE.
    pub len: u32,
    /// What an atomic swaps in, adds or writes; in its answer, the word's earlier value.
    pub word: u64,
    /// What a compare-and-swap expects.
    pub compare: u64,
    /// What a response says.
    pub syndrome: Syndrome,
    /// How many messages the responder has completed, in 24 bits.
    pub msn: u32,
    /// What a message's last packet brings.
    pub extra: Extra,
}

impl Header {
    /// The `detail` of a `soft0` that has the [extensions](crate::transport). No cause has this code,
    /// nor the next two.
    pub const EXTENDED: u8 = 2;
    /// The same, in a packet that has the opcode and the headers of a message's first and yet
    /// continues one. Packets of one length can leave in one system call.
    pub const CONTINUED: u8 = 3;
    /// The same, in a request that carries an ACK in four bytes after the base header. So a reply and
    /// its ACK take one system call.
    pub const ACKNOWLEDGES: u8 = 4;

    /// Whether its sender takes the extensions.
    #[inline]
    pub fn is_extended(&self) -> bool {
        (Self::EXTENDED..=Self::ACKNOWLEDGES).contains(&self.detail)
    }

    /// The ACK that a request carries.
    #[inline]
    pub fn carried_ack(&self) -> Option<Self> {
        (self.detail == Self::ACKNOWLEDGES && !self.operation.is_response()).then(|| Self {
            operation: Operation::Ack,
            syndrome: Syndrome::ACK,
            detail: Self::EXTENDED,
            psn: Psn::new(self.acked),
            ..*self
        })
    }

    #[inline]
    fn looks_first(&self) -> bool {
        self.is_first || self.detail == Self::CONTINUED
    }

    /// The one description of the headers that follow the base header, to count, write or read
    /// them. `field` gets each big-endian number's length and value, and returns its new value.
    #[inline(always)]
    fn visit(&mut self, mut field: impl FnMut(usize, u64) -> u64) {
        use Operation::*;
        macro_rules! fields {
            ($($place:expr => $len:literal),*) => {{
                $($place = field($len, $place.into()) as _;)*
            }};
        }
        let mut reserved = 0_u64;
        if self.detail == Self::ACKNOWLEDGES && !self.operation.is_response() {
            fields!(reserved => 1, self.acked => 3);
        }
        match self.service {
            _ if self.operation == Cnp => {
                fields!(reserved => 8, reserved => 5, self.src_qp => 3)
            }
            Service::Ud => fields!(self.qkey => 4, reserved => 1, self.src_qp => 3),
            Service::Xrc if !self.operation.is_response() => {
                fields!(reserved => 1, self.srq_num => 3)
            }
            _ => {}
        }
        let _ = reserved;
        match (self.operation, self.looks_first(), self.is_last) {
            (Send | Cnp, ..) | (Write, false, _) | (ReadResponse, false, false) => {}
            (Write | Read, ..) => fields!(self.remote_addr => 8, self.rkey => 4, self.len => 4),
            // The word counts as payload, and so has no byte order.
            (AtomicWrite, ..) => {
                fields!(self.remote_addr => 8, self.rkey => 4, self.len => 4, self.word => 8)
            }
            (CompareSwap | FetchAdd, ..) => {
                fields!(self.remote_addr => 8, self.rkey => 4, self.word => 8, self.compare => 8)
            }
            (ReadResponse | Ack, ..) => fields!(self.syndrome.0 => 1, self.msn => 3),
            (AtomicAck, ..) => fields!(self.syndrome.0 => 1, self.msn => 3, self.word => 8),
        }
        if let Extra::Immediate(word) | Extra::Invalidate(word) = &mut self.extra {
            fields!(*word => 4);
        }
    }

    /// Where the payload starts.
    #[inline]
    pub fn encoded_len(&self) -> usize {
        let mut total = BASE_LEN;
        self.clone().visit(|len, value| {
            total += len;
            value
        });
        total
    }

    /// The length of a whole packet with this header and `payload` bytes.
    #[inline]
    pub fn packet_len(&self, payload: usize) -> usize {
        self.encoded_len() + payload.next_multiple_of(4) + ICRC_LEN
    }

    /// Writes the headers and the padding into `packet`, and returns the room for the payload.
    ///
    /// # Panics
    /// If `packet` is shorter than [`packet_len`](Self::packet_len).
    #[inline(always)]
    pub fn encode<'p>(&self, payload: usize, packet: &'p mut [u8]) -> &'p mut [u8] {
        let ending = match self.extra {
            Extra::None => Ending::Plain,
            Extra::Immediate(_) => Ending::Immediate,
            Extra::Invalidate(_) => Ending::Invalidate,
        };
        let pad = payload.next_multiple_of(4) - payload;
        let opcode = opcode::encode(
            self.service,
            (self.operation, self.looks_first(), self.is_last, ending),
        );
        let flags = u8::from(self.solicited) << 7 | u8::from(self.migrated) << 6 | (pad as u8) << 4;
        let mut at = 0;
        let mut put = |len: usize, value: u64| {
            packet[at..at + len].copy_from_slice(&value.to_be_bytes()[8 - len..]);
            at += len;
            value
        };
        put(4, u64::from(opcode) << 24 | u64::from(flags) << 16 | u64::from(self.pkey));
        put(1, self.congestion.into());
        put(3, self.dest_qp.into());
        put(1, u64::from(self.ack_request) << 7 | u64::from(self.detail & 0x7f));
        put(3, self.psn.get().into());
        self.clone().visit(put);
        packet[at + payload..][..pad].fill(0);
        &mut packet[at..][..payload]
    }

    /// Reads a packet's headers, and says where its payload is. This does not check the ICRC.
    #[inline(always)]
    pub fn decode(packet: &[u8]) -> Result<(Self, Range<usize>), Malformed> {
        let base: &[u8; BASE_LEN] = packet.first_chunk().ok_or(Malformed::Length)?;
        let (service, (operation, is_first, is_last, ending)) =
            opcode::decode(base[0]).filter(|_| base[1] & 0xf == 0).ok_or(Malformed::Opcode)?;
        let mut header = Self {
            service,
            operation,
            is_first: is_first && base[8] & 0x7f != Self::CONTINUED,
            is_last,
            solicited: base[1] & 0x80 != 0,
            migrated: base[1] & 0x40 != 0,
            pkey: number(&base[2..4]) as u16,
            congestion: base[4],
            dest_qp: number(&base[5..8]) as u32,
            ack_request: base[8] & 0x80 != 0,
            detail: base[8] & 0x7f,
            psn: Psn::new(number(&base[9..]) as u32),
            extra: match ending {
                Ending::Plain => Extra::None,
                Ending::Immediate => Extra::Immediate(0),
                Ending::Invalidate => Extra::Invalidate(0),
            },
            ..Self::default()
        };
        let mut at = BASE_LEN;
        header.visit(|len, _| {
            at += len;
            packet.get(at - len..at).map_or(0, number)
        });
        let has_payload = match operation {
            Operation::Send | Operation::Write | Operation::ReadResponse => true,
            Operation::Ack => header.is_extended() && header.syndrome == Syndrome::SEQUENCE,
            _ => false,
        };
        match packet.len().checked_sub(ICRC_LEN + usize::from(base[1] >> 4 & 3)) {
            Some(end)
                if packet.len().is_multiple_of(4) && (end == at || (end > at && has_payload)) =>
            {
                Ok((header, at..end))
            }
            _ => Err(Malformed::Length),
        }
    }
}

#[inline(always)]
fn number(bytes: &[u8]) -> u64 {
    let mut padded = [0; 8];
    padded[8 - bytes.len()..].copy_from_slice(bytes);
    u64::from_be_bytes(padded)
}
