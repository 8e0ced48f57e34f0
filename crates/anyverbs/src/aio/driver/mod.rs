//! What connections and streams share: a QP under a lock, and the ways in which it is driven.
//!
//! The CQ is polled by a future, by the reactor's task, by the connection manager's thread or by
//! the reaper. A request that is ready goes on without its future, and nothing is woken under the lock.

mod deferred;
mod handle;
mod keepalive;
mod lifecycle;
mod queues;
mod staging;
mod state;
mod upkeep;

use std::future::poll_fn;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use deferred::Action;
pub(super) use deferred::Sleepers;
pub(super) use handle::Handle;
pub use queues::Counters;
use queues::Queues;
pub(super) use staging::LONGEST_STAGED;
use staging::Staging;
pub(super) use state::{Core, Protocol, State};
use tokio::task::{AbortHandle, coop};

use super::reactor::{Driven, Reactor};
use super::spin::{Spin, charge};
use crate::cm::Link;
use crate::marker::{Pending, Rc};
use crate::trace::event;
use crate::{CompletionQueue, Error, ProtectionDomain, QueuePair, Result, lock};

/// A connection's resources, before its handshake.
pub(super) struct Parts {
    pub(super) qp: QueuePair<Rc, Pending>,
    pub(super) cq: CompletionQueue,
    pub(super) pd: ProtectionDomain,
    pub(super) keepalive: Option<Duration>,
}

pub(super) struct Driver<P> {
    /// First, so that the connection ends before its queue pair is destroyed.
    pub(super) link: Link,
    state: Mutex<State<P>>,
    keepalive: OnceLock<AbortHandle>,
    pub(super) reactor: Arc<Reactor>,
}

impl<P: Protocol> Driver<P> {
    pub(super) fn start(
        reactor: &Arc<Reactor>,
        link: Link,
        Parts { qp, cq, pd, keepalive }: Parts,
        protocol: P,
    ) -> Result<Handle<P>> {
        let id = cq.id();
        let core = Core {
            queues: Queues::new(qp.into_stage(), cq),
            life: Default::default(),
            staging: Staging::new(pd),
            later: Default::default(),
        };
        let state =
            Mutex::new(State { core, protocol, activity: Default::default(), is_armed: false });
        let driver = Arc::new(Self {
            link,
            state,
            keepalive: OnceLock::new(),
            reactor: Arc::clone(reactor),
        });
        reactor.register(id, Arc::<Self>::downgrade(&driver))?;
        driver.link.linger();
        Arc::new(Observer(Arc::downgrade(&driver))).wake();
        if let Some(interval) = keepalive {
            let probes = keepalive::run(Arc::downgrade(&driver), interval);
            driver.keepalive.get_or_init(|| reactor.runtime.spawn(probes).abort_handle());
        }
        Ok(Handle(Some(driver)))
    }

