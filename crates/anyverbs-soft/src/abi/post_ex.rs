//! Extended posting: the `ibv_wr_*` calls.
//!
//! A batch is built apart from the send queue, under a lock of its own. So the device goes on
//! working, and the program may call other verbs, between `ibv_wr_start` and `ibv_wr_complete`.

use std::ffi::{c_int, c_void};
use std::{iter, mem};

use anyverbs_sys::*;

use super::address::AhObject;
use super::boundary::{array, input, status};
use super::post::POST_SEND;
use super::qp::QpObject;
use super::send_list::copy_inline;
use super::window;
use crate::engine::Qp;
use crate::error::{Error, Result};
use crate::limits::{self, CHECK};
use crate::os::{Allocator, Lock};
use crate::types::{QpType, Sge};
use crate::wq::{Destination, SendList, SendQueue, SendRequest, SendWqe};

/// The operations that a queue pair of `qp_type` can be created for.
pub(super) fn send_ops_flags(qp_type: QpType) -> u64 {
    // The flags' bits are the opcodes, but for the last.
    let (opcodes, atomic_write) = (qp_type.opcodes(), 1 << IBV_WR_ATOMIC_WRITE.0);
    (opcodes & !atomic_write
        | if opcodes & atomic_write == 0 { 0 } else { IBV_QP_EX_WITH_ATOMIC_WRITE })
    .into()
}

pub(super) struct Batch {
    requests: SendQueue,
    /// The first mistake, which `ibv_wr_complete` reports.
    error: Option<Error>,
}

impl Batch {
    pub(super) fn new(qp: &Qp, allocator: Option<Allocator>) -> Result<Self> {
        Ok(Self { requests: qp.config.new_send_queue(allocator.as_ref())?, error: None })
    }
}

impl SendList for Batch {
    #[inline(always)]
    fn front(&mut self) -> Option<impl SendRequest> {
        self.requests.front_request()
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.requests.skip(1);
    }

    #[inline(always)]
    fn may_begin(&self, queue: &SendQueue) -> bool {
        self.requests.len() <= queue.room()
    }

    fn enqueue(&mut self, queue: &mut SendQueue) -> Result<()> {
        queue.append(&mut self.requests)
    }
}

pub(super) fn operations(is_traced: bool) -> ibv_qp_ex {
    ibv_qp_ex {
        wr_start: Some(start),
        wr_complete: Some(if is_traced { super::trace::verbs::ibv_wr_complete } else { complete }),
        wr_abort: Some(abort),
        wr_send: Some(send),
        wr_send_imm: Some(send_imm),
        wr_rdma_write: Some(rdma_write),
        wr_rdma_write_imm: Some(rdma_write_imm),
        wr_rdma_read: Some(rdma_read),
        wr_atomic_cmp_swp: Some(atomic_cmp_swp),
        wr_atomic_fetch_add: Some(atomic_fetch_add),
        wr_atomic_write: Some(atomic_write),
        wr_bind_mw: Some(bind_mw),
        wr_local_inv: Some(local_inv),
        wr_send_inv: Some(send_inv),
        wr_send_tso: Some(send_tso),
        wr_flush: Some(flush),
        wr_set_ud_addr: Some(set_ud_addr),
        wr_set_xrc_srqn: Some(set_xrc_srqn),
        wr_set_sge: Some(set_sge),
        wr_set_sge_list: Some(set_sge_list),
        wr_set_inline_data: Some(set_inline_data),
        wr_set_inline_data_list: Some(set_inline_data_list),
        ..Default::default()
    }
}

#[inline]
unsafe fn batch_of<'a>(qp: *mut ibv_qp_ex) -> &'a Lock<Batch> {
    // SAFETY: `ibv_qp_to_qp_ex` gives out only queue pairs that have a batch.
    unsafe { (*qp.cast::<QpObject>()).state.batch.as_ref().unwrap_unchecked() }
}

unsafe extern "C" fn start(qp: *mut ibv_qp_ex) {
    // SAFETY: `qp` is live and came from `ibv_qp_to_qp_ex`. `abort` and `complete` unlock.
    mem::forget(unsafe { batch_of(qp) }.lock());
}

