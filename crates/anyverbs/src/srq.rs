//! Shared receive queues: one stock of receives for many queue pairs.
#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use anyverbs_proto::limits::Checker;

use crate::marker::{Rc, Receives, Transport, XrcRecv};
use crate::qp::rules::Posted;
use crate::raw::{Srq, SrqKind};
use crate::recv_pool::{Pool, PoolPoster};
use crate::sys::{ibv_srq, ibv_srq_attr};
use crate::tags::Tags;
use crate::{
    Buffer, Completion, CompletionQueue, Device, Error, ErrorKind, ProtectionDomain, QpType,
    RecvRequest, Refused, Result, SrqId, XrcDomain,
};

const NAME: &str = "the shared receive queue";

/// Receives for any number of queue pairs of the [transport](crate::marker) `T`.
///
/// Each completes on the completion queue of the [queue pair](Completion::qp_num) that took it, so
/// they come back in any order, and perhaps on several threads. Each thread posts through a clone
/// of its own. The queue lives until its last clone and its last queue pair are dropped.
///
/// [Drain](crate::QueuePair::drain) a queue pair rather than drop it. A device may discard the
/// completions that a dropped one had not handed out, and those receives then keep their room until
/// this queue is [drained](Self::drain) or dropped. So do those that an overrun loses.
///
/// ```
/// # use anyverbs::*;
/// # let device = Device::open_best()?;
/// # let pd = device.alloc_pd()?;
/// # let (client_cq, mut cq) = (device.create_cq(16)?, device.create_cq(16)?);
/// let mut srq = pd.srq_builder(16).build()?;
/// srq.post_recvs(pd.alloc(16 * 256)?.into_chunks(256))?;
/// let server = pd.qp_builder(&cq).srq(&srq).build()?;
/// # let client = pd.create_qp(&client_cq)?;
/// # let (to_client, to_server) = (client.endpoint(), server.endpoint());
/// # let (mut client, server) = (client.connect(&to_server)?, server.connect(&to_client)?);
///
/// client.post_send(SendRequest::send(b"hello"))?;
/// let message = cq.wait()?;
/// assert_eq!(message.qp_num(), server.qp_num());
/// srq.post_recv(message.into_buffer()?)?;
/// # Ok::<(), Error>(())
/// ```
#[doc(alias = "ibv_srq")]
pub struct SharedReceiveQueue<T = Rc> {
    pub(crate) raw: Arc<Srq>,
    pool_poster: Box<PoolPoster>,
    pub(crate) tags: Option<Arc<Tags>>,
    pub(crate) device: Device,
    id: SrqId,
    transport: PhantomData<T>,
}

impl<T> SharedReceiveQueue<T> {
    /// Posts one receive. On failure the error holds its buffers.
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_recv(&mut self, request: impl Into<RecvRequest>) -> Posted {
        self.post_recvs([request])
    }

    /// Posts a batch of receives. If one is bad or there is no [room](Self::recv_room), none is
    /// posted. The error holds the buffers of those that were not.
    pub fn post_recvs(&mut self, requests: impl IntoIterator<Item: Into<RecvRequest>>) -> Posted {
        // SAFETY: the pool was made for this queue.
        unsafe { self.pool_poster.post(&*self.raw, requests) }
    }

    /// Posts again, as one batch, the receives that were polled as [views](crate::CompletionRef) on
    /// any thread, and returns their number. See
    /// [`QueuePair::repost_recvs`](crate::QueuePair::repost_recvs).
    pub fn repost_recvs(&mut self) -> Result<usize, Refused<Vec<Buffer>>> {
        // SAFETY: the pool was made for this queue.
        unsafe { self.pool_poster.repost(&*self.raw) }
    }

    /// How many more receives can be posted before completions are polled.
    pub fn recv_room(&self) -> usize {
        self.pool().room()
    }

    /// How many receives can be in flight.
    pub fn capacity(&self) -> u32 {
        self.pool_poster.depth()
    }

