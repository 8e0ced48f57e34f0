//! A port's MTU and GIDs as they are now. Addresses and MTUs change while a device is open.
//!
//! Reading a card's whole GID table takes hundreds of system calls. So a GID is chosen from the
//! table that was read at opening, and that is read again only if the choice no longer exists.

use std::net::{IpAddr, Ipv6Addr};

use super::{Device, GidEntry, LinkLayer, Mtu, Port};

impl Device {
    pub(crate) fn mtu_of(&self, port: &Port) -> Mtu {
        let attr = self.0.context.port(port.number).ok();
        attr.and_then(|attr| Mtu::from_raw(attr.active_mtu)).unwrap_or(port.mtu)
    }

    /// The GID that queue pairs on `port` use.
    pub(crate) fn gid_on(&self, port: &Port) -> GidEntry {
        let is_default = port.number == self.port().number;
        let first = if is_default { *self.gid() } else { *port.best_gid() };
        let choose = |port: &Port| {
            let mut gids = port.gids.iter().copied();
            match is_default && self.0.is_gid_index_fixed {
                true => gids.find(|entry| entry.index == first.index),
                false => gids.min_by_key(|entry| entry.rank()),
            }
        };
        self.choose_present_gid(port, choose).unwrap_or(first)
    }

    /// As [`Port::address_towards`].
    pub(crate) fn address_towards(&self, port: &Port, peer: IpAddr) -> Option<IpAddr> {
        let choose = |port: &Port| {
            let address = port.address_towards(peer)?;
            port.gids.iter().copied().find(|it| Ipv6Addr::from(it.gid).to_canonical() == address)
        };
        let is_roce = port.link_layer == LinkLayer::Ethernet;
        let entry = is_roce.then(|| self.choose_present_gid(port, choose))??;
        Some(Ipv6Addr::from(entry.gid).to_canonical())
    }

    pub(super) fn choose_present_gid(
        &self,
        port: &Port,
        choose: impl Fn(&Port) -> Option<GidEntry>,
    ) -> Option<GidEntry> {
        let context = &self.0.context;
        let earlier = choose(port);
        // InfiniBand's GIDs are not the host's addresses.
        if port.link_layer != LinkLayer::Ethernet {
            return earlier;
        }
        let exists = |entry: &GidEntry| context.gid(port.number, entry.index) == Some(*entry);
        earlier.filter(exists).or_else(|| choose(&Port::query(context, port.number).ok()?))
    }
}
