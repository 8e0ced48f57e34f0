//! The connection manager's event channels and ids.
//!
//! An id is given no queue pair, since librdmacm takes only those of the contexts that it opened.

use std::ffi::{CStr, c_int};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fmt, ptr, slice};

use anyverbs_sys::*;
use rustix::net::SocketAddrAny;

use super::{Context, Handle, Owned};
use crate::{Error, ErrorKind, Result};

const START: &str = "start the connection manager";

fn librdmacm() -> Result<&'static CmVerbs> {
    CmVerbs::system().map_err(|error| {
        Error::new(ErrorKind::Unsupported, START, format!("librdmacm cannot be loaded ({error})"))
    })
}

/// Names an id in its events. Unlike the id's address, it is never used again.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Token(usize);

/// A copy of an event that has been acknowledged.
pub(crate) struct CmEvent {
    /// For a request, that of the listener.
    pub(crate) token: Token,
    pub(crate) kind: rdma_cm_event_type,
    pub(crate) status: c_int,
    pub(crate) params: ConnParams,
    /// A request's own id, and where it comes from.
    pub(crate) request: Option<(CmId, Option<SocketAddr>)>,
}

/// The parameters in the peer's REQ or REP.
#[derive(Clone, Default)]
pub(crate) struct ConnParams {
    pub(crate) private_data: Vec<u8>,
    /// How many reads and atomics the peer may send us at once.
    pub(crate) incoming: u8,
    /// How many we may send it.
    pub(crate) outgoing: u8,
}

pub(crate) struct EventChannel {
    context: Arc<Context>,
    verbs: &'static CmVerbs,
    handle: Handle<rdma_event_channel>,
}

impl EventChannel {
    pub(crate) fn new(context: &Arc<Context>) -> Result<Self> {
        let provider = context.provider;
        let verbs = provider.extensions.map_or_else(librdmacm, |soft| Ok(soft.cm))?;
        // SAFETY: the context is open, and the channel keeps it so.
        let verb = || unsafe {
            match provider.extensions {
                Some(soft) => (soft.create_event_channel_on)(context.handle.get()),
                None => (verbs.rdma_create_event_channel)(),
            }
        };
        let handle = provider.create(START, verb)?;
        let channel = Self { context: Arc::clone(context), verbs, handle };
        rustix::io::ioctl_fionbio(channel.fd(), true).map_err(|errno| Error::io(START, errno))?;
        Ok(channel)
    }

    pub(crate) fn fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open for as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.handle.get()).fd) }
    }

    /// Takes an event, if there is one. Only one thread calls this.
    pub(crate) fn take_event(self: &Arc<Self>) -> Result<Option<CmEvent>> {
        let (provider, mut raw) = (self.context.provider, ptr::null_mut());
        // SAFETY: the channel lives.
        let result = unsafe { (self.verbs.rdma_get_cm_event)(self.handle.get(), &mut raw) };
        if !provider.got_event(result)? {
            return Ok(None);
        }
        // SAFETY: the event, its ids and its data live until the acknowledgement. Our ids are all
        // for connections, and a request's id is new.
        unsafe {
            let rdma_cm_event { id, listen_id, event: kind, status, param } = *raw;
            let is_request = kind == RDMA_CM_EVENT_CONNECT_REQUEST;
            let token = Token((*if is_request { listen_id } else { id }).context.addr());
            let rdma_conn_param { private_data, private_data_len, .. } = param.conn;
            let private_data = match private_data.is_null() {
                true => Vec::new(),
                false => {
                    slice::from_raw_parts(private_data.cast(), private_data_len.into()).to_vec()
                }
            };
            let (incoming, outgoing) = (param.conn.responder_resources, param.conn.initiator_depth);
            let request = ptr::NonNull::new(id).filter(|_| is_request).map(|handle| {
                let peer = address(&raw const (*id).route.addr.__bindgen_anon_2.dst_storage);
                (CmId::adopt(self, Handle(handle)), peer)
            });
            (self.verbs.rdma_ack_cm_event)(raw);
            let params = ConnParams { private_data, incoming, outgoing };
            Ok(Some(CmEvent { token, kind, status, params, request }))
        }
    }
}