    /// Asks for one [`SrqLimitReached`](crate::EventKind::SrqLimitReached) when a message leaves
    /// fewer than `limit` receives. After that, post more and arm it again. A limit of 0 disarms
    /// it.
    #[doc(alias("ibv_modify_srq", "srq_limit"))]
    pub fn arm(&self, limit: u32) -> Result<()> {
        const ACTION: &str = "arm the shared receive queue";
        let checked = Checker("its capacity").at_most("the limit", limit, self.capacity());
        checked.map_err(|reason| Error::invalid(ACTION, reason))?;
        self.raw.set_limit(ACTION, limit)
    }

    /// Destroys the queue, and returns every receive that has not been polled, oldest first, as
    /// [flushed](crate::Status::Flushed). Tagged ones come last. Fails while it has a queue pair or
    /// another clone.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn drain(mut self) -> Result<Vec<Completion>, Refused<Self>> {
        const ACTION: &str = "drain the shared receive queue";
        let others = Arc::strong_count(&self.raw) - 1;
        let busy = || {
            let reason = format!("{others} queue pairs or clones still use it");
            Err(Error::new(ErrorKind::Busy, ACTION, reason))
        };
        match Arc::get_mut(&mut self.raw).map_or_else(busy, |raw| raw.destroy(ACTION)) {
            Ok(()) => Ok(self.pools().flat_map(|pool| pool.flush(&self.device)).collect()),
            Err(error) => Err(Refused::new(error, self)),
        }
    }

    /// What names this queue in events.
    pub fn id(&self) -> SrqId {
        self.id
    }

    /// The C object, which is valid while this handle or one of its queue pairs lives. The library
    /// owns `wr_id`, as [for a queue pair](crate::QueuePair::as_raw).
    pub fn as_raw(&self) -> *mut ibv_srq {
        self.raw.as_ptr()
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool_poster.pool
    }

    fn pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        [self.pool()].into_iter().chain(self.tags.iter().map(|tags| &tags.pool))
    }
}

impl SharedReceiveQueue<XrcRecv> {
    /// The number by which senders [name](crate::SendRequest::via_srq) this queue.
    #[doc(alias = "ibv_get_srq_num")]
    pub fn srq_num(&self) -> u32 {
        self.raw.number
    }
}

impl<T> Clone for SharedReceiveQueue<T> {
    fn clone(&self) -> Self {
        let (raw, tags) = (Arc::clone(&self.raw), self.tags.clone());
        Self {
            raw,
            pool_poster: self.pool_poster.clone(),
            tags,
            device: self.device.clone(),
            ..*self
        }
    }
}

impl<T> fmt::Debug for SharedReceiveQueue<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("id", &self.id)
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}

/// Describes a [`SharedReceiveQueue`]. [`ProtectionDomain::srq_builder`] makes one, and
/// [`XrcDomain::srq_builder`] one for XRC.
#[derive(Debug)]
#[must_use]
pub struct SrqBuilder<'a, T = Rc> {
    pd: &'a ProtectionDomain,
    xrc: Option<(&'a XrcDomain, &'a CompletionQueue)>,
    tags: Option<(&'a CompletionQueue, u32)>,
    capacity: u32,
    max_sge: u32,
    transport: PhantomData<T>,
}

impl ProtectionDomain {
    /// Describes a shared receive queue with room for `capacity` receives. Its transport is
    /// inferred from the queue pairs that [use](crate::QpBuilder::srq) it.
    pub fn srq_builder<T: Receives>(&self, capacity: u32) -> SrqBuilder<'_, T> {
        SrqBuilder::new(self, None, capacity)
    }
}

impl<'a, T: Transport> SrqBuilder<'a, T> {
    pub(crate) fn new(
        pd: &'a ProtectionDomain,
        xrc: Option<(&'a XrcDomain, &'a CompletionQueue)>,
        capacity: u32,
    ) -> Self {
        Self { pd, xrc, tags: None, capacity, max_sge: 1, transport: PhantomData }
    }

    /// How many buffers a receive can have. The default is 1.
    pub fn max_sge(self, max_sge: u32) -> Self {
        Self { max_sge, ..self }
    }

