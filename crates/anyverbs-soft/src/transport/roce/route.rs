//! A connection's paths over UDP, and which of them a packet has come by.

use std::net::Ipv6Addr;
use std::sync::Arc;

use anyverbs_proto::migration;
use anyverbs_sys::*;

use super::mtu_bytes;
use crate::error::{Error, Result};
use crate::nic::{Gid, Nic};
use crate::os::udp::IpFields;
use crate::qp::{QpConfig, QpCore};
use crate::shm::pkeys_match;
use crate::udp::{Packet, Path, TxBatch, UdpSocket};

pub(super) struct Route {
    pub(super) socket: Arc<UdpSocket>,
    pub(super) peer: Ipv6Addr,
    pub(super) path: Path,
    pub(super) pkey: u16,
    /// The device's port.
    pub(super) port: u8,
}

impl Route {
    /// The primary path of `attr`, which has been checked.
    pub(super) fn open(config: &QpConfig, attr: &ibv_qp_attr) -> Result<Self> {
        let (fabric, grh) = (&config.nic.fabric, &attr.ah_attr.grh);
        let source = fabric.source(&attr.ah_attr).ok_or_else(|| Error::invalid("it has no GID"))?;
        if attr.path_mtu.0 > source.path_mtu().0 {
            let Gid { netdev, link_mtu, .. } = source;
            let (wanted, most) = (mtu_bytes(attr.path_mtu), mtu_bytes(source.path_mtu()));
            return Err(Error::invalid(format_args!(
                "path_mtu is {wanted}, but {netdev}'s MTU of {link_mtu} allows at most {most}; \
                 lower it, or run with --netdev {netdev} so that the port reports that"
            )));
        }
        let peer = grh.dgid.into();
        let socket = config.socket_towards(source, peer)?;
        let ip_fields = IpFields { traffic_class: grh.traffic_class, hop_limit: grh.hop_limit };
        let (pkey, port) = (fabric.pkey(attr.pkey_index), attr.port_num);
        Ok(Self { path: socket.path(peer, ip_fields), socket, peer, pkey, port })
    }

    pub(super) fn alternate(config: &QpConfig, attr: &ibv_qp_attr) -> Result<Option<Self>> {
        (attr.alt_port_num != 0).then(|| Self::open(config, &migration::migrated(attr))).transpose()
    }

    pub(super) fn batch(&self, core: &QpCore) -> TxBatch<'_> {
        TxBatch::new(&self.socket, self.path).with_faults(core.tx_faults(self.port))
    }

    /// Whether a packet has its addresses, and its port is up.
    pub(super) fn has_addresses_of(&self, nic: &Nic, packet: &Packet) -> bool {
        self.peer == packet.from
            && Arc::ptr_eq(&self.socket, packet.socket)
            && !nic.faults.is_down(self.port)
    }

    pub(super) fn has_brought(&self, nic: &Nic, packet: &Packet) -> bool {
        self.has_addresses_of(nic, packet) && pkeys_match(self.pkey, packet.header.pkey)
    }
}
