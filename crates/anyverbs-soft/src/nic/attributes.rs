//! What the device and its ports say of themselves.

use std::ffi::c_char;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use super::{Fabric, LMC, Nic, Port};
use crate::limits::*;

/// A locally administered EUI-64 that stays the same on a host, for the device with this index.
pub(crate) fn guid(device: u8) -> __be64 {
    let mut hasher = DefaultHasher::new();
    rustix::system::uname().nodename().hash(&mut hasher);
    // The lowest byte is left to tell a device's ports apart.
    ((0x02 << 56 | hasher.finish() >> 8) ^ u64::from(device) << 8).to_be()
}

/// `text` as a C string of `N` bytes, which it fits.
pub(crate) const fn c_string<const N: usize>(text: &str) -> [c_char; N] {
    let (mut chars, mut index) = ([0; N], 0);
    while index < text.len() {
        chars[index] = text.as_bytes()[index] as c_char;
        index += 1;
    }
    chars
}

pub(crate) fn device(fabric: &Fabric) -> ibv_device_attr_ex {
    let on_ethernet = |bits: u32| if fabric.is_infiniband { 0 } else { bits };
    let flags = IBV_DEVICE_CURR_QP_STATE_MOD
        | IBV_DEVICE_BAD_PKEY_CNTR
        | IBV_DEVICE_BAD_QKEY_CNTR
        | IBV_DEVICE_AUTO_PATH_MIG
        | IBV_DEVICE_CHANGE_PHY_PORT
        | IBV_DEVICE_UD_AV_PORT_ENFORCE
        | on_ethernet(IBV_DEVICE_MANAGED_FLOW_STEERING)
        | IBV_DEVICE_SYS_IMAGE_GUID
        | IBV_DEVICE_RC_RNR_NAK_GEN
        | IBV_DEVICE_SRQ_RESIZE
        | IBV_DEVICE_XRC
        | IBV_DEVICE_MEM_WINDOW
        | IBV_DEVICE_MEM_WINDOW_TYPE_2B;
    let orig_attr = ibv_device_attr {
        fw_ver: c_string(env!("CARGO_PKG_VERSION")),
        node_guid: guid(fabric.port_map.device),
        sys_image_guid: guid(fabric.port_map.device),
        max_mr_size: MAX_MR_SIZE,
        page_size_cap: !(rustix::param::page_size() as u64 - 1),
        // In the locally administered range, so that it is no real vendor's.
        vendor_id: 0x02_61_76,
        vendor_part_id: 1,
        hw_ver: 1,
        max_qp: MAX_QP as _,
        max_qp_wr: QP.max_wr as _,
        device_cap_flags: flags,
        max_sge: QP.max_sge as _,
        max_sge_rd: QP.max_sge as _,
        max_cq: MAX_CQ as _,
        max_cqe: MAX_CQE as _,
        max_mr: MAX_MR as _,
        max_pd: MAX_PD as _,
        max_qp_rd_atom: QP.max_dest_rd_atomic as _,
        max_res_rd_atom: (QP.max_dest_rd_atomic * MAX_QP as u32) as _,
        max_qp_init_rd_atom: QP.max_rd_atomic as _,
        atomic_cap: IBV_ATOMIC_GLOB,
        max_mw: MAX_MR as _,
        max_mcast_grp: MAX_ATTACHMENTS as _,
        max_mcast_qp_attach: MAX_ATTACHMENTS as _,
        max_total_mcast_qp_attach: MAX_ATTACHMENTS as _,
        // An address handle takes nothing but heap.
        max_ah: i32::MAX,
        max_srq: MAX_SRQ as _,
        max_srq_wr: MAX_SRQ_WR as _,
        max_srq_sge: QP.max_sge as _,
        max_pkeys: fabric.pkeys.len() as _,
        local_ca_ack_delay: 16,
        phys_port_cnt: fabric.ports(),
        ..Default::default()
    };
    let two_sided = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV;
    let reliable = IBV_ODP_SUPPORT_SEND
        | IBV_ODP_SUPPORT_SRQ_RECV
        | IBV_ODP_SUPPORT_WRITE
        | IBV_ODP_SUPPORT_READ
        | IBV_ODP_SUPPORT_ATOMIC
        | IBV_ODP_SUPPORT_ATOMIC_WRITE;
    let odp_caps = ibv_odp_caps {
        general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
        per_transport_caps: ibv_odp_caps__bindgen_ty_1 {
            rc_odp_caps: two_sided | reliable,
            uc_odp_caps: two_sided | IBV_ODP_SUPPORT_WRITE,
            ud_odp_caps: two_sided | IBV_ODP_SUPPORT_SRQ_RECV,
        },
    };
    let paced = [IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND].map(|it| 1 << it.0);
    ibv_device_attr_ex {
        orig_attr,
        packet_pacing_caps: ibv_packet_pacing_caps {
            qp_rate_limit_min: 1,
            qp_rate_limit_max: MAX_RATE,
            supported_qpts: paced.iter().sum::<u32>() | on_ethernet(1 << IBV_QPT_RAW_PACKET.0),
        },
        raw_packet_caps: on_ethernet(IBV_RAW_PACKET_CAP_CVLAN_STRIPPING),
        tm_caps: ibv_tm_caps {
            max_rndv_hdr_size: MAX_RENDEZVOUS_HEADER,
            max_num_tags: MAX_TAGS,
            flags: IBV_TM_CAP_RC,
            // They are carried out as they are posted.
            max_ops: QP.max_wr,
            max_sge: MAX_TAG_SGE as _,
        },
        odp_caps,
        xrc_odp_caps: reliable,
        cq_mod_caps: ibv_cq_moderation_caps { max_cq_count: u16::MAX, max_cq_period: u16::MAX },
        max_dm_size: MAX_DM as _,
        completion_timestamp_mask: u64::MAX,
        // In kHz: a tick is a nanosecond.
        hca_core_clock: 1_000_000,
        device_cap_flags_ex: flags.into(),
        phys_port_cnt_ex: fabric.ports().into(),
        ..Default::default()
    }
}

