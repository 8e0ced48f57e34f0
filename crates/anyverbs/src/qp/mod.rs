//! Queue pairs: connecting them, posting to them, and taking them down.

mod attributes;
mod budget;
mod builder;
mod capacity;
mod change;
mod connect;
mod counters;
mod datagram;
mod drain;
mod endpoint;
mod list;
pub mod marker;
mod migration;
mod options;
mod pacing;
mod packet;
mod payload;
mod post;
mod qp_type;
mod receive;
mod request;
mod rewind;
pub(crate) mod rules;
mod state;
mod timers;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use attributes::QpAttributes;
use budget::SendBudget;
pub use builder::QpBuilder;
pub use capacity::Capacity;
pub use change::QpChange;
pub use counters::QpCounters;
pub use endpoint::Endpoint;
pub use list::SendList;
use marker::{Connected, Rc, Transport};
pub use migration::{AltPath, MigrationState};
pub use options::ConnectOptions;
pub(crate) use payload::Part;
pub use payload::{Source, Target};
pub use qp_type::QpType;
pub use receive::RecvRequest;
pub use request::SendRequest;
use rules::Rules;
pub use state::QpState;
pub(crate) use timers::Timeouts;

use crate::cm::Link;
use crate::cq::{Contents, Registry};
use crate::datagram::Destinations;
use crate::recv_pool::PoolPoster;
use crate::slots::{self, Producer};
use crate::{Api, CompletionQueue, Device, Port, Rate, Refused, raw, sys};

/// A send queue and a receive queue, of the [transport](marker) `T`, that are pending or connected.
///
/// Dropping it abandons the requests in flight: they never complete, and their buffers are freed,
/// at the latest when their completion queue is next polled or dropped. [`drain`](Self::drain) gets
/// them back.
#[doc(alias("ibv_qp", "ibv_qp_ex"))]
pub struct QueuePair<T = Rc, S = Connected> {
    inner: Box<Inner>,
    marker: PhantomData<(T, S)>,
}

struct Inner {
    raw: raw::Qp,
    qp_type: QpType,
    device: Device,
    capacity: Capacity,
    /// The PSN of the first packet that we send.
    psn: u32,
    /// The port and the partition that it starts in.
    port: u8,
    pkey_index: u16,
    /// How many reads and atomics it offers to accept at once.
    responder_resources: u8,
    /// Kept here, since a card's limit cannot be queried.
    rate_limit: Option<Rate>,
    sends: WorkQueue,
    receives: WorkQueue,
    /// The work request of each slot of `receives`.
    recv_wrs: raw::RecvWrs,
    recv_source: RecvSource,
    budget: SendBudget,
    destinations: Destinations,
    poster: raw::Poster,
    rules: Rules,
    /// Present if it was connected by address.
    link: Option<Box<Link>>,
}

impl Inner {
    fn port(&self) -> &Port {
        self.device.port_at(self.port).unwrap_or(self.device.port())
    }
}

/// Where a queue pair's receives come from. Unless that is `Ring`, its receive ring has no room.
enum RecvSource {
    Ring,
    Datagrams(Box<PoolPoster>),
    Shared,
}

struct WorkQueue {
    slots: Producer,
    /// That of the queue's completion queue. Absent if the transport has no such queue.
    registry: Option<Arc<Registry>>,
}

impl WorkQueue {
    fn on(cq: &CompletionQueue, qp_num: u32, contents: Contents, depth: u32) -> Self {
        let registry = Arc::clone(&cq.registry);
        Self { slots: registry.open(qp_num, contents, depth), registry: Some(registry) }
    }

    fn absent() -> Self {
        Self { slots: slots::ring(0, false, 0, 0).0, registry: None }
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.link = None;
        if !self.raw.destroy() {
            let rings = [&self.sends, &self.receives].map(|queue| queue.slots.share());
            rings.into_iter().chain(self.destinations.release()).for_each(|it| self.raw.keep(it));
        }
        self.device.0.events.forget(self.raw.qp_num);
        for queue in [&self.sends, &self.receives] {
            queue.registry.iter().for_each(|registry| registry.close(&queue.slots));
        }
    }
}

