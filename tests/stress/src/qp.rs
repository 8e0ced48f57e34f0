//! Queue pairs through the C ABI: making them, connecting them and posting to them.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};
use anyverbs_soft::extensions::Counters;
use anyverbs_sys::*;

use crate::verbs::{Host, Object};

pub(crate) const REMOTE: u32 =
    IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
pub(crate) const ALL: u32 = IBV_ACCESS_LOCAL_WRITE | REMOTE;
pub(crate) const QKEY: u32 = 0x1234;
/// The states from Reset to ReadyToSend.
pub(crate) const CONNECT_STATES: [ibv_qp_state; 3] = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];

/// A call that failed: its errno, and the position of `bad_wr` in the chain.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Refusal {
    pub(crate) errno: c_int,
    pub(crate) index: usize,
}

pub(crate) struct Qp<'h> {
    pub(crate) object: Object<ibv_qp>,
    host: &'h Host,
    pub(crate) qp_type: ibv_qp_type,
    pub(crate) number: u32,
    /// What was granted.
    pub(crate) cap: ibv_qp_cap,
}

impl<'h> Qp<'h> {
    pub(crate) fn new(host: &'h Host, mut init: ibv_qp_init_attr) -> Result<Self> {
        // SAFETY: the domain and the queues that `init` names are live.
        let raw = unsafe { (host.verbs.ibv_create_qp)(host.domains[0].raw, &mut init) };
        let object = Object::new(raw, host.verbs.ibv_destroy_qp)?;
        // SAFETY: the queue pair is live.
        let number = unsafe { (*raw).qp_num };
        Ok(Self { object, host, qp_type: init.qp_type, number, cap: init.cap })
    }

    /// An RC queue pair with one completion queue.
    pub(crate) fn reliable(host: &'h Host, cq: &Object<ibv_cq>, depth: u32) -> Result<Self> {
        let (max_send_wr, max_recv_wr, max_send_sge, max_recv_sge) = (depth, depth, 1, 1);
        let cap =
            ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data: 0 };
        let (send_cq, recv_cq, qp_type) = (cq.raw, cq.raw, IBV_QPT_RC);
        Self::new(host, ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..Default::default() })
    }

    /// Attributes for every step of connecting to `peer`. The timeout outlasts any stall.
    pub(crate) fn path_to(&self, peer: &Self) -> ibv_qp_attr {
        ibv_qp_attr {
            port_num: 1,
            qp_access_flags: REMOTE,
            qkey: QKEY,
            path_mtu: IBV_MTU_1024,
            dest_qp_num: peer.number,
            max_rd_atomic: 16,
            max_dest_rd_atomic: 16,
            min_rnr_timer: 1,
            timeout: 20,
            retry_cnt: 7,
            rnr_retry: 7,
            ah_attr: peer.host.path,
            ..Default::default()
        }
    }

    pub(crate) fn connect(&self, attr: ibv_qp_attr) -> Result<()> {
        for state in CONNECT_STATES {
            ensure!(self.modify(state, Some(attr)).is_ok(), "cannot connect a queue pair");
        }
        Ok(())
    }

    /// With `attr`, passes what moving to `to` needs from the previous of [`CONNECT_STATES`].
    pub(crate) fn modify(
        &self,
        to: ibv_qp_state,
        attr: Option<ibv_qp_attr>,
    ) -> Result<(), Refusal> {
        const PORT: u32 = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
        const PATH: u32 = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
        const RETRIES: u32 = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        let mask = match (to, self.qp_type) {
            _ if attr.is_none() => 0,
            (IBV_QPS_INIT, IBV_QPT_UD) => PORT | IBV_QP_QKEY,
            (IBV_QPS_INIT, _) => PORT | IBV_QP_ACCESS_FLAGS,
            (IBV_QPS_RTR, IBV_QPT_RC) => PATH | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
            (IBV_QPS_RTR, IBV_QPT_UC) => PATH,
            (IBV_QPS_RTS, IBV_QPT_RC) => IBV_QP_SQ_PSN | RETRIES | IBV_QP_MAX_QP_RD_ATOMIC,
            (IBV_QPS_RTS, _) => IBV_QP_SQ_PSN,
            _ => 0,
        };
        let mut attr = ibv_qp_attr { qp_state: to, ..attr.unwrap_or_default() };
        let mask = (mask | IBV_QP_STATE).cast_signed();
        // SAFETY: the queue pair is live.
        match unsafe { (self.host.verbs.ibv_modify_qp)(self.object.raw, &mut attr, mask) } {
            0 => Ok(()),
            errno => Err(Refusal { errno, index: 0 }),
        }
    }

    pub(crate) fn state(&self) -> Result<ibv_qp_state> {
        let (mut attr, mut init) = Default::default();
        let (query, mask) = (self.host.verbs.ibv_query_qp, IBV_QP_STATE.cast_signed());
        // SAFETY: the queue pair is live, and both structures are writable.
        ensure!(unsafe { query(self.object.raw, &mut attr, mask, &mut init) } == 0, "cannot query");
        Ok(attr.qp_state)
    }

    /// Only for `soft0`.
    pub(crate) fn counters(&self) -> Result<Counters> {
        let query = anyverbs_soft::EXTENSIONS.query_counters;
        // SAFETY: the queue pair is live.
        unsafe { query(self.object.raw) }.context("there are no counters")
    }

    /// Posts one chain of requests, each with its list.
    pub(crate) fn post_sends<'a>(
        &self,
        requests: impl IntoIterator<Item = (ibv_send_wr, &'a [ibv_sge])>,
    ) -> Result<(), Refusal> {
        let chain = requests.into_iter().map(|(request, list)| ibv_send_wr {
            sg_list: list.as_ptr().cast_mut(),
            num_sge: list.len() as c_int,
            ..request
        });
        // SAFETY: the queue pair and the lists are live, and name memory that is never freed.
        post(chain, |it| &mut it.next, |wr, bad| unsafe { ibv_post_send(self.object.raw, wr, bad) })
    }

    /// Posts one chain of receives, to `srq` if there is one.
    pub(crate) fn post_receives<'a>(
        &self,
        srq: Option<&Object<ibv_srq>>,
        receives: impl IntoIterator<Item = (u64, &'a [ibv_sge])>,
    ) -> Result<(), Refusal> {
        let chain = receives.into_iter().map(|(wr_id, list)| ibv_recv_wr {
            wr_id,
            sg_list: list.as_ptr().cast_mut(),
            num_sge: list.len() as c_int,
            next: null_mut(),
        });
        // SAFETY: the queue and the lists are live, and name memory that is never freed.
        let call = |first, bad| unsafe {
            match srq {
                Some(srq) => ibv_post_srq_recv(srq.raw, first, bad),
                None => ibv_post_recv(self.object.raw, first, bad),
            }
        };
        post(chain, |it| &mut it.next, call)
    }
}

