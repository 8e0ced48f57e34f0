//! Taking an event: doing what it asks of the queue pair, and giving it its C form.

use std::ffi::c_int;
use std::ptr::{self, null_mut};
use std::sync::Arc;

use anyverbs_proto::cm::Reject;
use anyverbs_sys::*;
use rustix::io::Errno;

use super::channel::ChannelObject;
use super::id::Handle;
use crate::abi::boundary::{is_null, minus_one, status};
use crate::abi::object::Object;
use crate::cm::{Detail, Event, Parameters};
use crate::error::{Error, Result};
use crate::nic::Source;

type EventObject = Object<rdma_cm_event, Held>;

#[expect(dead_code, reason = "holding them is their use")]
struct Held {
    event: Event,
    /// Its id, or a request's listener, which cannot be destroyed while this is here.
    hold: Option<Hold>,
}

struct Hold(Arc<Source>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.acknowledge(1);
    }
}

impl Event {
    fn failure(&self) -> Option<Error> {
        let errno = match self.status {
            ..0 => Errno::from_raw_os_error(-self.status),
            _ => Errno::CONNREFUSED,
        };
        let error = Error::new(errno, self.reason.as_ref()?);
        // The peer's program has chosen this, and ours is told.
        Some(if self.status == Reject::CONSUMER.into() { error.routine() } else { error })
    }

    pub(super) fn with_error(self, kind: rdma_cm_event_type, Error(error): Error) -> Self {
        Self { kind, ..self }.failed(-error.errno.raw_os_error(), error.reason)
    }

    /// The result points into the event's private data.
    fn param(&self) -> rdma_cm_event__bindgen_ty_1 {
        let mut param = rdma_cm_event__bindgen_ty_1::default();
        let start = |data: &[u8]| if data.is_empty() { ptr::null() } else { data.as_ptr().cast() };
        match self.detail {
            Detail::None => {}
            Detail::Connection(ref received) | Detail::Request(_, ref received) => {
                let Parameters { ref private_data, flow_control, srq, qp_num, .. } = *received;
                param.conn = rdma_conn_param {
                    private_data: start(private_data),
                    private_data_len: private_data.len() as u8,
                    responder_resources: received.responder_resources,
                    initiator_depth: received.initiator_depth,
                    flow_control: flow_control.into(),
                    retry_count: received.retry_count,
                    rnr_retry_count: received.rnr_retry_count,
                    srq: srq.into(),
                    qp_num,
                };
            }
            Detail::Datagram { ah_attr, qp_num, qkey, private_data: ref data } => {
                let (private_data, private_data_len) = (start(data), data.len() as u8);
                param.ud = rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey };
            }
            Detail::Group { ah_attr, context, .. } => {
                let private_data = ptr::with_exposed_provenance(context);
                let (qp_num, qkey) = (0xff_ffff, RDMA_UDP_QKEY);
                param.ud =
                    rdma_ud_param { private_data, private_data_len: 0, ah_attr, qp_num, qkey };
            }
            Detail::Argument(arg) => param.arg = arg,
        }
        param
    }
}

/// Waits for the next event, and returns it with the failure that it reports.
///
/// # Safety
/// `channel` is null or live.
pub(super) unsafe fn take(
    channel: *mut rdma_event_channel,
) -> Result<(*mut rdma_cm_event, Option<Error>)> {
    // SAFETY: the caller passes a live `channel`, or null.
    let queue = Arc::clone(&unsafe { ChannelObject::get("channel", channel)? }.state.queue);
    loop {
        let (source, key) = queue.pop()?;
        let hold = Hold(source);
        // SAFETY: the hold keeps the id from being freed.
        let id = unsafe { Handle::get(hold.0.handle())? };
        let Some(event) = id.cm(|cm| Ok(cm.id(key).ok().and_then(|id| id.events.pop())))? else {
            continue;
        };
        let event = id.act_on(event);
        let mut c =
            rdma_cm_event { id: id.c, event: event.kind, status: event.status, ..<_>::default() };
        if let Detail::Request(child, _) = event.detail {
            let (contexts, channel) =
                (Arc::clone(&id.contexts), if id.is_sync.get() { null_mut() } else { channel });
            // SAFETY: the listener and the channel are live.
            let child =
                unsafe { Handle::wrap(contexts, child, channel, (*id.c).context, (*id.c).ps)? };
            (c.id, c.listen_id) = (child.c, id.c);
        }
        c.param = event.param();
        // A synchronous id keeps its last event, for which nobody must wait.
        let (failure, hold) = (event.failure(), Some(hold).filter(|_| !id.is_sync.get()));
        return Ok((EventObject::create(c, Held { event, hold }), failure));
    }
}

impl Handle<'_> {
    fn act_on(&self, event: Event) -> Event {
        match (event.kind, &event.detail) {
            (RDMA_CM_EVENT_CONNECT_RESPONSE, _) if self.qp().is_some() => {
                match self.make_ready().map(|()| self.cm(|cm| cm.establish(self.key))) {
                    // If the peer has left meanwhile, the next event says so.
                    Ok(_) => Event { kind: RDMA_CM_EVENT_ESTABLISHED, ..event },
                    Err(error) => {
                        let _ = self.cm(|cm| cm.reject(self.key, Reject::CONSUMER, &[]));
                        event.with_error(RDMA_CM_EVENT_CONNECT_ERROR, error)
                    }
                }
            }
            (RDMA_CM_EVENT_REJECTED, _) => {
                self.flush();
                event
            }
            (_, &Detail::Group { group, .. }) => match self.attached.attach(*self, group) {
                Ok(()) => event,
                Err(error) => event.with_error(RDMA_CM_EVENT_MULTICAST_ERROR, error),
            },
            _ => event,
        }
    }

    /// Ends a call: a synchronous id waits for the event, and keeps it in `id->event`.
    pub(super) fn complete(&self) -> Result<()> {
        if !self.is_sync.get() {
            return Ok(());
        }
        self.release_event();
        // SAFETY: the id and its channel are live.
        unsafe {
            let failure;
            ((*self.c).event, failure) = take((*self.c).channel)?;
            failure.map_or(Ok(()), Err)
        }
    }

    pub(super) fn release_event(&self) {
        // SAFETY: the id is live, and its event is its own.
        unsafe {
            let event = (&raw mut (*self.c).event).replace(null_mut());
            if !event.is_null() {
                ack_cm_event(event);
            }
        }
    }
}

/// An event that reports a failure leaves its sentence, as a failed verb does.
pub(super) unsafe extern "C" fn get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    // SAFETY: the program passes a live `channel` and a writable `event`, or null.
    minus_one("get a connection event", || unsafe {
        let event = event.as_mut().ok_or_else(|| is_null("event"))?;
        let failure;
        (*event, failure) = take(channel)?;
        let action = match (**event).event {
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ADDRINFO_ERROR => "resolve the address",
            RDMA_CM_EVENT_MULTICAST_ERROR => "join the group",
            RDMA_CM_EVENT_DISCONNECTED => "disconnect",
            _ => "connect",
        };
        status(action, || failure.map_or(Ok(()), Err));
        Ok(())
    })
}

pub(super) unsafe extern "C" fn ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    // SAFETY: the program passes a live `event`, or null.
    minus_one("acknowledge a connection event", || unsafe {
        EventObject::destroy("event", event, |_| Ok(()))
    })
}
