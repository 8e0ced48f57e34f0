//! A verb's arguments and results, as the log shows them.

use std::ffi::{c_int, c_void};
use std::net::Ipv6Addr;

use anyverbs_proto::completion::{operation_name, status_name};
use anyverbs_proto::transition::state_name;
use anyverbs_sys::*;

use crate::abi::cq::CqObject;
use crate::abi::post_ex;
use crate::types::QpType;

/// How many requests of a list, and entries of a request, are shown.
const LONGEST: usize = 16;

pub(super) trait Show {
    /// An empty text leaves the argument out.
    ///
    /// # Safety
    /// Every pointer is null, or as its verb asks.
    unsafe fn show(&self) -> String;
}

macro_rules! plain {
    ($format:literal: $($type:ty),*) => {$(
        impl Show for $type {
            unsafe fn show(&self) -> String {
                format!($format, *self)
            }
        }
    )*};
}

/// Shows what a pointer points to.
macro_rules! pointees {
    ($($type:ty => |$it:ident| $text:expr;)*) => {$(
        impl Show for $type {
            #[allow(unused_unsafe)]
            unsafe fn show(&self) -> String {
                // SAFETY: the caller passes pointers that are null, or valid as the verb's
                // arguments.
                unsafe { self.as_ref().map_or("null".into(), |$it| $text) }
            }
        }
    )*};
}

plain!("{}": u8, u16, u32, c_int, usize);
plain!("{:#x}": u64);
plain!("{:p}": *mut c_void, *mut ibv_context, *mut ibv_pd, *mut ibv_cq, *mut ibv_cq_ex);
plain!("{:p}": *mut ibv_comp_channel, *mut ibv_srq, *mut ibv_ah, *mut ibv_mw, *mut ibv_dm);
plain!("{:p}": *mut ibv_flow, *mut ibv_xrcd);

impl Show for () {
    unsafe fn show(&self) -> String {
        String::new()
    }
}

/// Only `ibv_wr_complete` is given one.
impl Show for *mut ibv_qp_ex {
    unsafe fn show(&self) -> String {
        // SAFETY: the caller passes pointers that are null, or valid as the verb's arguments.
        unsafe {
            format!("{}, wr={}", self.cast::<ibv_qp>().show(), post_ex::describe(*self, LONGEST))
        }
    }
}

pointees! {
    *mut ibv_qp => |qp| format!("{:#x}", qp.qp_num);
    *mut ibv_mr => |mr| format!("{{key={:#x}, addr={:p}, length={}}}", mr.lkey, mr.addr, mr.length);
    *const ibv_gid => |gid| Ipv6Addr::from(*gid).to_string();
    *mut ibv_ah_attr => |attr| address(attr);
    *mut ibv_srq_attr => |attr| format!("{attr:?}");
    *mut ibv_srq_init_attr => |init| format!("{:?}", init.attr);
    *mut ibv_cq_init_attr_ex => |attr| format!("{{cqe={}, wc_flags={:#x}}}", attr.cqe, attr.wc_flags);
    *mut ibv_qp_init_attr => |init| {
        let ibv_qp_init_attr { send_cq, recv_cq, srq, cap, sq_sig_all, .. } = init;
        let kind = QpType::of(init.qp_type).map_or("unknown", QpType::short_name);
        let queues = format!("send_cq={send_cq:?}, recv_cq={recv_cq:?}, srq={srq:?}");
        format!("{{qp_type={kind}, {queues}, cap={cap:?}, sq_sig_all={sq_sig_all}}}")
    };
    *mut ibv_recv_wr => |first| list(first, |wr| wr.next.as_ref(), |wr| {
        format!("{{wr_id={}, sg_list={}}}", wr.wr_id, entries(wr.sg_list, wr.num_sge))
    });
    *mut ibv_send_wr => |first| list(first, |wr| wr.next.as_ref(), |wr| {
        let remote = match wr.opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ => {
                Some((wr.wr.rdma.remote_addr, wr.wr.rdma.rkey))
            }
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Some((wr.wr.atomic.remote_addr, wr.wr.atomic.rkey))
            }
            _ => None,
        };
        let remote = remote.map(|(addr, rkey)| format!(", remote_addr={addr:#x}, rkey={rkey:#x}"));
        let head = request(wr.wr_id, wr.opcode, wr.send_flags);
        format!("{{{head}, sg_list={}{}}}", entries(wr.sg_list, wr.num_sge), remote.unwrap_or_default())
    });
}

pub(in crate::abi) fn request(wr_id: u64, opcode: ibv_wr_opcode, flags: ibv_send_flags) -> String {
    const OPCODES: [&str; 10] = [
        "RDMA_WRITE",
        "RDMA_WRITE_WITH_IMM",
        "SEND",
        "SEND_WITH_IMM",
        "RDMA_READ",
        "ATOMIC_CMP_AND_SWP",
        "ATOMIC_FETCH_AND_ADD",
        "LOCAL_INV",
        "BIND_MW",
        "SEND_WITH_INV",
    ];
    let name = OPCODES.get(opcode.0 as usize).map_or(opcode.0.to_string(), |name| name.to_string());
    format!("wr_id={wr_id}, opcode={name}, send_flags={flags:#x}")
}

