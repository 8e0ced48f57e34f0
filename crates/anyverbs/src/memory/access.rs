//! What a peer may do with memory.

use std::fmt;

use crate::sys::*;

bitflags::bitflags! {
    /// The one-sided operations that a peer may use. Join them with `|`.
    ///
    /// ```
    /// # use anyverbs::Access;
    /// let access = Access::READ | Access::WRITE;
    /// assert!(access.contains(Access::READ) && !access.contains(Access::all()));
    /// assert_eq!(Access::all() - access, Access::ATOMIC);
    /// assert_eq!(format!("{access:?}"), "Access(WRITE | READ)");
    /// ```
    #[derive(Clone, Copy, PartialEq, Eq, Hash)]
    #[doc(alias = "ibv_access_flags")]
    pub struct Access: ibv_access_flags {
        /// WRITE, with or without an immediate.
        const WRITE = IBV_ACCESS_REMOTE_WRITE;
        /// READ.
        const READ = IBV_ACCESS_REMOTE_READ;
        /// Compare-and-swap and fetch-and-add.
        const ATOMIC = IBV_ACCESS_REMOTE_ATOMIC;
    }
}

impl Access {
    /// Lets a card's writes to this memory pass each other on PCIe, which many machines need for
    /// full speed. The bytes have then surely landed only once a completion says so, and the last
    /// byte of a WRITE must not be polled.
    ///
    /// It is no operation. So it is not among [`all`](Self::all), and connections and windows ignore
    /// it, as does a device that lacks it.
    #[doc(alias = "IBV_ACCESS_RELAXED_ORDERING")]
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(IBV_ACCESS_RELAXED_ORDERING);

    /// The operations alone.
    pub(crate) fn to_raw(self) -> ibv_access_flags {
        (self & Self::all()).bits()
    }

    /// Any other bit could give a region rights that its memory must not have.
    pub(crate) fn to_region(self) -> ibv_access_flags {
        (self & (Self::all() | Self::RELAXED_ORDERING)).bits()
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let relaxed = self.contains(Self::RELAXED_ORDERING).then_some("RELAXED_ORDERING");
        let names = self.iter_names().map(|(name, _)| name).chain(relaxed);
        write!(f, "Access({})", Vec::from_iter(names).join(" | "))
    }
}
