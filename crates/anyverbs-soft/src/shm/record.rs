//! What a slot holds: a message, or a fragment of one.

use super::atomic::Ordering::Relaxed;

use anyverbs_sys::ibv_wr_opcode;

use super::ring::{Ring, SLOT_PAYLOAD, Slot};
use crate::os::Span;
use crate::types::Sge;

/// Where a slot's bytes are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Payload {
    /// A whole SEND, which has no [`Record`]. The bytes are in the slot if they fit, and otherwise
    /// in the ring's bulk area, at the offset that the slot holds.
    Eager,
    /// In the bulk area, at the first operand.
    Bulk,
    /// In the sender's registered memory. The operands are the address and the key.
    Rendezvous,
    /// Nowhere: there are none, or they have landed already.
    None,
}

/// The word that every slot has. From the lowest bit: a byte each for the [`Payload`] and the
/// opcode, 15 bits for an eager message's length, the solicited flag, and the immediate.
#[derive(Clone, Copy)]
pub(crate) struct Header(u64);

impl Header {
    const SOLICITED: u64 = 1 << 31;

    /// `imm_data` is in network byte order, as it was posted.
    #[inline(always)]
    pub(crate) fn new(opcode: ibv_wr_opcode, solicited: bool, imm_data: u32) -> Self {
        let solicited = if solicited { Self::SOLICITED } else { 0 };
        Self(u64::from(opcode.0 as u8) << 8 | solicited | u64::from(imm_data) << 32)
    }

    #[inline(always)]
    pub(crate) fn with(self, payload: Payload) -> Self {
        Self(self.0 & !0xff | payload as u64)
    }

    #[inline(always)]
    pub(crate) fn payload(self) -> Payload {
        match self.0 as u8 {
            0 => Payload::Eager,
            1 => Payload::Bulk,
            2 => Payload::Rendezvous,
            _ => Payload::None,
        }
    }

    #[inline(always)]
    pub(crate) fn opcode(self) -> ibv_wr_opcode {
        ibv_wr_opcode((self.0 >> 8) as u8 as u32)
    }

    #[inline(always)]
    pub(crate) fn is_solicited(self) -> bool {
        self.0 & Self::SOLICITED != 0
    }

    #[inline(always)]
    pub(crate) fn imm_data(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    fn eager_len(self) -> u32 {
        (self.0 >> 16) as u32 & 0x7fff
    }
}

/// The body of a slot that is not eager. A datagram has its Q_Key in `rkey` and its
/// [`DatagramHeader`](super::DatagramHeader) in `remote_addr`, where a frame has its tags.
#[derive(Clone, Copy, Default)]
pub(crate) struct Record {
    pub(crate) remote_addr: u64,
    pub(crate) rkey: u32,
    /// The length of the whole message.
    pub(crate) total: u32,
    /// Which part of the message this is.
    pub(crate) offset: u32,
    pub(crate) len: u32,
    /// An atomic's operands, or what the [`Payload`] says.
    pub(crate) operands: [u64; 2],
}

impl Record {
    /// All the memory that a one-sided request names.
    pub(crate) fn range(&self) -> Sge {
        Sge { addr: self.remote_addr, len: self.total, key: self.rkey }
    }

    /// The fragment's bytes in the bulk area of `ring`, if they lie within that.
    #[inline(always)]
    pub(crate) fn bytes<'a>(&self, ring: &'a Ring) -> Option<Span<'a>> {
        ring.bulk(self.operands[0] as u32, self.len)
    }
}

impl Slot {
    #[inline(always)]
    pub(crate) fn header(&self) -> Header {
        Header(self.header.load(Relaxed))
    }

    /// `header` is new, and `len` is below 32 KiB.
    #[inline(always)]
    pub(super) fn set_eager_header(&self, header: Header, len: u32) {
        self.header.store(header.0 | u64::from(len) << 16, Relaxed);
    }

    /// The bytes of an eager message, if they lie within `ring`.
    #[inline(always)]
    pub(crate) fn eager_bytes<'a>(&'a self, header: Header, ring: &'a Ring) -> Option<Span<'a>> {
        match header.eager_len() {
            len @ ..=SLOT_PAYLOAD => self.payload().get(0, len as usize),
            len => ring.bulk(self.body[0].load(Relaxed) as u32, len),
        }
    }

    #[inline(always)]
    pub(super) fn set_record(&self, header: Header, record: &Record) {
        let Record { remote_addr, rkey, total, offset, len, operands } = *record;
        let words = [remote_addr, join(rkey, total), join(offset, len), operands[0], operands[1]];
        self.header.store(header.0, Relaxed);
        for (word, value) in self.body.iter().zip(words) {
            word.store(value, Relaxed);
        }
    }

    /// The record, unless its fragment lies outside its message.
    #[inline(always)]
    pub(crate) fn record(&self) -> Option<Record> {
        let word = |index: usize| self.body[index].load(Relaxed);
        let ((rkey, total), (offset, len)) = (split(word(1)), split(word(2)));
        let (remote_addr, operands) = (word(0), [word(3), word(4)]);
        let record = Record { remote_addr, rkey, total, offset, len, operands };
        (len <= total.checked_sub(offset)?).then_some(record)
    }
}

#[inline(always)]
fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline(always)]
fn split(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}
