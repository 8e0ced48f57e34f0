//! The queue pair of a rail that is up, and the slices that it has in flight.
//!
//! A software device copies as it posts. So a slice is prepared under the session's lock, and
//! posted under the link's own, and two threads can copy at once on two links.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyverbs::{QueuePair, RemoteMemory, SendRequest};
use parking_lot::{ArcMutexGuard, Mutex, RawMutex};

use super::job::{Returns, Slice, Unposted};
use super::queues::Queue;
use super::window::Window;
use crate::control::message::{Direction, RailId};
use crate::layout::Segment;
use crate::ports::Port;
use crate::{Error, RailReport, Result};

/// The most requests for a slice's bytes.
pub(super) const MAX_SEGMENTS: usize = 128;
/// Marks the last request of a slice.
const LAST: u64 = 1;

pub(super) struct Link {
    sender: Arc<Mutex<Sender>>,
    pub(super) queue: Queue,
    pub(super) window: Window,
    /// With when each was posted, and its number of requests.
    slices: VecDeque<(Slice, Instant, usize)>,
    pub(super) posted_at: Instant,
    is_post_unpolled: bool,
    /// Whether the last slice had completed by the first poll after its post.
    pub(super) is_synchronous: bool,
}

struct Sender {
    /// Absent once the link has ended.
    qp: Option<QueuePair>,
    requests: Vec<SendRequest<'static>>,
    /// Of a post, for the next poll to report.
    failure: Option<Error>,
}

/// The requests of a slice. Its link can be neither used nor ended until they have been posted.
#[must_use]
pub(super) struct Batch(ArcMutexGuard<RawMutex, Sender>);

impl Batch {
    pub(super) fn post(mut self) {
        let Sender { qp, requests, failure } = &mut *self.0;
        *failure =
            qp.as_mut().and_then(|qp| qp.post_sends(requests.drain(..)).err()).map(Error::from);
    }
}

impl Link {
    pub(super) fn new(qp: QueuePair, queue: Queue, round_trip: Duration) -> Self {
        Self {
            sender: Arc::new(Mutex::new(Sender {
                qp: Some(qp),
                requests: Vec::new(),
                failure: None,
            })),
            queue,
            window: Window::new(round_trip),
            slices: VecDeque::new(),
            posted_at: Instant::now(),
            is_post_unpolled: false,
            is_synchronous: false,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        let has_room = |sender: &Sender| {
            sender.failure.is_none()
                && sender.qp.as_ref().is_some_and(|qp| qp.send_room() > MAX_SEGMENTS)
        };
        self.window.has_room() && self.sender.try_lock().is_some_and(|sender| has_room(&sender))
    }

    pub(super) fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.slices.iter().map(|(slice, ..)| slice)
    }

    /// The link [has room](Self::has_room). `flush` is our port, if the peer's is a card.
    pub(super) fn prepare(
        &mut self,
        (slice, segments): (Slice, &[Segment]),
        &Unposted { direction, region, grant, .. }: &Unposted,
        rail: RailId,
        flush: Option<&Port>,
        now: Instant,
    ) -> Batch {
        let (ours, keys) =
            (&region.ports[usize::from(rail.holder)], &grant.keys[usize::from(rail.owner)]);
        let remote = |offset: usize, len: usize| {
            let address = grant.address.wrapping_add(offset as u64);
            RemoteMemory::new(address, len as u64, keys.rkeys[offset >> keys.shift])
        };
        let request = |&Segment { local, remote: offset, len }: &Segment| match direction {
            Direction::Write => SendRequest::write(ours.range(local, len), remote(offset, len)),
            Direction::Read => SendRequest::read(ours.range(local, len), remote(offset, len)),
        };
        let mut sender = self.sender.lock_arc();
        let requests = &mut sender.requests;
        requests.extend(segments.iter().map(request));
        // A card acknowledges a WRITE before its bytes have crossed PCIe, but answers a READ only after.
        if let (Some(port), Some(last), Direction::Write) = (flush, segments.last(), direction) {
            requests.push(SendRequest::read(port.sink(), remote(last.remote, 1)));
        }
        let last = requests.pop().map(|request| request.user_data(LAST));
        requests.extend(last);
        self.window.posted(slice.range.len());
        (self.posted_at, self.is_post_unpolled) = (now, true);
        self.slices.push_back((slice, self.posted_at, segments.len()));
        Batch(sender)
    }

    /// Takes its completions, and says whether a slice has landed.
    pub(super) fn poll(
        &mut self,
        returns: &mut Returns,
        counters: &mut RailReport,
        now: Instant,
    ) -> Result<bool> {
        let before = self.slices.len();
        // The thread that is posting polls next.
        let Some(mut sender) = self.sender.try_lock().filter(|_| before > 0) else {
            return Ok(false);
        };
        sender.failure.take().map_or(Ok(()), Err)?;
        while !self.slices.is_empty()
            && let Some(completion) = self.queue.cq.poll()?
        {
            completion.result()?;
            if completion.user_data() == LAST
                && let Some((slice, since, requests)) = self.slices.pop_front()
            {
                self.window.completed(slice.range.len(), now - since);
                counters.bytes += slice.range.len() as u64;
                counters.requests += requests as u64;
                returns.push((slice, Ok(())));
            }
        }
        if std::mem::take(&mut self.is_post_unpolled) {
            self.is_synchronous = self.slices.is_empty();
        }
        Ok(self.slices.len() < before)
    }

    /// Once this returns, the device touches no memory of the slices, which are lost.
    pub(super) fn end(self, mut error: Option<Error>, returns: &mut Returns) {
        // Either this or its destruction stops the queue pair.
        let _ = self.sender.lock().qp.take().map(|mut qp| qp.set_error());
        returns.extend(self.slices.into_iter().map(|(slice, ..)| (slice, Err(error.take()))));
    }
}
