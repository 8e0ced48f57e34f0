//! What the two sides have agreed, as a queue pair's attributes.

use std::net::Ipv6Addr;

use anyverbs_proto::timer::RNR_RETRY_FOREVER;
use anyverbs_proto::transition::state_name;
use anyverbs_sys::*;

use super::address::Path;
use super::{Id, Parameters};
use crate::error::{Error, Result};
use crate::limits::QP;
use crate::os;
use crate::udp::gid;

/// 0.64 ms for a peer that never gives up, and else the 655 ms that few retries need.
const SHORT_RNR_TIMER: u8 = 12;
const LONG_RNR_TIMER: u8 = 0;

pub(super) struct Negotiated {
    /// The peer's queue pair and the PSN that it expects, once its request or reply has come.
    pub(super) peer: Option<(u32, u32)>,
    pub(super) rq_psn: u32,
    /// How many READs and atomics each side may have outstanding: the peer, and we.
    pub(super) responder_resources: u8,
    pub(super) initiator_depth: u8,
    pub(super) retry_count: u8,
    /// Each side chooses the other's.
    pub(super) rnr_retry_count: u8,
    pub(super) peer_rnr_retry_count: u8,
    /// What a lookup asked for.
    pub(super) service_id: u64,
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
        }
    }

    /// Takes in a request or a reply, whose depths are given from our side.
    pub(super) fn on_received(&mut self, received: &Parameters, psn: u32) {
        self.peer = Some((received.qp_num, psn));
        self.rnr_retry_count = received.rnr_retry_count;
        self.responder_resources = received.responder_resources.min(QP.max_dest_rd_atomic as u8);
        self.initiator_depth = received.initiator_depth.min(QP.max_rd_atomic as u8);
    }
}

impl Id {
    /// Its path, with the program's options.
    pub(crate) fn chosen_path(&self) -> Option<Path> {
        self.path.map(|path| Path {
            traffic_class: self.options.tos.unwrap_or(path.traffic_class),
            ack_timeout: self.options.ack_timeout.unwrap_or(path.ack_timeout),
            ..path
        })
    }

    /// For an id that is only bound: a path with its GID, to nowhere.
    pub(crate) fn stub_path(&self) -> Option<Path> {
        let own = gid(self.local.filter(|_| self.is_on_device())?.ip());
        Path::new(&self.nic, own, Ipv6Addr::UNSPECIFIED).ok()
    }

    pub(crate) fn check_on_device(&self) -> Result<()> {
        let reason = "the id has no device yet; resolve an address, or bind to one of the device's";
        if self.is_on_device() { Ok(()) } else { Err(Error::invalid(reason)) }
    }

    /// What moves its queue pair to `qp_state`, and the mask that selects it.
    pub(crate) fn qp_attr(
        &self,
        qp_state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        self.check_on_device()?;
        let (negotiated, mut attr) =
            (&self.negotiated, ibv_qp_attr { qp_state, port_num: 1, ..<_>::default() });
        let when = |wanted: bool, bits| if wanted { bits } else { 0 };
        let is = |types: [ibv_qp_type; 2]| types.contains(&self.qp_type);
        let connection = negotiated
            .peer
            .zip(self.chosen_path())
            .ok_or_else(|| Error::invalid("the id has had no connection request or response yet"));
        let mask = match (qp_state, self.is_datagram()) {
            (IBV_QPS_INIT, true) => {
                attr.qkey = RDMA_UDP_QKEY;
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
            }
            (IBV_QPS_RTR, true) => 0,
            (IBV_QPS_RTS, true) => IBV_QP_SQ_PSN,
            (IBV_QPS_INIT, false) => {
                let responses = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
                attr.qp_access_flags =
                    IBV_ACCESS_REMOTE_WRITE | when(negotiated.responder_resources > 0, responses);
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_RTR, false) => {
                let ((qp_num, _), path) = connection?;
                (attr.dest_qp_num, attr.rq_psn) = (qp_num, negotiated.rq_psn);
                (attr.ah_attr, attr.path_mtu) = (path.ah_attr(), path.mtu);
                attr.max_dest_rd_atomic = negotiated.responder_resources;
                let retries_forever = negotiated.peer_rnr_retry_count == RNR_RETRY_FOREVER;
                attr.min_rnr_timer = if retries_forever { SHORT_RNR_TIMER } else { LONG_RNR_TIMER };
                let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
                (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
                    | when(is([IBV_QPT_RC, IBV_QPT_XRC_RECV]), responder)
            }
            (IBV_QPS_RTS, false) => {
                let ((_, psn), path) = connection?;
                (attr.sq_psn, attr.timeout) = (psn, path.ack_timeout);
                (attr.retry_cnt, attr.rnr_retry) =
                    (negotiated.retry_count, negotiated.rnr_retry_count);
                attr.max_rd_atomic = negotiated.initiator_depth;
                let requester = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
                IBV_QP_SQ_PSN
                    | when(self.qp_type != IBV_QPT_UC, IBV_QP_TIMEOUT)
                    | when(is([IBV_QPT_RC, IBV_QPT_XRC_SEND]), requester)
            }
            _ => {
                let state = state_name(qp_state);
                let reason =
                    format!("qp_state is {state}, but must be Init, ReadyToReceive or ReadyToSend");
                return Err(Error::invalid(reason));
            }
        };
        Ok((attr, IBV_QP_STATE | mask))
    }
}
