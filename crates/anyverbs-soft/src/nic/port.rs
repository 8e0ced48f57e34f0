//! One port's GID table and link. An entry keeps its index for as long as its address exists.

use std::net::Ipv6Addr;

use anyverbs_sys::*;

use super::Gid;

/// A source GID is chosen by an 8-bit index.
const MAX_GIDS: usize = 256;

#[derive(Clone)]
struct Entry {
    /// In an empty entry, the GID that it had last.
    gid: Gid,
    is_empty: bool,
}

#[derive(Clone)]
pub(crate) struct Port {
    /// There is at least one, and the first is of the port's own interface.
    entries: Vec<Entry>,
    /// Whether its interface is down, or has no carrier.
    pub(crate) is_link_down: bool,
}

fn is_same(one: &Gid, other: &Gid) -> bool {
    (one.address, &one.netdev) == (other.address, &other.netdev)
}

impl Port {
    pub(super) fn new(first: Gid) -> Self {
        Self { entries: vec![Entry { gid: first, is_empty: false }], is_link_down: false }
    }

    /// Makes `gids` its GIDs. Those that it has already stay at their indices.
    pub(super) fn update(&mut self, gids: &[&Gid]) {
        for entry in &mut self.entries {
            let found = gids.iter().find(|gid| is_same(gid, &entry.gid));
            entry.is_empty = found.is_none();
            if let Some(&gid) = found {
                entry.gid.clone_from(gid);
            } else if let Some(other) = gids.iter().find(|gid| gid.netdev == entry.gid.netdev) {
                // The port's MTU is read from the first entry, even if that is empty.
                entry.gid.link_mtu = other.link_mtu;
            }
        }
        for &gid in gids {
            if !self.entries.iter().any(|entry| is_same(gid, &entry.gid)) {
                self.add(gid.clone());
            }
        }
    }

    fn add(&mut self, gid: Gid) {
        // Programs take the first GIDs to be those of the chosen interface, with IPv4 first.
        let own = &self.entries[0].gid.netdev;
        let fits = |old: &Gid| {
            old.netdev != *own || (gid.netdev == *own && gid.is_ipv4() == old.is_ipv4())
        };
        let free = self.entries.iter().position(|entry| entry.is_empty && fits(&entry.gid));
        let entry = Entry { gid, is_empty: false };
        match free {
            Some(index) => self.entries[index] = entry,
            None if self.entries.len() < MAX_GIDS => self.entries.push(entry),
            None => {}
        }
    }

    /// How many entries it has, the empty ones included. That never falls.
    pub(crate) fn table_len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn gid(&self, index: u8) -> Option<&Gid> {
        self.entries.get(usize::from(index)).filter(|it| !it.is_empty).map(|it| &it.gid)
    }

    /// The address that an entry has, or had last. An address handle can outlive it.
    pub(crate) fn last_address(&self, index: u8) -> Option<Ipv6Addr> {
        Some(self.entries.get(usize::from(index))?.gid.address)
    }

    /// Its GIDs, with their indices.
    pub(crate) fn gids(&self) -> impl Iterator<Item = (u8, &Gid)> + Clone {
        let entries = (0..=u8::MAX).zip(&self.entries);
        entries.filter(|(_, entry)| !entry.is_empty).map(|(index, entry)| (index, &entry.gid))
    }

    pub(crate) fn find(&self, address: Ipv6Addr) -> Option<(u8, &Gid)> {
        self.gids().find(|(_, gid)| gid.address == address)
    }

    /// The GIDs of its own interface.
    pub(crate) fn primary(&self) -> impl Iterator<Item = &Gid> {
        let first = &self.entries[0].gid;
        let is_own = |gid: &&Gid| gid.interface == first.interface || gid.netdev == first.netdev;
        self.gids().map(|(_, gid)| gid).filter(is_own)
    }

    /// That of its own interface.
    pub(crate) fn mtu(&self) -> ibv_mtu {
        self.entries[0].gid.path_mtu()
    }

    pub(crate) fn has_gids_of(&self, other: &Self) -> bool {
        let key = |(index, gid): (u8, &Gid)| (index, gid.address, gid.interface);
        self.gids().map(key).eq(other.gids().map(key))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Updates `port` to addresses such as `eth0=10.0.0.1`, and lists its entries.
    fn update(port: &mut Port, addresses: &str) -> String {
        let gid = |word: &str| {
            let (netdev, ip) = word.split_once('=').unwrap();
            Gid { netdev: netdev.into(), ..Gid::on_loopback(crate::udp::gid(ip.parse().unwrap())) }
        };
        let gids: Vec<_> = addresses.split_whitespace().map(gid).collect();
        port.update(&gids.iter().collect::<Vec<_>>());
        let show = |index| port.gid(index).map(|gid| gid.address.to_canonical().to_string());
        let entries = (0..port.table_len() as u8).map(|index| show(index).unwrap_or("-".into()));
        entries.collect::<Vec<_>>().join(" ")
    }

    fn port() -> Port {
        let first = Gid::on_loopback("::ffff:10.0.0.5".parse().unwrap());
        Port::new(Gid { netdev: "eth0".into(), ..first })
    }

    #[test]
    fn indices_stay_while_other_addresses_come_and_go() {
        let port = &mut port();
        assert_eq!(update(port, "eth0=10.0.0.5 br0=10.1.0.1"), "10.0.0.5 10.1.0.1");
        let all = "eth0=10.0.0.2 eth0=10.0.0.5 br0=10.1.0.1";
        assert_eq!(update(port, all), "10.0.0.5 10.1.0.1 10.0.0.2");
        assert_eq!(update(port, "eth0=10.0.0.2"), "- - 10.0.0.2");
        assert_eq!(update(port, all), "10.0.0.5 10.1.0.1 10.0.0.2");
        let other_bridge = "eth0=10.0.0.2 eth0=10.0.0.5 br1=10.2.0.1";
        assert_eq!(update(port, other_bridge), "10.0.0.5 10.2.0.1 10.0.0.2");
    }

    #[test]
    fn first_entry_is_kept_for_its_interface_and_ip_version() {
        let port = &mut port();
        assert_eq!(update(port, "eth0=fe80::1 br0=10.1.0.1"), "- fe80::1 10.1.0.1");
        assert_eq!(update(port, "eth0=10.0.0.6 eth0=fe80::1"), "10.0.0.6 fe80::1 -");
    }

    #[test]
    fn table_holds_no_more_than_an_index_can_name() {
        let gid = |number: u128| Gid::on_loopback(number.into());
        let (gids, mut port) = ((1..300).map(gid).collect::<Vec<_>>(), Port::new(gid(1)));
        port.update(&gids.iter().collect::<Vec<_>>());
        assert_eq!((port.table_len(), port.gids().count()), (MAX_GIDS, MAX_GIDS));
    }
}
