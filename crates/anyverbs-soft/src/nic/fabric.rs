//! What is fixed about the device's ports: their number, their link layer and their partitions.

use std::net::Ipv6Addr;

use anyverbs_proto::limits::QpLimits;
use anyverbs_sys::*;

use super::{GidTable, Settings};
use crate::host::is_group;
use crate::limits;
use crate::shm::to_port;

/// On InfiniBand, how many low bits of a LID are path bits. The rest are the port's number.
pub(crate) const LMC: u8 = 2;

pub(crate) struct Fabric {
    pub(crate) is_infiniband: bool,
    ports: u8,
    pub(crate) pkeys: Vec<u16>,
}

impl Fabric {
    pub(crate) fn new(settings: &Settings) -> Self {
        let Settings { is_infiniband, ports, .. } = *settings;
        Self { is_infiniband, ports, pkeys: settings.pkeys.clone() }
    }

    pub(crate) fn ports(&self) -> u8 {
        self.ports
    }

    pub(crate) fn limits(&self) -> QpLimits {
        QpLimits { ports: self.ports().into(), pkeys: self.pkeys.len() as u32, ..limits::QP }
    }

    /// A port's first LID, or zero on Ethernet.
    pub(crate) fn lid(&self, port: u8) -> u8 {
        if self.is_infiniband { port << LMC } else { 0 }
    }

    pub(crate) fn pkey(&self, index: u16) -> u16 {
        self.pkeys.get(usize::from(index)).copied().unwrap_or(0)
    }

    /// The number of the port on this host that a path leads to, or else one of [`to_port`].
    pub(crate) fn port_at(&self, host: &GidTable, path: &ibv_ah_attr) -> u8 {
        let dgid = Ipv6Addr::from(path.grh.dgid);
        let may_exist = |port: u8| (1..=limits::QP.ports).contains(&port.into());
        if path.is_global != 0 && is_group(dgid) {
            return to_port::ANY;
        }
        if self.is_infiniband {
            let port = u8::try_from(path.dlid >> LMC).unwrap_or(0);
            return if may_exist(port) { port } else { to_port::NONE };
        }
        let has = |&port: &u8| host.port(port).find(dgid).is_some();
        match dgid.to_ipv4_mapped().map(|ip| ip.octets()) {
            Some([127, 0, 0, port]) if may_exist(port) => port,
            _ if host.is_local(dgid) => (2..=self.ports()).find(has).unwrap_or(1),
            _ => to_port::ELSEWHERE,
        }
    }
}