/// The first `limit` requests of the batch, for the log.
///
/// # Safety
/// This follows `start`.
pub(super) unsafe fn describe(qp: *mut ibv_qp_ex, limit: usize) -> String {
    // SAFETY: the batch is locked.
    let batch = unsafe { &mut *batch_of(qp).data_ptr() };
    let shown = (0..batch.requests.len()).take(limit).map(|index| {
        let wqe = batch.requests.wqe(index);
        let head = super::trace::show::request(wqe.wr_id, wqe.opcode(), wqe.flags.into());
        format!("{{{head}, length={}}}", wqe.len)
    });
    format!("[{}]", shown.collect::<Vec<_>>().join(", "))
}

pub(super) unsafe extern "C" fn abort(qp: *mut ibv_qp_ex) {
    // SAFETY: this follows `start`, which left the batch locked.
    let mut batch = unsafe { batch_of(qp).make_guard_unchecked() };
    batch.requests.clear();
    batch.error = None;
}

pub(super) unsafe extern "C" fn complete(qp: *mut ibv_qp_ex) -> c_int {
    status(
        POST_SEND,
        #[inline(always)]
        || {
            // SAFETY: this follows `start`, which left the batch locked.
            let (mut batch, object) =
                unsafe { (batch_of(qp).make_guard_unchecked(), QpObject::get("qp", qp)) };
            let posted = batch.error.take().map_or(object, Err).and_then(
                #[inline(always)]
                |object| object.state.qp.post_send(&mut *batch),
            );
            batch.requests.clear();
            posted
        },
    )
}

/// Runs one step of building. None of them can panic: all indices are checked first.
#[inline]
unsafe fn build(qp: *mut ibv_qp_ex, step: impl FnOnce(&mut SendQueue) -> Result<()>) {
    // SAFETY: this follows `start`, which left the batch locked.
    let batch = unsafe { &mut *batch_of(qp).data_ptr() };
    if let Err(error) = step(&mut batch.requests) {
        batch.error.get_or_insert(error);
    }
}

#[inline]
unsafe fn begin(qp: *mut ibv_qp_ex, opcode: ibv_wr_opcode, fill: impl FnOnce(&mut SendWqe)) {
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { build(qp, |requests| requests.begin((*qp).wr_id, opcode, (*qp).wr_flags).map(fill)) }
}

/// Defines the calls that begin a request, each of which sets the fields of its arguments.
macro_rules! operations {
    ($(fn $name:ident($($field:ident: $type:ty),* $(; $($operand:ident),+)?) => $opcode:ident;)*) => {$(
        unsafe extern "C" fn $name(qp: *mut ibv_qp_ex, $($field: $type,)* $($($operand: u64),+)?) {
            let fill = |_wqe: &mut SendWqe| {
                $(_wqe.$field = $field;)*
                $(iter::zip(&mut _wqe.operands, [$($operand),+]).for_each(|(slot, value)| *slot = value);)?
            };
            // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
            unsafe { begin(qp, $opcode, fill) }
        }
    )*};
}

operations! {
    fn send() => IBV_WR_SEND;
    fn send_imm(imm_data: __be32) => IBV_WR_SEND_WITH_IMM;
    fn rdma_write(rkey: u32, remote_addr: u64) => IBV_WR_RDMA_WRITE;
    fn rdma_write_imm(rkey: u32, remote_addr: u64, imm_data: __be32) => IBV_WR_RDMA_WRITE_WITH_IMM;
    fn rdma_read(rkey: u32, remote_addr: u64) => IBV_WR_RDMA_READ;
    fn atomic_cmp_swp(rkey: u32, remote_addr: u64; compare, swap) => IBV_WR_ATOMIC_CMP_AND_SWP;
    fn atomic_fetch_add(rkey: u32, remote_addr: u64; add) => IBV_WR_ATOMIC_FETCH_AND_ADD;
    fn send_inv(imm_data: u32) => IBV_WR_SEND_WITH_INV;
    fn local_inv(imm_data: u32) => IBV_WR_LOCAL_INV;
}

unsafe extern "C" fn atomic_write(
    qp: *mut ibv_qp_ex,
    rkey: u32,
    remote_addr: u64,
    value: *const c_void,
) {
    // SAFETY: `start` has locked the batch, and `value` is null or 8 readable bytes.
    unsafe {
        begin(qp, IBV_WR_ATOMIC_WRITE, |wqe| (wqe.rkey, wqe.remote_addr) = (rkey, remote_addr));
        amend(qp, |wqe| {
            input("atomic_wr", value.cast())
                .map(|&bytes| wqe.set_atomic_write(u64::from_ne_bytes(bytes)))
        });
    }
}

unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp_ex,
    mw: *mut ibv_mw,
    rkey: u32,
    info: *const ibv_mw_bind_info,
) {
    // SAFETY: `start` has locked the batch, and `mw`, `info` and its region are null or valid.
    unsafe {
        begin(qp, IBV_WR_BIND_MW, |_| ());
        amend(qp, |wqe| {
            window::binding(mw, IBV_MW_TYPE_2, rkey, input("bind_info", info)?)
                .map(|it| wqe.set_binding(it))
        });
    }
}

unsafe extern "C" fn send_tso(qp: *mut ibv_qp_ex, _: *mut c_void, _: u16, _: u16) {
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { build(qp, |_| Err(Error::unsupported("segmentation offload"))) }
}

unsafe extern "C" fn flush(qp: *mut ibv_qp_ex, _: u32, _: u64, _: usize, _: u8, _: u8) {
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { build(qp, |_| Err(Error::unsupported("flushes"))) }
}

/// Changes the newest request.
unsafe fn amend(qp: *mut ibv_qp_ex, change: impl FnOnce(&mut SendWqe) -> Result<()>) {
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { build(qp, |requests| change(requests.newest()?.0)) }
}

/// Gives the newest request its destination, which only a queue pair of `qp_type` takes.
unsafe fn address(
    qp: *mut ibv_qp_ex,
    qp_type: QpType,
    change: impl FnOnce(&mut SendWqe) -> Result<()>,
) {
    let step = |requests: &mut SendQueue| match requests.qp_type() {
        own if own == qp_type => change(requests.newest()?.0),
        _ => Err(Error::invalid(format_args!(
            "only {} queue pair takes that address",
            qp_type.name()
        ))),
    };
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { build(qp, step) }
}

unsafe extern "C" fn set_ud_addr(qp: *mut ibv_qp_ex, ah: *mut ibv_ah, qp_num: u32, qkey: u32) {
    // SAFETY: `start` has locked the batch, and `ah` is null or live.
    unsafe {
        address(qp, QpType::Ud, |wqe| {
            AhObject::get("ah", ah).map(|ah| {
                wqe.set_destination(Destination { address: ah.state.address, qp_num, qkey })
            })
        })
    }
}

unsafe extern "C" fn set_xrc_srqn(qp: *mut ibv_qp_ex, srq_num: u32) {
    let set = |wqe: &mut SendWqe| {
        wqe.destination = srq_num;
        Ok(())
    };
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { address(qp, QpType::XrcSend, set) }
}

unsafe extern "C" fn set_sge(qp: *mut ibv_qp_ex, key: u32, addr: u64, len: u32) {
    // SAFETY: this follows `start`, so `qp` is live and its batch is locked.
    unsafe { build(qp, |requests| requests.set_list(&[Sge { addr, len, key }])) }
}

unsafe extern "C" fn set_sge_list(qp: *mut ibv_qp_ex, num_sge: usize, list: *const ibv_sge) {
    // SAFETY: `start` has locked the batch, and `list` is null or has `num_sge` entries. `Sge` is
    // laid out as `ibv_sge`.
    unsafe {
        build(qp, |requests| {
            requests.check_num_sge(num_sge)?;
            requests.set_list(array("sg_list", list.cast(), num_sge)?)
        });
    }
}

unsafe extern "C" fn set_inline_data(qp: *mut ibv_qp_ex, addr: *mut c_void, len: usize) {
    // SAFETY: `start` has locked the batch, and `addr` is null or readable for `len` bytes.
    unsafe {
        build(qp, |requests| copy_inline(requests, iter::once((addr.cast_const().cast(), len))))
    }
}

unsafe extern "C" fn set_inline_data_list(
    qp: *mut ibv_qp_ex,
    num_buf: usize,
    list: *const ibv_data_buf,
) {
    let piece = |buf: &ibv_data_buf| (buf.addr.cast_const().cast(), buf.length);
    // SAFETY: `start` has locked the batch, and the list and its buffers are null or readable.
    unsafe {
        build(qp, |requests| {
            CHECK.at_most("num_buf", num_buf, limits::QP.max_inline_data)?;
            copy_inline(requests, array("buf_list", list, num_buf)?.iter().map(piece))
        });
    }
}
