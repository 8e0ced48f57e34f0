//! Building requests and replies from a program's parameters.

use anyverbs_proto::cm::*;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::{Id, Parameters};
use crate::error::{Error, Result};
use crate::limits::{self, CHECK};

/// A request's `transport` and `extended_transport`, and the queue pairs of its two sides.
pub(super) const TRANSPORTS: [((u8, u8), ibv_qp_type, ibv_qp_type); 3] = [
    ((0, 0), IBV_QPT_RC, IBV_QPT_RC),
    ((1, 0), IBV_QPT_UC, IBV_QPT_UC),
    ((3, 1), IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV),
];
pub(super) const PKEY: u16 = 0xffff;
/// RoCE has no LIDs, and says so with this one.
const PERMISSIVE_LID: u16 = 0xffff;

/// A message's private data: `header`, the program's `data`, and zeros.
pub(super) fn padded<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N]> {
    let room = N - header.len();
    if data.len() > room {
        let reason = format!("private_data_len is {}, but at most {room} bytes fit", data.len());
        return Err(Error::invalid(reason));
    }
    let mut bytes = header.iter().chain(data).copied();
    Ok(std::array::from_fn(|_| bytes.next().unwrap_or(0)))
}

fn guid() -> u64 {
    u64::from_be(crate::nic::attributes::guid())
}

impl Id {
    /// Takes the program's parameters. A depth of 255 leaves that value as it is.
    fn adopt(&mut self, params: &Parameters) -> Result<()> {
        let choose = |name, wanted: u8, current, limit| match wanted {
            u8::MAX => Ok(current),
            _ => CHECK.at_most(name, wanted, limit).map(|_| wanted),
        };
        let (negotiated, most) = (&mut self.negotiated, &limits::QP);
        let (resources, depth) = (params.responder_resources, params.initiator_depth);
        (negotiated.responder_resources, negotiated.initiator_depth) = (
            choose(
                "responder_resources",
                resources,
                negotiated.responder_resources,
                most.max_dest_rd_atomic,
            )?,
            choose("initiator_depth", depth, negotiated.initiator_depth, most.max_rd_atomic)?,
        );
        negotiated.peer_rnr_retry_count = params.rnr_retry_count.min(7);
        Ok(())
    }

    pub(super) fn request(
        &mut self,
        service_id: u64,
        header: &[u8],
        params: &Parameters,
    ) -> Result<Request> {
        let private_data = padded(header, &params.private_data)?;
        let transport = TRANSPORTS.iter().find(|(_, active, _)| *active == self.qp_type);
        let ((transport, extended_transport), ..) =
            *transport.ok_or_else(|| Error::invalid("only RC, UC and XRC senders can connect"))?;
        self.adopt(params)?;
        self.negotiated.retry_count = params.retry_count.min(7);
        let (negotiated, path) = (&self.negotiated, self.chosen_path().ok_or(Errno::INVAL)?);
        Ok(Request {
            vendor_id: self.local_ece.vendor_id,
            service_id,
            guid: guid(),
            qp_num: params.qp_num & 0xff_ffff,
            responder_resources: negotiated.responder_resources,
            initiator_depth: negotiated.initiator_depth,
            remote_response_timeout: RESPONSE_TIMEOUT,
            local_response_timeout: RESPONSE_TIMEOUT,
            max_retries: RETRIES,
            transport,
            extended_transport,
            flow_control: params.flow_control,
            psn: negotiated.rq_psn,
            retry_count: negotiated.retry_count,
            rnr_retry_count: negotiated.peer_rnr_retry_count,
            pkey: PKEY,
            mtu: path.mtu.0 as u8,
            srq: params.srq,
            local_lid: PERMISSIVE_LID,
            remote_lid: PERMISSIVE_LID,
            local_gid: path.sgid,
            remote_gid: path.dgid,
            flow_label: path.flow_label,
            traffic_class: path.traffic_class,
            hop_limit: path.hop_limit,
            ack_timeout: path.ack_timeout,
            private_data,
            ..Request::default()
        })
    }

    pub(super) fn reply(&mut self, params: &Parameters) -> Result<Reply> {
        self.adopt(params)?;
        let qp_num = params.qp_num & 0xff_ffff;
        let is_xrc = self.qp_type == IBV_QPT_XRC_RECV;
        let [_, vendor_high, vendor_middle, vendor_low] = self.local_ece.vendor_id.to_be_bytes();
        Ok(Reply {
            qp_num: if is_xrc { 0 } else { qp_num },
            xrc_qp_num: if is_xrc { qp_num } else { 0 },
            psn: self.negotiated.rq_psn,
            responder_resources: self.negotiated.responder_resources,
            initiator_depth: self.negotiated.initiator_depth,
            flow_control: params.flow_control,
            rnr_retry_count: self.negotiated.peer_rnr_retry_count,
            srq: params.srq || is_xrc,
            guid: guid(),
            vendor_high,
            vendor_middle,
            vendor_low,
            private_data: padded(&[], &params.private_data)?,
            ..Reply::default()
        })
    }

    pub(super) fn lookup_reply(&self, status: u8, qp_num: u32, data: &[u8]) -> Result<LookupReply> {
        let (service_id, private_data) = (self.negotiated.service_id, padded(&[], data)?);
        Ok(LookupReply {
            status,
            qp_num,
            service_id,
            qkey: RDMA_UDP_QKEY,
            private_data,
            ..<_>::default()
        })
    }
}
