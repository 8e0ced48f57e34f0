//! What a program can ask of the device that it opens.

use std::net::IpAddr;
use std::path::PathBuf;

use anyverbs_soft::extensions::Options;

use super::PathOptions;
use crate::{Api, Fault, LinkLayer};

/// How `soft0` reaches its peers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SoftTransport {
    /// Shared memory for the same user in the same network namespace, else UDP.
    #[default]
    Auto,
    /// RoCEv2 on UDP, even within one host.
    Udp,
}

/// How to open a device. What is not set here comes from the [environment](crate#environment).
///
/// ```
/// let device = anyverbs::DeviceOptions::new().name("soft0").gid_index(0).open()?;
/// assert_eq!(device.to_string(), "soft0 port 1, GID 0 (::ffff:127.0.0.1)");
/// # Ok::<(), anyverbs::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct DeviceOptions {
    pub(super) name: Option<String>,
    pub(super) port: Option<u8>,
    pub(super) gid_index: Option<u8>,
    pub(super) api: Option<Api>,
    pub(super) path: PathOptions,
    pub(super) relaxed_ordering: Option<bool>,
    pub(super) hides_cards: Option<bool>,
    pub(super) faults: Option<Vec<Fault>>,
    /// All of `soft0`'s options but its faults, which are checked when it is opened.
    pub(super) soft: Options,
}

impl DeviceOptions {
    /// The best device, with the best port and GID.
    pub fn new() -> Self {
        Self::default()
    }

    /// Opens the device of this name.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Uses this port, counted from 1, rather than the first usable one.
    pub fn port(self, number: u8) -> Self {
        Self { port: Some(number), ..self }
    }

    /// Uses this entry of the port's GID table. The default prefers RoCEv2, and then IPv4.
    pub fn gid_index(self, index: u8) -> Self {
        Self { gid_index: Some(index), ..self }
    }

    /// Forces one way to post and poll.
    pub fn api(self, api: Api) -> Self {
        Self { api: Some(api), ..self }
    }

    /// Gives every route this [traffic class](crate::Route::traffic_class) by default, rather than
    /// 0. A lossless RoCE network gives RDMA a class of its own.
    pub fn traffic_class(mut self, traffic_class: u8) -> Self {
        self.path.traffic_class = Some(traffic_class);
        self
    }

    /// Gives every route this [service level](crate::Route::service_level) by default.
    pub fn service_level(mut self, service_level: u8) -> Self {
        self.path.service_level = Some(service_level);
        self
    }

    /// Sets the default [source](crate::ConnectOptions::source) of connections by address.
    pub fn source(mut self, source: impl Into<IpAddr>) -> Self {
        self.path.source = Some(source.into());
        self
    }

    /// Gives all registered memory [relaxed ordering](crate::Access::RELAXED_ORDERING), or none. By
    /// default a GPU's memory has it, and other memory only if it asks.
    pub fn relaxed_ordering(self, is_relaxed: bool) -> Self {
        Self { relaxed_ordering: Some(is_relaxed), ..self }
    }

    /// Gives the machine this many software devices, up to 16, rather than one. They are called
    /// `soft0`, `soft1` and so on, and every option for `soft0` applies to each.
    ///
    /// ```
    /// let options = anyverbs::DeviceOptions::new().devices(2).hide_cards(true);
    /// assert_eq!(options.list().names, ["soft0", "soft1"]);
    /// let second = options.name("soft1").open()?;
    /// assert_eq!(second.gid().gid.to_string(), "::ffff:127.0.0.2");
    /// # Ok::<(), anyverbs::Error>(())
    /// ```
    pub fn devices(mut self, count: u8) -> Self {
        self.soft.devices = Some(count);
        self
    }

    /// Leaves the real cards out, so that they are neither listed nor opened.
    pub fn hide_cards(self, hides: bool) -> Self {
        Self { hides_cards: Some(hides), ..self }
    }

    /// Has `soft0` leave every copy to the memory's owner, as it does anyway where the kernel
    /// refuses `process_vm_writev`. Cards ignore this.
    pub fn served(mut self, served: bool) -> Self {
        self.soft.served = Some(served);
        self
    }

    /// Chooses how `soft0` reaches its peers. Cards ignore this.
    pub fn transport(mut self, transport: SoftTransport) -> Self {
        self.soft.forces_udp = Some(transport == SoftTransport::Udp);
        self
    }

    /// Gives `soft0` the addresses and the MTU of this network interface rather than `lo`'s, so
    /// that other hosts can reach its default GID. Several devices and their ports take the
    /// interfaces of a list such as `eth0,eth1` in turn. Cards ignore this.
    pub fn netdev(mut self, interface: impl Into<String>) -> Self {
        self.soft.netdev = Some(interface.into());
        self
    }

    /// Moves `soft0` off RoCEv2's port, 4791. Its peers must use the same. Cards ignore this.
    pub fn udp_port(mut self, port: u16) -> Self {
        self.soft.udp_port = Some(port);
        self
    }

    /// Chooses `soft0`'s link layer, which is Ethernet by default. InfiniBand reaches only this
    /// host. Cards ignore this.
    pub fn link(mut self, link: LinkLayer) -> Self {
        self.soft.is_infiniband = Some(link == LinkLayer::InfiniBand);
        self
    }

    /// Gives `soft0` this many ports, up to 8, rather than one. Cards ignore this.
    pub fn ports(mut self, count: u8) -> Self {
        self.soft.ports = Some(count);
        self
    }

    /// Gives `soft0`'s ports these [partition keys](crate::Port::pkeys), rather than `0xffff`
    /// alone. Cards ignore this.
    pub fn pkeys(mut self, pkeys: impl Into<Vec<u16>>) -> Self {
        self.soft.pkeys = Some(pkeys.into());
        self
    }

    /// Has `soft0` do these things wrong. A card cannot, and so is not chosen or opened.
    pub fn faults(self, faults: impl IntoIterator<Item = Fault>) -> Self {
        Self { faults: Some(faults.into_iter().collect()), ..self }
    }

    /// Chooses which packets the faults affect. The same seed, by default 0, gives the same choices.
    pub fn seed(mut self, seed: u64) -> Self {
        self.soft.seed = Some(seed);
        self
    }

    /// Makes `soft0` as unforgiving as the specification allows, and has it report on stderr a
    /// source that changes in flight and objects that are never destroyed. Cards ignore this.
    pub fn strict(mut self, is_strict: bool) -> Self {
        self.soft.is_strict = Some(is_strict);
        self
    }

    /// Has `soft0` use UDP, and write the process's packets to a file for Wireshark. If the file
    /// exists, the name gets the process's id. Cards ignore this.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.soft.pcap = Some(path.into());
        self
    }

    /// Has `soft0` print every queue pair's [counters](crate::QpCounters) on stderr when the
    /// program ends. Cards ignore this.
    pub fn stats(mut self, prints: bool) -> Self {
        self.soft.stats = Some(prints);
        self
    }

    /// Has `soft0` print each verb on stderr, with its arguments and its result. Cards ignore this.
    pub fn log(mut self, prints: bool) -> Self {
        self.soft.logs = Some(prints);
        self
    }
}