impl Drop for EventChannel {
    fn drop(&mut self) {
        // SAFETY: every id has been destroyed, since each holds the channel.
        unsafe { (self.verbs.rdma_destroy_event_channel)(self.handle.get()) };
    }
}

/// # Safety
/// `storage` is readable.
unsafe fn address(storage: *const libc::sockaddr_storage) -> Option<SocketAddr> {
    let len = size_of::<libc::sockaddr_storage>() as u32;
    // SAFETY: `storage` points to a readable `sockaddr_storage`, which has `len` bytes.
    unsafe { SocketAddrAny::read(storage.cast(), len) }.try_into().ok()
}

fn milliseconds(time: Duration) -> c_int {
    time.as_millis().clamp(1, c_int::MAX as u128) as c_int
}

pub(crate) struct CmId {
    channel: Arc<EventChannel>,
    /// Destroying it waits for an event that is being copied.
    handle: Owned<rdma_cm_id>,
    pub(crate) token: Token,
}

/// Calls a function that takes the id first, and checks its result.
macro_rules! call {
    ($id:ident, $action:expr, $verb:ident($($argument:expr),*)) => {{
        // SAFETY: the id lives, and every pointer is to a value that outlives the call.
        let result = unsafe { ($id.channel.verbs.$verb)($id.handle.get(), $($argument),*) };
        $id.channel.context.provider.check($action, result)
    }};
}

impl CmId {
    pub(crate) fn new(channel: &Arc<EventChannel>) -> Result<Self> {
        const ACTION: &str = "create a connection's id";
        let (provider, mut id) = (channel.context.provider, ptr::null_mut());
        // SAFETY: the channel lives, and the id is new.
        unsafe {
            let create = channel.verbs.rdma_create_id;
            let result = create(channel.handle.get(), &mut id, ptr::null_mut(), RDMA_PS_TCP);
            provider.check(ACTION, result)?;
            Ok(Self::adopt(channel, provider.create(ACTION, || id)?))
        }
    }

    /// # Safety
    /// The id is on `channel`, nothing owns it, and no event of its own has been taken.
    unsafe fn adopt(channel: &Arc<EventChannel>, handle: Handle<rdma_cm_id>) -> Self {
        static NEXT: AtomicUsize = AtomicUsize::new(1);
        let token = NEXT.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the id is new, so no other thread uses it, and `context` is the program's field.
        let handle = unsafe {
            (*handle.get()).context = ptr::without_provenance_mut(token);
            Owned::new(handle, channel.verbs.rdma_destroy_id, vec![channel.clone()])
        };
        Self { channel: Arc::clone(channel), handle, token: Token(token) }
    }

    /// The name of the device that the id is bound to, if that is not the channel's.
    pub(crate) fn foreign_device(&self) -> Option<String> {
        // SAFETY: an id's context is null or open, and a device's name ends with a zero.
        let name = |context: *mut ibv_context| unsafe {
            (!context.is_null()).then(|| CStr::from_ptr((*(*context).device).name.as_ptr()))
        };
        // SAFETY: the id lives.
        let bound = name(unsafe { (*self.handle.get()).verbs })?;
        (Some(bound) != name(self.channel.context.handle.get()))
            .then(|| bound.to_string_lossy().into_owned())
    }

    /// Returns the address, with its port chosen if that was 0.
    pub(crate) fn bind(&self, action: impl fmt::Display, local: SocketAddr) -> Result<SocketAddr> {
        let mut raw = SocketAddrAny::from(local);
        call!(self, action, rdma_bind_addr(raw.as_mut_ptr().cast()))?;
        // SAFETY: the id lives.
        let port = unsafe { (self.channel.verbs.rdma_get_src_port)(self.handle.get()) };
        let mut bound = local;
        bound.set_port(u16::from_be(port));
        Ok(bound)
    }

