//! The start of an arena: where peers look up a process's queue pairs and keys.

use super::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use super::atomic::{AtomicU32, AtomicU64, fence};

use anyverbs_proto::flow::Rule;
use zerocopy::FromBytes;

use super::table::SharedTable;
use super::{ArenaHeader, CachePadded, DirectWaiter, Doorbell};
use crate::limits::{
    KEY_INDICES, MAX_ATTACHMENTS, MAX_CQ, MAX_FLOWS, MAX_HOST_PORTS, MAX_QP, key_index,
};
use crate::os::process::LivenessFutex;
use crate::types::MrPermissions;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Directory {
    pub(crate) header: ArenaHeader,
    pub(crate) liveness: CachePadded<LivenessFutex>,
    /// The queue pairs that need the service thread. It is armed while that thread sleeps.
    pub(crate) service: Doorbell,
    pub(crate) waiter: CachePadded<DirectWaiter>,
    /// The arena name of each QP's RX segment, or zero while it cannot receive.
    segments: [AtomicU64; MAX_QP],
    /// One for each completion queue.
    bells: [Doorbell; MAX_CQ],
    keys: [KeyEntry; KEY_INDICES],
    /// A checksum of where each key's region lies in its owner's address space.
    checksums: [AtomicU64; KEY_INDICES],
    /// Not zero while the owner finds out which of its regions have been unmapped.
    unmapping: CachePadded<AtomicU32>,
    targets: [XrcTarget; MAX_QP],
    /// A queue pair's number, and the halves of a group that it is attached to.
    pub(crate) members: SharedTable<3, MAX_ATTACHMENTS>,
    pub(crate) flows: SharedTable<{ size_of::<Rule>() / 8 }, MAX_FLOWS>,
    violations: [Violations; MAX_HOST_PORTS as usize + 1],
    udp_switch: [AtomicU32; MAX_QP],
    active_senders: [AtomicU64; MAX_QP],
}

/// The bit of [`Directory::active_senders`] that says that a sender has come or gone.
pub(crate) const ALL_SENDERS: u64 = 1 << 63;

/// What a port has dropped for its keys. A connected sender checks the key, and so counts here too.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct Violations {
    pub(crate) pkey: AtomicU32,
    pub(crate) qkey: AtomicU32,
}

impl Directory {
    pub(crate) fn violations(&self, port: u8) -> &Violations {
        &self.violations[usize::from(port) % self.violations.len()]
    }

    pub(crate) fn segment(&self, qp_num: u32) -> &AtomicU64 {
        &self.segments[qp_num as usize % MAX_QP]
    }

    /// The number of a QP that asks this one to use UDP, or zero.
    #[inline(always)]
    pub(crate) fn udp_switch(&self, qp_num: u32) -> &AtomicU32 {
        &self.udp_switch[qp_num as usize % MAX_QP]
    }

    /// A bit for each group of a shared receiver's channels that may have new messages.
    #[inline(always)]
    pub(crate) fn active_senders(&self, qp_num: u32) -> &AtomicU64 {
        &self.active_senders[qp_num as usize % MAX_QP]
    }

    pub(crate) fn target(&self, qp_num: u32) -> &XrcTarget {
        &self.targets[qp_num as usize % MAX_QP]
    }

    #[inline(always)]
    pub(crate) fn bell(&self, cq: u32) -> &Doorbell {
        &self.bells[cq as usize % MAX_CQ]
    }

    #[inline(always)]
    pub(crate) fn key(&self, key: u32) -> &KeyEntry {
        &self.keys[key_index(key)]
    }

    /// Lists a region whose first byte is at `address`.
    pub(crate) fn publish(&self, key: u32, entry: MrEntry, address: u64) {
        self.checksums[key_index(key)]
            .store(checksum(key, address, entry.permissions.len), Relaxed);
        self.key(key).publish(key, entry, address);
    }

    /// Lets no kernel copy begin until `work` is done. One that is staged may have begun already.
    pub(crate) fn suspend_kernel_copies(&self, work: impl FnOnce()) {
        self.unmapping.store(1, Relaxed);
        fence(SeqCst);
        work();
        self.unmapping.store(0, Release);
    }

    /// Whether a copy that has been staged for the region of `key` may begin.
    pub(crate) fn allows_kernel_copy(&self, key: u32) -> bool {
        // A whole suspension may have passed since the caller looked the key up.
        self.unmapping.load(Acquire) == 0 && self.key(key).tag.load(Relaxed) as u32 == key
    }

    /// The owner's address for `len` bytes at `offset` in a region, unless the entry is damaged.
    /// The kernel would write wherever it is told to, and any peer can overwrite this entry.
    pub(crate) fn address(&self, key: u32, offset: u64, len: usize) -> Option<u64> {
        let entry = self.key(key);
        let (address, whole) = (entry.address.load(Relaxed), entry.len.load(Relaxed));
        let is_sound =
            self.checksums[key_index(key)].load(Relaxed) == checksum(key, address, whole);
        (is_sound && len as u64 <= whole.checked_sub(offset)?).then(|| address.wrapping_add(offset))
    }
}

/// Detects a damaged entry. It does not stop a hostile peer, but a peer that may use the address
/// can write to any other anyway.
fn checksum(key: u32, address: u64, len: u64) -> u64 {
    let mix =
        |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    [key.into(), address, len].into_iter().fold(0, mix)
}

/// What other processes need to open an XRC receive QP.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct XrcTarget {
    /// Zero for any other queue pair.
    pub(crate) domain: AtomicU64,
    /// [`Self::CREATOR`] while it has its first handle, plus the number of others. It ends with the
    /// last of them.
    pub(crate) handles: AtomicU32,
    pub(crate) qp_state: AtomicU32,
}

