//! Ports.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv6Addr};

use super::{Gid, GidEntry};
use crate::Result;
use crate::raw::Context;
use crate::sys::*;

/// One of a device's ports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_port_attr")]
pub struct Port {
    /// Its number, counted from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// The network that it is on.
    pub link_layer: LinkLayer,
    /// The largest packet that the link carries.
    pub mtu: Mtu,
    /// Its address on an InfiniBand subnet, or 0.
    pub lid: u16,
    /// It has 2 to this power LIDs, from `lid` on. Their low bits choose among paths.
    pub lmc: u8,
    /// Whether every route from it must be [global](crate::Route::is_global), as on Ethernet and on
    /// some virtual functions of InfiniBand cards.
    #[doc(alias = "IBV_QPF_GRH_REQUIRED")]
    pub requires_grh: bool,
    /// The most bytes in one message.
    pub max_message_size: u32,
    /// The entries of its GID table that are in use.
    pub gids: Vec<GidEntry>,
    /// Its partition keys, by index. The top bit marks a full member, and the others name the
    /// partition, or are 0 in a vacant entry.
    ///
    /// A packet is accepted only if its sender and its receiver are in one partition, and one of
    /// them is a full member.
    #[doc(alias = "ibv_query_pkey")]
    pub pkeys: Vec<u16>,
    /// How many packets it has dropped for their partition key, if the device counts them.
    #[doc(alias = "bad_pkey_cntr")]
    pub pkey_violations: u32,
    /// How many datagrams it has dropped for their Q_Key, likewise.
    #[doc(alias = "qkey_viol_cntr")]
    pub qkey_violations: u32,
}

impl Port {
    pub(super) fn query_all(context: &Context, device: &ibv_device_attr_ex) -> Result<Vec<Self>> {
        (1..=device.orig_attr.phys_port_cnt).map(|number| Self::query(context, number)).collect()
    }

    pub(super) fn query(context: &Context, number: u8) -> Result<Self> {
        let attr = context.port(number)?;
        let indices = (0..=u8::MAX).take_while(|&index| i32::from(index) < attr.gid_tbl_len);
        let mut pkeys: Vec<_> =
            (0..attr.pkey_tbl_len).map(|index| context.pkey(number, index).unwrap_or(0)).collect();
        while pkeys.pop_if(|pkey| *pkey & 0x7fff == 0).is_some() {}
        let is_ethernet = u32::from(attr.link_layer) == IBV_LINK_LAYER_ETHERNET;
        Ok(Self {
            number,
            state: match attr.state {
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                IBV_PORT_ARMED => PortState::Armed,
                IBV_PORT_INIT => PortState::Init,
                _ => PortState::Down,
            },
            link_layer: if is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand },
            mtu: Mtu::from_raw(attr.active_mtu).unwrap_or(Mtu::Bytes256),
            lid: attr.lid,
            lmc: attr.lmc & 7,
            requires_grh: is_ethernet || attr.flags & IBV_QPF_GRH_REQUIRED != 0,
            max_message_size: attr.max_msg_sz,
            gids: indices.filter_map(|index| context.gid(number, index)).collect(),
            pkeys,
            pkey_violations: attr.bad_pkey_cntr,
            qkey_violations: attr.qkey_viol_cntr,
        })
    }

    /// A port that is down may have no GID, and can still be opened and queried.
    pub(super) fn best_gid(&self) -> &GidEntry {
        self.gids.iter().min_by_key(|entry| entry.rank()).unwrap_or(&GidEntry::VACANT)
    }

    pub(super) fn reach(&self) -> Reach {
        let best = self.best_gid();
        match self.link_layer {
            _ if self.state != PortState::Active => Reach::Inactive,
            LinkLayer::InfiniBand => Reach::Routable,
            LinkLayer::Ethernet if self.gids.is_empty() => Reach::NoAddress,
            LinkLayer::Ethernet if best.gid.is_link_local() => Reach::LinkLocal,
            LinkLayer::Ethernet => Reach::Routable,
        }
    }

    /// The IP address, among a RoCE port's GIDs, that is most likely in the subnet of `peer`.
    pub(crate) fn address_towards(&self, peer: IpAddr) -> Option<IpAddr> {
        let peer = match peer {
            IpAddr::V4(peer) => Gid::from(peer),
            IpAddr::V6(peer) => Gid::from(peer),
        };
        let gids = self.gids.iter().map(|entry| entry.gid).filter(|gid| {
            (gid.is_ipv4(), gid.is_link_local()) == (peer.is_ipv4(), peer.is_link_local())
        });
        let nearest = gids.min_by_key(|gid| Reverse(gid.common_prefix(peer)))?;
        (self.link_layer == LinkLayer::Ethernet).then(|| Ipv6Addr::from(nearest).to_canonical())
    }

    pub(super) fn lacks_gid(&self, index: u8) -> String {
        if self.gids.is_empty() {
            let advice = "give its network interface an IP address";
            return format!("gid_index is {index}, but port {} has no GID; {advice}", self.number);
        }
        let indices: Vec<_> = self.gids.iter().map(|entry| entry.index).collect();
        format!("gid_index is {index}, but port {} has GIDs only at {indices:?}", self.number)
    }
}

/// Which peers a port can talk to. Lower is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Reach {
    Routable,
    LinkLocal,
    NoAddress,
    Inactive,
}

/// Whether a port carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, but no subnet manager has configured it.
    Init,
    /// It is configured, and about to be active.
    Armed,
    /// It carries traffic.
    Active,
}

/// The kind of network that a port is on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Peers are addressed by LID.
    InfiniBand,
    /// RoCE: peers are addressed by GID.
    Ethernet,
}

/// The most payload in one packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_mtu")]
#[allow(missing_docs)]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512,
    Bytes1024,
    Bytes2048,
    Bytes4096,
}

impl Mtu {
    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    pub(crate) fn from_raw(raw: ibv_mtu) -> Option<Self> {
        let all =
            [Self::Bytes256, Self::Bytes512, Self::Bytes1024, Self::Bytes2048, Self::Bytes4096];
        all.into_iter().find(|mtu| mtu.to_raw() == raw)
    }

    pub(crate) fn to_raw(self) -> ibv_mtu {
        ibv_mtu(self as u32)
    }
}
