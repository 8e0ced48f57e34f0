//! Creating, changing and destroying queue pairs.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use anyverbs_sys::*;
use rustix::io::Errno;

use super::boundary::{input, output, pointer, status};
use super::context::context_of;
use super::cq::CqObject;
use super::domain::{PdObject, check_context};
use super::object::{Leftover, Object, Usage};
use super::post_ex::{self, Batch};
use super::srq::SrqObject;
use super::xrc::XrcdObject;
use crate::device::{Context, Cq};
use crate::error::{Error, Result, known_bits};
use crate::os::Lock;
use crate::qp::{Blueprint, Kind, Qp, Reference};

/// Classic queue pairs are extended ones too, since `ibv_qp` begins `ibv_qp_ex`.
pub(super) type QpObject = Object<ibv_qp_ex, QpState>;

pub(super) struct QpState {
    pub(super) qp: Arc<Qp>,
    /// What is being built with `ibv_wr_*`, if the queue pair was made for that.
    pub(super) batch: Option<Lock<Batch>>,
    /// The queue pair that is meant, if this handle came from `ibv_open_qp`.
    pub(super) reference: Option<Reference>,
    #[expect(dead_code, reason = "holding them is their use")]
    pub(super) parents: Vec<Usage>,
}

impl QpState {
    pub(super) fn hand_out(self, qp_base: ibv_qp) -> *mut ibv_qp {
        let qp = Arc::clone(&self.qp);
        let operations = post_ex::operations(qp.context.settings.watches_verbs());
        let handle = QpObject::create_in(&qp.context, ibv_qp_ex { qp_base, ..operations }, self);
        qp.source.attach(handle);
        handle.cast()
    }

    /// The queue pair that is meant, unless it is in another process.
    fn meant(&self) -> Option<Arc<Qp>> {
        self.reference
            .as_ref()
            .map_or_else(|| Some(Arc::clone(&self.qp)), |it| it.local(&self.qp.context.node))
    }

    fn undo(&self) -> Result<()> {
        let qp = &self.qp;
        if let Some(group) = qp.context.node.any_group_of(qp.qp_num) {
            return Err(Error::new(Errno::BUSY, format_args!("it is still attached to {group}")));
        }
        if qp.any_flow().is_some() {
            return Err(Error::new(Errno::BUSY, "flows still steer to it"));
        }
        qp.let_go();
        qp.context.events.purge(&qp.source);
        qp.source.wait_for_acknowledgements();
        // An XRC receive queue pair has no queues of the program's, and may live on.
        if qp.kind != Kind::XrcRecv {
            qp.purge_completions();
            qp.release();
        }
        Ok(())
    }
}

impl Leftover for QpState {
    fn release(&self) -> bool {
        self.qp.context.events.purge(&self.qp.source);
        if self.qp.kind != Kind::XrcRecv {
            self.qp.release();
        }
        true
    }
}

/// What `ibv_create_qp_ex` can add to the classic attributes.
#[derive(Default)]
struct Extras {
    pd: *mut ibv_pd,
    xrcd: *mut ibv_xrcd,
    create_flags: u32,
    send_ops_flags: Option<u64>,
}

const CREATE: &str = "create queue pair";

pub(super) unsafe extern "C" fn create_qp(
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract.
    pointer(CREATE, || unsafe {
        create(input("pd", pd)?.context, attr, &Extras { pd, ..Extras::default() })
    })
}

pub(super) unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: the verb's contract. An older caller's structure ends after the fields that its mask
    // can name, and the classic attributes begin it.
    pointer(CREATE, || unsafe {
        input("qp_init_attr", attr.cast::<ibv_qp_init_attr>())?;
        let mask = (*attr).comp_mask;
        let has = |bit| mask & bit != 0;
        known_bits("comp_mask", mask, (IBV_QP_INIT_ATTR_SEND_OPS_FLAGS << 1) - 1)?;
        if has(IBV_QP_INIT_ATTR_MAX_TSO_HEADER
            | IBV_QP_INIT_ATTR_IND_TABLE
            | IBV_QP_INIT_ATTR_RX_HASH)
        {
            return Err(Error::unsupported("segmentation offload or receive hashing"));
        }
        let extras = Extras {
            pd: if has(IBV_QP_INIT_ATTR_PD) { (*attr).pd } else { ptr::null_mut() },
            xrcd: if has(IBV_QP_INIT_ATTR_XRCD) { (*attr).xrcd } else { ptr::null_mut() },
            create_flags: if has(IBV_QP_INIT_ATTR_CREATE_FLAGS) { (*attr).create_flags } else { 0 },
            send_ops_flags: has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*attr).send_ops_flags),
        };
        create(context, attr.cast(), &extras)
    })
}

