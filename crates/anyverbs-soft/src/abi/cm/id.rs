//! Creating, moving and destroying ids.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use anyverbs_sys::*;

use super::addrinfo::Info;
use super::channel::{self, ChannelObject};
use super::default_context::{Contexts, DefaultContext};
use super::multicast::Attachments;
use crate::abi::boundary::{is_null, minus_one};
use crate::abi::object::Object;
use crate::cm::{Id, Key, State};
use crate::error::{Error, Result};

type IdObject = Object<rdma_cm_id, IdState>;

pub(super) struct IdState {
    pub(super) contexts: Contexts,
    /// The index of the one that has its address.
    pub(super) device: Cell<usize>,
    pub(super) key: Key,
    /// Whether its calls wait for their events, on a channel that is its own.
    pub(super) is_sync: Cell<bool>,
    pub(super) path_rec: Cell<ibv_sa_path_rec>,
    /// What a listening endpoint makes each request's queue pair from.
    pub(super) template: Cell<Option<ibv_qp_init_attr>>,
    pub(super) attached: Attachments,
    pub(super) info: Mutex<Option<Info>>,
}

/// A live id. Its C structure is valid, as is each object that this points to.
#[derive(Clone, Copy)]
pub(super) struct Handle<'a> {
    pub(super) c: *mut rdma_cm_id,
    state: &'a IdState,
}

impl Deref for Handle<'_> {
    type Target = IdState;

    fn deref(&self) -> &IdState {
        self.state
    }
}

/// Runs a call on `id` that returns 0 or -1.
///
/// # Safety
/// `id` is null, or one of ours that lives meanwhile.
pub(super) unsafe fn call(
    action: &str,
    id: *mut rdma_cm_id,
    call: impl FnOnce(Handle) -> Result<()>,
) -> c_int {
    // SAFETY: the caller passes a live `id`, or null.
    minus_one(action, || call(unsafe { Handle::get(id)? }))
}

/// The same for teardown, which leaves an id that was inherited through `fork` alone.
pub(super) unsafe fn tear_down(
    action: &str,
    id: *mut rdma_cm_id,
    call: impl FnOnce(Handle) -> Result<()>,
) -> c_int {
    // SAFETY: the caller passes a live `id`, or null.
    minus_one(action, || match unsafe { IdObject::own("id", id)? } {
        Some(object) => call(Handle { c: id, state: &object.state }),
        None => Ok(()),
    })
}

