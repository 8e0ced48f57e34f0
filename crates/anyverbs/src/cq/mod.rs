//! Completion queues: where requests come back.

mod batch;
mod builder;
mod channel;
mod completion;
mod drain;
mod operation;
mod recv_info;
mod registry;
mod status;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use batch::{CompletionBatch, CompletionRef};
pub use builder::CqBuilder;
pub use channel::CompletionChannel;
pub use completion::{Completion, Transfer};
pub(crate) use drain::Requests;
pub use operation::Operation;
pub(crate) use recv_info::{DatagramHeader, Metadata, RecvInfo};
pub use recv_info::{DatagramInfo, FrameInfo, TagInfo};
use registry::Queues;
pub(crate) use registry::{Contents, Registry};
pub use status::Status;

use crate::raw::{self, Wc};
use crate::{Api, CqId, Device, Error, Result, sys};

/// How long a wait polls before it sleeps. Waking takes about as long.
const SPIN: Duration = Duration::from_micros(20);

/// Where the requests of one or more queue pairs come back, with their buffers.
///
/// Every request completes exactly once, in the order of its work queue, whether or not the device
/// was asked to signal it; only a [quiet](crate::SendRequest::quiet) one succeeds unseen. Give the
/// queue room for all that its queue pairs can have in flight, quiet requests included: one that
/// overruns is unusable.
/// The receives of a [shared queue](crate::SharedReceiveQueue) complete in the order of their
/// messages.
///
/// Its descriptor is its channel's, which is readable after a completion that it was
/// [armed](Self::arm) for.
#[doc(alias("ibv_cq", "ibv_cq_ex"))]
pub struct CompletionQueue {
    pub(crate) raw: Arc<raw::Cq>,
    pub(crate) registry: Arc<Registry>,
    device: Device,
    id: CqId,
    pub(crate) owns_channel: bool,
    queues: Queues,
    /// What the device has reported, of which the first `taken` have been handed out.
    fetched: Vec<Wc>,
    taken: usize,
    viewed: batch::Viewed,
}

impl CompletionQueue {
    /// Takes the next completion, if there is one. This never blocks.
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll"))]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        while self.has_fetched()? {
            if let Some(completion) = self.complete_next() {
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Fetches from the device unless some of the last batch is left, and says whether any is.
    #[inline(always)]
    pub(crate) fn has_fetched(&mut self) -> Result<bool> {
        if self.taken < self.fetched.len() {
            return Ok(true);
        }
        self.taken = 0;
        let code = self.raw.fetch_anew(&mut self.fetched, &mut self.queues.extras);
        // Before the update, whose own verbs would replace the error's text.
        if let Err(error) = self.raw.check_poll(code) {
            self.queues.update(&self.registry);
            return Err(error);
        }
        // After the fetch, so that every pool that has completed anything is known.
        self.queues.update(&self.registry);
        Ok(!self.fetched.is_empty())
    }

    /// Handles the next fetched CQE, which need not give a completion.
    #[inline(always)]
    fn complete_next(&mut self) -> Option<Completion> {
        let wc = self.fetched.get_mut(self.taken)?;
        match self.queues.complete_through(wc, &self.device) {
            Some((completion, is_own)) => {
                self.taken += usize::from(is_own);
                return Some(completion);
            }
            None if wc.wr_id().is_pooled() && self.queues.unpool(wc, &self.device).is_some() => {}
            None if self.queues.adopt(wc.wr_id(), &self.registry) => {}
            // Its request was quiet, its queue is gone, or the driver invented it.
            None => self.taken += 1,
        }
        None
    }

    /// Fetches more from the device, behind what is left.
    fn fetch(&mut self) -> Result<()> {
        let code = self.raw.fetch(&mut self.fetched, &mut self.queues.extras);
        let fetched = self.raw.check_poll(code);
        self.queues.update(&self.registry);
        fetched
    }

    /// Waits for the next completion. After a brief spin it sleeps, and uses no CPU.
    ///
    /// Fails at once on a queue with a [shared channel](CqBuilder::channel).
    #[doc(alias = "ibv_get_cq_event")]
    pub fn wait(&mut self) -> Result<Completion> {
        loop {
            if let Some(completion) = self.wait_timeout(Duration::MAX)? {
                return Ok(completion);
            }
        }
    }

    /// Like [`wait`](Self::wait), but gives `None` once `timeout` has passed.
    pub fn wait_timeout(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        self.wait_for(timeout, Self::poll)
    }

    /// Calls `poll` until it gives something or `timeout` has passed, and sleeps in between.
    #[inline(always)]
    fn wait_for<T>(
        &mut self,
        timeout: Duration,
        poll: impl Fn(&mut Self) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        if !self.owns_channel {
            let reason = "it shares a channel with other queues; wait on the channel instead";
            return Err(Error::invalid("wait on the completion queue", reason));
        }
        let (mut start, mut is_armed) = (None, false);
        loop {
            if let Some(found) = poll(self)? {
                return Ok(Some(found));
            }
            let waited = start.get_or_insert_with(Instant::now).elapsed();
            let Some(left) = timeout.checked_sub(waited) else { return Ok(None) };
            if is_armed {
                self.raw.channel.next_event(left)?;
                is_armed = false;
            } else if waited > SPIN {
                // A completion from before this raises no event, so another poll comes first.
                self.arm()?;
                is_armed = true;
            }
        }
    }

    /// Asks for one event on the channel at the next completion.
    ///
    /// Completions that came earlier raise none: arm, poll until empty, and only then sleep.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.raw.arm(false)
    }

    /// Like [`arm`](Self::arm), but only for a failure or a
    /// [solicited](crate::SendRequest::solicited) message.
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.raw.arm(true)
    }

    /// The channel that this queue's events go to.
    pub fn channel(&self) -> CompletionChannel {
        CompletionChannel(Arc::clone(&self.raw.channel))
    }

    /// What names this queue in events.
    pub fn id(&self) -> CqId {
        self.id
    }

    pub(crate) fn has_tag_info(&self) -> bool {
        self.queues.readers.wanted.tag_info
    }

    /// How many completions can wait to be polled.
    pub fn capacity(&self) -> u32 {
        self.raw.capacity()
    }

    /// Which verbs poll this queue.
    pub fn api(&self) -> Api {
        if self.raw.is_extended() { Api::Extended } else { Api::Classic }
    }

    /// The C object, which is valid while this handle or one of its queue pairs lives. With
    /// [`Api::Extended`] it is an `ibv_cq_ex` too.
    pub fn as_raw(&self) -> *mut sys::ibv_cq {
        self.raw.handle.get()
    }
}

impl AsFd for CompletionQueue {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.raw.channel.fd()
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("id", &self.id)
            .field("capacity", &self.capacity())
            .finish_non_exhaustive()
    }
}
