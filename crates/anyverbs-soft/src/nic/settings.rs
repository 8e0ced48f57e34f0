//! What a program, or whoever runs it, chooses about the device.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use anyverbs_proto::device::{self, MAX_DEVICES};
use anyverbs_proto::fault::{self, Fault};
use anyverbs_proto::packet::PORT;
use anyverbs_proto::parse_switch;
use rustix::io::Errno;

use super::PortMap;
use crate::error::{Error, Result};
use crate::extensions::Options;
use crate::limits::{MAX_HOST_PORTS, QP};

#[derive(Clone)]
pub(crate) struct Settings {
    /// Whether every copy in shared memory is left to the memory's owner.
    pub(crate) served: bool,
    /// Whether even peers on this host are reached through UDP.
    pub(crate) forces_udp: bool,
    pub(crate) port_map: PortMap,
    pub(crate) udp_port: u16,
    /// Whether the kernel is to be given each packet by itself.
    pub(crate) sends_singly: bool,
    /// The bytes asked for each of a socket's buffers. The host may grant fewer.
    pub(crate) socket_buffer: usize,
    pub(crate) is_infiniband: bool,
    pub(crate) pkeys: Vec<u16>,
    /// Those of this device.
    pub(crate) faults: Vec<Fault>,
    pub(crate) seed: u64,
    pub(crate) is_strict: bool,
    pub(crate) pcap: Option<PathBuf>,
    pub(crate) stats: bool,
    /// Whether each verb is written to stderr.
    pub(crate) logs: bool,
}

impl Settings {
    /// The settings of the device with this index. Each is as in `options`, or else as in its
    /// `ANYVERBS_*` variable.
    pub(crate) fn new(device: u8, options: &Options) -> Result<Self> {
        let transport = Setting::new("transport", options.forces_udp);
        let link = Setting::new("link", options.is_infiniband);
        let netdev = Setting::new("netdev", options.netdev.clone());
        let pcap = Setting::new("pcap", options.pcap.clone());
        let faults = Setting::new("fault", options.faults.clone());

        let netdev_list = netdev.option.as_deref().map_or(&*netdev.text, str::trim);
        let port_map = port_map(device, options, netdev_list)?;
        let faults = match faults.option {
            Some(faults) => faults,
            None => fault::read_list(&faults.text).map_err(Error::invalid)?,
        };
        let devices = port_map.devices;
        if let Some(spec) = faults.iter().find(|it| it.device.is_some_and(|it| it >= devices)) {
            let reason = format!("the fault \"{spec}\" names its device, but {}", only(devices));
            return Err(Error::invalid(reason));
        }
        let pcap_variable = || (!pcap.text.is_empty()).then(|| pcap.raw.clone().into());
        let settings = Self {
            served: Setting::new("served", options.served).switch()?,
            forces_udp: transport.either("auto", "udp")?,
            port_map,
            udp_port: Setting::new("udp_port", options.udp_port).number(PORT, 1, u16::MAX)?,
            sends_singly: Setting::new("segmentation", None).either("auto", "off")?,
            socket_buffer: Setting::new("socket_buffer", None).number(4 << 20, 1 << 16, 1 << 30)?,
            is_infiniband: link.either("ethernet", "infiniband")?,
            pkeys: Setting::new("pkeys", options.pkeys.clone()).pkeys()?,
            faults: faults.iter().filter(|it| it.applies_to(device)).map(|it| it.fault).collect(),
            seed: Setting::new("seed", options.seed).get("a number of 64 bits", |word| {
                if word.is_empty() { Some(0) } else { word.parse().ok() }
            })?,
            is_strict: Setting::new("strict", options.is_strict).switch()?,
            pcap: pcap.option.clone().or_else(pcap_variable).filter(|it| *it != PathBuf::new()),
            stats: Setting::new("stats", options.stats).switch()?,
            logs: Setting::new("log", options.logs).get("debug or off", |word| match word {
                "" | "off" | "error" | "warn" | "info" => Some(false),
                "debug" | "trace" => Some(true),
                _ => None,
            })?,
        };
        if settings.is_infiniband && (settings.wants_network() || settings.pcap.is_some()) {
            let other = match &settings.pcap {
                _ if settings.forces_udp => format!("{} is \"udp\"", transport.name),
                Some(path) => format!("{} is {path:?}", pcap.name),
                None => format!("{} is {netdev_list:?}", netdev.name),
            };
            return Err(Error::invalid(format_args!(
                "{} is infiniband, which stays on one host and sends no packets, but {other}",
                link.name
            )));
        }
        Ok(settings)
    }

    /// The interface whose addresses are the device's first GIDs, if one is named.
    pub(crate) fn netdev(&self) -> Option<&str> {
        self.port_map.netdev(1)
    }

    /// Whether one of the device's ports is on the interface of this name.
    pub(crate) fn has_netdev(&self, name: &str) -> bool {
        self.port_map.netdevs().any(|own| own == name)
    }

