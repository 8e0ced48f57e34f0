//! Waiting without the GIL: by blocking, or on an event loop with `_aio.py`.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};
use std::{io, mem};

use parking_lot::Mutex;
use pyo3::prelude::*;
use rustix::event::{EventfdFlags, eventfd};

use crate::error::invalid;
use crate::fork::Local;

/// How soon a blocked thread runs signal handlers, such as that of Ctrl-C.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

/// A deadline for a timeout in seconds. There is none for one that is too far off.
pub(crate) fn deadline(timeout: Option<f64>) -> PyResult<Option<Instant>> {
    match timeout {
        None => Ok(None),
        Some(seconds) if seconds.is_nan() => Err(invalid("the timeout is NaN")),
        Some(seconds) => {
            let timeout = Duration::try_from_secs_f64(seconds.max(0.0));
            Ok(timeout.ok().and_then(|timeout| Instant::now().checked_add(timeout)))
        }
    }
}

/// Calls `wait` without the GIL until it gives a value, the deadline passes or a signal handler raises.
pub(crate) fn block<T: Send>(
    py: Python<'_>,
    deadline: Option<Instant>,
    mut wait: impl FnMut(Duration) -> Option<T> + Send,
) -> PyResult<Option<T>> {
    loop {
        let left =
            deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        match py.detach(|| wait(left.min(SIGNAL_CHECK))) {
            None if !left.is_zero() => py.check_signals()?,
            result => return Ok(result),
        }
    }
}

/// The same for a future.
pub(crate) fn block_on(
    py: Python<'_>,
    deadline: Option<Instant>,
    future: impl Future<Output = ()> + Send,
) -> PyResult<Option<()>> {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let (mut future, waker) = (std::pin::pin!(future), Arc::new(Unpark(thread::current())).into());
    block(py, deadline, |timeout| {
        let mut is_ready = || future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
        let is_ready = is_ready() || {
            thread::park_timeout(timeout);
            is_ready()
        };
        is_ready.then_some(())
    })
}

struct Queue {
    eventfd: OwnedFd,
    tokens: Mutex<Vec<u64>>,
}

struct Token(Arc<Queue>, u64);

impl Wake for Token {
    fn wake(self: Arc<Self>) {
        self.0.tokens.lock().push(self.1);
        let _ = rustix::io::write(&self.0.eventfd, &1_u64.to_ne_bytes());
    }
}

/// A descriptor that becomes readable when one of an event loop's waiters should be polled again.
#[pyclass(frozen, module = "anyverbs._native")]
pub(crate) struct Wakeups(Arc<Queue>);

#[pymethods]
impl Wakeups {
    #[new]
    fn new() -> io::Result<Self> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Queue { eventfd, tokens: Mutex::default() })))
    }

    fn fileno(&self) -> RawFd {
        self.0.eventfd.as_raw_fd()
    }

    /// Returns the tokens of those waiters.
    fn take(&self) -> Vec<u64> {
        let _ = rustix::io::read(&self.0.eventfd, &mut [0; 8]);
        mem::take(&mut self.0.tokens.lock())
    }
}

type Boxed = Pin<Box<dyn Future<Output = ()> + Send>>;

/// One task's wait. Once it is ready, the blocking call returns at once with the result.
#[pyclass(frozen, module = "anyverbs._native")]
pub(crate) struct Waiter(Local<Mutex<Option<Boxed>>>);

impl Waiter {
    pub(crate) fn new(future: impl Future<Output = ()> + Send + 'static) -> Self {
        Self(Local::new(Mutex::new(Some(Box::pin(future)))))
    }
}

#[pymethods]
impl Waiter {
    /// Returns whether it is ready. If not, `token` comes out of `wakeups` later.
    fn poll(&self, wakeups: &Wakeups, token: u64) -> PyResult<bool> {
        let (slot, waker) = (self.0.get()?, Waker::from(Arc::new(Token(wakeups.0.clone(), token))));
        // Outside the lock, since a future's end can release the GIL.
        let Some(mut future) = slot.lock().take() else { return Ok(true) };
        let is_ready = future.as_mut().poll(&mut Context::from_waker(&waker)).is_ready();
        if !is_ready {
            *slot.lock() = Some(future);
        }
        Ok(is_ready)
    }
}

/// Calls a coroutine function of `_aio.py`.
pub(crate) fn coroutine<'py, T>(name: &str, of: &Bound<'py, T>) -> PyResult<Bound<'py, PyAny>> {
    of.py().import("anyverbs._aio")?.call_method1(name, (of.as_any(),))
}
