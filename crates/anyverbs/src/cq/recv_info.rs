//! The metadata of a received message, which depends on the kind of queue.

use std::num::NonZeroU64;

use crate::{Address, Gid};

/// What a received datagram's headers said, besides its [sender](crate::Transfer::sender).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramInfo {
    /// Its service level on InfiniBand, or 0.
    #[doc(alias("sl", "ibv_wc_read_sl"))]
    pub service_level: u8,
    /// Which of our port's [LIDs](crate::Port::lmc) it was sent to, counted from 0.
    #[doc(alias("dlid_path_bits", "ibv_wc_read_dlid_path_bits"))]
    pub path_bits: u8,
    /// Whether it had a global routing header. If not, the fields below are 0.
    #[doc(alias = "IBV_WC_GRH")]
    pub is_global: bool,
    /// Its traffic class, or IPv4's type of service.
    pub traffic_class: u8,
    /// What was left of its hop limit, or of IPv4's time to live.
    pub hop_limit: u8,
    /// Its flow label. IPv4 has none.
    pub flow_label: u32,
}

/// What the device noted of a received Ethernet frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct FrameInfo {
    /// The VLAN tag that was [stripped](crate::QpBuilder::strip_vlan), or 0: three bits of
    /// priority, one for dropping, and twelve of the identifier.
    #[doc(alias("cvlan", "ibv_wc_read_cvlan"))]
    pub vlan: u16,
    /// The [tag](crate::FlowRule::tag) of the flow that steered it here, or 0.
    #[doc(alias = "ibv_wc_read_flow_tag")]
    pub flow_tag: u32,
    /// Whether the device checked its IP and its TCP or UDP checksums, and found them right.
    #[doc(alias = "IBV_WC_IP_CSUM_OK")]
    pub checksums_ok: bool,
}

/// What the [header](crate::TagHeader) of a message that matched a tagged receive said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias("ibv_wc_tm_info", "ibv_wc_read_tm_info"))]
pub struct TagInfo {
    /// The message's tag, with the bits that the receive's mask left open.
    pub tag: u64,
    /// The sender's own number.
    #[doc(alias("app_ctx", "priv"))]
    pub context: u32,
}

/// A datagram's sender and its [`DatagramInfo`], flat so that they take no more room than an
/// [`Address`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatagramHeader {
    pub(crate) gid: Gid,
    pub(crate) qp_num: u32,
    pub(crate) flow_label: u32,
    pub(crate) lid: u16,
    pub(crate) service_level: u8,
    pub(crate) path_bits: u8,
    pub(crate) traffic_class: u8,
    pub(crate) hop_limit: u8,
    pub(crate) is_global: bool,
}

impl DatagramHeader {
    pub(crate) const BLANK: Self = Self {
        gid: Gid::ZERO,
        qp_num: 0,
        flow_label: 0,
        lid: 0,
        service_level: 0,
        path_bits: 0,
        traffic_class: 0,
        hop_limit: 0,
        is_global: false,
    };

    #[inline]
    pub(super) fn sender(self) -> Address {
        Address { gid: self.gid, lid: self.lid, qp_num: self.qp_num, qkey: Address::OWN_QKEY }
    }

    pub(super) fn info(self) -> DatagramInfo {
        let Self { service_level, path_bits, is_global, traffic_class, hop_limit, .. } = self;
        let flow_label = self.flow_label;
        DatagramInfo { service_level, path_bits, is_global, traffic_class, hop_limit, flow_label }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum RecvInfo {
    #[default]
    Plain,
    Datagram(DatagramHeader),
    Frame(FrameInfo),
    Tagged(TagInfo),
}

/// The parts of a completion that most queues leave empty. They are prepared off the fast path.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Metadata {
    pub(super) recv_info: RecvInfo,
    /// Nanoseconds on the device's clock.
    pub(super) timestamp: Option<NonZeroU64>,
    /// Nanoseconds since 1970.
    pub(super) wallclock: Option<NonZeroU64>,
}
