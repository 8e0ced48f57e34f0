//! What a device allows.

use anyverbs_proto::limits::QpLimits;

use crate::raw::Context;
use crate::sys::{IBV_ATOMIC_NONE, ibv_device_attr_ex};

/// A card does not state its inline limit. None takes more than a few KiB, and a huge value sends
/// some drivers into a loop, so larger ones never reach them.
const INLINE_BOUND: u32 = 16 << 10;

/// The most that a device allows. A card may refuse less, depending on the other sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Queue pairs.
    pub max_qp: u32,
    /// Requests in a work queue.
    pub max_qp_wr: u32,
    /// Buffers in a request.
    pub max_sge: u32,
    /// Inline bytes in a request. For a card this is a fixed bound, since cards state none.
    pub max_inline_data: u32,
    /// Completion queues.
    pub max_cq: u32,
    /// Entries in a completion queue.
    pub max_cqe: u32,
    /// Memory regions.
    pub max_mr: u32,
    /// Bytes in a memory region.
    pub max_mr_size: u64,
    /// Reads and atomics in flight from a queue pair.
    pub max_rd_atomic: u32,
    /// Reads and atomics in flight to a queue pair.
    pub max_dest_rd_atomic: u32,
    /// Interrupt vectors for completion queues.
    pub comp_vectors: u32,
    /// Whether it has compare-and-swap and fetch-and-add.
    pub atomics: bool,
    /// Whether it has completion timestamps.
    pub timestamps: bool,
}

impl Limits {
    pub(super) fn of(context: &Context, extended: &ibv_device_attr_ex) -> Self {
        let (attr, count) = (&extended.orig_attr, |value: i32| value.max(0).cast_unsigned());
        Self {
            max_qp: count(attr.max_qp),
            max_qp_wr: count(attr.max_qp_wr),
            max_sge: count(attr.max_sge),
            max_inline_data: context.provider.extensions.max_inline_data.unwrap_or(INLINE_BOUND),
            max_cq: count(attr.max_cq),
            max_cqe: count(attr.max_cqe),
            max_mr: count(attr.max_mr),
            max_mr_size: attr.max_mr_size,
            max_rd_atomic: count(attr.max_qp_init_rd_atom),
            max_dest_rd_atomic: count(attr.max_qp_rd_atom),
            comp_vectors: count(context.comp_vectors()),
            atomics: attr.atomic_cap != IBV_ATOMIC_NONE,
            timestamps: extended.completion_timestamp_mask != 0 && extended.hca_core_clock != 0,
        }
    }
}

impl super::Device {
    pub(crate) fn qp_limits(&self) -> QpLimits {
        let (limits, attr) = (self.limits(), &self.0.attr.orig_attr);
        QpLimits {
            max_wr: limits.max_qp_wr,
            max_sge: limits.max_sge,
            max_inline_data: limits.max_inline_data,
            max_rd_atomic: limits.max_rd_atomic,
            max_dest_rd_atomic: limits.max_dest_rd_atomic,
            ports: attr.phys_port_cnt.into(),
            pkeys: attr.max_pkeys.into(),
        }
    }
}
