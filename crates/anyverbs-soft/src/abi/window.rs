//! Memory windows.

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_sys::*;

use super::boundary::{input, pointer, status};
use super::domain::PdObject;
use super::object::{Leftover, Object, Usage};
use super::qp::QpObject;
use crate::error::{Error, Result, known_bits};
use crate::limits::CHECK;
use crate::mr::{Binding, Memory};

type MwObject = Object<ibv_mw, Mw>;

struct Mw {
    memory: Arc<Memory>,
    /// The first of its keys.
    key: u32,
    mw_type: ibv_mw_type,
    _pd: Usage,
}

impl Leftover for Mw {}

pub(super) unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, mw_type: ibv_mw_type) -> *mut ibv_mw {
    pointer("allocate a memory window", || {
        // SAFETY: the program passes a live `pd`, or null.
        let (domain, context) = unsafe { (&PdObject::get("pd", pd)?.state, (*pd).context) };
        CHECK.within("type", mw_type.0, IBV_MW_TYPE_1.0.into()..=IBV_MW_TYPE_2.0.into())?;
        let memory = Arc::clone(&domain.context.memory);
        let key = memory.alloc_window(domain.context.id, domain.id, mw_type)?;
        let mw = ibv_mw { context, pd, rkey: key, handle: key, type_: mw_type };
        let state = Mw { memory, key, mw_type, _pd: domain.usage.clone() };
        Ok(MwObject::create_in(&domain.context, mw, state))
    })
}

pub(super) unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the program passes a live `mw`, or null.
    status("free the memory window", || unsafe {
        MwObject::destroy("mw", mw, |mw| {
            mw.memory.dealloc_window(mw.key);
            Ok(())
        })
    })
}

pub(super) unsafe extern "C" fn bind_mw(
    qp: *mut ibv_qp,
    mw: *mut ibv_mw,
    bind: *mut ibv_mw_bind,
) -> c_int {
    // SAFETY: the program passes a live `qp` and `mw`, and a readable `bind` whose region is live,
    // or null.
    status("bind a memory window", || unsafe {
        let (bind, old) = (input("mw_bind", bind)?, input("mw", mw)?.rkey);
        let rkey = old & !0xff | old.wrapping_add(1) & 0xff;
        let binding = binding(mw, IBV_MW_TYPE_1, rkey, &bind.bind_info)?;
        QpObject::get("qp", qp)?.state.qp.enqueue(|queue| {
            queue
                .begin(bind.wr_id, IBV_WR_BIND_MW, bind.send_flags)
                .map(|wqe| wqe.set_binding(binding))
        })?;
        (*mw).rkey = rkey;
        Ok(())
    })
}

/// Reads a request to bind a window, which must be of `mw_type`.
///
/// # Safety
/// `mw` and `info.mr` are null or live objects of ours.
pub(super) unsafe fn binding(
    mw: *mut ibv_mw,
    mw_type: ibv_mw_type,
    rkey: u32,
    info: &ibv_mw_bind_info,
) -> Result<Binding> {
    // SAFETY: `mw` and `info.mr` are null or live. Unbinding takes no region.
    let (window, mr) = unsafe { (&MwObject::get("mw", mw)?.state, info.mr.as_ref()) };
    if window.mw_type != mw_type {
        return Err(Error::invalid(
            "ibv_bind_mw binds windows of type 1, and a send request those of type 2",
        ));
    }
    // Programs pass their regions' flags here, and cards ignore those that do not apply.
    let known = (IBV_ACCESS_FLUSH_GLOBAL - 1) | IBV_ACCESS_RELAXED_ORDERING;
    known_bits("mw_access_flags", info.mw_access_flags, known)?;
    let region = mr.map_or(0, |mr| mr.handle);
    Ok(Binding {
        window: window.key,
        rkey,
        region,
        addr: info.addr,
        len: info.length,
        access: info.mw_access_flags,
    })
}
