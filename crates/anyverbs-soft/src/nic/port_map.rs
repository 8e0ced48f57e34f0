//! Which interface and which number each port of each device has on the host.
//!
//! The *host ports* are numbered from 1: first port 1 of every device, then port 2 of every device,
//! and so on. They take the named interfaces in that order. A host port's number gives its LID, and
//! its loopback address if it has no interface.

use std::net::Ipv6Addr;

use crate::limits::MAX_HOST_PORTS;

#[derive(Clone, PartialEq)]
pub(crate) struct PortMap {
    /// The index of this device, and how many there are.
    pub(crate) device: u8,
    pub(crate) devices: u8,
    /// How many each has.
    pub(crate) ports: u8,
    /// Those of all devices.
    pub(super) netdevs: Vec<String>,
}

impl PortMap {
    pub(crate) fn host_ports(&self) -> u8 {
        self.devices * self.ports
    }

    /// Zero stands for no port.
    pub(crate) fn host_port(&self, port: u8) -> u8 {
        port.checked_sub(1).map_or(0, |index| index * self.devices + self.device + 1)
    }

    /// Where there are more devices than interfaces, their first ports start the list again.
    pub(crate) fn netdev(&self, port: u8) -> Option<&str> {
        let index = usize::from(self.host_port(port)).checked_sub(1)?;
        let index = if port == 1 { index.checked_rem(self.netdevs.len())? } else { index };
        self.netdevs.get(index).map(String::as_str)
    }

    /// The interfaces of this device's ports.
    pub(crate) fn netdevs(&self) -> impl Iterator<Item = &str> {
        (1..=self.ports).filter_map(|port| self.netdev(port))
    }

    /// The first host port that has the interface.
    pub(super) fn first_with(&self, netdev: &str) -> Option<u8> {
        (1..).zip(&self.netdevs).find(|(_, name)| *name == netdev).map(|(number, _)| number)
    }

    /// The number by which shared memory addresses `port`. Ports that share an interface have the
    /// same addresses, and so the same number.
    pub(crate) fn wire_number(&self, port: u8) -> u8 {
        self.netdev(port).and_then(|it| self.first_with(it)).unwrap_or(self.host_port(port))
    }
}

pub(super) fn loopback_address(host_port: u8) -> Ipv6Addr {
    std::net::Ipv4Addr::new(127, 0, 0, host_port).to_ipv6_mapped()
}

/// The host port that would have `address` if it had no interface.
pub(super) fn of_loopback_address(address: Ipv6Addr) -> Option<u8> {
    let [127, 0, 0, host_port] = address.to_ipv4_mapped()?.octets() else { return None };
    (1..=MAX_HOST_PORTS).contains(&host_port).then_some(host_port)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each device's ports, as `INTERFACE/NUMBER`.
    fn deal(devices: u8, ports: u8, netdevs: &[&str]) -> String {
        let device = |device| {
            let netdevs = netdevs.iter().map(|&name| name.into()).collect();
            let map = PortMap { device, devices, ports, netdevs };
            let port = |it| format!("{}/{}", map.netdev(it).unwrap_or("-"), map.wire_number(it));
            (1..=ports).map(port).collect::<Vec<_>>().join(" ")
        };
        (0..devices).map(device).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn devices_take_interfaces_in_turn_and_share_them_if_there_are_too_few() {
        assert_eq!(deal(1, 3, &["a", "b"]), "a/1 b/2 -/3");
        assert_eq!(deal(2, 2, &[]), "-/1 -/3, -/2 -/4");
        assert_eq!(deal(2, 2, &["a", "b", "c"]), "a/1 c/3, b/2 -/4");
        assert_eq!(deal(5, 1, &["a", "b"]), "a/1, b/2, a/1, b/2, a/1");
        assert_eq!(deal(3, 1, &["a", "a", "b"]), "a/1, a/1, b/3");
    }
}
