//! The host's IP addresses, which are the GIDs on Ethernet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use anyverbs_proto::packet::MAX_OVERHEAD;
use anyverbs_sys::*;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::Settings;
use crate::error::{Error, Result};
use crate::host::is_group;
use crate::os::udp;

/// A source GID is chosen by an 8-bit index.
const MAX_GIDS: usize = 256;
const LOOPBACK_INDEX: u32 = 1;

#[derive(Clone)]
pub(crate) struct Gid {
    pub(crate) address: Ipv6Addr,
    /// Its interface's index, name and MTU.
    pub(crate) interface: u32,
    pub(crate) netdev: String,
    pub(crate) link_mtu: u32,
}

impl Gid {
    /// An address that is on no interface but loopback.
    pub(crate) fn on_loopback(address: Ipv6Addr) -> Self {
        Self { address, interface: LOOPBACK_INDEX, netdev: "lo".into(), link_mtu: u32::MAX }
    }

    /// The largest path MTU whose packets fit the link.
    pub(crate) fn path_mtu(&self) -> ibv_mtu {
        let fits = |code: &u32| (128 << code) + MAX_OVERHEAD <= self.link_mtu;
        (IBV_MTU_256.0..=IBV_MTU_4096.0).rfind(fits).map_or(IBV_MTU_256, ibv_mtu)
    }

    pub(crate) fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }
}

/// The addresses as they were when the device was opened: those of the chosen interface, or else of
/// loopback, first, those of later ports last, and IPv4 before IPv6.
pub(crate) struct GidTable(Vec<Gid>);

impl GidTable {
    pub(crate) fn read(settings: &Settings) -> Result<Self> {
        let (netdev, more) = (settings.netdev.as_deref(), &settings.more_netdevs);
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        let mut addresses: Vec<_> = interfaces
            .iter()
            .map(|it| (it.index.unwrap_or(u32::MAX), it.ip(), it.name.as_str()))
            .collect();
        // Shared memory works even while `lo` is down.
        addresses.push((LOOPBACK_INDEX, Ipv4Addr::LOCALHOST.into(), "lo"));
        addresses.sort_by_key(|&(interface, ip, name)| {
            let is_later = more.iter().any(|later| later == name);
            (Some(name) != netdev, is_later, interface, ip != Ipv4Addr::LOCALHOST, ip)
        });
        addresses.dedup();
        let mut named = netdev.into_iter().chain(more.iter().map(String::as_str));
        if let Some(netdev) = named.find(|netdev| addresses.iter().all(|it| it.2 != *netdev)) {
            let mut names: Vec<_> = addresses.iter().map(|(_, _, name)| *name).collect();
            names.dedup();
            let names = names.join(", ");
            let reason = format!(
                "netdev is {netdev:?}, but the interfaces that have an address are {names}"
            );
            return Err(Error::new(Errno::NODEV, reason));
        }
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let gid = |(interface, ip, name): (u32, IpAddr, &str)| Gid {
            address: crate::udp::gid(ip),
            interface,
            netdev: name.to_owned(),
            link_mtu: udp::link_mtu(socket.as_fd(), name).unwrap_or(u32::MAX),
        };
        Ok(Self(addresses.into_iter().take(MAX_GIDS).map(gid).collect()))
    }

    /// The GIDs of the interface that was chosen.
    pub(crate) fn primary(&self) -> impl Iterator<Item = &Gid> {
        self.0.iter().take_while(|gid| gid.interface == self.0[0].interface)
    }

    pub(crate) fn entries(&self) -> &[Gid] {
        &self.0
    }

    /// The index from which to answer what came to `address`: its own, or the first of its family.
    pub(crate) fn index_for(&self, address: Ipv6Addr) -> Option<u8> {
        let is_ipv4 = |address: Ipv6Addr| address.to_ipv4_mapped().is_some();
        let own = self.0.iter().position(|gid| gid.address == address);
        let stand_in =
            || self.0.iter().position(|gid| is_ipv4(gid.address) == is_ipv4(address)).or(Some(0));
        own.or_else(|| stand_in().filter(|_| self.is_local(address) || is_group(address)))
            .map(|index| index as u8)
    }

    /// Whether `address` is this host's.
    pub(crate) fn is_local(&self, address: Ipv6Addr) -> bool {
        address.to_canonical().is_loopback() || self.0.iter().any(|gid| gid.address == address)
    }
}
