//! Creating completion queues and channels, and their events.

use std::cell::Cell;
use std::ffi::{c_int, c_uint, c_void};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyverbs_sys::*;

use super::boundary::{attempt, input, is_null, minus_one, output, pointer, status};
use super::context::context_of;
use super::domain::PdObject;
use super::object::{Leftover, Object, Usage};
use super::poll;
use crate::cq::{Channel, Cq, CqOptions, Cqe};
use crate::device::Context;
use crate::engine::{Engine, Poller};
use crate::error::{Error, Result, known_bits};
use crate::extensions::PreparedWait;
use crate::limits::CHECK;

/// Classic queues are extended ones too, since `ibv_cq` begins `ibv_cq_ex`.
pub(super) type CqObject = Object<ibv_cq_ex, CqState>;
type ChannelObject = Object<ibv_comp_channel, ChannelState>;

pub(super) struct CqState {
    pub(super) poller: Arc<Poller>,
    pub(super) context: Arc<Context>,
    /// What the readers read. It is touched only under the poller's lock.
    pub(super) current: Cell<Cqe>,
    pub(super) usage: Usage,
    _parents: Vec<Usage>,
}

struct ChannelState {
    channel: Arc<Channel>,
    engine: Arc<Engine>,
    usage: Usage,
    /// How many threads are waiting for an event.
    waiters: AtomicU32,
}

impl Leftover for CqState {
    fn release(&self) -> bool {
        self.poller.abandon();
        true
    }
}

impl Leftover for ChannelState {
    /// On a card too, a thread that waits on the channel goes on waiting.
    fn release(&self) -> bool {
        self.waiters.load(SeqCst) == 0
    }
}

pub(super) unsafe extern "C" fn create_comp_channel(
    context: *mut ibv_context,
) -> *mut ibv_comp_channel {
    pointer("create a completion channel", || {
        // SAFETY: the program passes a live `context`, or null.
        let owner = unsafe { context_of(context)? };
        let channel = Arc::new(Channel::new(&owner.host)?);
        let c = ibv_comp_channel { context, fd: channel.events.fd(), refcnt: 0 };
        let state = ChannelState {
            channel,
            engine: Arc::clone(&owner.device.engine),
            usage: Usage::default(),
            waiters: 0.into(),
        };
        Ok(ChannelObject::create_in(owner, c, state))
    })
}

pub(super) unsafe extern "C" fn destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the program passes a live `channel`, or null.
    status("destroy the completion channel", || unsafe {
        ChannelObject::destroy("channel", channel, |channel| {
            channel.usage.check_unused("completion queues")
        })
    })
}

impl Drop for ChannelState {
    fn drop(&mut self) {
        self.channel.close();
    }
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
    // SAFETY: the program passes a live `context` and `channel`, or null.
    pointer(CREATE, || unsafe { create(context, cqe.into(), comp_vector.into(), &attr) }).cast()
}

pub(super) unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the program passes a live `context` and a readable `attr` whose objects are live, or
    // null.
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
    let options = check_options(attr)?;
    // SAFETY: `context` and the objects in `attr` are null or live.
    let (owner, channel, parent) = unsafe {
        let channel =
            (!attr.channel.is_null()).then(|| ChannelObject::get("channel", attr.channel));
        let parent = (attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0)
            .then(|| PdObject::get("parent_domain", attr.parent_domain));
        (context_of(context)?, channel.transpose()?, parent.transpose()?)
    };
    if parent.is_some_and(|parent| !parent.state.is_parent()) {
        return Err(Error::invalid("parent_domain is a plain protection domain"));
    }
    let channel = channel.map(|channel| &channel.state);
    let batch = Cq::reserve(cqe)?;
    let cq = Cq::new(&owner.nic, cqe, channel.map(|state| Arc::clone(&state.channel)), options)?;
    let c = ibv_cq_ex {
        context,
        channel: attr.channel,
        cq_context: attr.cq_context,
        handle: cq.index,
        cqe: cqe as c_int,
        ..poll::operations(owner.settings.traces_verbs())
    };
    let source = Arc::clone(&cq.source);
    let parents = [channel.map(|channel| &channel.usage), parent.map(|parent| &parent.state.usage)];
    let _parents = parents.into_iter().flatten().cloned().collect();
    let poller = Poller::new(&owner.device.engine, cq, batch);
    let (current, usage) = Default::default();
    let state = CqState { poller, context: Arc::clone(owner), current, usage, _parents };
    let handle = CqObject::create_in(owner, c, state);
    source.attach(handle);
    Ok(handle)
}

