//! What one context sees of the device: its settings, ports, faults, sockets and events.

mod address;
pub(crate) mod attributes;
mod cards;
pub(crate) mod counters;
mod events;
mod fabric;
mod faults;
mod gids;
mod interfaces;
mod port;
mod port_map;
pub(crate) mod routing;
mod settings;

use std::net::Ipv6Addr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

pub(crate) use address::{Address, MULTICAST_QP_NUM, Origin};
use anyverbs_sys::{ibv_ah_attr, ibv_event_type};
pub use cards::find_card_on_udp_port;
pub(crate) use cards::warn_of_card;
pub(crate) use events::{EventQueue, Source};
pub(crate) use fabric::{Fabric, LMC};
use faults::Faults;
pub(crate) use gids::{GidTable, Gids};
pub(crate) use interfaces::{Gid, Interfaces};
pub(crate) use port::Port;
pub(crate) use port_map::PortMap;
use rustix::io::Errno;
pub(crate) use settings::{Settings, device_count};

use crate::error::{Error, Result};
use crate::extensions::PortCounter;
use crate::host::{Host, is_group};
use crate::mr::Memory;
use crate::os::{self, unpoisoned};
use crate::shm::Violations;
use crate::udp::{FaultInjector, Rng, Sockets, UdpSocket};

pub(crate) struct Nic {
    /// These three are the process's.
    pub(crate) host: Arc<Host>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) sockets: Arc<Sockets>,
    pub(crate) id: u64,
    pub(crate) settings: Settings,
    pub(crate) gids: Gids,
    pub(crate) fabric: Fabric,
    pub(crate) events: EventQueue<ibv_event_type>,
    pub(crate) faults: Faults,
    pub(crate) injector: Arc<FaultInjector>,
    /// Whether one of its QPs has had the largest `max_inline_data`.
    pub(crate) has_granted_most_inline: AtomicBool,
    /// How many QPs it has made.
    qp_count: AtomicU64,
    /// The sockets that it has used, which stay open so that connections can come and go.
    used_sockets: Mutex<Vec<Arc<UdpSocket>>>,
}

impl Nic {
    pub(crate) fn new(
        (host, memory, sockets): (&Arc<Host>, &Arc<Memory>, &Arc<Sockets>),
        settings: Settings,
        gids: GidTable,
        events: EventQueue<ibv_event_type>,
    ) -> Arc<Self> {
        Arc::new(Self {
            host: Arc::clone(host),
            memory: Arc::clone(memory),
            sockets: Arc::clone(sockets),
            id: os::random(),
            fabric: Fabric::new(&settings),
            gids: Gids::new(gids),
            events,
            settings,
            faults: Faults::default(),
            injector: FaultInjector::new(host),
            has_granted_most_inline: false.into(),
            qp_count: 0.into(),
            used_sockets: Mutex::default(),
        })
    }

    /// Whether its QPs use UDP even on one host, and ask their peers to do so too.
    #[inline]
    pub(crate) fn wants_packets(&self) -> bool {
        self.injector.is_active() || self.settings.pcap.is_some()
    }

    /// Whether the QP `qp_num` at `dgid` is reached through UDP. `source` is our GID.
    pub(crate) fn needs_udp(
        &self,
        gids: &GidTable,
        (source, dgid): (Ipv6Addr, Ipv6Addr),
        qp_num: u32,
    ) -> bool {
        match gids.is_local(dgid) {
            _ if self.fabric.is_infiniband => false,
            // Nothing leaves the host from loopback.
            false => !source.to_canonical().is_loopback(),
            // Another user has an address of their own.
            true => self.settings.forces_udp || (dgid != source && !self.host.is_local_qp(qp_num)),
        }
    }

    /// The generator for a new QP's packet faults.
    pub(crate) fn next_rng(&self) -> Rng {
        Rng::new(self.settings.seed, self.qp_count.fetch_add(1, Ordering::Relaxed))
    }

