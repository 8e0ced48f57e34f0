//! What a device reports of a request.

use std::mem::MaybeUninit;

use anyverbs_sys::*;

use crate::slots::WrId;

/// An `ibv_wc` as the driver left it: only the fields that its status and flags call valid are set.
/// A timestamp takes the place of the two queue pair numbers, which the library knows anyway.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Wc(MaybeUninit<ibv_wc>);

/// The valid fields of a [`Wc`]. The others are zero.
#[derive(Clone, Copy)]
pub(crate) struct Report {
    pub(crate) status: ibv_wc_status,
    pub(crate) vendor_err: u32,
    pub(crate) byte_len: u32,
    pub(crate) imm: Option<u32>,
    /// Whether a receive was consumed by a WRITE.
    pub(crate) is_write: bool,
    pub(crate) ticks: Option<u64>,
}

impl Report {
    #[inline(always)]
    pub(crate) fn bare(status: ibv_wc_status) -> Self {
        Self { status, vendor_err: 0, byte_len: 0, imm: None, is_write: false, ticks: None }
    }
}

impl Wc {
    /// Reads an extended queue's current completion.
    ///
    /// # Safety
    /// The queue is being polled, and has the readers that `Cq::extended` checks.
    #[inline(always)]
    pub(super) unsafe fn read(cq: *mut ibv_cq_ex, timestamps: bool) -> Self {
        macro_rules! read {
            ($reader:ident) => {
                (*cq).$reader.unwrap_unchecked()(cq)
            };
        }
        // SAFETY: the caller's promise.
        unsafe {
            let mut wc = ibv_wc { wr_id: (*cq).wr_id, status: (*cq).status, ..Default::default() };
            if wc.status != IBV_WC_SUCCESS {
                wc.vendor_err = read!(read_vendor_err);
                return Self(MaybeUninit::new(wc));
            }
            if WrId(wc.wr_id).is_receive() {
                (wc.byte_len, wc.wc_flags) = (read!(read_byte_len), read!(read_wc_flags));
                if wc.wc_flags & IBV_WC_WITH_IMM != 0 {
                    (wc.opcode, wc.__bindgen_anon_1.imm_data) =
                        (read!(read_opcode), read!(read_imm_data));
                }
            }
            if timestamps {
                let ticks = read!(read_completion_ts);
                (wc.qp_num, wc.src_qp) = (ticks as u32, (ticks >> 32) as u32);
            }
            Self(MaybeUninit::new(wc))
        }
    }

    #[inline(always)]
    pub(crate) fn wr_id(&self) -> WrId {
        // SAFETY: this field is always valid.
        WrId(unsafe { (*self.0.as_ptr()).wr_id })
    }

    /// `timestamps` says whether its queue has them.
    #[inline(always)]
    pub(crate) fn report(&self, timestamps: bool) -> Report {
        let wc = self.0.as_ptr();
        // SAFETY: only the fields that the status and the flags call valid are read.
        unsafe {
            let mut report = Report::bare((*wc).status);
            if report.status != IBV_WC_SUCCESS {
                return Report { vendor_err: (*wc).vendor_err, ..report };
            }
            if self.wr_id().is_receive() {
                report.byte_len = (*wc).byte_len;
                if (*wc).wc_flags & IBV_WC_WITH_IMM != 0 {
                    report.imm = Some(u32::from_be((*wc).__bindgen_anon_1.imm_data));
                    report.is_write = (*wc).opcode == IBV_WC_RECV_RDMA_WITH_IMM;
                }
            }
            report.ticks =
                timestamps.then(|| u64::from((*wc).qp_num) | u64::from((*wc).src_qp) << 32);
            report
        }
    }
}
