//! What an address handle means for the datagrams that one QP sends to it.

use anyverbs_proto::{Cause, Grh};
use anyverbs_sys::*;
use zerocopy::IntoBytes;

use crate::nic::Address;
use crate::qp::QpCore;
use crate::shm::{DatagramHeader, Header, Record};
use crate::types::mtu_bytes;

/// A Q_Key with this bit stands for the sender's own.
const OWN_QKEY: u32 = 1 << 31;

#[derive(Clone)]
pub(super) struct Route {
    pub(super) address: Address,
    pub(super) grh: Grh,
    header: DatagramHeader,
    /// The longest payload.
    mtu: u32,
    is_infiniband: bool,
    /// The GRH's bytes, and the length that they were made for.
    encoded: Option<(u32, [u8; Grh::LEN as usize])>,
    /// The ring position after its last datagram, if that was short, and that one's opcode, length
    /// and Q_Key.
    pub(super) last_short: Option<(u32, ibv_wr_opcode, u32, u32)>,
}

impl Route {
    pub(super) fn new(core: &mut QpCore, address: Address) -> Result<Self, Cause> {
        core.config.nic.gids.refresh(&mut core.gids);
        let (fabric, attr) = (&core.config.nic.fabric, &core.attr);
        let grh = address.grh(&core.gids).filter(|_| address.port != 0).ok_or(Cause::NoAddress)?;
        if address.port != attr.port_num {
            return Err(Cause::AddressPort);
        }
        Ok(Self {
            address,
            grh,
            header: address.header(core.config.qp_num, fabric.pkey(attr.pkey_index)),
            mtu: mtu_bytes(core.gids.port(attr.port_num).mtu()),
            is_infiniband: fabric.is_infiniband,
            encoded: None,
            last_short: None,
        })
    }

    #[inline(always)]
    pub(super) fn is_for(&self, address: &Address) -> bool {
        self.address.as_bytes() == address.as_bytes()
    }

    /// The record and the GRH of a datagram with `len` bytes of payload.
    #[inline(always)]
    pub(super) fn describe(
        &mut self,
        core: &QpCore,
        (header, len, qkey): (Header, u32, u32),
    ) -> Result<(Record, &[u8; Grh::LEN as usize]), Cause> {
        if len > self.mtu {
            return Err(Cause::DatagramTooLong);
        }
        let record =
            record(self.header, if qkey & OWN_QKEY == 0 { qkey } else { core.attr.qkey }, len);
        let carried = len + if header.opcode() == IBV_WR_SEND_WITH_IMM { 4 } else { 0 };
        if self.encoded.as_ref().is_none_or(|(len, _)| *len != carried) {
            self.encoded = Some((carried, self.encode(carried as u16)));
        }
        Ok((record, &self.encoded.as_ref().ok_or(Cause::NoAddress)?.1))
    }

    #[inline(never)]
    fn encode(&self, len: u16) -> [u8; Grh::LEN as usize] {
        match (self.address.is_global(), self.is_infiniband) {
            (false, _) => [0; _],
            (true, true) => self.grh.encode_native(len),
            (true, false) => self.grh.encode(len),
        }
    }
}

/// The record of a whole datagram with `len` bytes of payload.
#[inline(always)]
pub(super) fn record(header: DatagramHeader, qkey: u32, len: u32) -> Record {
    let total = Grh::LEN + len;
    Record { remote_addr: header.to_bits(), rkey: qkey, total, len: total, ..Record::default() }
}