    /// The socket of one of this host's addresses, or of a multicast group on the chosen interface.
    pub(crate) fn socket(&self, local: Ipv6Addr) -> Result<Arc<UdpSocket>> {
        let mut used = unpoisoned(self.used_sockets.lock());
        if let Some(socket) = used.iter().find(|socket| socket.gid() == local) {
            return Ok(Arc::clone(socket));
        }
        let gids = self.gids.current();
        let gid = gids.answering(local).ok_or_else(|| {
            Error::new(Errno::ADDRNOTAVAIL, format_args!("{local} is not an address of this host"))
        })?;
        let gid = if is_group(local) { &gids.addresses()[0] } else { gid };
        let owner = (&*self.host, &self.sockets);
        let Settings { udp_port, socket_buffer, .. } = self.settings;
        let socket = UdpSocket::shared(owner, local, gid.interface, udp_port, socket_buffer)?;
        socket.segments.fetch_and(!self.settings.sends_singly, Ordering::Relaxed);
        used.push(Arc::clone(&socket));
        Ok(socket)
    }

    /// As [`Fabric::port_at`].
    pub(crate) fn port_at(&self, path: &ibv_ah_attr) -> u8 {
        self.fabric.port_at(&self.gids.current(), path)
    }

    /// The port that answers on one of the host's addresses, and the index of its GID there.
    /// Gives nothing if the address is another device's.
    pub(crate) fn locate(&self, gids: &GidTable, address: Ipv6Addr) -> Option<(u8, u8)> {
        let (address, map) = (gids.answering(address)?.address, &self.fabric.port_map);
        if self.fabric.is_infiniband {
            return (gids.wire_number_at(map, address) == map.wire_number(1)).then_some((1, 0));
        }
        gids.ports().find_map(|(number, port)| Some((number, port.find(address)?.0)))
    }

    pub(crate) fn has_address(&self, address: Ipv6Addr) -> bool {
        self.locate(&self.gids.current(), address).is_some()
    }

    pub(crate) fn name(&self) -> String {
        anyverbs_proto::device::name(self.fabric.port_map.device)
    }

    pub(crate) fn guid(&self) -> u64 {
        u64::from_be(attributes::guid(self.fabric.port_map.device))
    }

    /// Adds to one of a port's counters. A QP in Reset counts on the first port.
    pub(crate) fn count(&self, port: u8, counter: PortCounter, count: u64) {
        counters::add(self.fabric.port_map.host_port(port.max(1)), counter, count);
    }

    /// What `port` has dropped for its keys.
    pub(crate) fn violations(&self, port: u8) -> &Violations {
        self.host.directory.violations(self.fabric.port_map.wire_number(port))
    }

    /// Replaces the GID table, and returns the old one and the new.
    pub(crate) fn update_gids(&self, interfaces: &Interfaces) -> (Arc<GidTable>, Arc<GidTable>) {
        let before = self.gids.current();
        let now = Arc::new(GidTable::new(&self.settings, interfaces, Some(&before)));
        self.gids.replace(&now);
        let interface = |gids: &GidTable, address| {
            gids.addresses().iter().find(|gid| gid.address == address).map(|gid| gid.interface)
        };
        // The socket of an address that has gone closes with its last queue pair.
        unpoisoned(self.used_sockets.lock())
            .retain(|socket| interface(&before, socket.gid()) == interface(&now, socket.gid()));
        (before, now)
    }

    /// Stops listening to a multicast group.
    pub(crate) fn leave(&self, group: Ipv6Addr) {
        unpoisoned(self.used_sockets.lock()).retain(|socket| socket.gid() != group);
    }

    /// Frees its descriptors now, since an XRC receive QP can outlive its context.
    pub(crate) fn close(&self) {
        unpoisoned(self.used_sockets.lock()).clear();
        self.events.close();
    }
}
