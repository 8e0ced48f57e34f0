//! The addresses and partitions that packet headers would carry, and a port's checks of them.

use anyverbs_proto::Cause;
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

/// Special values of a destination port number.
pub(crate) mod to_port {
    /// A group, which has members on every port.
    pub(crate) const ANY: u8 = 0;
    /// Anything, from a port that is down.
    pub(crate) const DOWN: u8 = 0xfd;
    /// A LID that no port has.
    pub(crate) const NONE: u8 = 0xfe;
    /// A GID that is not this host's.
    pub(crate) const ELSEWHERE: u8 = 0xff;
}

/// The header fields of a datagram in shared memory.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub(crate) struct DatagramHeader {
    pub(crate) src_qp: [u8; 3],
    pub(crate) to_port: u8,
    pub(crate) pkey: u16,
    /// Zero on Ethernet.
    pub(crate) slid: u8,
    /// From the lowest bit: the service level in four, the destination's path bits in two, and
    /// whether there is a route header.
    pub(crate) route: u8,
}

/// A queue pair's end of a path. It is one word, so that nobody sees half of a change.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub(crate) struct PathEnd {
    pub(crate) pkey: u16,
    /// Ports are numbered through all of a process's devices.
    pub(crate) port: u8,
    /// How many ports those have, or zero on InfiniBand.
    pub(crate) ethernet_ports: u8,
    pub(crate) to_port: u8,
    /// An `ibv_mtu`.
    pub(crate) mtu: u8,
    /// An `ibv_mig_state`.
    pub(crate) migration: u8,
    /// How often the connection has migrated, as far as this end knows.
    pub(crate) migrations: u8,
}

/// Whether two partition keys let their holders talk: two limited members may not.
pub(crate) fn pkeys_match(one: u16, other: u16) -> bool {
    const FULL: u16 = 0x8000;
    (one ^ other) & !FULL == 0 && (one | other) & FULL != 0
}

impl DatagramHeader {
    pub(crate) fn from_bits(bits: u64) -> Self {
        transmute!(bits)
    }

    pub(crate) fn to_bits(self) -> u64 {
        transmute!(self)
    }
}

impl PathEnd {
    pub(crate) fn from_bits(bits: u64) -> Self {
        transmute!(bits)
    }

    pub(crate) fn to_bits(self) -> u64 {
        transmute!(self)
    }

    /// Checks a message that has `pkey` and is addressed to the port `to`.
    pub(crate) fn admit(self, pkey: u16, to: u8, is_infiniband: bool) -> Result<(), Cause> {
        // On Ethernet, the first port has the addresses of those that the device lacks.
        let is_spare = !is_infiniband && to > self.ethernet_ports;
        if is_infiniband != (self.ethernet_ports == 0) {
            Err(Cause::PeerOtherLink)
        } else if to == to_port::DOWN || self.to_port == to_port::DOWN {
            Err(Cause::PortDown)
        } else if to == to_port::ELSEWHERE {
            Err(Cause::PeerUnreachable)
        } else if to != to_port::ANY && self.port != if is_spare { 1 } else { to } {
            Err(Cause::PeerOtherPort)
        } else if !pkeys_match(self.pkey, pkey) {
            Err(Cause::PeerOtherPartition)
        } else {
            Ok(())
        }
    }

    /// Checks a message from the other end.
    pub(crate) fn admit_peer(self, other: Self) -> Result<(), Cause> {
        // A device that lacks our port takes that port's addresses to be the first port's.
        let is_spare = other.to_port == 1 && (1..self.port).contains(&other.ethernet_ports);
        let to = if is_spare { self.port } else { other.to_port };
        self.admit(other.pkey, to, other.ethernet_ports == 0)
    }

    /// Whether the two ends accept each other's messages.
    pub(crate) fn meets(self, other: Self) -> bool {
        self.admit_peer(other).and(other.admit_peer(self)).is_ok()
    }

    /// Whether `other` has migrated, and this end has yet to learn of it.
    pub(crate) fn is_behind(self, other: Self) -> bool {
        other.migrations.wrapping_sub(self.migrations).cast_signed() > 0
    }
}