    /// Whether `other` gives the device the same ports, with the same addresses.
    pub(crate) fn has_ports_of(&self, other: &Self) -> bool {
        self.is_infiniband == other.is_infiniband && self.port_map == other.port_map
    }

    /// Whether even the verbs that post and poll are to be traced.
    pub(crate) fn traces_verbs(&self) -> bool {
        self.logs || self.is_strict || !self.faults.is_empty()
    }

    /// Whether the user has asked for the network, so that UD queue pairs listen to it.
    pub(crate) fn wants_network(&self) -> bool {
        self.forces_udp || self.netdev().is_some()
    }
}

/// How many software devices there are.
pub(crate) fn device_count(options: &Options) -> Result<u8> {
    Setting::new("devices", options.devices).number(1, 1, MAX_DEVICES)
}

fn only(devices: u8) -> String {
    let which = match devices {
        1 => "there is only soft0".into(),
        _ => format!("the devices are soft0 to {}", device::name(devices - 1)),
    };
    which + "; ANYVERBS_DEVICES sets their number"
}

fn port_map(device: u8, options: &Options, netdev_list: &str) -> Result<PortMap> {
    let devices = device_count(options)?;
    if device >= devices {
        return Err(Error::new(Errno::NODEV, only(devices)));
    }
    let names = netdev_list.split(',').filter(|_| !netdev_list.is_empty());
    let netdevs: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    let least = netdevs.len().div_ceil(devices.into()).max(1);
    let most = (QP.ports as usize).min((MAX_HOST_PORTS / devices).into());
    if least > most {
        let (count, room) = (netdevs.len(), most * usize::from(devices));
        let reason = format!("netdev names {count} interfaces, but there are at most {room} ports");
        return Err(Error::invalid(reason));
    }
    let ports = Setting::new("ports", options.ports.map(usize::from)).number(least, least, most)?;
    Ok(PortMap { device, devices, ports: ports as u8, netdevs })
}

/// One setting: the program's option, or else the text of its variable.
struct Setting<T> {
    /// The name of whichever of the two applies, for errors.
    name: String,
    option: Option<T>,
    raw: OsString,
    /// `raw` without the spaces around it.
    text: String,
}

impl<T: Clone> Setting<T> {
    fn new(name: &str, option: Option<T>) -> Self {
        let variable = format!("ANYVERBS_{}", name.to_ascii_uppercase());
        let raw = std::env::var_os(&variable).unwrap_or_default();
        let name = if option.is_some() { name.to_owned() } else { variable };
        Self { name, option, text: raw.to_string_lossy().trim().to_owned(), raw }
    }

    /// The option, or else what `parse` makes of the variable in lower case.
    fn get(&self, allowed: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<T> {
        let value = self.option.clone().or_else(|| parse(&self.text.to_ascii_lowercase()));
        value.ok_or_else(|| self.refusal(format_args!("{:?}", self.text), allowed))
    }

    fn refusal(&self, value: impl Display, allowed: &str) -> Error {
        Error::invalid(format_args!("{} is {value}, but must be {allowed}", self.name))
    }

    fn number(&self, default: T, least: T, most: T) -> Result<T>
    where
        T: std::str::FromStr + Ord + Display,
    {
        let allowed = format!("from {least} to {most}");
        let parse = |word: &str| if word.is_empty() { Some(default) } else { word.parse().ok() };
        let number = self.get(&allowed, parse)?;
        if (least..=most).contains(&number) {
            Ok(number)
        } else {
            Err(self.refusal(number, &allowed))
        }
    }
}

impl Setting<bool> {
    fn switch(&self) -> Result<bool> {
        self.get("1 or 0", parse_switch)
    }

    /// Whether the choice is `other` rather than `default`.
    fn either(&self, default: &str, other: &str) -> Result<bool> {
        self.get(&format!("{default} or {other}"), |word| {
            ["", default, other].contains(&word).then_some(word == other)
        })
    }
}

impl Setting<Vec<u16>> {
    fn pkeys(&self) -> Result<Vec<u16>> {
        const ALLOWED: &str =
            "at most 128 keys from 0x0001 to 0xffff but for 0x8000, as in 0xffff,0x8001";
        let parse = |key: &str| {
            key.strip_prefix("0x").map_or(key.parse(), |hex| u16::from_str_radix(hex, 16)).ok()
        };
        let keys = self.get(ALLOWED, |list| match list {
            "" => Some(vec![0xffff]),
            _ => list.split(',').map(str::trim).map(parse).collect(),
        })?;
        if keys.is_empty() {
            return Err(Error::invalid(format_args!("{} is empty", self.name)));
        }
        if keys.len() > QP.pkeys as usize || keys.iter().any(|key| key & 0x7fff == 0) {
            let keys: Vec<_> = keys.iter().map(|key| format!("{key:#06x}")).collect();
            return Err(self.refusal(format_args!("{:?}", keys.join(",")), ALLOWED));
        }
        Ok(keys)
    }
}
