//! Asking the host's routing table. Connecting a datagram socket does that, and sends nothing.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, UdpSocket};

use rustix::io::Errno;

use super::Gid;
use crate::error::{Error, Result};
use crate::udp::socket_address;

/// The address that the routing table chooses for packets to `destination`.
pub(crate) fn source_towards(mut destination: SocketAddr) -> Result<IpAddr> {
    destination.set_ip(destination.ip().to_canonical());
    destination.set_port(destination.port().max(1));
    let any = if destination.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = UdpSocket::bind((any, 0))?;
    let source = socket.connect(destination).and_then(|()| socket.local_addr());
    source.map(|it| it.ip()).ok().filter(|ip| !ip.is_unspecified()).ok_or_else(|| {
        let reason = format!("this host has no route to {}", destination.ip());
        Error::new(Errno::NETUNREACH, reason)
    })
}

/// A socket on a port of its own, from `source` to `udp_port` at `peer`.
pub(crate) fn connect(source: &Gid, peer: Ipv6Addr, udp_port: u16) -> std::io::Result<UdpSocket> {
    let socket = UdpSocket::bind(socket_address(source.address, 0, source.interface))?;
    socket.connect(socket_address(peer, udp_port, source.interface)).map(|()| socket)
}

/// Fails if the routing table has no way from `source` to `peer`. Any other obstacle is reported
/// when the queue pair's own socket is opened.
pub(crate) fn check_route(source: &Gid, peer: Ipv6Addr, udp_port: u16) -> Result<()> {
    let is_same_version = source.is_ipv4() == peer.to_ipv4_mapped().is_some();
    let failure = is_same_version.then(|| connect(source, peer, udp_port).err()).flatten();
    match failure.as_ref().and_then(Errno::from_io_error) {
        Some(errno @ (Errno::NETUNREACH | Errno::HOSTUNREACH)) => {
            let (from, to) = (source.address.to_canonical(), peer.to_canonical());
            let reason = format!(
                "this host has no route from {from} to {to}; check the peer's GID, and that {} is up",
                source.netdev
            );
            Err(Error::new(errno, reason))
        }
        _ => Ok(()),
    }
}