impl Handle<'_> {
    /// # Safety
    /// `id` is null, or one of ours that outlives the result.
    pub(super) unsafe fn get(id: *mut rdma_cm_id) -> Result<Self> {
        // SAFETY: the caller passes a live `id`, or null.
        Ok(Self { c: id, state: &unsafe { IdObject::get("id", id)? }.state })
    }

    /// A null `channel` makes a synchronous id.
    ///
    /// # Safety
    /// `channel` is null or live.
    pub(super) unsafe fn create(
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        ps: rdma_port_space,
        qp_type: ibv_qp_type,
    ) -> Result<Self> {
        if ![RDMA_PS_TCP, RDMA_PS_UDP, RDMA_PS_IB, RDMA_PS_IPOIB].contains(&ps) {
            return Err(Error::unknown("ps", format_args!("{:#x}", ps.0)));
        }
        // SAFETY: the caller passes a live `channel`, or null.
        unsafe {
            let contexts = match channel.is_null() {
                true => DefaultContext::standard()?,
                false => Arc::clone(&ChannelObject::get("channel", channel)?.state.contexts),
            };
            let owner = &contexts[0].context;
            let nics = contexts.iter().map(|it| Arc::clone(&it.context.nic)).collect();
            let key = owner
                .device
                .cm
                .with(&owner.host, |cm| Ok(cm.create(nics, ps.0 as u16, qp_type)))?;
            Self::wrap(contexts, key, channel, context, ps)
        }
    }

    /// Gives the manager's id a C structure, or destroys it.
    ///
    /// # Safety
    /// As for [`Self::create`].
    pub(super) unsafe fn wrap(
        contexts: Contexts,
        key: Key,
        channel: *mut rdma_event_channel,
        context: *mut c_void,
        ps: rdma_port_space,
    ) -> Result<Self> {
        let (device, is_sync, path_rec, template, attached, info) = Default::default();
        let state = IdState { contexts, device, key, is_sync, path_rec, template, attached, info };
        let c = IdObject::create(rdma_cm_id { context, ps, ..Default::default() }, state);
        // SAFETY: `c` was just created, and the caller passes a live `channel` or null.
        unsafe {
            let id = Self::get(c)?;
            let ready = id.update(|_| Ok(())).and_then(|()| id.migrate(channel));
            ready.map(|()| id).inspect_err(|_| drop(id.destroy()))
        }
    }

    pub(super) fn defaults(&self) -> &DefaultContext {
        &self.contexts[self.device.get()]
    }

    pub(super) fn cm<T>(&self, call: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let owner = &self.contexts[0].context;
        owner.device.cm.with(&owner.host, call)
    }

    pub(super) fn with<T>(&self, call: impl FnOnce(&mut Id) -> Result<T>) -> Result<T> {
        self.cm(|cm| call(cm.id(self.key)?))
    }

    /// # Safety
    /// `channel` is null or live.
    unsafe fn migrate(&self, channel: *mut rdma_event_channel) -> Result<()> {
        let (is_sync, was_sync) = (channel.is_null(), self.is_sync.get());
        // SAFETY: the caller passes a live `channel`, or null. A synchronous id's channel is its
        // own.
        unsafe {
            let old = (*self.c).channel;
            if was_sync && (is_sync || channel == old) {
                return Err(Error::invalid("the id is synchronous already"));
            }
            let channel =
                if is_sync { channel::create(Arc::clone(&self.contexts))? } else { channel };
            let queue = Arc::clone(&ChannelObject::get("channel", channel)?.state.queue);
            self.with(|id| {
                (*self.c).channel = channel;
                self.is_sync.set(is_sync);
                id.events.attach(queue, self.c);
                Ok(())
            })?;
            if was_sync {
                self.release_event();
                channel::destroy_event_channel(old);
            }
        }
        Ok(())
    }

    /// # Safety
    /// The id is not used again.
    pub(super) unsafe fn destroy(self) -> Result<()> {
        let source = self.with(|id| Ok(Arc::clone(id.events.source())));
        self.cm(|cm| {
            cm.destroy(self.key);
            Ok(())
        })?;
        source.iter().for_each(|source| source.wait_for_acknowledgements());
        self.release_event();
        // SAFETY: the caller does not use the id again, and a synchronous id's channel is its own.
        unsafe {
            if self.is_sync.get() {
                channel::destroy_event_channel((*self.c).channel);
            }
            IdObject::destroy("id", self.c, |_| Ok(()))
        }
    }
}

/// The type of queue pair that goes with a port space.
pub(super) fn usual_type(ps: rdma_port_space) -> ibv_qp_type {
    if [RDMA_PS_UDP, RDMA_PS_IPOIB].contains(&ps) { IBV_QPT_UD } else { IBV_QPT_RC }
}

pub(super) unsafe extern "C" fn create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: rdma_port_space,
) -> c_int {
    // SAFETY: the program passes a live `channel` and a writable `id`, or null.
    minus_one("create an id", || unsafe {
        let id = id.as_mut().ok_or_else(|| is_null("id"))?;
        Handle::create(channel, context, ps, usual_type(ps)).map(|new| *id = new.c)
    })
}

pub(super) unsafe extern "C" fn destroy_id(id: *mut rdma_cm_id) -> c_int {
    // SAFETY: the program passes a live `id`, or null.
    unsafe { tear_down("destroy the id", id, |id| id.destroy()) }
}

pub(super) unsafe extern "C" fn migrate_id(
    id: *mut rdma_cm_id,
    channel: *mut rdma_event_channel,
) -> c_int {
    // SAFETY: the program passes a live `id` and `channel`, or null.
    unsafe { call("move the id to another channel", id, |id| id.migrate(channel)) }
}
