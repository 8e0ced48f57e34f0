//! The class `Transfer`, and the transfers that go on after Python has dropped them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyverbs_engine::{self as rust, ErrorKind};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::engine;
use crate::error::OrRaise;
use crate::memory::Registered;
use crate::wait::{self, Waiter};

/// Those that were dropped while they ran, or with a failure that nobody had seen. Oldest first.
static DROPPED: Mutex<VecDeque<Started>> = Mutex::new(VecDeque::new());

struct Started {
    transfer: rust::Transfer,
    _memory: Option<Registered>,
    engine: engine::Shared,
}

impl Started {
    fn result(&self) -> Option<rust::Result<()>> {
        self.transfer.has_ended().then(|| self.transfer.wait_timeout(Duration::ZERO))?
    }

    fn is_over(&self) -> bool {
        self.engine.is_inherited() || self.transfer.has_ended()
    }

    /// Lets go of one that [is over](Self::is_over), and logs its failure.
    fn finish(self, py: Python<'_>) {
        if self.engine.is_inherited() {
            std::mem::forget(self);
        } else if let Some(Err(error)) = self.result()
            && error.kind() != ErrorKind::Cancelled
        {
            let logger =
                py.import("logging").and_then(|it| it.call_method1("getLogger", ("anyverbs",)));
            let words = ("a transfer that nobody waited for has failed: %s", error.to_string());
            if let Err(error) = logger.and_then(|logger| logger.call_method1("error", words)) {
                error.write_unraisable(py, None);
            }
        }
    }
}

fn reap_oldest(py: Python<'_>) {
    let next = || {
        let mut dropped = DROPPED.lock();
        dropped.front()?.is_over().then(|| dropped.pop_front())?
    };
    std::iter::from_fn(next).for_each(|started| started.finish(py));
}

pub(crate) fn reap_all(py: Python<'_>) {
    let mut dropped = DROPPED.lock();
    let (over, running) = dropped.drain(..).partition(Started::is_over);
    *dropped = running;
    drop(dropped);
    over.into_iter().for_each(|started| started.finish(py));
}

/// For `gc.callbacks`, so that a dropped transfer lets go of its tensor even if no other follows it.
#[pyfunction]
pub(crate) fn on_collection(phase: &str, info: &Bound<'_, PyAny>) {
    if phase == "stop" {
        reap_all(info.py());
    }
}

/// Blocks until it ends. If a signal handler raises, it is cancelled first.
pub(crate) fn finish(py: Python<'_>, transfer: &rust::Transfer) -> PyResult<rust::Result<()>> {
    if transfer.has_ended() {
        return Ok(transfer.wait());
    }
    let result = wait::block(py, None, |timeout| transfer.wait_timeout(timeout));
    let result = result.inspect_err(|_| py.detach(|| cancel(transfer)))?;
    Ok(result.expect("there is no deadline"))
}

fn cancel(transfer: &rust::Transfer) {
    transfer.cancel();
    let _ = transfer.wait();
}

/// A write, a read or a notice, which has started. Call `wait`, await it, or ask `done`.
///
/// Once a wait has returned or raised, for any reason, the transfer has ended and no longer touches
/// its local memory. So a timeout, Ctrl-C and cancelling the awaiting task all cancel it. If it has
/// failed, any of its bytes may have been moved.
///
/// One that is dropped goes on, and a failure is then logged to the logger "anyverbs".
#[pyclass(frozen, module = "anyverbs")]
pub(crate) struct Transfer {
    started: Option<Started>,
    is_result_seen: AtomicBool,
}

impl Transfer {
    /// Raises at once if the call itself was wrong.
    pub(crate) fn new(
        py: Python<'_>,
        transfer: rust::Transfer,
        engine: &engine::Shared,
        memory: Option<Registered>,
    ) -> PyResult<Self> {
        reap_oldest(py);
        let started = Started { transfer, _memory: memory, engine: engine.clone() };
        match started.result() {
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Closed) =>
            {
                Err(error).or_raise()
            }
            _ => Ok(Self { started: Some(started), is_result_seen: AtomicBool::new(false) }),
        }
    }

    fn get(&self) -> PyResult<&rust::Transfer> {
        let started = self.started.as_ref().expect("only `drop` takes it");
        started.engine.get().map(|_| &started.transfer)
    }
}

#[pymethods]
impl Transfer {
    /// Blocks until it has ended, without the GIL, and raises if it has failed. After `timeout`
    /// seconds it is cancelled, and raises TimedOutError.
    ///
    /// The thread helps to move the bytes, and otherwise uses no CPU.
    #[pyo3(signature = (timeout=None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let transfer = self.get()?;
        if let Some(deadline) = wait::deadline(timeout)? {
            transfer.set_deadline(Some(deadline));
        }
        self.is_result_seen.store(true, Ordering::Relaxed);
        finish(py, transfer)?.or_raise()
    }

    /// Whether it has succeeded or failed. `wait` then says which.
    fn done(&self) -> PyResult<bool> {
        Ok(self.get()?.has_ended())
    }

    /// Ends it, within the engine's `revoke_timeout`. Unless it had ended, `wait` then raises
    /// CancelledError. Bytes of a write that are on their way may land until the lease is revoked.
    fn cancel(&self, py: Python<'_>) -> PyResult<()> {
        let transfer = self.get()?;
        self.is_result_seen.store(true, Ordering::Relaxed);
        py.detach(|| cancel(transfer));
        Ok(())
    }

    fn _waiter(&self, cancels: bool) -> PyResult<Waiter> {
        let transfer = self.get()?;
        if cancels {
            transfer.cancel();
        }
        let ended = transfer.ended();
        Ok(Waiter::new(async { _ = ended.await }))
    }

    fn __await__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        wait::coroutine("transfer", this)?.call_method0("__await__")
    }

    fn __repr__(&self) -> &'static str {
        match self.started.as_ref().and_then(Started::result) {
            None => "<anyverbs.Transfer, running>",
            Some(Ok(())) => "<anyverbs.Transfer, succeeded>",
            Some(Err(_)) => "<anyverbs.Transfer, failed>",
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        let is_seen = *self.is_result_seen.get_mut();
        let is_unsettled = |it: &mut Started| it.result().is_none_or(|it| it.is_err() && !is_seen);
        if let Some(started) = self.started.take_if(is_unsettled) {
            DROPPED.lock().push_back(started);
        }
    }
}
