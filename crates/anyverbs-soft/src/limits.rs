//! The sizes that `soft0` allows.

use std::time::Duration;

use anyverbs_proto::limits::{Checker, QpLimits};

pub(crate) const CHECK: Checker = Checker(crate::DEVICE_NAME);

/// Queue pairs in a process, which is the length of its range of queue pair numbers.
pub(crate) const MAX_QP: usize = 1 << 14;
pub(crate) const MAX_CQ: usize = 1 << 14;
/// Regions and windows together.
pub(crate) const MAX_MR: usize = 1 << 18;
pub(crate) const MAX_PD: usize = 1 << 24;
pub(crate) const MAX_SRQ: usize = 1 << 14;
pub(crate) const MAX_SRQ_WR: u32 = 1 << 20;
/// Attachments of queue pairs to multicast groups.
pub(crate) const MAX_ATTACHMENTS: usize = 1 << 12;
pub(crate) const MAX_FLOWS: usize = 1 << 12;
/// In a tag-matching shared receive queue: tags, and the entries of each one's list.
pub(crate) const MAX_TAGS: u32 = 1 << 12;
pub(crate) const MAX_TAG_SGE: usize = 4;
/// The longest rendezvous request that the device carries out by itself.
pub(crate) const MAX_RENDEZVOUS_HEADER: u32 = 64;
/// The highest rate limit in kbit/s, which is the port's nominal speed.
pub(crate) const MAX_RATE: u32 = 100_000_000;
/// Bytes of device memory.
pub(crate) const MAX_DM: usize = 4 << 20;
/// The inline bytes that a queue pair gets without asking.
pub(crate) const LEAST_INLINE: u32 = 64;
/// The longest datagram.
pub(crate) const MTU: u32 = 4096;
/// The most that one copy moves, which bounds how long an owner waits to deregister.
pub(crate) const CHUNK: u32 = 2 << 20;
pub(crate) const MAX_CQE: u32 = (1 << 22) - 1;
pub(crate) const MAX_MR_SIZE: u64 = 1 << 47;
pub(crate) const MAX_MESSAGE: u32 = 1 << 31;

/// A context has as many ports and partition keys as its settings say, up to these.
pub(crate) const QP: QpLimits = QpLimits {
    max_wr: 1 << 15,
    max_sge: 32,
    max_inline_data: 1024,
    max_rd_atomic: 128,
    max_dest_rd_atomic: 128,
    ports: 8,
    pkeys: 128,
};

/// How many values the upper 24 bits of a key take at each index of the key table.
pub(crate) const KEY_PREFIXES: u32 = 60;
pub(crate) const KEYS_PER_INDEX: u32 = KEY_PREFIXES << 8;
/// The first is not used, since no key is zero, nor is the last, which has too few prefixes.
pub(crate) const KEY_INDICES: usize = (u32::MAX / KEYS_PER_INDEX) as usize + 1;

#[inline(always)]
pub(crate) fn key_index(key: u32) -> usize {
    (key / KEYS_PER_INDEX) as usize
}

/// How often the service thread looks at a QP that has work outstanding.
pub(crate) const TICK: Duration = Duration::from_millis(2);

/// The ports of all devices together. Each has four LIDs, and shared memory has 8 bits for a LID.
pub(crate) const MAX_HOST_PORTS: u8 = 63;
