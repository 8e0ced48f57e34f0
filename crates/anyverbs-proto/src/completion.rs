//! The words for a completion's opcode and status, which C and Rust programs both get.

use std::net::IpAddr;

use anyverbs_sys::*;

use crate::Cause;

/// What a request was for, to follow "cannot complete".
pub fn operation_name(opcode: ibv_wc_opcode) -> &'static str {
    match opcode {
        IBV_WC_SEND => "SEND",
        IBV_WC_RDMA_WRITE => "WRITE",
        IBV_WC_RDMA_READ => "READ",
        IBV_WC_COMP_SWAP => "compare-and-swap",
        IBV_WC_FETCH_ADD => "fetch-and-add",
        IBV_WC_ATOMIC_WRITE => "atomic WRITE",
        IBV_WC_BIND_MW => "a bind",
        IBV_WC_LOCAL_INV => "an invalidation",
        IBV_WC_RECV | IBV_WC_RECV_RDMA_WITH_IMM | IBV_WC_TM_RECV | IBV_WC_TM_NO_TAG => "a receive",
        IBV_WC_TM_ADD | IBV_WC_TM_DEL | IBV_WC_TM_SYNC => "a change to the tag list",
        _ => "a request",
    }
}

/// How a request ended, in a few words.
pub fn status_name(status: ibv_wc_status) -> &'static str {
    match status {
        IBV_WC_SUCCESS => "success",
        IBV_WC_WR_FLUSH_ERR => "flushed",
        IBV_WC_LOC_LEN_ERR => "local length error",
        IBV_WC_LOC_QP_OP_ERR => "local operation error",
        IBV_WC_LOC_PROT_ERR => "local protection error",
        IBV_WC_LOC_ACCESS_ERR => "local access error",
        IBV_WC_MW_BIND_ERR => "window bind error",
        IBV_WC_BAD_RESP_ERR => "bad response",
        IBV_WC_REM_INV_REQ_ERR => "remote invalid request",
        IBV_WC_REM_ACCESS_ERR => "remote access error",
        IBV_WC_REM_OP_ERR => "remote operation error",
        IBV_WC_RETRY_EXC_ERR => "retries exceeded",
        IBV_WC_RNR_RETRY_EXC_ERR => "RNR retries exceeded",
        IBV_WC_FATAL_ERR => "fatal error",
        IBV_WC_TM_ERR => "tag-matching error",
        IBV_WC_TM_RNDV_INCOMPLETE => "rendezvous incomplete",
        _ => "general error",
    }
}

impl Cause {
    /// The whole sentence for a request that failed of this cause.
    pub fn explain(self, opcode: ibv_wc_opcode, qp_num: u32, peer: Option<IpAddr>) -> String {
        let (operation, status) = (operation_name(opcode), status_name(self.status()));
        format!("cannot complete {operation} on {}: {status}: {self}", describe_qp(qp_num, peer))
    }
}

/// Names a queue pair, and its peer if that is across the network.
pub fn describe_qp(qp_num: u32, peer: Option<IpAddr>) -> String {
    let peer = peer.map(|peer| format!(", whose peer is {peer}")).unwrap_or_default();
    format!("queue pair {qp_num:#x}{peer}")
}
