//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use anyverbs_sys::*;

use super::boundary::{input, output, pointer, status};
use super::cq::CqObject;
use super::domain::{PdObject, check_context};
use super::object::{Leftover, Object, Usage};
use super::xrc::XrcdObject;
use crate::device::Context;
use crate::engine::{Poller, Qp};
use crate::error::{Error, Result, known_bits};
use crate::host::Share;
use crate::limits::{CHECK, MAX_SRQ_WR};
use crate::qp::QpConfig;
use crate::types::QpType;
use crate::wq::{Srq, Tags};

pub(super) type SrqObject = Object<ibv_srq, SrqState>;

pub(super) struct SrqState {
    pub(super) srq: Arc<Srq>,
    pub(super) usage: Usage,
    pub(super) context: Arc<Context>,
    /// That of the CQ on which it completes, if it matches tags.
    pub(super) poller: Option<Arc<Poller>>,
    /// The QP that receives for it, if it is an XRC SRQ.
    pub(super) xrc: Option<Arc<Qp>>,
    _parents: Vec<Usage>,
    _share: Share,
}

impl Leftover for SrqState {
    fn release(&self) -> bool {
        self.srq.nic.events.purge(&self.srq.source);
        self.srq.release();
        true
    }
}

/// What a queue of each type is made with.
#[derive(Clone, Copy)]
enum Type<'a> {
    Basic,
    Xrc(&'a XrcdObject, &'a CqObject),
    Tagged(ibv_tm_cap, &'a CqObject),
}

const CREATE: &str = "create shared receive queue";

pub(super) unsafe extern "C" fn create_srq(
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    // SAFETY: the program passes a live `pd` and a writable `attr`, or null.
    pointer(CREATE, || unsafe { create(pd, attr, Type::Basic) })
}

pub(super) unsafe extern "C" fn create_srq_ex(
    _: *mut ibv_context,
    attr: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    // SAFETY: `attr` is null or writable as far as its mask selects, its objects are null or live,
    // and the classic attributes begin it.
    pointer(CREATE, || unsafe {
        input("srq_init_attr", attr.cast::<ibv_srq_init_attr>())?;
        let mask = (*attr).comp_mask;
        known_bits("comp_mask", mask, IBV_SRQ_INIT_ATTR_RESERVED - 1)?;
        let need = |bits: u32, fields: &str| match mask & bits == bits {
            true => Ok(()),
            false => Err(Error::invalid(format_args!("comp_mask must select {fields}"))),
        };
        need(IBV_SRQ_INIT_ATTR_PD, "pd")?;
        let has_type = mask & IBV_SRQ_INIT_ATTR_TYPE != 0;
        let of_type = match if has_type { (*attr).srq_type } else { IBV_SRQT_BASIC } {
            IBV_SRQT_BASIC => Type::Basic,
            IBV_SRQT_XRC => {
                need(IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ, "xrcd and cq")?;
                Type::Xrc(XrcdObject::get("xrcd", (*attr).xrcd)?, CqObject::get("cq", (*attr).cq)?)
            }
            IBV_SRQT_TM => {
                need(IBV_SRQ_INIT_ATTR_TM | IBV_SRQ_INIT_ATTR_CQ, "tm_cap and cq")?;
                Type::Tagged((*attr).tm_cap, CqObject::get("cq", (*attr).cq)?)
            }
            other => return Err(Error::unknown("srq_type", other.0)),
        };
        create((*attr).pd, attr.cast(), of_type)
    })
}

unsafe fn create(
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
    of_type: Type,
) -> Result<*mut ibv_srq> {
    // SAFETY: the caller passes a live `pd` and a readable `attr`, or null.
    let (domain, init, context) =
        unsafe { (&PdObject::get("pd", pd)?.state, *input("srq_init_attr", attr)?, (*pd).context) };
    CHECK.within("max_wr", init.attr.max_wr, 1..=MAX_SRQ_WR.into())?;
    let _share = domain.context.device.srqs.take(1)?;
    let (mut xrc, mut _parents) = (None, vec![domain.usage.clone()]);
    if let Type::Xrc(_, cq) | Type::Tagged(_, cq) = of_type {
        check_context("cq", &cq.state.context, &domain.context)?;
        _parents.push(cq.state.usage.clone());
    }
    let (tags, poller) = match of_type {
        Type::Tagged(sizes, cq) => {
            (Some(Tags::new(&cq.state.poller.cq, sizes)?), Some(Arc::clone(&cq.state.poller)))
        }
        _ => (None, None),
    };
    let sizes = (init.attr.max_wr, init.attr.max_sge);
    let srq = Srq::new(&domain.context.nic, domain.id, sizes, domain.allocator(), tags)?;
    if let Type::Xrc(xrcd, cq) = of_type {
        let bare = QpConfig::new(QpType::XrcSrq, domain.id, &cq.state.poller.cq);
        let config = QpConfig { srq: Some(Arc::clone(&srq)), domain: xrcd.state.domain.id, ..bare };
        xrc = Some(Qp::new(&domain.context.device.engine, config, Vec::new(), None)?);
        _parents.push(xrcd.state.usage.clone());
    }
    // SAFETY: the attributes were read above, and the verb reports the granted sizes in them.
    unsafe { (*attr).attr.max_sge = srq.max_sge };
    let source = Arc::clone(&srq.source);
    let c = ibv_srq { context, srq_context: init.srq_context, pd, ..Default::default() };
    let state = SrqState {
        srq,
        context: Arc::clone(&domain.context),
        poller,
        usage: Usage::default(),
        xrc,
        _parents,
        _share,
    };
    let handle = SrqObject::create_in(&domain.context, c, state);
    source.attach(handle);
    Ok(handle)
}

pub(super) unsafe extern "C" fn get_srq_num(srq: *mut ibv_srq, srq_num: *mut u32) -> c_int {
    // SAFETY: the program passes a live `srq` and a writable `srq_num`, or null.
    status("read the shared receive queue's number", || unsafe {
        let xrc = SrqObject::any("srq", srq)?.state.xrc.as_ref();
        let xrc = xrc.ok_or_else(|| Error::unsupported("numbers outside XRC"))?;
        output("srq_num", srq_num, xrc.config.qp_num)
    })
}

pub(super) unsafe extern "C" fn modify_srq(
    srq: *mut ibv_srq,
    attr: *mut ibv_srq_attr,
    mask: c_int,
) -> c_int {
    // SAFETY: the program passes a live `srq` and a readable `attr`, or null.
    status("modify the shared receive queue", || unsafe {
        SrqObject::get("srq", srq)?.state.srq.modify(input("srq_attr", attr)?, mask.cast_unsigned())
    })
}

pub(super) unsafe extern "C" fn query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> c_int {
    // SAFETY: the program passes a live `srq` and a writable `attr`, or null.
    status("query the shared receive queue", || unsafe {
        output("srq_attr", attr, SrqObject::get("srq", srq)?.state.srq.query())
    })
}

pub(super) unsafe extern "C" fn destroy_srq(srq: *mut ibv_srq) -> c_int {
    let undo = |SrqState { srq, usage, xrc, .. }: &SrqState| {
        usage.check_unused("queue pairs")?;
        xrc.iter().for_each(|xrc| xrc.destroy());
        srq.nic.events.purge(&srq.source);
        srq.source.wait_for_acknowledgements();
        srq.release();
        Ok(())
    };
    // SAFETY: the program passes a live `srq`, or null.
    status("destroy the shared receive queue", || unsafe { SrqObject::destroy("srq", srq, undo) })
}