    /// Creates the queue.
    #[doc(alias("ibv_create_srq", "ibv_create_srq_ex"))]
    pub fn build(self) -> Result<SharedReceiveQueue<T>> {
        let Self { pd, xrc, tags, capacity, max_sge, transport } = self;
        let (device, has_headers) = (pd.device.clone(), T::TYPE == QpType::Ud);
        let (check, limits, headers) = (device.checker(), device.limits(), has_headers.into());
        device.require(limits.max_srq > 0, Srq::CREATE, "shared receive queues")?;
        let most_sge = limits.max_srq_sge.saturating_sub(headers);
        check
            .within("max_wr", capacity, 1..=limits.max_srq_wr.into())
            .and_then(|()| check.within("max_sge", max_sge, 1..=most_sge.into()))
            .map_err(|reason| Error::invalid(Srq::CREATE, reason))?;
        let (names, id) = ((NAME, "its capacity"), SrqId::unique());
        let (pool_poster, memory_owner) =
            PoolPoster::new(pd, names, (capacity, max_sge), has_headers)?;
        let attr = ibv_srq_attr { max_wr: capacity, max_sge: max_sge + headers, srq_limit: 0 };
        let (mut memory_owners, mut list, mut kind) = (vec![memory_owner], None, SrqKind::Basic);
        if let Some((domain, cq)) = xrc {
            kind = SrqKind::Xrc(&domain.raw, &cq.raw);
        } else if let Some((cq, max_tags)) = tags {
            let (tags, memory_owner) = Tags::new(pd, cq, max_tags)?;
            memory_owners.push(memory_owner);
            (kind, list) = (SrqKind::TagMatching(tags.cap, &cq.raw), Some(Arc::new(tags)));
        }
        let raw = Arc::new(Srq::new(&pd.raw, kind, id, attr, memory_owners)?);
        let pool_poster = Box::new(pool_poster);
        let srq = SharedReceiveQueue { raw, pool_poster, tags: list, device, id, transport };
        if let Some(cq) = xrc.map(|(_, cq)| cq).or(tags.map(|(cq, _)| cq)) {
            srq.pools().for_each(|pool| cq.registry.admit(pool));
        }
        Ok(srq)
    }
}

impl<'a> SrqBuilder<'a, Rc> {
    /// Has the device match messages to up to `max_tags`
    /// [tagged receives](SharedReceiveQueue::post_tagged_recv), as MPI does. Each message begins
    /// with a [`TagHeader`](crate::TagHeader), and one that matches none takes an ordinary receive.
    ///
    /// Every receive completes on `cq`, which must have [`tag_info`](crate::CqBuilder::tag_info)
    /// and be its queue pairs' too. Give that room for three entries for each tagged receive, and
    /// one for each cancellation and each [report](SharedReceiveQueue::sync_unexpected).
    ///
    /// ```
    /// # use anyverbs::*;
    /// # let device = Device::open("soft0")?;
    /// # let (pd, client_cq) = (device.alloc_pd()?, device.create_cq(16)?);
    /// let mut cq = device.cq_builder(256).tag_info(true).build()?;
    /// let mut srq = pd.srq_builder(16).tag_matching(&cq, 64).build()?;
    /// srq.post_recv(pd.alloc(4096)?)?;
    /// srq.post_tagged_recv(0x700, !0xff, pd.alloc(4096)?)?;
    /// let server = pd.qp_builder(&cq).srq(&srq).build()?;
    /// # let client = pd.create_qp(&client_cq)?;
    /// # let (to_client, to_server) = (client.endpoint(), server.endpoint());
    /// # let (mut client, _server) = (client.connect(&to_server)?, server.connect(&to_client)?);
    ///
    /// let mut message = [0; 21];
    /// let header = TagHeader::Eager { tag: 0x742, context: 0 }.write(&mut message)?;
    /// message[header..].copy_from_slice(b"hello");
    /// client.post_send(SendRequest::send(message))?;
    ///
    /// let received = cq.wait()?;
    /// assert_eq!(received.tag_info().unwrap().tag, 0x742);
    /// assert_eq!(&received.into_buffer()?[..], b"hello");
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("IBV_SRQT_TM", "ibv_tm_cap"))]
    pub fn tag_matching(self, cq: &'a CompletionQueue, max_tags: u32) -> Self {
        Self { tags: Some((cq, max_tags)), ..self }
    }
}
