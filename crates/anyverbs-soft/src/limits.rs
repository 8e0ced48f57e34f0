//! The sizes that `soft0` allows.

use anyverbs_proto::limits::{Checker, QpLimits};

pub(crate) const CHECK: Checker = Checker(crate::DEVICE_NAME);

/// Queue pairs in a process, which is the length of its range of queue pair numbers.
pub(crate) const MAX_QP: usize = 1 << 14;
pub(crate) const MAX_CQ: usize = 1 << 14;
pub(crate) const MAX_MR: usize = 1 << 18;
pub(crate) const MAX_PD: u32 = 1 << 24;
pub(crate) const MAX_CQE: u32 = (1 << 22) - 1;
pub(crate) const MAX_MR_SIZE: u64 = 1 << 47;
pub(crate) const MAX_MESSAGE: u32 = 1 << 31;

pub(crate) const QP: QpLimits = QpLimits {
    max_wr: 1 << 15,
    max_sge: 32,
    max_inline_data: 1024,
    max_rd_atomic: 128,
    max_dest_rd_atomic: 128,
    ports: 1,
    pkeys: 1,
};
