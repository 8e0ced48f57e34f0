//! From IP addresses to a path: the source address, the GIDs and the MTU.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use anyverbs_sys::*;
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::nic::Nic;
use crate::udp::gid;

/// With it, a queue pair waits half a second for an acknowledgement, as under the kernel's manager.
const PACKET_LIFE_TIME: u8 = 16;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(super) sgid_index: u8,
    pub(crate) sgid: Ipv6Addr,
    pub(crate) dgid: Ipv6Addr,
    /// On InfiniBand, the LID of both ends: there the manager stays on the first port of one host.
    pub(super) lid: u16,
    pub(super) mtu: ibv_mtu,
    pub(super) flow_label: u32,
    pub(super) traffic_class: u8,
    pub(super) hop_limit: u8,
    pub(super) ack_timeout: u8,
}

impl Path {
    /// `source` is an address of this host.
    pub(super) fn new(nic: &Nic, source: Ipv6Addr, destination: Ipv6Addr) -> Result<Self> {
        let gids = &nic.gids;
        let sgid_index = gids.index_for(source).ok_or_else(|| {
            let source = source.to_canonical();
            let reason = format!("{source} was not this host's address when soft0 was opened");
            Error::new(Errno::NODEV, reason)
        })?;
        let entry = |index: u8| &gids.entries()[usize::from(index)];
        let mtu = |index| entry(index).path_mtu().0;
        // Loopback has more addresses than GIDs.
        let near = gids.index_for(destination).filter(|_| gids.is_local(destination));
        Ok(Self {
            sgid_index,
            sgid: entry(sgid_index).address,
            dgid: near.map_or(destination, |index| entry(index).address),
            mtu: ibv_mtu(mtu(sgid_index).min(near.map_or(u32::MAX, mtu))),
            lid: nic.fabric.lid(1).into(),
            flow_label: 0,
            traffic_class: 0,
            hop_limit: HOP_LIMIT,
            ack_timeout: PACKET_LIFE_TIME + 1,
        })
    }

    pub(super) fn ah_attr(&self) -> ibv_ah_attr {
        let Self { sgid_index, flow_label, traffic_class, hop_limit, .. } = *self;
        let (dgid, dlid) = (self.dgid.into(), self.lid);
        let sgid_index = if dlid == 0 { sgid_index } else { 0 };
        let grh = ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        ibv_ah_attr { grh, dlid, is_global: 1, port_num: 1, ..Default::default() }
    }

    pub(crate) fn record(&self) -> ibv_sa_path_rec {
        const EXACTLY: u8 = 2;
        ibv_sa_path_rec {
            dgid: self.dgid.into(),
            sgid: self.sgid.into(),
            dlid: self.lid.to_be(),
            slid: self.lid.to_be(),
            flow_label: self.flow_label.to_be(),
            hop_limit: self.hop_limit,
            traffic_class: self.traffic_class,
            reversible: 1,
            numb_path: 1,
            pkey: 0xffff,
            mtu_selector: EXACTLY,
            mtu: self.mtu.0 as u8,
            rate_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            packet_life_time: self.ack_timeout.saturating_sub(1),
            ..Default::default()
        }
    }
}

/// The wildcard as a destination means this host.
pub(super) fn or_loopback(destination: IpAddr, source: Option<IpAddr>) -> IpAddr {
    match destination {
        _ if !destination.to_canonical().is_unspecified() => destination,
        IpAddr::V4(_) => source.unwrap_or(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(_) => source.unwrap_or(Ipv6Addr::LOCALHOST.into()),
    }
}

/// The routing table's choice, unless that is off the interface which the user has named.
pub(super) fn source_for(nic: &Nic, destination: SocketAddr) -> Result<IpAddr> {
    let (gids, ip) = (&nic.gids, destination.ip().to_canonical());
    let routed = if gids.is_local(gid(ip)) { Ok(ip) } else { ask_routing_table(destination) };
    let is_link_local = |ip: IpAddr| gid(ip).is_unicast_link_local();
    let own = gids.primary().map(|gid| gid.address.to_canonical());
    let own: Vec<_> = own.filter(|own| own.is_ipv4() == ip.is_ipv4()).collect();
    let fallback = own.iter().min_by_key(|&&own| is_link_local(own) != is_link_local(ip));
    let is_named = nic.settings.netdev.is_some() && !ip.is_loopback();
    let source = match (routed, fallback) {
        (Ok(source), Some(&own_choice)) if is_named && !own.contains(&source) => own_choice,
        // A group needs no route to have members on this host, and nor does a neighbour's link.
        (Err(_), Some(&own_choice)) if ip.is_multicast() || (is_named && is_link_local(ip)) => {
            own_choice
        }
        (routed, _) => routed?,
    };
    Ok(if destination.is_ipv6() { gid(source).into() } else { source })
}

/// Connecting a datagram socket sends nothing.
fn ask_routing_table(mut destination: SocketAddr) -> Result<IpAddr> {
    destination.set_ip(destination.ip().to_canonical());
    destination.set_port(destination.port().max(1));
    let any = if destination.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0; 16]) };
    let socket = UdpSocket::bind((any, 0))?;
    let source = socket.connect(destination).and_then(|()| socket.local_addr());
    source.map(|it| it.ip()).ok().filter(|ip| !ip.is_unspecified()).ok_or_else(|| {
        Error::new(
            Errno::NETUNREACH,
            format_args!("this host has no route to {}", destination.ip()),
        )
    })
}