/// The port's nominal speed in units of 100 Mbit/s, as its width and lane speed give it.
pub(crate) const PORT_SPEED: u64 = 1000;
pub(crate) const PORT_RATE: &str = "100 Gb/sec (4X EDR)";

/// The attributes of an open device's port.
pub(crate) fn query_port(nic: &Nic, number: u8) -> ibv_port_attr {
    let (gids, violations) = (nic.gids.current(), nic.violations(number));
    ibv_port_attr {
        bad_pkey_cntr: violations.pkey.load(Relaxed),
        qkey_viol_cntr: violations.qkey.load(Relaxed),
        ..port(&nic.fabric, (number, gids.port(number)), nic.faults.is_down(number))
    }
}

/// `has_fault` says that a fault has taken it down.
pub(crate) fn port(fabric: &Fabric, (number, port): (u8, &Port), has_fault: bool) -> ibv_port_attr {
    const WIDTH_4X: u8 = 2;
    const SPEED_25_GBPS: u8 = 32;
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    const GRH_REQUIRED: u8 = 1;
    let is_down = has_fault || port.is_link_down;
    let attr = ibv_port_attr {
        state: if is_down { IBV_PORT_DOWN } else { IBV_PORT_ACTIVE },
        max_mtu: IBV_MTU_4096,
        active_mtu: port.mtu(),
        gid_tbl_len: port.table_len() as _,
        port_cap_flags: IBV_PORT_AUTO_MIGR_SUP | IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: fabric.pkeys.len() as _,
        max_vl_num: 1,
        active_width: WIDTH_4X,
        active_speed: SPEED_25_GBPS,
        active_speed_ex: SPEED_25_GBPS.into(),
        phys_state: if is_down { POLLING } else { LINK_UP },
        link_layer: IBV_LINK_LAYER_ETHERNET as _,
        flags: GRH_REQUIRED,
        ..Default::default()
    };
    let on_infiniband = ibv_port_attr {
        port_cap_flags: IBV_PORT_AUTO_MIGR_SUP,
        lid: fabric.lid(number).into(),
        lmc: LMC,
        link_layer: IBV_LINK_LAYER_INFINIBAND as _,
        flags: 0,
        ..attr
    };
    if fabric.is_infiniband { on_infiniband } else { attr }
}