    /// Our address and port, once it is bound.
    pub(crate) fn local_addr(&self) -> Option<SocketAddr> {
        // SAFETY: the id lives.
        unsafe { address(&raw const (*self.handle.get()).route.addr.__bindgen_anon_1.src_storage) }
    }

    pub(crate) fn listen(&self, action: impl fmt::Display, backlog: u16) -> Result<()> {
        call!(self, action, rdma_listen(backlog.into()))
    }

    pub(crate) fn resolve_addr(
        &self,
        action: &str,
        source: Option<IpAddr>,
        peer: SocketAddr,
        time: Duration,
    ) -> Result<()> {
        let mut source = source.map(|ip| {
            // A link-local address keeps the peer's scope.
            let mut source = peer;
            source.set_ip(ip);
            source.set_port(0);
            SocketAddrAny::from(source)
        });
        let source = source.as_mut().map_or(ptr::null_mut(), |it| it.as_mut_ptr().cast());
        let (mut peer, time) = (SocketAddrAny::from(peer), milliseconds(time));
        call!(self, action, rdma_resolve_addr(source, peer.as_mut_ptr().cast(), time))
    }

    /// Sets the traffic class of both directions, from which the kernel also derives the Ethernet
    /// priority. It must precede the route's resolution.
    pub(crate) fn set_traffic_class(&self, mut class: u8) -> Result<()> {
        let (level, name) = (RDMA_OPTION_ID as c_int, RDMA_OPTION_ID_TOS as c_int);
        let action = "set the traffic class";
        call!(self, action, rdma_set_option(level, name, (&raw mut class).cast(), 1))
    }

    /// Sets the timeout that a request proposes to the peer. It must precede the route's
    /// resolution.
    pub(crate) fn set_ack_timeout(&self, mut code: u8) -> Result<()> {
        let (level, name) = (RDMA_OPTION_ID as c_int, RDMA_OPTION_ID_ACK_TIMEOUT as c_int);
        call!(self, "set the timeout", rdma_set_option(level, name, (&raw mut code).cast(), 1))
    }

    pub(crate) fn resolve_route(&self, action: &str, time: Duration) -> Result<()> {
        call!(self, action, rdma_resolve_route(milliseconds(time)))
    }

    /// The attributes that take the connection's queue pair to `qp_state`, and their mask.
    pub(crate) fn qp_attr(
        &self,
        action: &str,
        qp_state: ibv_qp_state,
    ) -> Result<(ibv_qp_attr, ibv_qp_attr_mask)> {
        let (mut attr, mut mask) = (ibv_qp_attr { qp_state, ..Default::default() }, 0);
        call!(self, action, rdma_init_qp_attr(&mut attr, &mut mask))?;
        Ok((ibv_qp_attr { qp_state, ..attr }, mask.cast_unsigned()))
    }

    pub(crate) fn connect(&self, action: &str, param: rdma_conn_param, data: &[u8]) -> Result<()> {
        call!(self, action, rdma_connect(&mut carrying(param, data)))
    }

    pub(crate) fn accept(&self, action: &str, param: rdma_conn_param, data: &[u8]) -> Result<()> {
        call!(self, action, rdma_accept(&mut carrying(param, data)))
    }

    pub(crate) fn reject(&self, action: &str, data: &[u8]) -> Result<()> {
        let param = carrying(Default::default(), data);
        call!(self, action, rdma_reject(param.private_data, param.private_data_len))
    }

    pub(crate) fn establish(&self, action: &str) -> Result<()> {
        call!(self, action, rdma_establish())
    }

    pub(crate) fn disconnect(&self) -> Result<()> {
        call!(self, "disconnect", rdma_disconnect())
    }
}

fn carrying(param: rdma_conn_param, data: &[u8]) -> rdma_conn_param {
    rdma_conn_param {
        private_data: if data.is_empty() { ptr::null() } else { data.as_ptr().cast() },
        private_data_len: data.len().min(u8::MAX.into()) as u8,
        ..param
    }
}
