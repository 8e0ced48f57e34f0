//! Which devices an engine uses when it is given none.

use std::env;
use std::net::{IpAddr, Ipv6Addr};

use anyverbs::{Device, DeviceOptions, LinkLayer, PortState};

use crate::{Error, Result};

/// A device for each port, with the port's name.
#[derive(Default)]
pub(crate) struct Found {
    pub(crate) devices: Vec<(Device, String)>,
    /// Why each other card or port is not used.
    pub(crate) unused: Vec<String>,
}

impl Found {
    pub(crate) fn add(&mut self, device: Device) {
        let name = format!("{}:{}", device.name(), device.port().number);
        self.devices.push((device, name));
    }

    fn add_ports_of(&mut self, name: &str, options: &DeviceOptions) -> Result<()> {
        let options = options.clone().name(name);
        let best = open(options.clone())?;
        for port in best.query_ports()? {
            let number = port.number;
            // An Ethernet port may come up with the address that it has now. An InfiniBand port has none.
            match port.link_layer {
                LinkLayer::InfiniBand if port.state != PortState::Active => {
                    self.unused.push(format!("{name}:{number} is not active"));
                }
                LinkLayer::Ethernet if port.gids.is_empty() => {
                    self.unused.push(format!("{name}:{number} has no address"));
                }
                _ if number == best.port().number => self.add(best.clone()),
                _ => self.add(open(options.clone().port(number))?),
            }
        }
        Ok(())
    }
}

/// The ports of the devices that `names` or else `ANYVERBS_DEVICE` has, else of all cards, else of
/// the software devices. `listens_on` is unspecified if the engine has no listener.
pub(crate) fn discover(
    options: &DeviceOptions,
    names: &[String],
    listens_on: IpAddr,
) -> Result<Found> {
    let (mut found, list) = (Found::default(), options.list());
    let is_soft = |name: &String| name.starts_with("soft");
    let (mut soft, cards): (Vec<_>, Vec<_>) = list.names.into_iter().partition(is_soft);
    let names = match names {
        [] => Vec::from_iter(variable("ANYVERBS_DEVICE")),
        names => names.to_vec(),
    };
    if !names.iter().all(is_soft) {
        return names.iter().try_for_each(|name| found.add_ports_of(name, options)).map(|()| found);
    } else if !names.is_empty() {
        soft = names;
    } else {
        found.unused.extend(list.why_no_card);
        for name in cards {
            if let Err(error) = found.add_ports_of(&name, options) {
                found.unused.push(error.to_string());
            }
        }
        if found.devices.iter().any(|(device, _)| device.port().state == PortState::Active) {
            return Ok(found);
        }
        found.unused.extend(found.devices.drain(..).map(|(_, name)| name + " is not active"));
    }
    soft.iter().try_for_each(|name| found.add_ports_of(name, options))?;

    // By itself a software device has the address of loopback, which no other host can reach.
    if let [(device, _)] = &found.devices[..]
        && Ipv6Addr::from(device.gid().gid).to_canonical().is_loopback()
        && device.port().link_layer == LinkLayer::Ethernet
        && variable("ANYVERBS_NETDEV").is_none()
    {
        let options = options.clone().name(device.name());
        let mut interfaces =
            Vec::from_iter(local_addresses(listens_on)?.into_iter().map(|it| it.0));
        interfaces.dedup();
        let open_on = |interface: String| {
            let device = open(options.clone().netdev(&interface))?;
            let name = format!("{}:{interface}", device.name());
            Ok((device, name))
        };
        if !interfaces.is_empty() {
            found.devices = interfaces.into_iter().map(open_on).collect::<Result<_>>()?;
        }
    }
    Ok(found)
}

/// A software device's first GID is its own interface's. If that has only IPv6, the default would be
/// another interface's IPv4 address.
fn open(options: DeviceOptions) -> Result<Device> {
    let device = options.clone().open()?;
    let is_ipv6 = |gid| Ipv6Addr::from(gid).to_canonical().is_ipv6();
    match device
        .port()
        .gids
        .first()
        .filter(|first| is_ipv6(first.gid) && !first.gid.is_link_local())
    {
        Some(first) if device.is_soft() && variable("ANYVERBS_GID_INDEX").is_none() => {
            Ok(options.gid_index(first.index).open()?)
        }
        _ => Ok(device),
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The addresses that a listener on `ip` has for other hosts, sorted by their interfaces' names.
pub(crate) fn local_addresses(ip: IpAddr) -> Result<Vec<(String, IpAddr)>> {
    let is_covered =
        |own: IpAddr| own == ip || ip.is_unspecified() && (ip.is_ipv6() || own.is_ipv4());
    let all = if_addrs::get_if_addrs().map_err(Error::system)?.into_iter();
    let usable = all.filter(|it| !it.is_loopback() && !it.is_link_local() && is_covered(it.ip()));
    // The name of an alias has the interface's before a colon.
    let interface = |name: &str| name.split(':').next().unwrap_or(name).to_owned();
    let mut addresses = Vec::from_iter(usable.map(|it| (interface(&it.name), it.ip())));
    addresses.sort();
    Ok(addresses)
}