impl<T: Transport, S> QueuePair<T, S> {
    /// Wraps a C object of the type `T`, and gives it no work queue yet.
    pub(crate) fn bare(raw: raw::Qp, device: &Device) -> Self {
        let inner = Box::new(Inner {
            raw,
            qp_type: T::TYPE,
            device: device.clone(),
            capacity: Capacity::of(Default::default()),
            psn: builder::random_psn(),
            port: device.port().number,
            pkey_index: 0,
            responder_resources: device.usual_responder_resources(),
            rate_limit: None,
            sends: WorkQueue::absent(),
            receives: WorkQueue::absent(),
            recv_wrs: raw::RecvWrs::new(0, 0),
            recv_source: RecvSource::Ring,
            budget: SendBudget::default(),
            destinations: Destinations::default(),
            poster: raw::Poster::default(),
            rules: Rules::default(),
            link: None,
        });
        Self { inner, marker: PhantomData }
    }

    /// Moves a new queue pair out of Reset.
    pub(crate) fn started(mut self) -> crate::Result<Self> {
        self.inner.start().map(|()| self)
    }
}

impl<T, S> QueuePair<T, S> {
    pub(crate) fn into_stage<Next>(self) -> QueuePair<T, Next> {
        QueuePair { inner: self.inner, marker: PhantomData }
    }

    /// Finishes connecting by address.
    pub(crate) fn linked(
        mut self,
        link: crate::Result<Link>,
    ) -> Result<QueuePair<T>, Refused<Self>> {
        match link {
            Ok(link) => (self.inner.port, self.inner.link) = (link.port, Some(Box::new(link))),
            Err(error) => return Err(Refused::new(error, self)),
        }
        Ok(self.into_stage())
    }

    pub(crate) fn link(&self) -> Option<&Link> {
        self.inner.link.as_deref()
    }

    pub(crate) fn device(&self) -> &Device {
        &self.inner.device
    }

    pub(crate) fn port(&self) -> &Port {
        self.inner.port()
    }

    pub(crate) fn raw_mut(&mut self) -> &mut raw::Qp {
        &mut self.inner.raw
    }

    pub(crate) fn has_srq(&self) -> bool {
        matches!(self.inner.recv_source, RecvSource::Shared)
    }

    /// The queue pair's number, which completions and events carry.
    pub fn qp_num(&self) -> u32 {
        self.inner.raw.qp_num
    }

    /// The sizes that it was created with.
    pub fn capacity(&self) -> &Capacity {
        &self.inner.capacity
    }

    /// How many more send requests can be posted before completions are polled. Polling brings it
    /// back to `max_send_wr` in the end, whether or not requests are [quiet](SendRequest::quiet).
    #[inline]
    pub fn send_room(&self) -> usize {
        let slots = &self.inner.sends.slots;
        self.inner.budget.room(slots.in_flight()).min(slots.room())
    }

    pub(crate) fn sends_in_flight(&self) -> usize {
        self.inner.sends.slots.in_flight()
    }

    /// Which verbs post its send requests.
    pub fn api(&self) -> Api {
        if self.inner.raw.is_extended() { Api::Extended } else { Api::Classic }
    }

    /// The C object, which is valid until this handle is dropped or [drained](Self::drain). With
    /// [`Api::Extended`] it is an `ibv_qp_ex` too.
    ///
    /// The library owns `wr_id`: a request posted through this pointer must not complete on a queue
    /// that is polled through the safe API.
    pub fn as_raw(&self) -> *mut sys::ibv_qp {
        self.inner.raw.as_ptr()
    }
}

impl<T, S> fmt::Debug for QueuePair<T, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("qp_num", &format_args!("{:#x}", self.qp_num()))
            .field("device", &self.inner.device.name())
            .finish_non_exhaustive()
    }
}
