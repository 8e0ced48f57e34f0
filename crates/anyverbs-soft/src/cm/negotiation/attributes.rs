//! What the two sides have agreed, as a queue pair's attributes.

use anyverbs_proto::timer::RNR_RETRY_FOREVER;
use anyverbs_proto::transition::state_name;
use anyverbs_sys::*;

use super::Negotiated;
use crate::cm::address::Path;
use crate::error::{Error, Result};

/// 0.64 ms for a peer that never gives up, and else the 655 ms that few retries need.
const SHORT_RNR_TIMER: u8 = 12;
const LONG_RNR_TIMER: u8 = 0;

impl Negotiated {
    /// What moves a QP to `qp_state`, and the mask that selects it.
    pub(in crate::cm) fn qp_attr(
        &self,
        (qp_type, port_num, path): (ibv_qp_type, u8, Option<Path>),
        qp_state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        let mut attr = ibv_qp_attr { qp_state, port_num, ..<_>::default() };
        let when = |wanted: bool, bits| if wanted { bits } else { 0 };
        let is = |types: [ibv_qp_type; 2]| types.contains(&qp_type);
        let connection = self
            .peer
            .zip(path)
            .ok_or_else(|| Error::invalid("the id has had no connection request or response yet"));
        let mask = match (qp_state, qp_type == IBV_QPT_UD) {
            (IBV_QPS_INIT, true) => {
                attr.qkey = RDMA_UDP_QKEY;
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY
            }
            (IBV_QPS_RTR, true) => 0,
            (IBV_QPS_RTS, true) => IBV_QP_SQ_PSN,
            (IBV_QPS_INIT, false) => {
                let responses = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
                attr.qp_access_flags =
                    IBV_ACCESS_REMOTE_WRITE | when(self.responder_resources > 0, responses);
                IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS
            }
            (IBV_QPS_RTR, false) => {
                let ((qp_num, _), path) = connection?;
                (attr.dest_qp_num, attr.rq_psn) = (qp_num, self.rq_psn);
                (attr.ah_attr, attr.path_mtu) = (path.ah_attr(), path.mtu);
                attr.max_dest_rd_atomic = self.responder_resources;
                let retries_forever = self.peer_rnr_retry_count == RNR_RETRY_FOREVER;
                attr.min_rnr_timer = if retries_forever { SHORT_RNR_TIMER } else { LONG_RNR_TIMER };
                let responder = IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
                (IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN)
                    | when(is([IBV_QPT_RC, IBV_QPT_XRC_RECV]), responder)
            }
            (IBV_QPS_RTS, false) => {
                let ((_, psn), path) = connection?;
                (attr.sq_psn, attr.timeout) = (psn, path.ack_timeout);
                (attr.retry_cnt, attr.rnr_retry) = (self.retry_count, self.rnr_retry_count);
                attr.max_rd_atomic = self.initiator_depth;
                let requester = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
                IBV_QP_SQ_PSN
                    | when(qp_type != IBV_QPT_UC, IBV_QP_TIMEOUT)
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
