//! One send request as its future sees it: starting it from any payload, and waiting for it.

use std::future::poll_fn;
use std::sync::Arc;

use tokio::task::{coop, yield_now};

use super::Messages;
use super::payload::Outgoing;
use super::sends::{Outcome, Owner};
use crate::aio::driver::{Driver, LONGEST_STAGED, State};
use crate::aio::spin::{BUDGET_UNIT, Spin};
use crate::memory::allocate;
use crate::{Buffer, Completion, Error, Refused, Result, SendRequest, Status};

/// About a millisecond's work if the target's pages are new.
const COPY_STEP: usize = 512 << 10;

/// The error holds the operation's buffers.
pub(super) type Done<T> = Result<T, Refused<Vec<Buffer>>>;

/// A request that has its place in the order. Dropping it cancels the request.
pub(super) struct Operation<'a> {
    driver: &'a Arc<Driver<Messages>>,
    action: &'static str,
    /// Present until the outcome has been taken.
    index: Option<usize>,
}

/// Whether this task may have `len` bytes copied before it yields.
fn can_afford(len: usize) -> bool {
    len <= BUDGET_UNIT || coop::has_budget_remaining()
}

impl<'a> Operation<'a> {
    /// Starts a request on registered memory.
    #[inline]
    pub(super) fn start(
        driver: &'a Arc<Driver<Messages>>,
        action: &'static str,
        request: SendRequest<'static>,
        owner: Owner,
    ) -> Self {
        let index = driver.with(|state| enqueue(state, request, owner));
        Self { driver, action, index: Some(index) }
    }

    /// Starts `work` with any payload. It takes its place in the order at the first poll.
    #[inline]
    pub(super) async fn start_with<B: AsRef<[u8]>>(
        driver: &'a Arc<Driver<Messages>>,
        action: &'static str,
        work: SendRequest<'static>,
        payload: Outgoing<B>,
    ) -> Result<Self> {
        let bytes = match payload {
            Outgoing::Registered(source) => {
                return Ok(Self::start(driver, action, work.carrying(source), Owner::Program));
            }
            Outgoing::Message(message) if message.is_worth_lending(driver) => {
                let (bytes, lent) = message.lend();
                return Ok(Self::start(driver, action, work.carrying(bytes), Owner::Message(lent)));
            }
            Outgoing::Owned(bytes) if bytes.len() > LONGEST_STAGED => {
                return Box::pin(Self::register_elsewhere(driver, action, work, bytes)).await;
            }
            Outgoing::Message(ref message) => message,
            Outgoing::Owned(ref bytes) => &bytes[..],
            Outgoing::Borrowed(ref bytes) => bytes.as_ref(),
        };
        if bytes.len() > LONGEST_STAGED || !can_afford(bytes.len()) {
            return Box::pin(Self::copy_in_steps(driver, action, work, bytes)).await;
        }
        let index = driver.with(|state| {
            let State { core, protocol: Messages { sends, .. }, .. } = state;
            if bytes.len() <= core.queues.qp.capacity().max_inline_data as usize
                && sends.is_clear(core)
            {
                return Ok::<_, Error>(sends.post(core, work.carrying(bytes), Owner::Program));
            }
            let mut staged = core.staging.take(bytes.len())?;
            staged.append(bytes);
            Ok(enqueue(state, work.carrying(staged), Owner::Staging))
        })?;
        Ok(Self { driver, action, index: Some(index) })
    }

    fn reserve(driver: &'a Arc<Driver<Messages>>, action: &'static str) -> Self {
        let index = driver.with(|state| state.protocol.sends.reserve(&state.core));
        Self { driver, action, index: Some(index) }
    }

    fn submit(self, request: SendRequest<'static>) -> Self {
        if let Some(index) = self.index {
            self.driver.with(|state| state.protocol.sends.submit(index, request, Owner::Staging));
        }
        self
    }

    /// Has a blocking thread register long bytes, or copy them if others have them too.
    async fn register_elsewhere(
        driver: &'a Arc<Driver<Messages>>,
        action: &'static str,
        work: SendRequest<'static>,
        bytes: bytes::Bytes,
    ) -> Result<Self> {
        let (this, pd) = (Self::reserve(driver, action), driver.lock().core.staging.pd.clone());
        let register = move || match bytes.try_into_mut() {
            Ok(own) => Ok(pd.register(own)?),
            Err(shared) => {
                let mut staged = allocate(&pd, shared.len(), true)?;
                staged.copy_from_slice(&shared);
                Ok(staged)
            }
        };
        let staged = driver.reactor.offload(action, register).await?;
        Ok(this.submit(work.carrying(staged.into_inner())))
    }

    /// Copies bytes that cannot leave this task, and lets other tasks run in between.
    async fn copy_in_steps(
        driver: &'a Arc<Driver<Messages>>,
        action: &'static str,
        work: SendRequest<'static>,
        bytes: &[u8],
    ) -> Result<Self> {
        let (this, len) = (Self::reserve(driver, action), bytes.len());
        let mut staged = if len > LONGEST_STAGED {
            let pd = driver.lock().core.staging.pd.clone();
            driver.reactor.offload(action, move || allocate(&pd, len, true)).await?
        } else {
            driver.reactor.reaper.guard(driver.with(|state| state.core.staging.take(len))?)
        };
        staged.get_mut().clear();
        for piece in bytes.chunks(COPY_STEP) {
            yield_now().await;
            staged.get_mut().append(piece);
        }
        Ok(this.submit(work.carrying(staged.into_inner())))
    }

    pub(super) fn is_posted(&self) -> bool {
        self.index.is_some_and(|index| self.driver.lock().protocol.sends.is_posted(index))
    }

    /// The completion of a request that succeeded.
    #[inline]
    pub(super) async fn wait(mut self) -> Done<Completion> {
        let (driver, mut spin) = (self.driver, Spin::default());
        let index = self.index.expect("only this takes the outcome");
        let outcome = poll_fn(|context| {
            driver.poll_until(
                context,
                &mut spin,
                |state| state.protocol.sends.take(&mut state.core, index),
                |state, waker| state.protocol.sends.sleep(index, waker),
            )
        })
        .await;
        self.index = None;
        match outcome {
            Outcome::Completed(completion) if completion.status() == Status::Success => {
                Ok(completion)
            }
            failure => Err(self.explain(failure)),
        }
    }

    #[cold]
    fn explain(&self, failure: Outcome) -> Refused<Vec<Buffer>> {
        let (own, buffers) = match failure {
            // For a flush, report the connection's failure instead.
            Outcome::Completed(completion) => {
                let own =
                    completion.result().err().filter(|_| completion.status() != Status::Flushed);
                (own, completion.into_buffers())
            }
            Outcome::Refused(refused) => {
                let (error, buffers) = refused.into_parts();
                (Some(error), buffers)
            }
            Outcome::Lost(held) => (None, held.into_buffers()),
        };
        let own = own.map(|error| error.naming(self.driver.link.peer));
        Refused::new(own.unwrap_or_else(|| self.driver.error(self.action)), buffers)
    }
}

impl Drop for Operation<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(index) = self.index {
            self.driver.with(|state| state.protocol.sends.cancel(&mut state.core, index));
        }
    }
}

#[inline]
fn enqueue(state: &mut State<Messages>, request: SendRequest<'static>, owner: Owner) -> usize {
    let State { core, protocol: Messages { sends, .. }, .. } = state;
    sends.skips_turn = !can_afford(request.len());
    if sends.is_clear(core) && !sends.skips_turn {
        return sends.post(core, request, owner);
    }
    let index = sends.reserve(core);
    sends.submit(index, request, owner);
    index
}
