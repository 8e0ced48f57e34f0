//! The drivers, and what each says of its card.

use anyverbs_sys::*;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Driver {
    /// A ConnectX-6.
    Mlx5,
    BnxtRe,
    /// An E810 that speaks RoCE.
    Irdma,
    Erdma,
    Hns,
    Efa,
    /// An E810 that speaks iWARP.
    Iwarp,
}

use Driver::*;

impl Driver {
    pub(crate) fn named(name: &str) -> Self {
        match name {
            "mlx5" => Mlx5,
            "bnxt_re" => BnxtRe,
            "irdma" => Irdma,
            "erdma" => Erdma,
            "hns" => Hns,
            "efa" => Efa,
            "iwarp" => Iwarp,
            _ => panic!("DOUBLE_CARDS names {name:?}, which is no driver"),
        }
    }

    /// libibverbs derives it from the node type, in libibverbs/init.c.
    pub(crate) fn transport(self) -> (ibv_node_type, ibv_transport_type) {
        match self {
            Efa => (IBV_NODE_UNSPECIFIED, IBV_TRANSPORT_UNSPECIFIED),
            Iwarp => (IBV_NODE_RNIC, IBV_TRANSPORT_IWARP),
            _ => (IBV_NODE_CA, IBV_TRANSPORT_IB),
        }
    }

    pub(crate) fn has_roce_v1(self) -> bool {
        matches!(self, Mlx5 | BnxtRe | Hns)
    }

    /// providers/bnxt_re/verbs.c:1161, providers/irdma/uverbs.c:1529, providers/efa/verbs.c:2276.
    pub(crate) fn has_type(self, qp_type: ibv_qp_type) -> bool {
        match self {
            Mlx5 => true,
            Efa => qp_type == IBV_QPT_UD,
            Iwarp | Erdma => qp_type == IBV_QPT_RC,
            BnxtRe => matches!(qp_type, IBV_QPT_RC | IBV_QPT_UD | IBV_QPT_RAW_PACKET),
            Irdma | Hns => matches!(qp_type, IBV_QPT_RC | IBV_QPT_UD),
        }
    }

    /// providers/bnxt_re/bnxt_re-abi.h:331, providers/erdma/erdma_hw.h:74, providers/irdma/user.h:188
    /// and i40iw_hw.h:10. hns and EFA take theirs from the firmware, so these two are guesses.
    pub(crate) fn max_inline_data(self) -> u32 {
        match self {
            Mlx5 => 1024,
            BnxtRe | Erdma => 96,
            Irdma => 101,
            Iwarp => 48,
            Hns | Efa => 32,
        }
    }

    /// Turns `soft0`'s attributes into the card's.
    pub(crate) fn describe(self, extended: &mut ibv_device_attr_ex) {
        let (vendor_id, vendor_part_id, max_sge) = match self {
            Mlx5 => (0x02c9, 0x101b, 30),
            BnxtRe => (0x14e4, 0x1750, 6),
            Irdma | Iwarp => (0x8086, 0x1592, 13),
            Erdma => (0x1ded, 0x107f, 6),
            Hns => (0x19e5, 0xa222, 32),
            Efa => (0x1d0f, 0xefa1, 2),
        };
        let mut attr = ibv_device_attr {
            vendor_id,
            vendor_part_id,
            max_sge,
            // providers/erdma/erdma_verbs.c:611 takes only the first.
            max_sge_rd: if self == Erdma { 1 } else { max_sge },
            max_qp_rd_atom: 16,
            max_qp_init_rd_atom: 16,
            ..extended.orig_attr
        };
        if self != Mlx5 {
            // Linux's `bnxt_re_query_device` claims windows too, which its provider lacks.
            let has_windows = matches!(self, BnxtRe | Irdma | Iwarp);
            let windows = IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
            attr.device_cap_flags = if has_windows { windows } else { 0 };
            let (completion_timestamp_mask, hca_core_clock) = match self {
                Irdma => (extended.completion_timestamp_mask, extended.hca_core_clock),
                _ => (0, 0),
            };
            *extended = ibv_device_attr_ex {
                completion_timestamp_mask,
                hca_core_clock,
                ..Default::default()
            };
        }
        if !matches!(self, Mlx5 | Irdma) {
            (attr.max_mcast_grp, attr.max_mcast_qp_attach) = (0, 0);
        }
        if !matches!(self, Mlx5 | BnxtRe | Hns) {
            (attr.max_srq, attr.max_srq_wr, attr.max_srq_sge) = (0, 0, 0);
        }
        if matches!(self, Irdma | Iwarp | Efa) {
            attr.atomic_cap = IBV_ATOMIC_NONE;
        }
        extended.orig_attr = attr;
    }
}
