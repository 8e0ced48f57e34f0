//! Rate limits. Over UDP each packet takes its own tokens. In shared memory a message takes those
//! of all its packets, and then goes whole.

use std::net::Ipv6Addr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyverbs_proto::Pacer;
use anyverbs_sys::*;
use rustix::time::ClockId;

use super::{QpConfig, QpCore};
use crate::nic::Fabric;
use crate::os;
use crate::types::{QpType, mtu_bytes};
use crate::wq::SendWqe;

/// Ethernet's header and check sequence.
const ETHERNET: u32 = 14 + 4;

/// The clock of rate limits.
pub(crate) fn now() -> Duration {
    Duration::from_nanos(os::nanoseconds(ClockId::Monotonic))
}

/// The bytes that the layers below the transport add to a packet.
pub(crate) fn framing(fabric: &Fabric, dgid: Ipv6Addr, is_global: bool) -> u32 {
    match (fabric.is_infiniband, dgid.to_ipv4_mapped()) {
        (true, _) => 8 + 2 + if is_global { 40 } else { 0 },
        (false, Some(_)) => ETHERNET + 20 + 8,
        (false, None) => ETHERNET + 40 + 8,
    }
}

/// How many bytes a request would put on a link.
fn cost(config: &QpConfig, wqe: &SendWqe, attr: &ibv_qp_attr) -> u64 {
    /// The base transport header and the ICRC.
    const TRANSPORT: u32 = 12 + 4;
    let (payload, path) = (if wqe.fetches() { 0 } else { wqe.len }, &attr.ah_attr);
    let (packets, each) = match config.qp_type {
        QpType::Raw => return u64::from(wqe.len) + 4,
        QpType::Ud => {
            let address = wqe.address();
            (1, framing(&config.nic.fabric, address.destination(), address.is_global()) + 8)
        }
        qp_type => (
            payload.div_ceil(mtu_bytes(attr.path_mtu)).max(1),
            framing(&config.nic.fabric, path.grh.dgid.into(), path.is_global != 0)
                + if qp_type == QpType::XrcSend { 4 } else { 0 },
        ),
    };
    let extension = match wqe.opcode() {
        IBV_WR_SEND => 0,
        IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV => 4,
        IBV_WR_RDMA_WRITE_WITH_IMM => 20,
        IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => 28,
        _ => 16,
    };
    let headers = u64::from(packets) * u64::from(each + TRANSPORT) + extension;
    u64::from(payload).next_multiple_of(4) + headers
}

impl QpCore {
    pub(crate) fn set_rate_limit(&mut self, kilobits: u32, burst: u32) {
        self.attr.rate_limit = kilobits;
        self.pacer = NonZeroU32::new(kilobits).map(|rate| Pacer::new(rate, burst));
    }

    /// Takes the tokens for the next unsent request, or returns false if it has to wait.
    pub(crate) fn admit_by_rate(&mut self) -> bool {
        let Some(pacer) = self.pacer.as_mut().filter(|_| self.sq.has_unsent()) else { return true };
        let index = self.sq.sent();
        let wqe = self.sq.wqe(index);
        let is_admitted = wqe.has(SendWqe::ADMITTED)
            || wqe.is_local()
            || pacer.take_tokens(cost(&self.config, wqe, &self.attr), now());
        if is_admitted {
            wqe.flags |= SendWqe::ADMITTED as u8;
        }
        is_admitted
    }

    /// How long until what the limit holds back may go.
    pub(crate) fn time_to_next_token(&self) -> Option<Duration> {
        self.pacer?.due().map(|due| due.saturating_sub(now()))
    }
}
