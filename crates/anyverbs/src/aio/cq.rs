//! A completion queue whose waits are futures.

use std::fmt;
use std::future::poll_fn;
use std::ops::{Deref, DerefMut};
use std::task::{Context, Poll, ready};

use tokio::io::unix::AsyncFd;
use tokio::task::coop;

use super::reactor::Events;
use super::spin::{Spin, charge};
use crate::{Completion, CompletionBatch, Error, Refused, Result};

const CREATE: &str = "make a completion queue async";

/// A [`CompletionQueue`](crate::CompletionQueue) for tokio, for queue pairs of any type that the
/// program builds itself. It dereferences to that queue.
///
/// ```
/// use anyverbs::{Device, SendRequest, aio};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> anyverbs::Result<()> {
/// let device = Device::open_best()?;
/// let pd = device.alloc_pd()?;
/// let mut cq = aio::CompletionQueue::new(device.create_cq(32)?)?;
/// let (ours, theirs) = (pd.create_qp(&cq)?, pd.create_qp(&cq)?);
/// let (our_endpoint, their_endpoint) = (ours.endpoint(), theirs.endpoint());
/// let (mut ours, mut theirs) = (ours.connect(&their_endpoint)?, theirs.connect(&our_endpoint)?);
///
/// theirs.post_recv(pd.alloc(4096)?)?;
/// ours.post_send(SendRequest::send(b"hello"))?;
/// for _ in 0..2 {
///     assert_eq!(cq.wait().await?.result()?.len, 5);
/// }
/// # Ok(())
/// # }
/// ```
pub struct CompletionQueue {
    events: AsyncFd<Events>,
    cq: crate::CompletionQueue,
    spin: Spin,
}

impl CompletionQueue {
    /// Fails outside a tokio runtime, or if `cq` [shares its channel](crate::CqBuilder::channel).
    ///
    /// # Panics
    /// If the runtime has no I/O driver.
    pub fn new(cq: crate::CompletionQueue) -> Result<Self, Refused<crate::CompletionQueue>> {
        let registered = match cq.owns_channel {
            true => Events::register(CREATE, &cq.channel()),
            false => Err(Error::invalid(CREATE, "it shares a channel with other queues")),
        };
        match registered {
            Ok((_, events)) => Ok(Self { events, cq, spin: Spin::default() }),
            Err(error) => Err(Refused::new(error, cq)),
        }
    }

    /// Waits for the next completion. Dropping the future loses none.
    #[doc(alias("next", "ibv_get_cq_event"))]
    pub async fn wait(&mut self) -> Result<Completion> {
        poll_fn(|context| self.poll_wait(context)).await
    }

    /// Like [`wait`](Self::wait), for a future or a stream that is written by hand.
    pub fn poll_wait(&mut self, context: &mut Context<'_>) -> Poll<Result<Completion>> {
        let completion = ready!(self.poll_for(context, crate::CompletionQueue::poll))?;
        charge(context, completion.moved());
        Poll::Ready(Ok(completion))
    }

    /// Waits for the device to report something, and gives [views](crate::CompletionQueue::poll_batch)
    /// of it. The batch is empty if that was only the success of [quiet](crate::SendRequest::quiet)
    /// requests.
    pub async fn wait_batch(&mut self) -> Result<CompletionBatch<'_>> {
        poll_fn(|context| self.poll_for(context, |cq| Ok(cq.has_fetched()?.then_some(())))).await?;
        Ok(CompletionBatch::new(&mut self.cq))
    }

    /// The plain queue.
    pub fn into_inner(self) -> crate::CompletionQueue {
        self.cq
    }

    fn poll_for<T>(
        &mut self,
        context: &mut Context<'_>,
        poll: impl Fn(&mut crate::CompletionQueue) -> Result<Option<T>>,
    ) -> Poll<Result<T>> {
        ready!(coop::poll_proceed(context)).made_progress();
        let mut is_armed = false;
        loop {
            if let Some(found) = ready!(self.spin.poll(context, || poll(&mut self.cq).transpose()))
            {
                return Poll::Ready(found);
            }
            if is_armed {
                let ready = ready!(self.events.poll_read_ready(context));
                let mut ready = ready.map_err(|error| Error::io("wait for an event", error))?;
                let Events(channel) = ready.get_inner();
                while channel.0.take_event()?.is_some() {}
                ready.clear_ready();
            } else {
                // A completion from before this raises no event, so another poll comes first.
                self.cq.arm()?;
            }
            is_armed = !is_armed;
        }
    }
}

impl Deref for CompletionQueue {
    type Target = crate::CompletionQueue;

    fn deref(&self) -> &Self::Target {
        &self.cq
    }
}

impl DerefMut for CompletionQueue {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.cq
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cq.fmt(f)
    }
}
