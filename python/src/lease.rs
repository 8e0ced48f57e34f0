//! The classes `Lease` and `Pending`.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use anyverbs_engine as rust;
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyGenericAlias, PyTuple, PyType};

use crate::engine;
use crate::error::{OrRaise, TimedOutError};
use crate::fork::Local;
use crate::memory::Registered;
use crate::ticket::Ticket;
use crate::wait::{self, Waiter};

struct Lent {
    lease: Local<rust::Lease>,
    _memory: Registered,
    _engine: engine::Shared,
}

/// Memory that is lent to whoever has the ticket. Once the lease is revoked no byte lands, whatever
/// the other side is doing, so the memory can be used again at once.
///
/// Leaving a `with` or an `async with` block revokes it, and so does dropping it.
#[pyclass(frozen, module = "anyverbs")]
pub(crate) struct Lease {
    lent: Arc<Lent>,
    counts: Vec<usize>,
}

impl Lease {
    pub(crate) fn new(
        lease: rust::Lease,
        counts: Vec<usize>,
        memory: &Registered,
        engine: &engine::Shared,
    ) -> Self {
        let (lease, _memory, _engine) = (Local::new(lease), memory.clone(), engine.clone());
        Self { lent: Arc::new(Lent { lease, _memory, _engine }), counts }
    }

    fn pending(&self, event: Event) -> PyResult<Pending> {
        self.lent.lease.get()?;
        Ok(Pending { lent: self.lent.clone(), event, result: Arc::default() })
    }
}

#[pymethods]
impl Lease {
    /// What another engine needs in order to use it. Send it in any way.
    #[getter]
    fn ticket(&self) -> PyResult<Ticket> {
        Ticket::shaped(self.lent.lease.even_if_inherited().ticket(), &self.counts)
    }

    /// To wait for or await: every byte has been written, by one transfer or by several. It raises
    /// RevokedError if the lease is revoked before then.
    fn filled(&self) -> PyResult<Pending> {
        self.pending(Event::Filled)
    }

    /// To wait for or await: every byte has been read.
    fn fetched(&self) -> PyResult<Pending> {
        self.pending(Event::Fetched)
    }

    /// To wait for or await: the next bytes that `Engine.notify` has sent with its ticket. It raises
    /// RevokedError once the lease is revoked and none are left.
    fn notice(&self) -> PyResult<Pending> {
        self.pending(Event::Notice)
    }

    /// Takes the memory back. Once this returns no byte lands, whether a holder of the ticket is slow,
    /// stopped or dead. It takes at most the engine's `revoke_timeout`.
    fn revoke(&self, py: Python<'_>) -> PyResult<()> {
        let lease = self.lent.lease.get()?;
        py.detach(|| lease.revoke().wait()).or_raise()
    }

    /// The same as a coroutine. If that is cancelled, it blocks until the lease is revoked.
    fn revoke_async<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        wait::coroutine("revoke", this)
    }

    fn _revocation(&self) -> PyResult<Waiter> {
        self.lent.lease.get()?;
        let lent = self.lent.clone();
        Ok(Waiter::new(async move { _ = lent.lease.even_if_inherited().revoke().await }))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) -> PyResult<()> {
        // A forked child leaves the block too, but the lease is its parent's.
        if self.lent.lease.is_inherited() { Ok(()) } else { self.revoke(_exception.py()) }
    }

    fn __aenter__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        wait::coroutine("enter", this)
    }

    #[pyo3(signature = (*_exception))]
    fn __aexit__<'py>(
        this: &Bound<'py, Self>,
        _exception: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, PyAny>> {
        Self::revoke_async(this)
    }

    fn __repr__(&self) -> PyResult<String> {
        Ok(format!("<anyverbs.Lease of {} bytes>", self.ticket()?.ticket.len()))
    }
}

#[derive(Clone, Copy)]
enum Event {
    Filled,
    Fetched,
    Notice,
}

type Outcome = rust::Result<Option<Vec<u8>>>;

/// Something that will happen to a lease. Call `wait`, await it, or ask `done`.
#[pyclass(frozen, module = "anyverbs")]
pub(crate) struct Pending {
    lent: Arc<Lent>,
    event: Event,
    /// So that all who wait for it get the same notice.
    result: Arc<Mutex<Option<Outcome>>>,
}

impl Pending {
    /// Ends once the result is set.
    fn future(&self) -> PyResult<impl Future<Output = ()> + Send + Unpin + use<>> {
        let (lease, result) = (self.lent.lease.get()?, self.result.clone());
        let moved =
            |pending: rust::Pending<rust::Result<()>>| async { pending.await.map(|()| None) };
        let mut future: Pin<Box<dyn Future<Output = Outcome> + Send>> = match self.event {
            Event::Filled => Box::pin(moved(lease.filled())),
            Event::Fetched => Box::pin(moved(lease.fetched())),
            Event::Notice => {
                let notice = lease.notice();
                Box::pin(async { notice.await.map(Some) })
            }
        };
        Ok(poll_fn(move |context| {
            let mut result = result.lock();
            if result.is_none() {
                *result = Some(ready!(future.as_mut().poll(context)));
            }
            Poll::Ready(())
        }))
    }
}

#[pymethods]
impl Pending {
    /// Blocks until it has happened, without the GIL and without using the CPU. It raises
    /// TimedOutError after `timeout` seconds, and can then be called again.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Option<Vec<u8>>> {
        if !self.done()? {
            wait::block_on(py, wait::deadline(timeout)?, self.future()?)?;
        }
        let result = self.result.lock().clone();
        let late = || {
            let what = match self.event {
                Event::Filled => "the lease has not been filled",
                Event::Fetched => "the lease has not been fetched",
                Event::Notice => "no notice has come",
            };
            TimedOutError::new_err(format!("{what} within {} s", timeout.unwrap_or_default()))
        };
        result.ok_or_else(late)?.or_raise()
    }

    /// Whether `wait` would return or raise at once.
    fn done(&self) -> PyResult<bool> {
        Ok(Pin::new(&mut self.future()?).poll(&mut Context::from_waker(Waker::noop())).is_ready())
    }

    fn _waiter(&self) -> PyResult<Waiter> {
        self.future().map(Waiter::new)
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        wait::coroutine("pending", this)?.call_method0("__await__")
    }

    /// `if lease.filled():` would otherwise always be true.
    fn __bool__(&self) -> PyResult<bool> {
        Err(PyTypeError::new_err("a Pending has no truth value; call its `done` or its `wait`"))
    }

    #[classmethod]
    #[pyo3(signature = (key, /))]
    fn __class_getitem__<'py>(
        class: &Bound<'py, PyType>,
        key: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyGenericAlias>> {
        PyGenericAlias::new(class.py(), class.as_any(), key)
    }
}
