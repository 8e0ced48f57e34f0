//! What the devices are like at this moment, found out without opening one.

use std::time::Duration;

use anyverbs_proto::fault::Fault;

use super::Device;
use crate::extensions::{DeviceDescription, Options, PortDescription};
use crate::nic::{Fabric, GidTable, Interfaces, Settings, attributes, device_count};

/// Describes the devices that the environment asks for. One that this process has open is as that
/// context sees it, with its faults. One that could not be opened is left out.
pub fn describe_devices() -> Vec<DeviceDescription> {
    let (options, running) = (Options::default(), Device::current());
    let Ok(interfaces) = Interfaces::read() else { return Vec::new() };
    let one = |index| {
        if let Some(open) = running.as_ref().and_then(|it| it.watcher.oldest_context(index)) {
            return Some(describe(&open.fabric, &open.gids.current(), |it| {
                open.faults.is_down(it)
            }));
        }
        let settings = Settings::new(index, &options).ok()?;
        let gids = GidTable::new(&settings, &interfaces, None);
        Some(describe(&Fabric::new(&settings), &gids, |port| starts_down(&settings, port)))
    };
    (0..device_count(&options).unwrap_or(0)).filter_map(one).collect()
}

fn starts_down(settings: &Settings, number: u8) -> bool {
    let state = |fault: &Fault| match *fault {
        Fault::Port { port, is_down, after: Duration::ZERO } if port == number => Some(is_down),
        _ => None,
    };
    settings.faults.iter().filter_map(state).next_back() == Some(true)
}

fn describe(fabric: &Fabric, gids: &GidTable, is_down: impl Fn(u8) -> bool) -> DeviceDescription {
    let map = &fabric.port_map;
    let ports = gids.ports().map(|(number, port)| {
        let entry = |index| port.gid(index as u8).map(|gid| (gid.address, gid.netdev.clone()));
        PortDescription {
            host_port: map.host_port(number),
            attr: attributes::port(fabric, (number, port), is_down(number)),
            rate: attributes::PORT_RATE,
            netdev: map.netdev(number).unwrap_or("lo").into(),
            gids: (0..port.table_len()).map(entry).collect(),
        }
    });
    DeviceDescription {
        name: anyverbs_proto::device::name(map.device),
        attr: attributes::device(fabric).orig_attr,
        pkeys: fabric.pkeys.clone(),
        ports: ports.collect(),
    }
}
