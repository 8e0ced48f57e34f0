//! Which of the host's addresses each port has.
//!
//! Every process on a host that has a port of some number gives it the same addresses, since queue
//! pair numbers tell processes apart.

use std::net::Ipv6Addr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use anyverbs_sys::*;

use super::interfaces::LOOPBACK;
use super::{Gid, Interfaces, Port, PortMap, Settings, attributes, port_map};
use crate::host::is_group;
use crate::os::unpoisoned;
use crate::shm::to_port;

/// The addresses and the ports at one moment.
pub(crate) struct GidTable {
    /// Those of the chosen interface, or else of loopback, first, and those of later ports last.
    addresses: Vec<Gid>,
    ports: Vec<Port>,
}

impl GidTable {
    /// The GIDs that `earlier` has keep their indices. It is of the same interfaces and ports.
    pub(crate) fn new(settings: &Settings, host: &Interfaces, earlier: Option<&Self>) -> Self {
        let map = &settings.port_map;
        let is_later = |gid: &Gid| map.first_with(&gid.netdev).is_some_and(|number| number > 1);
        let mut addresses = host.addresses.clone();
        addresses.sort_by_key(|gid| (Some(&*gid.netdev) != settings.netdev(), is_later(gid)));
        // Without interfaces, each further device has a loopback address.
        let further = (2..=map.devices).filter(|_| settings.netdev().is_none());
        let further: Vec<_> = further.map(port_map::loopback_address).collect();
        addresses.retain(|gid| !further.contains(&gid.address));
        let port = |number: u8| {
            let (index, netdev) = (usize::from(number - 1), map.netdev(number));
            let is_own = |gid: &&Gid| match map.host_port(number) {
                _ if settings.is_infiniband => false,
                1 => !is_later(gid),
                _ => netdev == Some(&gid.netdev),
            };
            let mut own: Vec<_> = addresses.iter().filter(is_own).collect();
            let made_up = made_up_gid(settings, number);
            if own.is_empty() && netdev.is_none() {
                own.push(&made_up);
            }
            let first = || Port::new(own.first().copied().unwrap_or(&made_up).clone());
            let mut port = earlier.map_or_else(first, |earlier| earlier.ports[index].clone());
            port.update(&own);
            let is_down = |name| name != LOOPBACK && !host.with_carrier.iter().any(|it| it == name);
            port.is_link_down = netdev.is_some_and(is_down);
            port
        };
        let ports = (1..=map.ports).map(port).collect();
        addresses.extend(further.into_iter().map(Gid::on_loopback));
        Self { ports, addresses }
    }

    /// A queue pair in Reset is on no port, and gets the first.
    pub(crate) fn port(&self, number: u8) -> &Port {
        self.ports.get(usize::from(number).wrapping_sub(1)).unwrap_or(&self.ports[0])
    }

    /// The ports, with their numbers.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (u8, &Port)> + Clone {
        (1..).zip(&self.ports)
    }

    /// The GID that a path starts from.
    pub(crate) fn source(&self, path: &ibv_ah_attr) -> Option<&Gid> {
        self.port(path.port_num).gid(path.grh.sgid_index)
    }

    /// All the host's addresses. On InfiniBand no port has them.
    pub(crate) fn addresses(&self) -> &[Gid] {
        &self.addresses
    }

    /// The addresses of the interfaces that `settings` name, or else of loopback.
    pub(crate) fn chosen<'a>(&'a self, settings: &'a Settings) -> impl Iterator<Item = &'a Gid> {
        let is_named = |gid: &&Gid| settings.has_netdev(&gid.netdev);
        // An address with a label, such as `eth0:1`, has only its interface's index in common.
        self.addresses.iter().filter(move |gid| match settings.netdev() {
            Some(_) => {
                self.addresses.iter().filter(is_named).any(|it| it.interface == gid.interface)
            }
            None => gid.interface == self.addresses[0].interface,
        })
    }

    /// The address from which to answer what came to `address`: itself, or the first of its family.
    pub(crate) fn answering(&self, address: Ipv6Addr) -> Option<&Gid> {
        let is_ipv4 = address.to_ipv4_mapped().is_some();
        let own = self.addresses.iter().find(|gid| gid.address == address);
        let stand_in = || self.addresses.iter().min_by_key(|gid| gid.is_ipv4() != is_ipv4);
        own.or_else(|| stand_in().filter(|_| self.is_local(address) || is_group(address)))
    }

    /// The [wire number](PortMap::wire_number) of the port that has `address`, on any device.
    pub(crate) fn wire_number_at(&self, map: &PortMap, address: Ipv6Addr) -> u8 {
        let listed = self.addresses.iter().find(|gid| gid.address == address);
        let named = listed.and_then(|gid| map.first_with(&gid.netdev));
        let unnamed = if self.is_local(address) { 1 } else { to_port::ELSEWHERE };
        named.or(port_map::of_loopback_address(address)).unwrap_or(unnamed)
    }

    /// Whether `address` is this host's.
    pub(crate) fn is_local(&self, address: Ipv6Addr) -> bool {
        address.to_canonical().is_loopback()
            || self.addresses.iter().any(|gid| gid.address == address)
    }
}

/// The GID of a port that has no interface.
fn made_up_gid(settings: &Settings, port: u8) -> Gid {
    let map = &settings.port_map;
    if settings.is_infiniband {
        let guid = u64::from_be(attributes::guid(map.device)).wrapping_add(port.into());
        return Gid::on_loopback((0xfe80 << 112 | u128::from(guid)).into());
    }
    Gid::on_loopback(port_map::loopback_address(map.host_port(port)))
}

/// A context's table, which is replaced when the host changes.
pub(crate) struct Gids {
    table: Mutex<Arc<GidTable>>,
    /// The table's address, which is only compared.
    latest: AtomicPtr<GidTable>,
}

impl Gids {
    pub(super) fn new(table: GidTable) -> Self {
        let table = Arc::new(table);
        Self { latest: Arc::as_ptr(&table).cast_mut().into(), table: table.into() }
    }

    pub(crate) fn current(&self) -> Arc<GidTable> {
        unpoisoned(self.table.lock()).clone()
    }

    /// Makes `copy` the current table. That takes no lock if it is so already.
    #[inline]
    pub(crate) fn refresh(&self, copy: &mut Arc<GidTable>) {
        if !std::ptr::eq(self.latest.load(Relaxed), Arc::as_ptr(copy)) {
            *copy = self.current();
        }
    }

    pub(super) fn replace(&self, table: &Arc<GidTable>) {
        let mut current = unpoisoned(self.table.lock());
        self.latest.store(Arc::as_ptr(table).cast_mut(), Relaxed);
        *current = Arc::clone(table);
    }

    /// Whether `address` is this host's.
    pub(crate) fn is_local(&self, address: Ipv6Addr) -> bool {
        unpoisoned(self.table.lock()).is_local(address)
    }
}