fn list<'a, W>(
    first: &'a W,
    next: impl Fn(&'a W) -> Option<&'a W>,
    show: impl Fn(&W) -> String,
) -> String {
    let mut all = std::iter::successors(Some(first), |wr| next(wr));
    let shown: Vec<_> = all.by_ref().take(LONGEST).map(show).collect();
    format!("[{}{}]", shown.join(", "), if all.next().is_some() { ", ..." } else { "" })
}

/// # Safety
/// `list` is null, or readable for `count` entries if that is a number which a queue could take.
unsafe fn entries(list: *const ibv_sge, count: c_int) -> String {
    if list.is_null() || !(0..=LONGEST as c_int).contains(&count) {
        return format!("[{count} at {list:p}]");
    }
    // SAFETY: the caller passes pointers that are null, or valid as the verb's arguments.
    let list = unsafe { std::slice::from_raw_parts(list, count as usize) }.iter();
    let shown = list.map(|sge| format!("{:#x}+{} lkey={:#x}", sge.addr, sge.length, sge.lkey));
    format!("[{}]", shown.collect::<Vec<_>>().join(", "))
}

fn address(attr: &ibv_ah_attr) -> String {
    let ibv_ah_attr { grh, dlid, sl, is_global, port_num, .. } = attr;
    let (dgid, index) = (Ipv6Addr::from(grh.dgid), grh.sgid_index);
    let route =
        if *is_global == 0 { String::new() } else { format!(", dgid={dgid}, sgid_index={index}") };
    format!("{{port_num={port_num}, dlid={dlid}, sl={sl}{route}}}")
}

/// The attributes that a mask selects.
pub(super) struct Masked(pub(super) *mut ibv_qp_attr, pub(super) c_int);

impl Show for Masked {
    unsafe fn show(&self) -> String {
        // SAFETY: the caller passes pointers that are null, or valid as the verb's arguments.
        let Some(attr) = (unsafe { self.0.as_ref() }) else { return "null".into() };
        let (mask, mut fields) = (self.1.cast_unsigned(), Vec::new());
        macro_rules! fields {
            ($($bit:ident => $field:ident: $show:expr,)*) => {$(
                if mask & $bit != 0 {
                    fields.push(format!("{}={}", stringify!($field), $show(attr.$field)));
                }
            )*};
        }
        let hex = |value: u32| format!("{value:#x}");
        fields! {
            IBV_QP_STATE => qp_state: state_name,
            IBV_QP_CUR_STATE => cur_qp_state: state_name,
            IBV_QP_EN_SQD_ASYNC_NOTIFY => en_sqd_async_notify: u32::from,
            IBV_QP_ACCESS_FLAGS => qp_access_flags: hex,
            IBV_QP_PKEY_INDEX => pkey_index: u32::from,
            IBV_QP_PORT => port_num: u32::from,
            IBV_QP_QKEY => qkey: hex,
            IBV_QP_AV => ah_attr: |path| address(&path),
            IBV_QP_PATH_MTU => path_mtu: |mtu: ibv_mtu| 128_u32.unbounded_shl(mtu.0),
            IBV_QP_DEST_QPN => dest_qp_num: hex,
            IBV_QP_RQ_PSN => rq_psn: hex,
            IBV_QP_SQ_PSN => sq_psn: hex,
            IBV_QP_TIMEOUT => timeout: u32::from,
            IBV_QP_RETRY_CNT => retry_cnt: u32::from,
            IBV_QP_RNR_RETRY => rnr_retry: u32::from,
            IBV_QP_MIN_RNR_TIMER => min_rnr_timer: u32::from,
            IBV_QP_MAX_QP_RD_ATOMIC => max_rd_atomic: u32::from,
            IBV_QP_MAX_DEST_RD_ATOMIC => max_dest_rd_atomic: u32::from,
            IBV_QP_ALT_PATH => alt_ah_attr: |path| address(&path),
            IBV_QP_PATH_MIG_STATE => path_mig_state: |state: ibv_mig_state| state.0,
            IBV_QP_RATE_LIMIT => rate_limit: u32::from,
        }
        format!("{{{}}}", fields.join(", "))
    }
}

/// # Safety
/// As for [`Show::show`].
pub(super) unsafe fn output(value: impl Show) -> Option<String> {
    // SAFETY: the caller passes pointers that are null, or valid as the verb's arguments.
    Some(format!(" -> {}", unsafe { value.show() }))
}

fn completion(wc: &ibv_wc) -> String {
    let ibv_wc { wr_id, byte_len, qp_num, .. } = wc;
    let (operation, status) = (operation_name(wc.opcode), status_name(wc.status));
    format!("{{wr_id={wr_id}, qp_num={qp_num:#x}, {operation}: {status}, byte_len={byte_len}}}")
}

/// # Safety
/// `wc` holds `count` completions.
pub(super) unsafe fn polled(wc: *const ibv_wc, count: c_int) -> Option<String> {
    // SAFETY: the caller passes pointers that are null, or valid as the verb's arguments.
    let shown = (0..count as usize).map(|index| completion(unsafe { &*wc.add(index) }));
    (count > 0).then(|| format!(" -> [{}]", shown.collect::<Vec<_>>().join(", ")))
}

/// # Safety
/// `result` is that of a step in polling `cq`.
pub(super) unsafe fn current(cq: *mut ibv_cq_ex, result: c_int) -> Option<String> {
    // SAFETY: after a step that succeeds, the caller holds the poller's lock.
    let cqe = (result == 0).then(|| unsafe { (*cq.cast::<CqObject>()).state.current.get() })?;
    Some(format!(" -> {}", completion(&cqe.to_wc())))
}
