//! Creating completion queues and channels, and their events.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyverbs_sys::*;

use super::boundary::{input, is_null, minus_one, output, pointer, status};
use super::context::context_of;
use super::object::{Object, Usage};
use super::poll;
use crate::device::{Cq, Cqe, EventQueue, Stamps};
use crate::error::{Error, Result, known_bits};
use crate::limits::CHECK;

/// Classic queues are extended ones too, since `ibv_cq` begins `ibv_cq_ex`.
pub(super) type CqObject = Object<ibv_cq_ex, CqState>;
type ChannelObject = Object<ibv_comp_channel, Channel>;

pub(super) struct CqState {
    pub(super) cq: Arc<Cq>,
    /// What the readers read. It is touched only under the poller's lock.
    pub(super) current: Cell<Cqe>,
    pub(super) usage: Usage,
    _channel: Option<Usage>,
}

struct Channel {
    events: Arc<EventQueue<()>>,
    usage: Usage,
}

pub(super) unsafe extern "C" fn create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    pointer("create a completion channel", || {
        // SAFETY: the verb's contract.
        unsafe { context_of(context)? };
        let events = Arc::new(EventQueue::new()?);
        let channel = ibv_comp_channel { context, fd: events.fd(), refcnt: 0 };
        Ok(ChannelObject::create(channel, Channel { events, usage: Usage::default() }))
    })
}

pub(super) unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the verb's contract.
    status("destroy the completion channel", || unsafe {
        ChannelObject::get("channel", channel)?.state.usage.check_unused("completion queues")?;
        ChannelObject::destroy(channel);
        Ok(())
    })
}

const CREATE: &str = "create completion queue";

pub(super) unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: c_int,
) -> *mut ibv_cq {
    let attr = ibv_cq_init_attr_ex { cq_context, channel, ..Default::default() };
    // SAFETY: the verb's contract.
    pointer(CREATE, || unsafe { create(context, cqe.into(), comp_vector.into(), &attr) }).cast()
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the verb's contract.
    pointer(CREATE, || unsafe {
        let attr = input("cq_attr", attr)?;
        create(context, attr.cqe.into(), attr.comp_vector.into(), attr)
    })
}

unsafe fn create(
    context: *mut ibv_context,
    cqe: i64,
    comp_vector: i64,
    attr: &ibv_cq_init_attr_ex,
) -> Result<*mut ibv_cq_ex> {
    CHECK.at_most("comp_vector", comp_vector, 0_u32)?;
    let stamps = check_options(attr)?;
    // SAFETY: the verb's contract. The channel is optional.
    let (owner, channel) =
        unsafe { (context_of(context)?, attr.channel.cast::<ChannelObject>().as_ref()) };
    let channel = channel.map(|channel| &channel.state);
    let cq = Cq::new(owner, cqe, channel.map(|channel| Arc::clone(&channel.events)), stamps)?;
    let c = ibv_cq_ex {
        context,
        channel: attr.channel,
        cq_context: attr.cq_context,
        handle: cq.index,
        cqe: cqe as c_int,
        ..poll::operations()
    };
    let source = Arc::clone(&cq.source);
    let _channel = channel.map(|channel| channel.usage.clone());
    let handle = CqObject::create(
        c,
        CqState { cq, current: Cell::default(), usage: Usage::default(), _channel },
    );
    source.handle.store(handle.cast(), Relaxed);
    Ok(handle)
}

fn check_options(attr: &ibv_cq_init_attr_ex) -> Result<Stamps> {
    let wants = |flags: u32| attr.wc_flags & u64::from(flags) != 0;
    known_bits("wc_flags", attr.wc_flags, IBV_CREATE_CQ_SUP_WC_FLAGS.into())?;
    known_bits(
        "comp_mask",
        attr.comp_mask,
        IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD,
    )?;
    let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { attr.flags } else { 0 };
    known_bits(
        "flags",
        flags,
        IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN,
    )?;
    if wants(IBV_WC_EX_WITH_CVLAN | IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_TM_INFO) {
        return Err(Error::unsupported("VLAN, flow tag or tag-matching completions"));
    }
    if flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0
        || attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0
    {
        return Err(Error::unsupported("parent domains or ignoring overruns"));
    }
    Ok(Stamps {
        timestamp: wants(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP),
        wallclock: wants(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK),
    })
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the verb's contract.
    status("destroy the completion queue", || unsafe {
        let state = &CqObject::get("cq", cq)?.state;
        state.usage.check_unused("queue pairs")?;
        state.cq.destroy();
        CqObject::destroy(cq);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    status("arm the completion queue", || {
        // SAFETY: the verb's contract.
        unsafe { CqObject::get("cq", cq)? }.state.cq.arm(solicited_only != 0);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: the verb's contract. A queue lives until its events are acknowledged.
    minus_one("get a completion event", || unsafe {
        if cq.is_null() || cq_context.is_null() {
            return Err(is_null("cq or cq_context"));
        }
        let (source, ()) = ChannelObject::get("channel", channel)?.state.events.pop()?;
        let handle = source.handle.load(Relaxed).cast::<ibv_cq>();
        output("cq", cq, handle)?;
        output("cq_context", cq_context, (*handle).cq_context)
    })
}

pub(super) unsafe extern "C" fn ack_cq_events(cq: *mut ibv_cq, nevents: c_uint) {
    status("acknowledge completion events", || {
        // SAFETY: the verb's contract.
        let source = Arc::clone(&unsafe { CqObject::get("cq", cq)? }.state.cq.source);
        source.acknowledge(nevents);
        Ok(())
    });
}
