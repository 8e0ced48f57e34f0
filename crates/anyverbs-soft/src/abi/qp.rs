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
use crate::cq::Cq;
use crate::device::Context;
use crate::engine::{Poller, Qp, XrcHandle};
use crate::error::{Error, Result, known_bits};
use crate::os::{Allocator, Lock};
use crate::qp::QpConfig;
use crate::types::QpType;

/// Classic queue pairs are extended ones too, since `ibv_qp` begins `ibv_qp_ex`.
pub(super) type QpObject = Object<ibv_qp_ex, QpState>;

pub(super) struct QpState {
    pub(super) qp: Arc<Qp>,
    pub(super) context: Arc<Context>,
    /// What is being built with `ibv_wr_*`, if the queue pair was made for that.
    pub(super) batch: Option<Lock<Batch>>,
    /// The queue pair that is meant, if this handle came from `ibv_open_qp`.
    pub(super) reference: Option<XrcHandle>,
    #[expect(dead_code, reason = "holding them is their use")]
    pub(super) parents: Vec<Usage>,
}

impl QpState {
    pub(super) fn into_c(self, qp_base: ibv_qp) -> *mut ibv_qp {
        let (qp, context) = (Arc::clone(&self.qp), Arc::clone(&self.context));
        let operations = post_ex::operations(context.settings.traces_verbs());
        let handle = QpObject::create_in(&context, ibv_qp_ex { qp_base, ..operations }, self);
        qp.config.source.attach(handle);
        handle.cast()
    }

    /// The queue pair that is meant, unless it is in another process.
    fn target(&self) -> Option<Arc<Qp>> {
        self.reference
            .as_ref()
            .map_or_else(|| Some(Arc::clone(&self.qp)), |it| it.local(&self.context.device.engine))
    }

    fn undo(&self) -> Result<()> {
        let qp = &self.qp;
        if let Some(group) = self.context.host.any_group_of(qp.config.qp_num) {
            return Err(Error::new(Errno::BUSY, format_args!("it is still attached to {group}")));
        }
        if qp.any_flow().is_some() {
            return Err(Error::new(Errno::BUSY, "flows still steer to it"));
        }
        qp.release_handle();
        self.context.events.purge(&qp.config.source);
        qp.config.source.wait_for_acknowledgements();
        // An XRC receive queue pair has no queues of the program's, and may live on.
        if qp.config.qp_type != QpType::XrcRecv {
            qp.purge_completions();
            qp.free_queues();
        }
        Ok(())
    }
}

impl Leftover for QpState {
    fn release(&self) -> bool {
        self.context.events.purge(&self.qp.config.source);
        if self.qp.config.qp_type != QpType::XrcRecv {
            self.qp.free_queues();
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
    // SAFETY: the program passes a live `pd` and a writable `attr` whose objects are live, or null.
    pointer(CREATE, || unsafe {
        create(input("pd", pd)?.context, attr, &Extras { pd, ..Extras::default() })
    })
}

pub(super) unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    attr: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    // SAFETY: `context` is null or live. `attr` is null or writable as far as its mask selects, its
    // objects are null or live, and the classic attributes begin it.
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
    // SAFETY: the caller passes a live `context` and a readable `attr`, or null.
    let (owner, init) = unsafe { (context_of(context)?, *input("qp_init_attr", attr)?) };
    let qp_type = QpType::of(init.qp_type).ok_or_else(|| match init.qp_type {
        IBV_QPT_DRIVER => Error::unsupported("drivers' own queue pairs"),
        other => Error::unknown("qp_type", other.0),
    })?;
    if qp_type == QpType::Raw && owner.fabric.is_infiniband {
        return Err(Error::unsupported("raw-packet queue pairs on InfiniBand"));
    }
    let stripping = if qp_type == QpType::Raw { IBV_QP_CREATE_CVLAN_STRIPPING } else { 0 };
    if let flags @ 1.. = extras.create_flags & !(IBV_QP_CREATE_BLOCK_SELF_MCAST_LB | stripping) {
        return Err(Error::unsupported(format_args!("the create_flags {flags:#x}")));
    }
    if let operations @ 1.. = extras.send_ops_flags.unwrap_or(0) & !post_ex::send_ops_flags(qp_type)
    {
        return Err(Error::unsupported(format_args!(
            "the send_ops_flags {operations:#x} on {} queue pair",
            qp_type.name()
        )));
    }
    // SAFETY: the objects in `init` and `extras` are null or live.
    let Parts { config, pollers, allocator, parents } =
        unsafe { gather_parts(owner, qp_type, &init, extras)? };
    let qp = Qp::new(&owner.device.engine, config, pollers, allocator.as_ref())?;
    let batch = extras
        .send_ops_flags
        .map(|_| Batch::new(&qp, allocator))
        .transpose()
        .inspect_err(|_| qp.destroy())?;
    // SAFETY: the attributes were read above, and the verb reports the granted sizes in them.
    unsafe { (*attr).cap = qp.config.cap };
    let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, qp_type, .. } = init;
    let (pd, qp_num) = (extras.pd, qp.config.qp_num);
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
    Ok(QpState {
        qp,
        context: Arc::clone(owner),
        batch: batch.map(Lock::new),
        reference: None,
        parents,
    }
    .into_c(c))
}

