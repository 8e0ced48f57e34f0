//! One completion.

use anyverbs_proto::Cause;
use anyverbs_sys::*;

/// The order differs from `ibv_wc`'s on purpose: otherwise the compiler copies four fields with one
/// load, which stalls behind the four stores that have just set them.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct Cqe {
    /// Or the context word of a message that has matched a tag.
    pub(crate) src_qp: u32,
    pub(crate) imm_data: u32,
    pub(crate) wr_id: u64,
    pub(crate) qp_num: u32,
    pub(crate) opcode: u8,
    pub(crate) wc_flags: u8,
    pub(crate) solicited: bool,
    pub(crate) failure: Option<Cause>,
    pub(crate) timestamp: u64,
    pub(crate) wallclock: u64,
    /// The tag that has matched, or a frame's VLAN tag above its flow tag. For a send request in
    /// strict mode, how many its queue pair has been posted up to this one.
    pub(crate) tags: u64,
    pub(crate) byte_len: u32,
    pub(crate) sl: u8,
    pub(crate) slid: u8,
    pub(crate) dlid_path_bits: u8,
}

impl Cqe {
    pub(crate) fn is_receive(&self) -> bool {
        u32::from(self.opcode) & IBV_WC_RECV.0 != 0
    }

    #[inline(always)]
    pub(crate) fn status(&self) -> ibv_wc_status {
        self.failure.map_or(IBV_WC_SUCCESS, Cause::status)
    }

    #[inline(always)]
    pub(crate) fn vendor_err(&self) -> u32 {
        self.failure.map_or(0, |cause| cause as u32)
    }

    #[inline(always)]
    pub(crate) fn to_wc(self) -> ibv_wc {
        ibv_wc {
            wr_id: self.wr_id,
            status: self.status(),
            opcode: ibv_wc_opcode(self.opcode.into()),
            vendor_err: self.vendor_err(),
            byte_len: self.byte_len,
            __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: self.imm_data },
            qp_num: self.qp_num,
            src_qp: self.src_qp,
            wc_flags: self.wc_flags.into(),
            slid: self.slid.into(),
            sl: self.sl,
            dlid_path_bits: self.dlid_path_bits,
            pkey_index: 0,
        }
    }

    /// The VLAN tag that was taken out of a frame, and the tag of its flow.
    pub(crate) fn frame_tags(&self) -> (u16, u32) {
        let tags = if self.opcode == IBV_WC_RECV.0 as u8 { self.tags } else { 0 };
        ((tags >> 32) as u16, tags as u32)
    }

    pub(crate) fn tm_info(&self) -> ibv_wc_tm_info {
        let info = ibv_wc_tm_info { tag: self.tags, priv_: self.src_qp };
        if self.has_matched() { info } else { ibv_wc_tm_info::default() }
    }

    fn has_matched(&self) -> bool {
        u32::from(self.wc_flags) & IBV_WC_TM_MATCH != 0
    }
}
