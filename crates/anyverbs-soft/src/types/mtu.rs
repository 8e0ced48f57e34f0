//! The sizes that MTU codes stand for.

use anyverbs_sys::ibv_mtu;

#[inline]
pub(crate) fn mtu_bytes(mtu: ibv_mtu) -> u32 {
    128 << mtu.0
}
