//! Ports and their addresses.

use std::fmt;
use std::net::Ipv6Addr;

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
    /// The most bytes in one message.
    pub max_message_size: u32,
    /// The entries of its GID table that are in use.
    pub gids: Vec<GidEntry>,
}

impl Port {
    pub(super) fn query_all(context: &Context, device: &ibv_device_attr_ex) -> Result<Vec<Self>> {
        (1..=device.orig_attr.phys_port_cnt).map(|number| Self::query(context, number)).collect()
    }

    fn query(context: &Context, number: u8) -> Result<Self> {
        let attr = context.port(number)?;
        let indices = (0..=u8::MAX).take_while(|&index| i32::from(index) < attr.gid_tbl_len);
        Ok(Self {
            number,
            state: match attr.state {
                IBV_PORT_ACTIVE | IBV_PORT_ACTIVE_DEFER => PortState::Active,
                IBV_PORT_ARMED => PortState::Armed,
                IBV_PORT_INIT => PortState::Init,
                _ => PortState::Down,
            },
            link_layer: match attr.link_layer.into() {
                IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            mtu: Mtu::from_raw(attr.active_mtu).unwrap_or(Mtu::Bytes256),
            lid: attr.lid,
            max_message_size: attr.max_msg_sz,
            gids: indices.filter_map(|index| context.gid(number, index)).collect(),
        })
    }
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

/// A port's global address. On RoCEv2 it is an IP address, with IPv4 mapped into IPv6.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[doc(alias = "ibv_gid")]
pub struct Gid(Ipv6Addr);

impl Gid {
    /// The bytes, in network order.
    pub fn octets(self) -> [u8; 16] {
        self.0.octets()
    }
}

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets.into())
    }
}

impl From<Ipv6Addr> for Gid {
    fn from(address: Ipv6Addr) -> Self {
        Self(address)
    }
}

impl From<Gid> for Ipv6Addr {
    fn from(gid: Gid) -> Self {
        gid.0
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.0, f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u8,
    /// The address.
    pub gid: Gid,
    /// The protocol that packets from it use.
    pub kind: GidKind,
}

impl GidEntry {
    pub(super) const VACANT: Self =
        Self { index: 0, gid: Gid(Ipv6Addr::UNSPECIFIED), kind: GidKind::Unknown };

    /// Lower is better: routable before link-local, and IPv4 before IPv6.
    pub(super) fn rank(&self) -> impl Ord + use<> {
        let ipv4 = self.gid.0.to_ipv4_mapped();
        let is_link_local =
            ipv4.map_or(self.gid.0.is_unicast_link_local(), |ip| ip.is_link_local());
        (self.kind == GidKind::RoceV1, is_link_local, ipv4.is_none())
    }
}

/// The protocol that a GID is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE directly on Ethernet, which cannot be routed.
    RoceV1,
    /// RoCE on UDP.
    RoceV2,
    /// The library does not say.
    Unknown,
}

impl GidKind {
    pub(crate) fn from_raw(raw: Option<ibv_gid_type>) -> Self {
        match raw {
            Some(IBV_GID_TYPE_IB) => Self::InfiniBand,
            Some(IBV_GID_TYPE_ROCE_V1) => Self::RoceV1,
            Some(IBV_GID_TYPE_ROCE_V2) => Self::RoceV2,
            _ => Self::Unknown,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn best_gid_is_routable_roce_v2_on_ipv4() {
        let table = [
            ("fe80::1", GidKind::RoceV1),
            ("fe80::1", GidKind::RoceV2),
            ("2001:db8::1", GidKind::RoceV2),
            ("::ffff:192.0.2.1", GidKind::RoceV1),
            ("::ffff:192.0.2.1", GidKind::RoceV2),
        ];
        let entry = |(index, (gid, kind)): (u8, (&str, _))| GidEntry {
            index,
            gid: Gid(gid.parse().unwrap()),
            kind,
        };
        let mut entries: Vec<_> = (0..).zip(table).map(entry).collect();
        entries.sort_by_key(GidEntry::rank);
        assert_eq!(entries.iter().map(|entry| entry.index).collect::<Vec<_>>(), [4, 2, 1, 3, 0]);
    }
}
