//! From IP addresses to a path: the source address, the GIDs and the MTU.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use anyverbs_sys::*;
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::nic::{Nic, routing};
use crate::udp::gid;

/// With it, a queue pair waits half a second for an acknowledgement, as under the kernel's manager.
const PACKET_LIFE_TIME: u8 = 16;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) port: u8,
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
        let gids = nic.gids.current();
        let lacks = || {
            let reason = format!("no GID of soft0 is {}", source.to_canonical());
            Error::new(Errno::NODEV, reason)
        };
        let own = gids.answering(source).ok_or_else(lacks)?;
        let place = if nic.fabric.is_infiniband { Some((1, 0)) } else { gids.locate(own.address) };
        let (port, sgid_index) = place.ok_or_else(lacks)?;
        // Loopback has more addresses than GIDs.
        let near = gids.answering(destination).filter(|_| gids.is_local(destination));
        Ok(Self {
            port,
            sgid_index,
            sgid: own.address,
            dgid: near.map_or(destination, |gid| gid.address),
            mtu: ibv_mtu(own.path_mtu().0.min(near.map_or(u32::MAX, |gid| gid.path_mtu().0))),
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
        let grh = ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        ibv_ah_attr { grh, dlid, is_global: 1, port_num: self.port, ..Default::default() }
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

/// The routing table's choice, unless that is off the interfaces which the user has named.
pub(super) fn source_for(nic: &Nic, destination: SocketAddr) -> Result<IpAddr> {
    let (gids, ip) = (nic.gids.current(), destination.ip().to_canonical());
    let routed = if gids.is_local(gid(ip)) { Ok(ip) } else { routing::source_towards(destination) };
    let is_link_local = |ip: IpAddr| gid(ip).is_unicast_link_local();
    let own = gids.chosen(&nic.settings).map(|gid| gid.address.to_canonical());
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
