//! The device's ports: their link layer, their addresses and their partitions.
//!
//! Every process on a host that has a port of some number gives it the same addresses, since queue
//! pair numbers tell processes apart.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyverbs_proto::limits::QpLimits;
use anyverbs_sys::*;

use super::{Gid, GidTable, Settings, attributes};
use crate::host::is_group;
use crate::limits;
use crate::shm::to_port;

/// On InfiniBand, how many low bits of a LID are path bits. The rest are the port's number.
pub(crate) const LMC: u8 = 2;

pub(crate) struct Fabric {
    pub(crate) is_infiniband: bool,
    /// Each port's GIDs, of which there is at least one.
    tables: Vec<Vec<Gid>>,
    pub(crate) pkeys: Vec<u16>,
}

impl Fabric {
    pub(crate) fn new(settings: &Settings, host: &GidTable) -> Self {
        let (more, all) = (&settings.more_netdevs, host.entries().iter());
        let table = |port: u8| -> Vec<Gid> {
            if settings.is_infiniband {
                let guid = u64::from_be(attributes::guid()).wrapping_add(port.into());
                return vec![Gid::on_loopback((0xfe80 << 112 | u128::from(guid)).into())];
            }
            let own: Vec<_> = match usize::from(port).checked_sub(2) {
                None => all.clone().filter(|gid| !more.contains(&gid.netdev)).collect(),
                Some(later) => {
                    all.clone().filter(|gid| more.get(later) == Some(&gid.netdev)).collect()
                }
            };
            match own[..] {
                [] => vec![Gid::on_loopback(Ipv4Addr::new(127, 0, 0, port).to_ipv6_mapped())],
                _ => own.into_iter().cloned().collect(),
            }
        };
        Self {
            is_infiniband: settings.is_infiniband,
            tables: (1..=settings.ports).map(table).collect(),
            pkeys: settings.pkeys.clone(),
        }
    }

    pub(crate) fn ports(&self) -> u8 {
        self.tables.len() as u8
    }

    pub(crate) fn limits(&self) -> QpLimits {
        QpLimits { ports: self.ports().into(), pkeys: self.pkeys.len() as u32, ..limits::QP }
    }

    /// A queue pair in Reset is on no port, and gets the first one's.
    pub(crate) fn gids(&self, port: u8) -> &[Gid] {
        self.tables.get(usize::from(port).wrapping_sub(1)).unwrap_or(&self.tables[0])
    }

    /// Those on the port's own interface.
    pub(crate) fn primary(&self, port: u8) -> impl Iterator<Item = &Gid> {
        let gids = self.gids(port);
        gids.iter().take_while(|gid| gid.interface == gids[0].interface)
    }

    /// The GID that a path starts from.
    pub(crate) fn source(&self, path: &ibv_ah_attr) -> Option<&Gid> {
        self.gids(path.port_num).get(usize::from(path.grh.sgid_index))
    }

    /// A port's MTU, which is that of its first GID's link.
    pub(crate) fn mtu(&self, port: u8) -> ibv_mtu {
        self.gids(port)[0].path_mtu()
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
        let has = |&port: &u8| self.gids(port).iter().any(|gid| gid.address == dgid);
        match dgid.to_ipv4_mapped().map(|ip| ip.octets()) {
            Some([127, 0, 0, port]) if may_exist(port) => port,
            _ if host.is_local(dgid) => (2..=self.ports()).find(has).unwrap_or(1),
            _ => to_port::ELSEWHERE,
        }
    }
}
