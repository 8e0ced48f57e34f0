//! Where a path or a datagram leads: what an `ibv_ah_attr` says, checked.

use std::net::Ipv6Addr;

use anyverbs_proto::Grh;
use anyverbs_sys::*;
use rustix::io::Errno;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{GidTable, LMC, Nic};
use crate::error::{Error, Result};
use crate::limits::CHECK;
use crate::shm::DatagramHeader;

/// The destination of every datagram to a group.
pub(crate) const MULTICAST_QP_NUM: u32 = 0xff_ffff;

const PATH_BITS: u8 = (1 << LMC) - 1;
/// The parts of [`DatagramHeader::route`] above the service level.
const PATH_BITS_SHIFT: u8 = 4;
const HAS_GRH: u8 = 1 << 6;

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct Address {
    dgid: [u8; 16],
    flow_label: u32,
    sgid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    /// Zero in a request that was given no address.
    pub(crate) port: u8,
    /// These three are as in [`DatagramHeader`].
    pub(crate) to_port: u8,
    slid: u8,
    route: u8,
    unused: u8,
}

impl Address {
    /// `name` is what the program calls `attr`.
    pub(crate) fn new(nic: &Nic, name: &str, attr: &ibv_ah_attr) -> Result<Self> {
        Self::check(nic, attr)
            .map_err(|Error(it)| Error::new(it.errno, format_args!("{name}.{}", it.reason)))?;
        Ok(Self::unchecked(nic, attr))
    }

    /// That to which a packet was sent.
    pub(crate) fn of_packet(nic: &Nic, destination: Ipv6Addr) -> Self {
        let grh = ibv_global_route { dgid: destination.into(), ..Default::default() };
        Self::unchecked(nic, &ibv_ah_attr { grh, is_global: 1, ..Default::default() })
    }

    fn unchecked(nic: &Nic, attr: &ibv_ah_attr) -> Self {
        let ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class } = attr.grh;
        let (dgid, is_global) = (Ipv6Addr::from(dgid), attr.is_global != 0);
        let (slid, route) = match nic.fabric.lid(attr.port_num) {
            // RoCE cards say in the service level which IP version it is, and UCX relies on that.
            0 => (0, if dgid.to_ipv4_mapped().is_some() { 2 } else { 1 }),
            lid => (
                lid | attr.src_path_bits,
                attr.sl | (attr.dlid as u8 & PATH_BITS) << PATH_BITS_SHIFT,
            ),
        };
        Self {
            dgid: dgid.octets(),
            flow_label,
            sgid_index: if is_global { sgid_index } else { 0 },
            hop_limit,
            traffic_class,
            port: attr.port_num,
            to_port: nic.port_at(attr),
            slid,
            route: if is_global { route | HAS_GRH } else { route },
            unused: 0,
        }
    }

    /// Each reason begins with a field's name.
    fn check(nic: &Nic, attr: &ibv_ah_attr) -> Result<()> {
        let fabric = &nic.fabric;
        if attr.is_global == 0 && !fabric.is_infiniband {
            return Err(Error::invalid("is_global is 0, but RoCE addresses by GID"));
        }
        CHECK.within("port_num", attr.port_num, 1..=fabric.ports().into())?;
        CHECK.at_most("sl", attr.sl, 15_u8)?;
        if fabric.is_infiniband {
            CHECK.at_most("src_path_bits", attr.src_path_bits, PATH_BITS)?;
        }
        if attr.is_global != 0 {
            let (gids, index) = (nic.gids.current(), attr.grh.sgid_index);
            CHECK.at_most(
                "grh.sgid_index",
                index,
                gids.port(attr.port_num).table_len() as u64 - 1,
            )?;
            if gids.source(attr).is_none() {
                let reason =
                    format!("grh.sgid_index is {index}, but that address has been removed");
                return Err(Error::new(Errno::NODATA, reason));
            }
        }
        Ok(())
    }

    pub(crate) fn is_global(&self) -> bool {
        self.route & HAS_GRH != 0
    }

    pub(crate) fn destination(&self) -> Ipv6Addr {
        self.dgid.into()
    }

    pub(crate) fn grh(&self, gids: &GidTable) -> Option<Grh> {
        let source = gids.port(self.port).last_address(self.sgid_index)?;
        let Self { dgid, flow_label, hop_limit, traffic_class, .. } = *self;
        Some(Grh { source, destination: dgid.into(), traffic_class, flow_label, hop_limit })
    }

    pub(crate) fn header(&self, src_qp: u32, pkey: u16) -> DatagramHeader {
        let ([src_qp @ .., _], Self { to_port, slid, route, .. }) = (src_qp.to_le_bytes(), *self);
        DatagramHeader { src_qp, to_port, pkey, slid, route }
    }
}

/// The fields of a receive completion that a datagram's header gives.
pub(crate) struct Origin {
    pub(crate) src_qp: u32,
    pub(crate) slid: u8,
    pub(crate) sl: u8,
    pub(crate) dlid_path_bits: u8,
    pub(crate) has_grh: bool,
}

impl From<DatagramHeader> for Origin {
    #[inline(always)]
    fn from(
        DatagramHeader { src_qp: [low, middle, high], slid, route, .. }: DatagramHeader,
    ) -> Self {
        Self {
            src_qp: u32::from_le_bytes([low, middle, high, 0]),
            slid,
            sl: route & 15,
            dlid_path_bits: route >> PATH_BITS_SHIFT & PATH_BITS,
            has_grh: route & HAS_GRH != 0,
        }
    }
}
