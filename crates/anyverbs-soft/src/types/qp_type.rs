//! The types of QP, and what each can do.

use anyverbs_sys::*;

/// The six types that programs create, and one that the device makes for itself.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QpType {
    Rc = 1,
    Uc,
    Ud,
    XrcSend,
    XrcRecv,
    Raw,
    /// Receives for an XRC SRQ, whose number is this QP's.
    XrcSrq,
}

const fn mask(opcodes: &[ibv_wr_opcode]) -> u32 {
    match opcodes {
        [] => 0,
        [first, rest @ ..] => 1 << first.0 | mask(rest),
    }
}

impl QpType {
    pub(crate) fn of(qp_type: ibv_qp_type) -> Option<Self> {
        [Self::Rc, Self::Uc, Self::Ud, Self::XrcSend, Self::XrcRecv, Self::Raw]
            .into_iter()
            .find(|it| it.to_c() == qp_type)
    }

    pub(crate) fn to_c(self) -> ibv_qp_type {
        match self {
            Self::Rc => IBV_QPT_RC,
            Self::Uc => IBV_QPT_UC,
            Self::Ud => IBV_QPT_UD,
            Self::Raw => IBV_QPT_RAW_PACKET,
            Self::XrcSend => IBV_QPT_XRC_SEND,
            Self::XrcRecv | Self::XrcSrq => IBV_QPT_XRC_RECV,
        }
    }

    /// As in "a UD queue pair".
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Rc => "an RC",
            Self::Uc => "a UC",
            Self::Ud => "a UD",
            Self::Raw => "a raw-packet",
            Self::XrcSend => "an XRC send",
            Self::XrcRecv | Self::XrcSrq => "an XRC receive",
        }
    }

    pub(crate) fn short_name(self) -> &'static str {
        match self {
            Self::Rc => "RC",
            Self::Uc => "UC",
            Self::Ud => "UD",
            Self::Raw => "raw",
            Self::XrcSend => "XRC-send",
            Self::XrcRecv => "XRC-receive",
            Self::XrcSrq => "XRC-SRQ",
        }
    }

    #[inline(always)]
    pub(crate) fn is_reliable(self) -> bool {
        !matches!(self, Self::Uc | Self::Ud | Self::Raw)
    }

    #[inline(always)]
    pub(crate) fn is_datagram(self) -> bool {
        matches!(self, Self::Ud | Self::Raw)
    }

    /// Whether it has many senders, and keeps a channel for each.
    #[inline(always)]
    pub(crate) fn is_shared_receiver(self) -> bool {
        matches!(self, Self::Ud | Self::Raw | Self::XrcSrq)
    }

    /// A bit for each `ibv_wr_opcode` that its send queue takes.
    pub(crate) fn opcodes(self) -> u32 {
        const DATAGRAM: u32 = mask(&[IBV_WR_SEND, IBV_WR_SEND_WITH_IMM]);
        const WINDOWS: u32 = mask(&[IBV_WR_BIND_MW, IBV_WR_LOCAL_INV, IBV_WR_SEND_WITH_INV]);
        const CONNECTED: u32 =
            DATAGRAM | WINDOWS | mask(&[IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM]);
        const ATOMICS: u32 =
            mask(&[IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_WRITE]);
        match self {
            Self::Rc | Self::XrcSend => CONNECTED | ATOMICS | mask(&[IBV_WR_RDMA_READ]),
            Self::Uc => CONNECTED,
            Self::Ud => DATAGRAM,
            Self::Raw => mask(&[IBV_WR_SEND]),
            _ => 0,
        }
    }
}