/// What a queue pair is made from.
struct Parts {
    config: QpConfig,
    pollers: Vec<Arc<Poller>>,
    allocator: Option<Allocator>,
    parents: Vec<Usage>,
}

/// Finds the objects that a queue pair of `qp_type` is made from, and takes a hold on each.
unsafe fn gather_parts(
    owner: &Arc<Context>,
    qp_type: QpType,
    init: &ibv_qp_init_attr,
    extras: &Extras,
) -> Result<Parts> {
    // SAFETY: the objects in `init` and `extras` are null or live.
    unsafe {
        if qp_type == QpType::XrcRecv {
            let xrcd = &XrcdObject::get("xrcd", extras.xrcd)?.state;
            let config = QpConfig {
                domain: xrcd.domain.id,
                ..QpConfig::new(qp_type, 0, &Cq::unused(&owner.nic))
            };
            return Ok(Parts {
                config,
                pollers: Vec::new(),
                allocator: None,
                parents: vec![xrcd.usage.clone()],
            });
        }
        let domain = &PdObject::get("pd", extras.pd)?.state;
        let send = &CqObject::get("send_cq", init.send_cq)?.state;
        let receives = qp_type != QpType::XrcSend;
        let recv = if receives { &CqObject::get("recv_cq", init.recv_cq)?.state } else { send };
        let shared = (receives && !init.srq.is_null())
            .then(|| SrqObject::get("srq", init.srq))
            .transpose()?
            .map(|it| &it.state);
        if shared.is_some_and(|shared| qp_type == QpType::Uc || shared.xrc.is_some()) {
            return Err(Error::invalid("UC takes no srq, and no queue pair takes one of XRC"));
        }
        let tags = shared.and_then(|shared| shared.srq.tags.as_ref());
        if tags.is_some() && qp_type != QpType::Rc {
            return Err(Error::invalid("only RC takes an srq that matches tags"));
        }
        let contexts =
            [("pd", &domain.context), ("send_cq", &send.context), ("recv_cq", &recv.context)];
        for (name, its) in contexts.into_iter().chain(shared.map(|shared| ("srq", &shared.context)))
        {
            check_context(name, its, owner)?;
        }
        let recv_poller = shared.and_then(|shared| shared.poller.as_ref()).unwrap_or(&recv.poller);
        let mut pollers = vec![Arc::clone(&send.poller), Arc::clone(recv_poller)];
        pollers.dedup_by(|one, other| Arc::ptr_eq(one, other));
        let config = QpConfig {
            recv_cq: Arc::clone(&recv_poller.cq),
            strips_vlan: extras.create_flags & IBV_QP_CREATE_CVLAN_STRIPPING != 0,
            srq: shared.map(|shared| Arc::clone(&shared.srq)),
            cap: init.cap,
            signal_all: init.sq_sig_all != 0,
            loops_multicast: extras.create_flags & IBV_QP_CREATE_BLOCK_SELF_MCAST_LB == 0,
            ..QpConfig::new(qp_type, domain.id, &send.poller.cq)
        };
        let parents = [&domain.usage, &send.usage, &recv.usage]
            .into_iter()
            .chain(shared.map(|shared| &shared.usage));
        Ok(Parts {
            config,
            pollers,
            allocator: domain.allocator(),
            parents: parents.cloned().collect(),
        })
    }
}

pub(super) unsafe extern "C" fn qp_to_qp_ex(qp: *mut ibv_qp) -> *mut ibv_qp_ex {
    pointer("use extended posting", || {
        // SAFETY: the program passes a live `qp`, or null.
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
    // SAFETY: the program passes a live `qp` and a readable `attr`, or null.
    status("modify queue pair", || unsafe {
        let (attr, mask) = (input("attr", attr)?, mask.cast_unsigned());
        let target = QpObject::get("qp", qp)?.state.target();
        target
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
        // SAFETY: the program passes a live `qp` and a readable `attr`, or null.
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
    // SAFETY: the program passes a live `qp` and a writable `attr` and `init_attr`, or null.
    status("query queue pair", || unsafe {
        let state = &QpObject::get("qp", qp)?.state;
        let own = state.target().unwrap_or_else(|| Arc::clone(&state.qp));
        let mut current = own.query();
        if let Some(reference) = &state.reference {
            (current.qp_state, current.cur_qp_state) = (reference.qp_state(), reference.qp_state());
        }
        if mask.cast_unsigned() & IBV_QP_STATE != 0 {
            (*qp).state = current.qp_state;
        }
        let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = *qp;
        let (cap, sq_sig_all) = (own.config.cap, own.config.signal_all.into());
        output("attr", attr, current)?;
        let init = ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all };
        output("init_attr", init_attr, init)
    })
}

pub(super) unsafe extern "C" fn destroy_qp(qp: *mut ibv_qp) -> c_int {
    // SAFETY: the program passes a live `qp`, or null.
    status("destroy queue pair", || unsafe { QpObject::destroy("qp", qp, QpState::undo) })
}

pub(super) unsafe fn trim_receives(qp: *mut ibv_qp) {
    // SAFETY: the caller passes a live `qp`, or null.
    if let Ok(qp) = unsafe { QpObject::get("qp", qp) } {
        qp.state.qp.trim_receives();
    }
}
