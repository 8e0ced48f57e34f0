//! The futures behind a connection's operations: each polls briefly, and then sleeps.

use std::future::poll_fn;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use tokio::sync::{SemaphorePermit, TryAcquireError};
use tokio::task::{coop, yield_now};

use super::driver::{Driver, State};
use super::op_slab::Outcome;
use crate::{Buffer, Completion, Refused, Result, SendRequest, Status};

/// How long a future polls before it sleeps: longer than a sleeping peer takes to answer.
const SPIN: Duration = Duration::from_micros(50);
/// How long it polls before it yields to other tasks.
const YIELD_AFTER: Duration = Duration::from_micros(2);

/// The error holds the operation's buffers.
pub(super) type Done<T> = Result<T, Refused<Vec<Buffer>>>;

impl Driver {
    /// Polls the CQ until `look` finds something, or the time is up.
    async fn spin<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let (mut start, mut last_yield) = (None, None);
        loop {
            let is_busy = self.step();
            if let Some(found) = look() {
                return Some(found);
            }
            if is_busy && start.is_none() {
                continue;
            }
            let now = Instant::now();
            if now - *start.get_or_insert(now) > SPIN {
                return None;
            }
            if now - *last_yield.get_or_insert(now) > YIELD_AFTER {
                yield_now().await;
                last_yield = None;
            }
        }
    }

    pub(super) async fn next_message(&self) -> Result<Completion> {
        coop::consume_budget().await;
        let look = || match self.recv_permits.try_acquire() {
            Err(TryAcquireError::NoPermits) => None,
            taken => Some(taken.ok()),
        };
        let permit = match self.spin(look).await {
            Some(permit) => permit,
            None => {
                let _sleeper = Sleeper::new(self, |state| &mut state.receivers);
                self.recv_permits.acquire().await.ok()
            }
        };
        // Once the connection has ended there are no permits, and messages are taken without one.
        permit.into_iter().for_each(SemaphorePermit::forget);
        let mut state = self.state();
        let message = state.received.pop_front();
        self.arm_if_needed(state);
        message.ok_or_else(|| self.error("receive"))
    }

    /// Waits, in FIFO order, for a free WQE. There is none once the connection has ended.
    pub(super) async fn send_permit(&self) -> Option<SemaphorePermit<'_>> {
        coop::consume_budget().await;
        if let Ok(permit) = self.send_permits.try_acquire() {
            return Some(permit);
        }
        let _sleeper = Sleeper::new(self, |state| &mut state.senders);
        self.send_permits.acquire().await.ok()
    }

    /// Consumes the permit only if the request is posted.
    pub(super) fn post(
        &self,
        action: &'static str,
        permit: &mut Option<SemaphorePermit<'_>>,
        request: SendRequest<'_>,
    ) -> Done<InFlight<'_>> {
        let mut state = self.state();
        if permit.is_none() || state.is_abandoned {
            drop(state);
            return Err(Refused::new(self.error(action), request.into_buffers()));
        }
        let State { ops, qp, .. } = &mut *state;
        let inserted = ops.insert(|index| qp.post_send(request.user_data(index)));
        drop(state);
        let index = Some(inserted?);
        permit.take().into_iter().for_each(SemaphorePermit::forget);
        Ok(InFlight { driver: self, action, index })
    }
}

/// Counts a future among those that only an event can wake.
struct Sleeper<'a> {
    driver: &'a Driver,
    count: fn(&mut State) -> &mut usize,
}

impl<'a> Sleeper<'a> {
    fn new(driver: &'a Driver, count: fn(&mut State) -> &mut usize) -> Self {
        let mut state = driver.state();
        *count(&mut state) += 1;
        driver.arm_if_needed(state);
        Self { driver, count }
    }
}

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        *(self.count)(&mut self.driver.state()) -= 1;
    }
}

/// A request that has been posted. Dropping it detaches the request.
pub(super) struct InFlight<'a> {
    driver: &'a Driver,
    action: &'static str,
    /// Its index in the slab, until the outcome has been taken.
    index: Option<usize>,
}

impl InFlight<'_> {
    fn take_outcome(&mut self) -> Option<Outcome> {
        let outcome = self.driver.state().ops.take_outcome(self.index?)?;
        self.index = None;
        Some(outcome)
    }

    /// Takes the outcome, or else leaves the request to the reactor.
    fn suspend(&mut self, waker: Option<&Waker>) -> Option<Outcome> {
        let (index, mut state) = (self.index?, self.driver.state());
        let outcome = state.ops.take_outcome(index);
        if outcome.is_some() {
            self.index = None;
        } else {
            state.ops.suspend(index, waker);
            self.driver.arm_if_needed(state);
        }
        outcome
    }

    /// The outcome of a request that succeeded.
    pub(super) async fn wait(mut self) -> Done<Outcome> {
        let driver = self.driver;
        let outcome = match driver.spin(|| self.take_outcome()).await {
            Some(outcome) => outcome,
            None => {
                poll_fn(|context| {
                    self.suspend(Some(context.waker())).map_or(Poll::Pending, Poll::Ready)
                })
                .await
            }
        };
        match outcome {
            Outcome::Completed(completion) if completion.status() != Status::Success => {
                // For a flush, report the connection's failure instead.
                let own =
                    completion.result().err().filter(|_| completion.status() != Status::Flushed);
                let error = own.unwrap_or_else(|| driver.error(self.action));
                Err(Refused::new(error, completion.into_buffers()))
            }
            outcome => Ok(outcome),
        }
    }
}

impl Drop for InFlight<'_> {
    fn drop(&mut self) {
        self.suspend(None);
    }
}
