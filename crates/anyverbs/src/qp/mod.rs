//! Queue pairs: connecting them, posting to them, and taking them down.

mod builder;
mod connect;
mod endpoint;
pub mod marker;
mod post;
mod request;
mod state;

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

pub use builder::{Capacity, QpBuilder};
pub use connect::ConnectOptions;
pub use endpoint::Endpoint;
use marker::{Connected, Rc};
pub use request::{RecvRequest, SendRequest, Source, Target};
pub use state::QpState;

use crate::cq::Registry;
use crate::slots::Producer;
use crate::{Api, Device, raw, sys};

/// A send queue and a receive queue, of the transport `T`, that are pending or connected.
///
/// Dropping it abandons the requests in flight: they never complete, and their buffers are freed
/// when their completion queue is next polled or dropped. [`drain`](Self::drain) gets them back.
#[doc(alias("ibv_qp", "ibv_qp_ex"))]
pub struct QueuePair<T = Rc, S = Connected> {
    inner: Box<Inner>,
    marker: PhantomData<(T, S)>,
}

struct Inner {
    raw: raw::Qp,
    device: Device,
    capacity: Capacity,
    /// The PSN of the first packet that we send.
    psn: u32,
    sends: WorkQueue,
    receives: WorkQueue,
    /// How many send requests have been posted since the last batch that ended in a signal.
    unsignaled: usize,
    poster: raw::Poster,
    rules: post::Rules,
}

struct WorkQueue {
    slots: Producer,
    /// That of the queue's completion queue.
    registry: Arc<Registry>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        let is_destroyed = self.raw.destroy();
        for queue in [&self.sends, &self.receives] {
            if !is_destroyed {
                queue.slots.leak();
            }
            queue.registry.close(&queue.slots);
        }
    }
}

impl<T, S> QueuePair<T, S> {
    fn into_stage<Next>(self) -> QueuePair<T, Next> {
        QueuePair { inner: self.inner, marker: PhantomData }
    }

    /// The queue pair's number, which completions and events carry.
    pub fn qp_num(&self) -> u32 {
        self.inner.raw.qp_num
    }

    /// The sizes that it was created with.
    pub fn capacity(&self) -> &Capacity {
        &self.inner.capacity
    }

    /// How many more send requests can be posted before completions are polled.
    #[inline]
    pub fn send_room(&self) -> usize {
        self.inner.sends.slots.room()
    }

    /// How many more receives can be posted before completions are polled.
    #[inline]
    pub fn recv_room(&self) -> usize {
        self.inner.receives.slots.room()
    }

    /// Which verbs post its send requests.
    pub fn api(&self) -> Api {
        if self.inner.raw.is_extended() { Api::Extended } else { Api::Classic }
    }

    /// The C object, which is valid while this handle lives. With [`Api::Extended`] it is an
    /// `ibv_qp_ex` too.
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