fn check_options(attr: &ibv_cq_init_attr_ex) -> Result<CqOptions> {
    let wants = |flags: u32| attr.wc_flags & u64::from(flags) != 0;
    known_bits("wc_flags", attr.wc_flags, IBV_CREATE_CQ_SUP_WC_FLAGS.into())?;
    let known = IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD;
    known_bits("comp_mask", attr.comp_mask, known)?;
    let flags = if attr.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { attr.flags } else { 0 };
    let known = IBV_CREATE_CQ_ATTR_SINGLE_THREADED | IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
    known_bits("flags", flags, known)?;
    Ok(CqOptions {
        overwrites: flags & IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN != 0,
        timestamp: wants(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP),
        wallclock: wants(IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK),
    })
}

pub(super) unsafe extern "C" fn destroy_cq(cq: *mut ibv_cq) -> c_int {
    // SAFETY: the program passes a live `cq`, or null.
    status("destroy the completion queue", || unsafe {
        CqObject::destroy("cq", cq, |state| {
            state
                .usage
                .check_unused("queue pairs or shared receive queues")
                .map(|()| state.poller.destroy())
        })
    })
}

pub(super) unsafe extern "C" fn resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    // SAFETY: the program passes a live `cq`, or null.
    status("resize the completion queue", || unsafe {
        CqObject::get("cq", cq)?.state.poller.resize(cqe.into())?;
        (*cq).cqe = cqe;
        Ok(())
    })
}

pub(super) unsafe extern "C" fn modify_cq(cq: *mut ibv_cq, attr: *mut ibv_modify_cq_attr) -> c_int {
    status("moderate the completion queue", || {
        // SAFETY: the program passes a live `cq` and a readable `attr`, or null.
        let (cq, attr) =
            unsafe { (&CqObject::get("cq", cq)?.state.poller.cq, input("attr", attr)?) };
        known_bits("attr_mask", attr.attr_mask, IBV_CQ_ATTR_MODERATE)?;
        if attr.attr_mask != 0 {
            let period = Duration::from_micros(attr.moderate.cq_period.into());
            cq.moderate(attr.moderate.cq_count, period);
        }
        Ok(())
    })
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    status("arm the completion queue", || {
        // SAFETY: the program passes a live `cq`, or null.
        unsafe { CqObject::get("cq", cq)? }.state.poller.arm(solicited_only != 0);
        Ok(())
    })
}

pub(super) unsafe extern "C" fn get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    // SAFETY: `channel` is null or live, and the other two are null or writable. A queue lives
    // until its events are acknowledged.
    minus_one("get a completion event", || unsafe {
        if cq.is_null() || cq_context.is_null() {
            return Err(is_null("cq or cq_context"));
        }
        let state = &ChannelObject::get("channel", channel)?.state;
        state.waiters.fetch_add(1, SeqCst);
        let event = state.channel.events.pop();
        state.waiters.fetch_sub(1, SeqCst);
        let handle = event?.0.handle::<ibv_cq>();
        output("cq", cq, handle)?;
        output("cq_context", cq_context, (*handle).cq_context)
    })
}

pub(super) unsafe fn prepare_wait(channel: *mut ibv_comp_channel) -> Option<PreparedWait> {
    // SAFETY: the caller passes a live `channel`, or null.
    let ChannelState { channel, waiters, .. } =
        &unsafe { ChannelObject::get("channel", channel) }.ok()?.state;
    let futex = NonNull::from(&channel.host.directory.waiter.0);
    waiters.fetch_add(1, SeqCst);
    let token = channel.prepare_wait();
    if token.is_none() {
        waiters.fetch_sub(1, SeqCst);
    }
    Some(PreparedWait { futex, token: token?, finish_wait })
}

unsafe fn finish_wait(channel: *mut ibv_comp_channel, token: u32) -> bool {
    let finished = attempt("get a completion event", || {
        // SAFETY: the caller passes a live `channel`, or null.
        let state = &unsafe { ChannelObject::get("channel", channel)? }.state;
        let has_event = state.channel.finish_wait(token, || {
            state.engine.serve_woken(|qp| state.channel.host.wake(qp.config.qp_num));
        });
        state.waiters.fetch_sub(1, SeqCst);
        Ok(has_event)
    });
    finished == Ok(true)
}

pub(super) unsafe extern "C" fn ack_cq_events(cq: *mut ibv_cq, nevents: c_uint) {
    status("acknowledge completion events", || {
        // SAFETY: the program passes a live `cq`, or null.
        let source = Arc::clone(&unsafe { CqObject::get("cq", cq)? }.state.poller.cq.source);
        source.acknowledge(nevents);
        Ok(())
    });
}
