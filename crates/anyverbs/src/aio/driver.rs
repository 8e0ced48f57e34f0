//! A connection's shared state, and the work of passing its completions to futures.
//!
//! The CQ is polled by a future, by the reactor's task or by the connection manager's
//! thread. No future depends on another being polled, and nothing is woken under the lock.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::{Poll, Wake, Waker};
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::AbortHandle;

use super::keepalive;
use super::op_slab::{Deferred, OpSlab, Outcome};
use super::reactor::Reactor;
use crate::cm::Link;
use crate::{
    Buffer, Completion, CompletionQueue, Error, ErrorKind, Operation, QueuePair, Status, lock,
};

/// The resources and settings of a connection, besides its QP.
pub(super) struct Parts {
    pub(super) cq: CompletionQueue,
    /// Targets for atomics, one for each WQE of the send queue.
    pub(super) words: Vec<Buffer>,
    pub(super) recv_size: usize,
    pub(super) keepalive: Option<Duration>,
}

pub(super) struct Driver {
    /// First, so that the connection ends before its queue pair is destroyed.
    pub(super) link: Link,
    state: Mutex<State>,
    /// A permit for each free WQE of the send queue. It is closed when the connection ends.
    pub(super) send_permits: Semaphore,
    /// A permit for each message in `received`. It is closed likewise.
    pub(super) recv_permits: Semaphore,
    /// The send permits, which are held back until the connection is established.
    withheld_permits: AtomicUsize,
    pub(super) recv_size: usize,
    keepalive: OnceLock<AbortHandle>,
    reactor: Arc<Reactor>,
}

pub(super) struct State {
    pub(super) qp: QueuePair,
    cq: CompletionQueue,
    pub(super) words: Vec<Buffer>,
    pub(super) ops: OpSlab,
    pub(super) received: VecDeque<Completion>,
    /// How many futures sleep for a send permit, and for a message.
    pub(super) senders: usize,
    pub(super) receivers: usize,
    is_armed: bool,
    /// Whether a message has come since the keepalive last looked.
    pub(super) has_received: bool,
    /// Whether the CQ can no longer be polled.
    pub(super) is_abandoned: bool,
    /// The first failure, unless a disconnection came before it.
    cause: Option<Error>,
}

impl State {
    /// Whether a future sleeps while the CQ is not armed.
    pub(super) fn should_arm(&self) -> bool {
        !self.is_armed
            && (self.ops.need_event() || self.senders > 0 || self.receivers > self.received.len())
    }

    /// Keeps the first error, but replaces a flush: that can be polled before its cause.
    fn record_error(&mut self, error: Error) {
        let flushed = ErrorKind::Completion(Status::Flushed);
        if self.cause.as_ref().is_none_or(|cause| cause.kind() == flushed) {
            self.cause = Some(error);
        }
    }

    /// Recycles an atomic's result buffer now, since the next holder of its permit needs it.
    fn outcome(&mut self, completion: Completion) -> Outcome {
        let is_atomic =
            matches!(completion.operation(), Operation::FetchAdd | Operation::CompareSwap);
        if !is_atomic || completion.status() != Status::Success {
            return Outcome::Completed(completion);
        }
        let Ok(word) = completion.into_buffer() else { return Outcome::Lost };
        let value = word.first_chunk().copied().map(u64::from_ne_bytes);
        self.words.push(word);
        value.map_or(Outcome::Lost, Outcome::Word)
    }
}