fn post<W>(
    chain: impl Iterator<Item = W>,
    next: impl Fn(&mut W) -> &mut *mut W,
    call: impl FnOnce(*mut W, *mut *mut W) -> c_int,
) -> Result<(), Refusal> {
    let mut chain: Vec<W> = chain.collect();
    if chain.is_empty() {
        return Ok(());
    }
    let (first, mut bad) = (chain.as_mut_ptr(), null_mut());
    for index in 1..chain.len() {
        // SAFETY: both are within the vector.
        unsafe { *next(&mut *first.add(index - 1)) = first.add(index) };
    }
    match call(first, &mut bad) {
        0 => Ok(()),
        errno => {
            Err(Refusal { errno, index: bad.addr().wrapping_sub(first.addr()) / size_of::<W>() })
        }
    }
}

/// A signaled request, aimed at an address and an rkey. An atomic takes the two operands.
pub(crate) fn request(
    wr_id: u64,
    opcode: ibv_wr_opcode,
    target: (u64, u32),
    operands: [u64; 2],
) -> ibv_send_wr {
    let mut wr = ibv_send_wr { wr_id, opcode, send_flags: IBV_SEND_SIGNALED, ..Default::default() };
    if matches!(opcode, IBV_WR_ATOMIC_FETCH_AND_ADD | IBV_WR_ATOMIC_CMP_AND_SWP) {
        (wr.wr.atomic.remote_addr, wr.wr.atomic.rkey) = target;
        [wr.wr.atomic.compare_add, wr.wr.atomic.swap] = operands;
    } else {
        (wr.wr.rdma.remote_addr, wr.wr.rdma.rkey) = target;
        wr.__bindgen_anon_1.imm_data = operands[0] as u32;
    }
    wr
}

/// The immediate data that a completion brings.
pub(crate) fn immediate(wc: &ibv_wc) -> Option<u32> {
    // SAFETY: the union's members are both integers.
    (wc.wc_flags & IBV_WC_WITH_IMM != 0).then_some(unsafe { wc.__bindgen_anon_1.imm_data })
}
