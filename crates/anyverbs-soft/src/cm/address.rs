//! From IP addresses to a path: the source address, the GIDs and the MTU.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use anyverbs_sys::*;
use rustix::io::Errno;

use crate::error::{Error, Result};
use crate::nic::{LMC, Nic, routing};
use crate::udp::gid;

/// With it, a queue pair waits half a second for an acknowledgement, as under the kernel's manager.
const PACKET_LIFE_TIME: u8 = 16;
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy)]
pub(crate) struct Path {
    /// These two name our end.
    pub(super) guid: u64,
    pub(crate) port: u8,
    pub(super) sgid_index: u8,
    pub(crate) sgid: Ipv6Addr,
    pub(crate) dgid: Ipv6Addr,
    /// On InfiniBand, where the manager stays on the first ports of one host.
    pub(super) slid: u16,
    pub(super) dlid: u16,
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
            let reason = format!("no GID of {} is {}", nic.name(), source.to_canonical());
            Error::new(Errno::NODEV, reason)
        };
        let own = gids.answering(source).ok_or_else(lacks)?;
        let (port, sgid_index) = nic.locate(&gids, source).ok_or_else(lacks)?;
        // Loopback has more addresses than GIDs.
        let near = gids.answering(destination).filter(|_| gids.is_local(destination));
        let slid = nic.fabric.lid(1);
        let peer = near.filter(|_| nic.fabric.is_infiniband);
        let peer = peer.map(|gid| gids.wire_number_at(&nic.fabric.port_map, gid.address) << LMC);
        Ok(Self {
            guid: nic.guid(),
            port,
            sgid_index,
            sgid: own.address,
            dgid: near.map_or(destination, |gid| gid.address),
            mtu: ibv_mtu(own.path_mtu().0.min(near.map_or(u32::MAX, |gid| gid.path_mtu().0))),
            slid: slid.into(),
            dlid: peer.unwrap_or(slid).into(),
            flow_label: 0,
            traffic_class: 0,
            hop_limit: HOP_LIMIT,
            ack_timeout: PACKET_LIFE_TIME + 1,
        })
    }

    pub(super) fn ah_attr(&self) -> ibv_ah_attr {
        let Self { sgid_index, flow_label, traffic_class, hop_limit, .. } = *self;
        let (dgid, dlid) = (self.dgid.into(), self.dlid);
        let grh = ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class };
        ibv_ah_attr { grh, dlid, is_global: 1, port_num: self.port, ..Default::default() }
    }

    pub(crate) fn record(&self) -> ibv_sa_path_rec {
        const EXACTLY: u8 = 2;
        ibv_sa_path_rec {
            dgid: self.dgid.into(),
            sgid: self.sgid.into(),
            dlid: self.dlid.to_be(),
            slid: self.slid.to_be(),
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

/// The index of the first of `nics` that has one of the host's addresses.
pub(super) fn device_with(nics: &[Arc<Nic>], address: Ipv6Addr) -> Result<usize> {
    nics.iter().position(|nic| nic.has_address(address)).ok_or_else(|| {
        let (ip, own) = (address.to_canonical(), nics[0].name());
        Error::new(Errno::NODEV, format_args!("{ip} is another device's address, and not {own}'s"))
    })
}

/// The routing table's choice, unless that is off `nics` or the interfaces that the user has named.
pub(super) fn source_for(nics: &[Arc<Nic>], destination: SocketAddr) -> Result<IpAddr> {
    let (gids, ip) = (nics[0].gids.current(), destination.ip().to_canonical());
    let routed = if gids.is_local(gid(ip)) { Ok(ip) } else { routing::source_towards(destination) };
    let is_link_local = |ip: IpAddr| gid(ip).is_unicast_link_local();
    let mut own = Vec::new();
    for nic in nics {
        let gids = nic.gids.current();
        let chosen = gids.chosen(&nic.settings).filter(|gid| nic.has_address(gid.address));
        own.extend(chosen.map(|gid| gid.address.to_canonical()));
    }
    own.retain(|own| own.is_ipv4() == ip.is_ipv4());
    let fallback = own.iter().min_by_key(|&&own| is_link_local(own) != is_link_local(ip));
    let is_named = nics[0].settings.netdev().is_some() && !ip.is_loopback();
    let is_off = |source| {
        if is_named { !own.contains(&source) } else { device_with(nics, gid(source)).is_err() }
    };
    let source = match (routed, fallback) {
        (Ok(source), Some(&own_choice)) if is_off(source) => own_choice,
        // A group needs no route to have members on this host, and nor does a neighbour's link.
        (Err(_), Some(&own_choice)) if ip.is_multicast() || (is_named && is_link_local(ip)) => {
            own_choice
        }
        (routed, _) => routed?,
    };
    Ok(if destination.is_ipv6() { gid(source).into() } else { source })
}
