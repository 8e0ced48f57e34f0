//! A connection's paths over UDP, and which of them a packet has come by.

use std::net::Ipv6Addr;
use std::sync::Arc;

use anyverbs_proto::migration;
use anyverbs_sys::*;

use crate::error::{Error, Result};
use crate::nic::{Gid, Nic};
use crate::os::udp::{ECN_BITS, IpFields};
use crate::qp::{QpConfig, QpCore};
use crate::shm::pkeys_match;
use crate::types::mtu_bytes;
use crate::udp::{Packets, Path, TxBatch, UdpSocket};

#[derive(Clone)]
pub(super) struct Route {
    pub(super) socket: Arc<UdpSocket>,
    pub(super) peer: Ipv6Addr,
    path: Path,
    /// The ECN bits that the program asked for.
    ecn: u8,
    /// Whether the peer's latest packet looked like a `soft0`'s, and not a card's or the kernel's.
    pub(super) is_soft0: Option<bool>,
    pub(super) pkey: u16,
    /// The device's port.
    pub(super) port: u8,
}

impl Route {
    /// The primary path of `attr`, which has been checked.
    pub(super) fn open(config: &QpConfig, attr: &ibv_qp_attr) -> Result<Self> {
        let (fabric, grh) = (&config.nic.fabric, &attr.ah_attr.grh);
        let gids = config.nic.gids.current();
        let source = gids.source(&attr.ah_attr).ok_or_else(|| Error::invalid("it has no GID"))?;
        if attr.path_mtu.0 > source.path_mtu().0 {
            let Gid { netdev, link_mtu, .. } = source;
            let (wanted, most) = (mtu_bytes(attr.path_mtu), mtu_bytes(source.path_mtu()));
            return Err(Error::invalid(format_args!(
                "path_mtu is {wanted}, but {netdev}'s MTU of {link_mtu} allows at most {most}; \
                 lower it, or set ANYVERBS_NETDEV={netdev} so that the port reports that"
            )));
        }
        let peer = grh.dgid.into();
        let socket = config.socket_towards(source, peer)?;
        let ip_fields = IpFields { traffic_class: grh.traffic_class, hop_limit: grh.hop_limit };
        let (pkey, port) = (fabric.pkey(attr.pkey_index), attr.port_num);
        let ecn = if config.qp_type.is_reliable() { grh.traffic_class & ECN_BITS } else { 0 };
        let path = socket.path(peer, ip_fields);
        Ok(Self { path, ecn, is_soft0: None, socket, peer, pkey, port })
    }

    pub(super) fn alternate(config: &QpConfig, attr: &ibv_qp_attr) -> Result<Option<Self>> {
        (attr.alt_port_num != 0).then(|| Self::open(config, &migration::migrated(attr))).transpose()
    }

    #[inline(always)]
    pub(super) fn batch(&self, core: &QpCore, has_had_heavy_loss: bool) -> TxBatch<'_> {
        let mut path = self.path;
        if self.is_soft0 == Some(false) {
            // An interface that segments batches may give their packets other IPv4 identifications
            // than the ICRC assumes. Only a card checks that, and drops them.
            path.segments = !has_had_heavy_loss;
            // Only a card answers ECN marks with CNPs.
            path.ip_fields.traffic_class |= self.ecn;
        }
        TxBatch::new(&self.socket, path).with_faults(core.tx_faults(self.port))
    }

    /// Whether a packet has its addresses, and its port is up.
    pub(super) fn has_addresses_of(&self, nic: &Nic, packet: &Packets) -> bool {
        self.peer == packet.from
            && Arc::ptr_eq(&self.socket, packet.socket)
            && !nic.faults.is_down(self.port)
    }

    pub(super) fn has_brought(&self, nic: &Nic, packet: &Packets) -> bool {
        self.has_addresses_of(nic, packet) && pkeys_match(self.pkey, packet.header.pkey)
    }
}
