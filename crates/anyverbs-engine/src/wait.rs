//! Waiting for a condition, on any executor or by blocking.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use event_listener::{Event, EventListener, Listener};

/// Polls until `check` gives a value. `event` is notified after each change to what it reads.
pub(crate) fn poll<T>(
    (event, listener): (&Event, &mut Option<EventListener>),
    context: &mut Context<'_>,
    mut check: impl FnMut() -> Option<T>,
) -> Poll<T> {
    loop {
        match (check(), &mut *listener) {
            (Some(value), _) => return Poll::Ready(value),
            (None, None) => *listener = Some(event.listen()),
            (None, Some(listening)) => {
                ready!(Pin::new(listening).poll(context));
                *listener = None;
            }
        }
    }
}

/// Likewise blocks, until the `deadline` if there is one.
pub(crate) fn block<T>(
    event: &Event,
    deadline: Option<Instant>,
    mut check: impl FnMut() -> Option<T>,
) -> Option<T> {
    let mut listener = None;
    loop {
        match (check(), listener.take(), deadline) {
            (Some(value), ..) => return Some(value),
            (None, None, _) => listener = Some(event.listen()),
            (None, Some(listener), Some(deadline)) => listener.wait_deadline(deadline)?,
            (None, Some(listener), None) => listener.wait(),
        }
    }
}

/// A time that is too far off to be represented never comes.
pub(crate) fn after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// Something that will happen to a lease or a transfer. It is a future for any executor, and can be
/// waited for by blocking. Dropping it loses nothing.
#[must_use = "await it, or call `wait`"]
pub struct Pending<T> {
    source: Arc<dyn AsRef<Event> + Send + Sync>,
    listener: Option<EventListener>,
    check: Box<dyn Fn() -> Option<T> + Send + Sync>,
}

impl<T> Pending<T> {
    /// The source's event is notified after each change to what `check` reads.
    pub(crate) fn new<S: AsRef<Event> + Send + Sync + 'static>(
        source: &Arc<S>,
        check: impl Fn(&S) -> Option<T> + Send + Sync + 'static,
    ) -> Self {
        let checked = source.clone();
        Self { source: source.clone(), listener: None, check: Box::new(move || check(&checked)) }
    }

    /// Blocks until it happens, and uses no CPU meanwhile.
    pub fn wait(&self) -> T {
        block((*self.source).as_ref(), None, &self.check)
            .expect("only a deadline ends the wait early")
    }

    /// Like [`wait`](Self::wait), but gives `None` once `timeout` has passed.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<T> {
        block((*self.source).as_ref(), after(timeout), &self.check)
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let Self { source, listener, check } = self.get_mut();
        poll(((**source).as_ref(), listener), context, check)
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pending").finish_non_exhaustive()
    }
}
