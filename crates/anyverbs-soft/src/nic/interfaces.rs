//! The host's network interfaces at one moment: their addresses, MTUs and carriers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::AsFd;

use anyverbs_proto::packet::MAX_OVERHEAD;
use anyverbs_sys::*;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::Settings;
use crate::error::{Error, Result};
use crate::os::{links, udp};
use crate::types::mtu_bytes;

const LOOPBACK_INDEX: u32 = 1;
pub(super) const LOOPBACK: &str = "lo";

/// An address of this host, which on Ethernet is a GID.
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
        Self { address, interface: LOOPBACK_INDEX, netdev: LOOPBACK.into(), link_mtu: u32::MAX }
    }

    /// The largest path MTU whose packets fit the link.
    pub(crate) fn path_mtu(&self) -> ibv_mtu {
        let fits = |&code: &u32| mtu_bytes(ibv_mtu(code)) + MAX_OVERHEAD <= self.link_mtu;
        (IBV_MTU_256.0..=IBV_MTU_4096.0).rfind(fits).map_or(IBV_MTU_256, ibv_mtu)
    }

    pub(crate) fn is_ipv4(&self) -> bool {
        self.address.to_ipv4_mapped().is_some()
    }
}

pub(crate) struct Interfaces {
    /// By interface, and IPv4 before IPv6.
    pub(super) addresses: Vec<Gid>,
    pub(super) with_carrier: Vec<String>,
}

/// A sandbox may hide the interfaces, which leaves loopback. A lack of resources is an error.
fn unless_hidden<T: Default>(listed: io::Result<T>) -> Result<T> {
    listed.or_else(|error| match Errno::from_io_error(&error) {
        Some(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS)) => {
            Err(errno.into())
        }
        _ => Ok(T::default()),
    })
}

impl Interfaces {
    pub(crate) fn read() -> Result<Self> {
        let listed = unless_hidden(if_addrs::get_if_addrs())?;
        let with_carrier = unless_hidden(links::with_carrier())?;
        let mut addresses: Vec<_> =
            listed.iter().map(|it| (it.index.unwrap_or(u32::MAX), it.ip(), &*it.name)).collect();
        // Shared memory works even while `lo` is down.
        addresses.push((LOOPBACK_INDEX, Ipv4Addr::LOCALHOST.into(), LOOPBACK));
        addresses.sort_by_key(|&(interface, ip, _)| (interface, ip != Ipv4Addr::LOCALHOST, ip));
        addresses.dedup();
        let socket =
            net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
        let gid = |(interface, ip, name): (u32, IpAddr, &str)| Gid {
            address: crate::udp::gid(ip),
            interface,
            netdev: name.to_owned(),
            link_mtu: udp::link_mtu(socket.as_fd(), name).unwrap_or(u32::MAX),
        };
        Ok(Self { addresses: addresses.into_iter().map(gid).collect(), with_carrier })
    }

    /// Fails unless each interface that `settings` name has an address.
    pub(crate) fn check(&self, settings: &Settings) -> Result<()> {
        let mut names: Vec<_> = self.addresses.iter().map(|gid| &*gid.netdev).collect();
        let Some(netdev) = settings.port_map.netdevs().find(|netdev| !names.contains(netdev))
        else {
            return Ok(());
        };
        names.dedup();
        let names = names.join(", ");
        let reason =
            format!("netdev is {netdev:?}, but the interfaces that have an address are {names}");
        Err(Error::new(Errno::NODEV, reason))
    }
}
