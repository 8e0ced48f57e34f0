//! What the device and its port say of themselves.

use std::ffi::c_char;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyverbs_sys::*;

use super::GidTable;
use crate::limits::*;

/// The one partition key: full membership of the default partition.
pub(crate) const PKEY: u16 = 0xffff;

/// A locally administered EUI-64 that stays the same on a host.
pub(crate) fn guid() -> __be64 {
    let mut hasher = DefaultHasher::new();
    rustix::system::uname().nodename().hash(&mut hasher);
    (0x02 << 56 | hasher.finish() >> 8).to_be()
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

pub(crate) fn device() -> ibv_device_attr_ex {
    let flags =
        IBV_DEVICE_CURR_QP_STATE_MOD | IBV_DEVICE_SYS_IMAGE_GUID | IBV_DEVICE_RC_RNR_NAK_GEN;
    let orig_attr = ibv_device_attr {
        fw_ver: c_string(env!("CARGO_PKG_VERSION")),
        node_guid: guid(),
        sys_image_guid: guid(),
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
        max_pkeys: QP.pkeys as _,
        local_ca_ack_delay: 16,
        phys_port_cnt: QP.ports as _,
        ..Default::default()
    };
    ibv_device_attr_ex {
        orig_attr,
        completion_timestamp_mask: u64::MAX,
        // In kHz: a tick is a nanosecond.
        hca_core_clock: 1_000_000,
        device_cap_flags_ex: flags.into(),
        phys_port_cnt_ex: QP.ports,
        ..Default::default()
    }
}

pub(crate) fn port(gids: &GidTable) -> ibv_port_attr {
    const WIDTH_4X: u8 = 2;
    const SPEED_25_GBPS: u8 = 32;
    const LINK_UP: u8 = 5;
    const GRH_REQUIRED: u8 = 1;
    ibv_port_attr {
        state: IBV_PORT_ACTIVE,
        max_mtu: IBV_MTU_4096,
        active_mtu: IBV_MTU_4096,
        gid_tbl_len: gids.entries().len() as _,
        port_cap_flags: IBV_PORT_IP_BASED_GIDS,
        max_msg_sz: MAX_MESSAGE,
        pkey_tbl_len: QP.pkeys as _,
        max_vl_num: 1,
        active_width: WIDTH_4X,
        active_speed: SPEED_25_GBPS,
        active_speed_ex: SPEED_25_GBPS.into(),
        phys_state: LINK_UP,
        link_layer: IBV_LINK_LAYER_ETHERNET as _,
        flags: GRH_REQUIRED,
        ..Default::default()
    }
}
