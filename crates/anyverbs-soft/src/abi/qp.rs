//! Creating, changing and destroying queue pairs.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use super::boundary::{input, output, pointer, status};
use super::cq::CqObject;
use super::memory::PdObject;
use super::object::{Object, Usage};
use super::post_ex::{self, Batch};
use crate::error::{Error, Result, known_bits};
use crate::os::Lock;
use crate::qp::{Blueprint, Qp};

/// Classic queue pairs are extended ones too, since `ibv_qp` begins `ibv_qp_ex`.
pub(super) type QpObject = Object<ibv_qp_ex, QpState>;

pub(super) struct QpState {
    pub(super) qp: Arc<Qp>,
    /// What is being built with `ibv_wr_*`, if the queue pair was made for that.
    pub(super) batch: Option<Lock<Batch>>,
    _parents: [Usage; 3],
}

const CREATE: &str = "create queue pair";

pub(super) unsafe extern "C" fn create_qp(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    pointer(CREATE, || unsafe { create(pd, attr, false) })
}

pub(super) unsafe extern "C" fn create_qp_ex(
    _: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract. An older caller's structure ends after the fields that its mask
    // can name, and the classic attributes begin it.
    pointer(CREATE, || unsafe {
        input("qp_init_attr", attr.cast::<ibv_qp_init_attr>())?;
        let mask = (*attr).comp_mask;
        let has = |bit| mask & bit != 0;
        known_bits("comp_mask", mask, (IBV_QP_INIT_ATTR_SEND_OPS_FLAGS << 1) - 1)?;
        let supported =
            IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
        if has(!supported) || (has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*attr).create_flags != 0) {
            return Err(Error::unsupported(
                "XRC, segmentation offload, receive hashing or create_flags",
            ));
        }
        let extended = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS);
        if extended && let operations @ 1.. = (*attr).send_ops_flags & !post_ex::OPERATIONS {
            return Err(Error::unsupported(format_args!("the send_ops_flags {operations:#x}")));
        }
        let pd = if has(IBV_QP_INIT_ATTR_PD) { (*attr).pd } else { ptr::null_mut() };
        create(pd, attr.cast(), extended)
    })
}

unsafe fn create(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
    extended: bool,
) -> Result<*mut ibv_qp> {
    // SAFETY: the verb's contract.
    let (domain, init) =
        unsafe { (&PdObject::get("pd", pd)?.state, *input("qp_init_attr", attr)?) };
    if init.qp_type != IBV_QPT_RC || !init.srq.is_null() {
        return Err(Error::unsupported(
            "queue pairs other than RC with a receive queue of their own",
        ));
    }
    // SAFETY: the verb's contract.
    let (send, recv) = unsafe {
        (
            &CqObject::get("send_cq", init.send_cq)?.state,
            &CqObject::get("recv_cq", init.recv_cq)?.state,
        )
    };
    if [send, recv].iter().any(|state| state.cq.context.id != domain.context.id) {
        return Err(Error::invalid("a completion queue belongs to another context"));
    }
    let blueprint = Blueprint {
        pd: domain.id,
        send_cq: Arc::clone(&send.cq),
        recv_cq: Arc::clone(&recv.cq),
        cap: init.cap,
        signal_all: init.sq_sig_all != 0,
    };
    let qp = Qp::new(&domain.context, blueprint)?;
    let batch = extended.then(|| Batch::new(&qp.cap)).transpose().inspect_err(|_| qp.destroy())?;
    let qp_base = ibv_qp {
        // SAFETY: the domain was checked above.
        context: unsafe { (*pd).context },
        qp_context: init.qp_context,
        pd,
        send_cq: init.send_cq,
        recv_cq: init.recv_cq,
        handle: qp.qp_num,
        qp_num: qp.qp_num,
        qp_type: init.qp_type,
        ..Default::default()
    };
    // SAFETY: the attributes were read above, and the verb reports the granted sizes in them.
    unsafe { (*attr).cap = qp.cap };
    let source = Arc::clone(&qp.source);
    let _parents = [&domain.usage, &send.usage, &recv.usage].map(Usage::clone);
    let state = QpState { qp, batch: batch.map(Lock::new), _parents };
    let handle = QpObject::create(ibv_qp_ex { qp_base, ..post_ex::operations() }, state);
    source.handle.store(handle.cast(), Relaxed);
    Ok(handle.cast())
}

pub(super) unsafe extern "C" fn qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    pointer("use extended posting", || {
        // SAFETY: the verb's contract.
        match unsafe { QpObject::get("qp", qp)? }.state.batch {
            Some(_) => Ok(qp.cast()),
            None => Err(Error::invalid("the queue pair was created without send_ops_flags")),
        }
    })
}

pub(super) unsafe extern "C" fn modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the verb's contract. Any bytes are a valid GID.
    status("modify queue pair", || unsafe {
        let (attr, mask) = (input("attr", attr)?, mask.cast_unsigned());
        QpObject::get("qp", qp)?.state.qp.modify(attr, attr.ah_attr.grh.dgid.raw.into(), mask)?;
        if mask & IBV_QP_STATE != 0 {
            (*qp).state = attr.qp_state;
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init_attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the verb's contract.
    status("query queue pair", || unsafe {
        let own = &QpObject::get("qp", qp)?.state.qp;
        let current = own.query();
        if mask.cast_unsigned() & IBV_QP_STATE != 0 {
            (*qp).state = current.qp_state;
        }
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
        let (cap, sq_sig_all) = (own.cap, own.signal_all.into());
        output("attr", attr, current)?;
        output(
            "init_attr",
            init_attr,
            ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all },
        )
    })
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the verb's contract.
    status("destroy queue pair", || unsafe {
        let own = &QpObject::get("qp", qp)?.state.qp;
        own.destroy();
        own.source.wait_for_acknowledgements();
        QpObject::destroy(qp);
        Ok(())
    })
}