unsafe fn create(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr,
    extras: &Extras,
) -> Result<*mut ibv_qp> {
    // SAFETY: the verb's contract.
    let (owner, init) = unsafe { (context_of(context)?, *input("qp_init_attr", attr)?) };
    let kind = Kind::of(init.qp_type).ok_or_else(|| match init.qp_type {
        IBV_QPT_DRIVER => Error::unsupported("drivers' own queue pairs"),
        other => Error::invalid(format_args!("qp_type is {}, which is unknown", other.0)),
    })?;
    if kind == Kind::Raw && owner.fabric.is_infiniband {
        return Err(Error::unsupported("raw-packet queue pairs on InfiniBand"));
    }
    let stripping = if kind == Kind::Raw { IBV_QP_CREATE_CVLAN_STRIPPING } else { 0 };
    if let flags @ 1.. = extras.create_flags & !(IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | stripping) {
        return Err(Error::unsupported(format_args!("the create_flags {flags:#x}")));
    }
    if let operations @ 1.. = extras.send_ops_flags.unwrap_or(0) & !post_ex::send_ops_flags(kind) {
        return Err(Error::unsupported(format_args!(
            "the send_ops_flags {operations:#x} on {} queue pair",
            kind.name()
        )));
    }
    // SAFETY: the verb's contract.
    let (blueprint, parents) = unsafe { gather_parts(owner, kind, &init, extras)? };
    let allocator = blueprint.allocator;
    let qp = Qp::new(owner, blueprint)?;
    let batch = extras
        .send_ops_flags
        .map(|_| Batch::new(&qp, allocator))
        .transpose()
        .inspect_err(|_| qp.destroy())?;
    // SAFETY: the attributes were read above, and the verb reports the granted sizes in them.
    unsafe { (*attr).cap = qp.cap };
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, .. } = init;
    let (pd, qp_num) = (extras.pd, qp.qp_num);
    let c = ibv_qp {
        context,
        qp_context,
        pd,
        send_cq,
        recv_cq,
        srq,
        handle: qp_num,
        qp_num,
        qp_type,
        ..Default::default()
    };
    Ok(QpState { qp, batch: batch.map(Lock::new), reference: None, parents }.hand_out(c))
}

/// Finds the objects that a queue pair of `kind` is made from, and takes a hold on each.
unsafe fn gather_parts(
    owner: &Arc<Context>,
    kind: Kind,
    init: &ibv_qp_init_attr,
    extras: &Extras,
) -> Result<(Blueprint, Vec<Usage>)> {
    // SAFETY: the verb's contract.
    unsafe {
        if kind == Kind::XrcRecv {
            let xrcd = &XrcdObject::get("xrcd", extras.xrcd)?.state;
            let bare = Blueprint::bare(kind, 0, &Cq::unused(owner));
            return Ok((Blueprint { domain: xrcd.domain.id, ..bare }, vec![xrcd.usage.clone()]));
        }
        let (domain, send) = (
            &PdObject::get("pd", extras.pd)?.state,
            &CqObject::get("send_cq", init.send_cq)?.state,
        );
        let receives = kind != Kind::XrcSend;
        let recv = if receives { &CqObject::get("recv_cq", init.recv_cq)?.state } else { send };
        let shared = (receives && !init.srq.is_null())
            .then(|| SrqObject::get("srq", init.srq))
            .transpose()?
            .map(|it| &it.state);
        if shared.is_some_and(|shared| kind == Kind::Uc || shared.front.is_some()) {
            return Err(Error::invalid("UC takes no srq, and no queue pair takes one of XRC"));
        }
        let tags = shared.and_then(|shared| shared.srq.tags.as_ref());
        if tags.is_some() && kind != Kind::Rc {
            return Err(Error::invalid("only RC takes an srq that matches tags"));
        }
        let contexts =
            [("pd", &domain.context), ("send_cq", &send.cq.context), ("recv_cq", &recv.cq.context)];
        for (name, its) in
            contexts.into_iter().chain(shared.map(|shared| ("srq", &shared.srq.context)))
        {
            check_context(name, its, owner)?;
        }
        let blueprint = Blueprint {
            recv_cq: Arc::clone(tags.map_or(&recv.cq, |tags| &tags.cq)),
            strips_vlan: extras.create_flags & IBV_QP_CREATE_CVLAN_STRIPPING != 0,
            srq: shared.map(|shared| Arc::clone(&shared.srq)),
            cap: init.cap,
            signal_all: init.sq_sig_all != 0,
            hears_itself: extras.create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB == 0,
            allocator: domain.allocator(),
            ..Blueprint::bare(kind, domain.id, &send.cq)
        };
        let parents = [&domain.usage, &send.usage, &recv.usage]
            .into_iter()
            .chain(shared.map(|shared| &shared.usage));
        Ok((blueprint, parents.cloned().collect()))
    }
}

pub(super) unsafe extern "C" fn qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    pointer("use extended posting", || {
        // SAFETY: the verb's contract.
        match unsafe { QpObject::get("qp", qp)? }.state.batch {
            Some(_) => Ok(qp.cast()),
            None => {
                Err(Error::invalid("the queue pair was created without send_ops_flags").routine())
            }
        }
    })
}

pub(super) unsafe extern "C" fn modify_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the verb's contract.
    status("modify queue pair", || unsafe {
        let (attr, mask) = (input("attr", attr)?, mask.cast_unsigned());
        let meant = QpObject::get("qp", qp)?.state.meant();
        meant
            .ok_or_else(|| Error::unsupported("modifying another process's queue pair"))?
            .modify(attr, mask)?;
        if mask & IBV_QP_STATE != 0 {
            (*qp).state = attr.qp_state;
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify_qp_rate_limit(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_rate_limit_attr,
) -> c_int {
    status("limit the queue pair's rate", || {
        // SAFETY: the verb's contract.
        let (qp, attr) = unsafe { (&QpObject::get("qp", qp)?.state.qp, input("attr", attr)?) };
        known_bits("comp_mask", attr.comp_mask, 0)?;
        qp.limit_rate(attr.rate_limit, attr.max_burst_sz)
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
        let state = &QpObject::get("qp", qp)?.state;
        let own = state.meant().unwrap_or_else(|| Arc::clone(&state.qp));
        let mut current = own.query();
        if let Some(reference) = &state.reference {
            (current.qp_state, current.cur_qp_state) = (reference.qp_state(), reference.qp_state());
        }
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
    status("destroy queue pair", || unsafe { QpObject::destroy("qp", qp, QpState::undo) })
}
