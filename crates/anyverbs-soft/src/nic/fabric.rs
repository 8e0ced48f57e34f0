//! What is fixed about the device's ports: their number, their link layer and their partitions.

use std::net::Ipv6Addr;

use anyverbs_proto::limits::QpLimits;
use anyverbs_sys::*;

use super::{GidTable, PortMap, Settings};
use crate::host::is_group;
use crate::limits;
use crate::shm::to_port;

/// On InfiniBand, how many low bits of a LID are path bits. The rest are the host port.
pub(crate) const LMC: u8 = 2;

pub(crate) struct Fabric {
    pub(crate) is_infiniband: bool,
    pub(crate) port_map: PortMap,
    pub(crate) pkeys: Vec<u16>,
}

impl Fabric {
    pub(crate) fn new(settings: &Settings) -> Self {
        let Settings { is_infiniband, port_map, pkeys, .. } = settings.clone();
        Self { is_infiniband, port_map, pkeys }
    }

    pub(crate) fn ports(&self) -> u8 {
        self.port_map.ports
    }

    pub(crate) fn limits(&self) -> QpLimits {
        QpLimits { ports: self.ports().into(), pkeys: self.pkeys.len() as u32, ..limits::QP }
    }

    /// A port's first LID, or zero on Ethernet.
    pub(crate) fn lid(&self, port: u8) -> u8 {
        if self.is_infiniband { self.port_map.host_port(port) << LMC } else { 0 }
    }

    pub(crate) fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// The wire number of the port on this host that a path leads to, or else one of [`to_port`].
    pub(crate) fn port_at(&self, host: &GidTable, path: &ibv_ah_attr) -> u8 {
        let dgid = Ipv6Addr::from(path.grh.dgid);
        if path.is_global != 0 && is_group(dgid) {
            return to_port::ANY;
        }
        if self.is_infiniband {
            let port = u8::try_from(path.dlid >> LMC).unwrap_or(0);
            return if (1..=limits::MAX_HOST_PORTS).contains(&port) { port } else { to_port::NONE };
        }
        host.wire_number_at(&self.port_map, dgid)
    }
}
