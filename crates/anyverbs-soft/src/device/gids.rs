//! The port's GIDs, which are the host's IP addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// A source GID is chosen by an 8-bit index.
const MAX_GIDS: usize = 256;
const LOOPBACK_INDEX: u32 = 1;

pub(crate) struct Gid {
    pub(crate) address: Ipv6Addr,
    pub(crate) interface: u32,
}

/// The addresses as they were when the device was opened: loopback first, and IPv4 before IPv6.
pub(crate) struct GidTable(Vec<Gid>);

impl GidTable {
    pub(super) fn read() -> Self {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let mut addresses: Vec<_> =
            interfaces.iter().map(|it| (it.index.unwrap_or(u32::MAX), it.ip())).collect();
        // Shared memory works even while `lo` is down.
        addresses.push((LOOPBACK_INDEX, Ipv4Addr::LOCALHOST.into()));
        addresses.sort_by_key(|&(interface, ip)| (interface, ip != Ipv4Addr::LOCALHOST, ip));
        addresses.dedup();
        let gid = |(interface, ip)| match ip {
            IpAddr::V4(ip) => Gid { address: ip.to_ipv6_mapped(), interface },
            IpAddr::V6(address) => Gid { address, interface },
        };
        Self(addresses.into_iter().take(MAX_GIDS).map(gid).collect())
    }

    pub(crate) fn entries(&self) -> &[Gid] {
        &self.0
    }

    /// Whether `address` is this host's.
    pub(crate) fn is_local(&self, address: Ipv6Addr) -> bool {
        address.to_canonical().is_loopback() || self.0.iter().any(|gid| gid.address == address)
    }
}
