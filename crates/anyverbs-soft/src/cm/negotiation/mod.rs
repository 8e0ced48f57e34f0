//! The values that the two sides of a connection agree on through their request and reply.

mod attributes;
mod messages;

use anyverbs_proto::cm::{IpHeader, Reply, Request};
use anyverbs_sys::*;
pub(super) use messages::{PKEY, TRANSPORTS, padded};

use super::Parameters;
use crate::error::Result;
use crate::limits::{CHECK, QP};
use crate::os;

pub(crate) struct Negotiated {
    /// The peer's queue pair and the PSN that it expects, once its request or reply has come.
    peer: Option<(u32, u32)>,
    rq_psn: u32,
    /// How many READs and atomics each side may have outstanding: the peer, and we.
    responder_resources: u8,
    initiator_depth: u8,
    retry_count: u8,
    /// Each side chooses the other's.
    rnr_retry_count: u8,
    peer_rnr_retry_count: u8,
    /// What a lookup asked for.
    pub(super) service_id: u64,
    /// The options of enhanced connection establishment.
    pub(crate) local_ece: ibv_ece,
    pub(crate) remote_ece: ibv_ece,
}

impl Negotiated {
    pub(super) fn new() -> Self {
        Self {
            peer: None,
            rq_psn: os::random() as u32 >> 8,
            responder_resources: QP.max_dest_rd_atomic as u8,
            initiator_depth: QP.max_rd_atomic as u8,
            retry_count: 0,
            rnr_retry_count: 0,
            peer_rnr_retry_count: 0,
            service_id: 0,
            local_ece: ibv_ece::default(),
            remote_ece: ibv_ece::default(),
        }
    }

    /// Takes in a request or a reply, whose depths are given from our side.
    fn on_received(&mut self, received: &Parameters, psn: u32) {
        self.peer = Some((received.qp_num, psn));
        self.rnr_retry_count = received.rnr_retry_count;
        self.responder_resources = received.responder_resources.min(QP.max_dest_rd_atomic as u8);
        self.initiator_depth = received.initiator_depth.min(QP.max_rd_atomic as u8);
    }

    pub(super) fn on_request(&mut self, request: &Request, options: u32) -> Parameters {
        self.remote_ece = ibv_ece { vendor_id: request.vendor_id, options, comp_mask: 0 };
        self.retry_count = request.retry_count;
        let received = Parameters {
            private_data: request.private_data[IpHeader::LEN..].into(),
            responder_resources: request.initiator_depth,
            initiator_depth: request.responder_resources,
            flow_control: request.flow_control,
            retry_count: request.retry_count,
            rnr_retry_count: request.rnr_retry_count,
            srq: request.srq,
            qp_num: request.qp_num,
        };
        self.on_received(&received, request.psn);
        received
    }

    pub(super) fn on_reply(
        &mut self,
        qp_type: ibv_qp_type,
        reply: &Reply,
        options: u32,
    ) -> Parameters {
        let vendor_id =
            u32::from_be_bytes([0, reply.vendor_high, reply.vendor_middle, reply.vendor_low]);
        self.remote_ece = ibv_ece { vendor_id, options, comp_mask: 0 };
        let received = Parameters {
            private_data: reply.private_data.into(),
            responder_resources: reply.initiator_depth,
            initiator_depth: reply.responder_resources,
            flow_control: reply.flow_control,
            retry_count: 0,
            rnr_retry_count: reply.rnr_retry_count,
            srq: reply.srq,
            qp_num: if qp_type == IBV_QPT_XRC_SEND { reply.xrc_qp_num } else { reply.qp_num },
        };
        self.on_received(&received, reply.psn);
        received
    }

    /// Takes the program's parameters. A depth of 255 leaves that value as it is.
    fn adopt(&mut self, params: &Parameters) -> Result<()> {
        let choose = |name, wanted: u8, current, limit| match wanted {
            u8::MAX => Ok(current),
            _ => CHECK.at_most(name, wanted, limit).map(|_| wanted),
        };
        let (incoming, outgoing) = (params.responder_resources, params.initiator_depth);
        let most = QP.max_dest_rd_atomic;
        (self.responder_resources, self.initiator_depth) = (
            choose("responder_resources", incoming, self.responder_resources, most)?,
            choose("initiator_depth", outgoing, self.initiator_depth, QP.max_rd_atomic)?,
        );
        self.peer_rnr_retry_count = params.rnr_retry_count.min(7);
        Ok(())
    }
}