impl XrcTarget {
    pub(crate) const CREATOR: u32 = 1 << 31;

    /// Whether it has a handle that does not end with its process.
    pub(crate) fn is_opened(&self) -> bool {
        self.domain.load(Acquire) != 0 && self.handles.load(Acquire) & !Self::CREATOR != 0
    }
}

/// What a peer needs to reach a region by itself.
#[derive(Clone, Copy)]
pub(crate) struct MrEntry {
    pub(crate) permissions: MrPermissions,
    /// Absent for private memory.
    pub(crate) backing: Option<ShmBacking>,
}

/// The allocation of library memory that holds a region.
#[derive(Clone, Copy, Default)]
pub(crate) struct ShmBacking {
    /// Its name in the arena, or that of a [`FdRecord`](super::FdRecord).
    pub(crate) offset: u64,
    pub(crate) len: u64,
    /// Where the region starts in the allocation.
    pub(crate) start: u64,
}

/// A region's [`MrEntry`]. The owner never reads it: it checks against a private copy.
#[derive(FromBytes)]
#[repr(C, align(64))]
pub(crate) struct KeyEntry {
    /// The key, or zero, below a count of the entry's uses. Re-registration keeps the key, so only
    /// the whole word says that the entry is unchanged.
    tag: AtomicU64,
    pd: AtomicU32,
    /// The low byte of the access flags, above the 24 bits of a window's QP number.
    access_and_qp: AtomicU32,
    iova: AtomicU64,
    len: AtomicU64,
    address: AtomicU64,
    backing_offset: AtomicU64,
    backing_len: AtomicU64,
    backing_start: AtomicU64,
}

const QP_BITS: u32 = 0xff_ffff;

impl KeyEntry {
    fn publish(&self, key: u32, entry: MrEntry, address: u64) {
        let backing = entry.backing.unwrap_or_default();
        // Whoever reads one of the new values must also see that the old key is gone.
        fence(Release);
        self.pd.store(entry.permissions.pd, Relaxed);
        let MrPermissions { access, qp_num, .. } = entry.permissions;
        self.access_and_qp.store(access << 24 | qp_num & QP_BITS, Relaxed);
        self.iova.store(entry.permissions.iova, Relaxed);
        self.len.store(entry.permissions.len, Relaxed);
        self.address.store(address, Relaxed);
        self.backing_offset.store(backing.offset, Relaxed);
        self.backing_len.store(backing.len, Relaxed);
        self.backing_start.store(backing.start, Relaxed);
        let uses = (self.tag.load(Relaxed) >> 32).wrapping_add(1);
        self.tag.store(uses << 32 | u64::from(key), Release);
    }

    pub(crate) fn withdraw(&self) {
        self.tag.store(self.tag.load(Relaxed) >> 32 << 32, Relaxed);
    }

    /// What [`Self::lookup`] gave is still true while this gives the tag that came with it.
    #[inline(always)]
    pub(crate) fn tag(&self) -> u64 {
        self.tag.load(Acquire)
    }

    pub(crate) fn lookup(&self, key: u32) -> Option<(MrEntry, u64)> {
        let tag = Some(self.tag()).filter(|&tag| key != 0 && tag as u32 == key)?;
        let backing = ShmBacking {
            offset: self.backing_offset.load(Relaxed),
            len: self.backing_len.load(Relaxed),
            start: self.backing_start.load(Relaxed),
        };
        let access_and_qp = self.access_and_qp.load(Relaxed);
        let permissions = MrPermissions {
            pd: self.pd.load(Relaxed),
            qp_num: access_and_qp & QP_BITS,
            access: access_and_qp >> 24,
            iova: self.iova.load(Relaxed),
            len: self.len.load(Relaxed),
        };
        let entry = MrEntry { permissions, backing: (backing.offset != 0).then_some(backing) };
        // A reader that was stopped meanwhile may have read fields of the entry's next use.
        fence(Acquire);
        (self.tag.load(Relaxed) == tag).then_some((entry, tag))
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn no_kernel_copy_begins_during_a_suspension_or_after_it_withdrew_the_key() {
        let (directory, keys) = (Directory::new_box_zeroed().unwrap(), [0x1234_5678, u32::MAX]);
        let entry = MrEntry {
            permissions: MrPermissions { len: 100, ..MrPermissions::default() },
            backing: None,
        };
        keys.iter().for_each(|&key| directory.publish(key, entry, 0x7000));
        directory.suspend_kernel_copies(|| {
            assert_eq!(keys.map(|key| directory.allows_kernel_copy(key)), [false; 2]);
            directory.key(keys[0]).withdraw();
        });
        assert_eq!(keys.map(|key| directory.allows_kernel_copy(key)), [false, true]);
    }

    #[test]
    fn damaged_entry_gives_no_address() {
        let (directory, key) = (Directory::new_box_zeroed().unwrap(), 0x1234_5678);
        let entry = MrEntry {
            permissions: MrPermissions { len: 100, ..MrPermissions::default() },
            backing: None,
        };
        directory.publish(key, entry, 0x7000);
        assert_eq!(directory.address(key, 0x10, 84), Some(0x7010));
        assert_eq!(directory.address(key, 0x10, 85), None);
        let entry = directory.key(key);
        for word in [&entry.address, &entry.len, &directory.checksums[key_index(key)]] {
            for bit in 0..64 {
                word.fetch_xor(1 << bit, Relaxed);
                assert_eq!(directory.address(key, 0, 1), None);
                word.fetch_xor(1 << bit, Relaxed);
            }
        }
    }
}
