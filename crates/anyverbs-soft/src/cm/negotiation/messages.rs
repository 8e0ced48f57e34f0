//! Building requests and replies from a program's parameters.

use anyverbs_proto::cm::*;
use anyverbs_sys::*;

use super::Negotiated;
use crate::cm::Parameters;
use crate::cm::address::Path;
use crate::error::{Error, Result};

/// A request's `transport` and `extended_transport`, and the queue pairs of its two sides.
pub(in crate::cm) const TRANSPORTS: [((u8, u8), ibv_qp_type, ibv_qp_type); 3] = [
    ((0, 0), IBV_QPT_RC, IBV_QPT_RC),
    ((1, 0), IBV_QPT_UC, IBV_QPT_UC),
    ((3, 1), IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV),
];
pub(in crate::cm) const PKEY: u16 = 0xffff;
/// RoCE has no LIDs, and says so with this one.
const PERMISSIVE_LID: u16 = 0xffff;

/// A message's private data: `header`, the program's `data`, and zeros.
pub(in crate::cm) fn padded<const N: usize>(header: &[u8], data: &[u8]) -> Result<[u8; N]> {
    let room = N - header.len();
    if data.len() > room {
        let reason = format!("private_data_len is {}, but at most {room} bytes fit", data.len());
        return Err(Error::invalid(reason));
    }
    let mut bytes = header.iter().chain(data).copied();
    Ok(std::array::from_fn(|_| bytes.next().unwrap_or(0)))
}

impl Negotiated {
    pub(in crate::cm) fn request(
        &mut self,
        (qp_type, path): (ibv_qp_type, Path),
        service_id: u64,
        header: &[u8],
        params: &Parameters,
    ) -> Result<Request> {
        let private_data = padded(header, &params.private_data)?;
        let transport = TRANSPORTS.iter().find(|(_, active, _)| *active == qp_type);
        let ((transport, extended_transport), ..) =
            *transport.ok_or_else(|| Error::invalid("only RC, UC and XRC senders can connect"))?;
        self.adopt(params)?;
        self.retry_count = params.retry_count.min(7);
        Ok(Request {
            vendor_id: self.local_ece.vendor_id,
            service_id,
            guid: path.guid,
            qp_num: params.qp_num & 0xff_ffff,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            remote_response_timeout: RESPONSE_TIMEOUT,
            local_response_timeout: RESPONSE_TIMEOUT,
            max_retries: RETRIES,
            transport,
            extended_transport,
            flow_control: params.flow_control,
            psn: self.rq_psn,
            retry_count: self.retry_count,
            rnr_retry_count: self.peer_rnr_retry_count,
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

    pub(in crate::cm) fn reply(
        &mut self,
        (qp_type, guid): (ibv_qp_type, u64),
        params: &Parameters,
    ) -> Result<Reply> {
        self.adopt(params)?;
        let qp_num = params.qp_num & 0xff_ffff;
        let is_xrc = qp_type == IBV_QPT_XRC_RECV;
        let [_, vendor_high, vendor_middle, vendor_low] = self.local_ece.vendor_id.to_be_bytes();
        Ok(Reply {
            qp_num: if is_xrc { 0 } else { qp_num },
            xrc_qp_num: if is_xrc { qp_num } else { 0 },
            psn: self.rq_psn,
            responder_resources: self.responder_resources,
            initiator_depth: self.initiator_depth,
            flow_control: params.flow_control,
            rnr_retry_count: self.peer_rnr_retry_count,
            srq: params.srq || is_xrc,
            guid,
            vendor_high,
            vendor_middle,
            vendor_low,
            private_data: padded(&[], &params.private_data)?,
            ..Reply::default()
        })
    }

    pub(in crate::cm) fn lookup_reply(
        &self,
        status: u8,
        qp_num: u32,
        data: &[u8],
    ) -> Result<LookupReply> {
        let (service_id, private_data) = (self.service_id, padded(&[], data)?);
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