impl Driver {
    pub(super) fn start(
        reactor: &Arc<Reactor>,
        link: Link,
        qp: QueuePair,
        Parts { cq, words, recv_size, keepalive }: Parts,
    ) -> crate::Result<Arc<Self>> {
        let (id, capacity) = (cq.id(), *qp.capacity());
        let driver = Arc::new(Self {
            link,
            state: Mutex::new(State {
                qp,
                cq,
                words,
                ops: OpSlab::default(),
                received: VecDeque::with_capacity(capacity.max_recv_wr as usize),
                senders: 0,
                receivers: 0,
                is_armed: false,
                has_received: false,
                is_abandoned: false,
                cause: None,
            }),
            send_permits: Semaphore::new(0),
            recv_permits: Semaphore::new(0),
            withheld_permits: AtomicUsize::new(capacity.max_send_wr as usize),
            recv_size,
            keepalive: OnceLock::new(),
            reactor: Arc::clone(reactor),
        });
        reactor.register(id, &driver)?;
        Arc::new(Observer(Arc::downgrade(&driver))).wake();
        if let Some(interval) = keepalive {
            let probes = keepalive::run(Arc::downgrade(&driver), interval);
            driver.keepalive.get_or_init(|| reactor.runtime.spawn(probes).abort_handle());
        }
        Ok(driver)
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Delivers one completion, and says whether there was one.
    pub(super) fn step(&self) -> bool {
        let mut state = self.state();
        let completion = match if state.is_abandoned { Ok(None) } else { state.cq.poll() } {
            Ok(Some(completion)) => completion,
            Ok(None) => return false,
            Err(error) => {
                drop(state);
                self.abandon(error);
                return false;
            }
        };
        let has_failed = completion.status() != Status::Success;
        if let Err(error) = completion.result()
            && (completion.status() != Status::Flushed || !self.link.has_ended())
        {
            state.record_error(error);
        }
        if !matches!(completion.operation(), Operation::Receive | Operation::ReceiveWrite) {
            let (index, outcome) = (completion.user_data() as usize, state.outcome(completion));
            let deferred = state.ops.complete(index, outcome);
            drop(state);
            deferred.finish();
            self.send_permits.add_permits(usize::from(!has_failed));
        } else if has_failed {
            drop(state);
        } else {
            state.has_received = true;
            state.received.push_back(completion);
            drop(state);
            self.recv_permits.add_permits(1);
        }
        if has_failed {
            self.link.disconnect();
        }
        true
    }

    fn drain(&self) {
        while self.step() {}
    }

    /// Arms the CQ if a future sleeps.
    pub(super) fn arm_if_needed(&self, mut state: MutexGuard<'_, State>) {
        if state.should_arm() {
            state.is_armed = true;
            let armed = state.cq.arm();
            drop(state);
            // A completion from before this raises no event.
            armed.map_or_else(|error| self.abandon(error), |()| self.drain());
        }
    }

    pub(super) fn take_event(&self) {
        self.state().is_armed = false;
        self.drain();
        self.arm_if_needed(self.state());
    }

    /// Ends the connection for this reason.
    pub(super) fn fail(&self, error: Error) {
        self.state().record_error(error);
        self.link.disconnect();
    }

    /// Also gives up on the requests in flight, whose memory stays with the queue pair.
    pub(super) fn abandon(&self, error: Error) {
        let mut state = self.state();
        state.record_error(error);
        state.is_abandoned = true;
        let deferred = state.ops.lose_all();
        drop(state);
        self.link.disconnect();
        deferred.into_iter().for_each(Deferred::finish);
    }

    /// Why `action` cannot be done on a connection that has ended.
    pub(super) fn error(&self, action: &str) -> Error {
        let failure = self.state().cause.as_ref().map(|cause| {
            Error::new(cause.kind(), action, format_args!("the connection has failed: {cause}"))
        });
        failure.unwrap_or_else(|| self.link.error(action))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let id = self.state().cq.id();
        self.reactor.deregister(id);
        self.keepalive.get().into_iter().for_each(AbortHandle::abort);
    }
}

/// A waker that applies each change of the CM state to the driver.
struct Observer(Weak<Driver>);

impl Wake for Observer {
    fn wake(self: Arc<Self>) {
        let Some(driver) = self.0.upgrade() else { return };
        let waker = Waker::from(self);
        if let Poll::Ready(Ok(())) = driver.link.poll_established("connect", &waker) {
            driver.send_permits.add_permits(driver.withheld_permits.swap(0, Ordering::Relaxed));
        }
        if driver.link.poll_end("go on", &waker).is_ready() {
            // The messages that came before the end are still to be received.
            driver.drain();
            driver.send_permits.close();
            driver.recv_permits.close();
        }
    }
}