    /// The state, to look at. A change goes through [`Self::with`].
    pub(super) fn lock(&self) -> MutexGuard<'_, State<P>> {
        lock(&self.state)
    }

    /// Runs `work` under the lock, and then all that follows from it.
    #[inline]
    pub(super) fn with<T>(self: &Arc<Self>, work: impl FnOnce(&mut State<P>) -> T) -> T {
        let mut state = self.lock();
        let result = work(&mut state);
        state.follow_up();
        if !state.core.later.0.is_empty() {
            self.finish(state);
        }
        result
    }

    #[inline(never)]
    fn finish(self: &Arc<Self>, mut state: MutexGuard<'_, State<P>>) {
        let actions = mem::take(&mut state.core.later.0);
        drop(state);
        for action in actions {
            match action {
                Action::Wake(waker) => waker.wake(),
                Action::Drop(value) => drop(value),
                Action::Deregister(regions) => self.reactor.reaper.discard(regions),
                Action::SendDreq if self.link.send_disconnect() => {}
                Action::SendDreq | Action::Disconnect => self.disconnect(),
                Action::StartUpkeep => {
                    _ = self.reactor.runtime.spawn(upkeep::run(Arc::downgrade(self)))
                }
            }
        }
    }

    /// Moves the QP to Error, and tells the peer. It can be called at any time, and again.
    pub(super) fn disconnect(self: &Arc<Self>) {
        let was_over = self.link.has_ended();
        self.lock().core.life.begin_disconnect(was_over);
        self.link.disconnect();
        let (is_first, cause) = self.with(|state| {
            // The messages that came before the end are still to be received.
            state.drain();
            (state.core.life.end(), state.core.life.cause.clone())
        });
        if is_first {
            upkeep::report_retries(self);
            match cause {
                Some(error) => {
                    event!(WARN, peer = self.link.peer, error = error, "connection failed")
                }
                None => event!(DEBUG, peer = self.link.peer, "disconnected"),
            }
        }
    }

    /// Why `action` cannot be done on a connection that has ended.
    #[cold]
    pub(super) fn error(&self, action: &str) -> Error {
        let failure = self.lock().core.life.cause.clone();
        let failure = failure.map(|cause| cause.naming(self.link.peer).preventing(action));
        failure.unwrap_or_else(|| self.link.error(action).naming(self.link.peer))
    }

    pub(super) fn counters(self: &Arc<Self>) -> Counters {
        self.with(|state| {
            state.drain();
            state.core.queues.counters()
        })
    }

    /// Polls the CQ until `look` finds something. After a while it has `sleep` keep the waker.
    #[inline]
    pub(super) fn poll_until<T>(
        self: &Arc<Self>,
        context: &mut Context<'_>,
        spin: &mut Spin,
        mut look: impl FnMut(&mut State<P>) -> Option<T>,
        sleep: impl FnOnce(&mut State<P>, &Waker),
    ) -> Poll<T> {
        ready!(coop::poll_proceed(context)).made_progress();
        let mut moved = 0;
        let mut poll = |state: &mut State<P>| {
            state.activity.note_poll();
            let found = loop {
                match look(state) {
                    None if state.step() => {}
                    found => break found,
                }
            };
            moved += mem::take(&mut state.core.queues.uncharged);
            found
        };
        let found = match spin.poll(context, || self.with(&mut poll)) {
            Poll::Ready(None) => self.with(|state| {
                let found = poll(state);
                match found {
                    Some(_) => *spin = Spin::default(),
                    None => sleep(state, context.waker()),
                }
                found
            }),
            Poll::Ready(found) => found,
            Poll::Pending => None,
        };
        charge(context, moved);
        found.map_or(Poll::Pending, Poll::Ready)
    }

    /// The same as a future, which sleeps among `sleepers`.
    #[inline]
    pub(super) async fn wait<T>(
        self: &Arc<Self>,
        sleepers: fn(&mut State<P>) -> &mut Sleepers,
        mut look: impl FnMut(&mut State<P>) -> Option<T>,
    ) -> T {
        let (mut sleeper, mut spin) = (Sleeper { driver: self, sleepers, id: 0 }, Spin::default());
        poll_fn(|context| {
            let sleep = |state: &mut _, waker: &_| sleepers(state).insert(&mut sleeper.id, waker);
            self.poll_until(context, &mut spin, &mut look, sleep)
        })
        .await
    }

    /// Waits until the connection has ended, and no request is in flight.
    pub(super) async fn wait_for_end(self: &Arc<Self>) {
        self.wait(
            |state| &mut state.core.life.sleepers,
            |state| state.core.is_over().then_some(()),
        )
        .await;
    }
}

impl<P: Protocol> Driven for Driver<P> {
    fn take_event(self: Arc<Self>) -> usize {
        self.with(|state| {
            state.is_armed = false;
            state.drain();
            mem::take(&mut state.core.queues.uncharged)
        })
    }

    fn abandon(self: Arc<Self>, error: Error) {
        self.with(|State { core, .. }| {
            core.life.is_abandoned = true;
            if P::LINGERS { core.life.record(error) } else { core.fail(error) }
        });
    }
}

impl<P> Drop for Driver<P> {
    fn drop(&mut self) {
        let id = lock(&self.state).core.queues.cq.id();
        self.reactor.deregister(id);
        self.keepalive.get().into_iter().for_each(AbortHandle::abort);
    }
}

/// Takes a future out of its list. If it was woken in vain, that wakes the next.
struct Sleeper<'a, P: Protocol> {
    driver: &'a Arc<Driver<P>>,
    sleepers: fn(&mut State<P>) -> &mut Sleepers,
    id: u64,
}

impl<P: Protocol> Drop for Sleeper<'_, P> {
    fn drop(&mut self) {
        if self.id != 0 {
            self.driver.with(|state| (self.sleepers)(state).remove(self.id));
        }
    }
}

/// A waker that applies each change of the CM state to the driver.
struct Observer<P>(Weak<Driver<P>>);

impl<P: Protocol> Wake for Observer<P> {
    fn wake(self: Arc<Self>) {
        let Some(driver) = self.0.upgrade() else { return };
        let waker = Waker::from(self);
        let is_established =
            matches!(driver.link.poll_established("connect", &waker), Poll::Ready(Ok(())));
        let has_ended = driver.link.poll_end("go on", &waker).is_ready();
        driver.with(|state| {
            if is_established {
                state.core.life.establish();
            }
            if has_ended {
                state.drain();
                let Core { queues, life, later, .. } = &mut state.core;
                life.follow_peer(|| queues.grace(), later);
            }
        });
    }
}
