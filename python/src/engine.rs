//! The class `Engine`.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyverbs_engine as rust;
use parking_lot::Mutex;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyTuple};

use crate::error::{OrRaise, invalid};
use crate::fork::Local;
use crate::memory::Memory;
use crate::tensor::Tensor;
use crate::ticket::Ticket;
use crate::transfer::{self, Transfer};

/// The call that starts a transfer copies at most this much. Up to here it keeps the GIL, which can
/// take milliseconds to get back.
pub(crate) const SHORT: usize = 128 << 10;

/// Memory, leases and transfers keep their engine open.
pub(crate) type Shared = Arc<Local<rust::Engine>>;

static ALL: Mutex<Vec<Weak<Local<rust::Engine>>>> = Mutex::new(Vec::new());

/// Lends memory to other engines, and moves bytes to and from theirs. Any thread may use it.
///
/// listen: the TCP address for control messages, such as "0.0.0.0:7600". Port 0 takes a free one.
///     Only an engine that lends memory needs it.
/// advertise: the address that tickets name instead, where there is address translation.
/// devices: the names of the devices to use. The default is every card, or soft0 if there is none.
/// revoke_timeout: the most seconds that a revocation or a cancellation takes.
/// rail_timeout: how long a pair of ports may be silent before its bytes go on another.
/// peer_timeout: how long a peer may make no progress before its transfers fail.
///
/// It is a context manager, and is also closed when the interpreter exits.
#[pyclass(frozen, weakref, module = "anyverbs")]
pub(crate) struct Engine(pub(crate) Shared);

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (
        listen=None, *, advertise=None, devices=None,
        revoke_timeout=0.2, rail_timeout=1.0, peer_timeout=30.0
    ))]
    fn new(
        py: Python<'_>,
        listen: Option<String>,
        advertise: Option<String>,
        devices: Option<&Bound<'_, PyAny>>,
        revoke_timeout: f64,
        rail_timeout: f64,
        peer_timeout: f64,
    ) -> PyResult<Self> {
        let seconds = |name: &str, value: f64| {
            Duration::try_from_secs_f64(value).map_err(|_| {
                invalid(format_args!("{name} is {value}, but must be from 0.001 to 3600 seconds"))
            })
        };
        let builder = rust::Engine::builder()
            .device_names(devices.map(device_names).transpose()?.unwrap_or_default())
            .revoke_timeout(seconds("revoke_timeout", revoke_timeout)?)
            .rail_timeout(seconds("rail_timeout", rail_timeout)?)
            .peer_timeout(seconds("peer_timeout", peer_timeout)?);
        let builder = listen.into_iter().fold(builder, rust::EngineBuilder::listen);
        let builder = advertise.into_iter().fold(builder, rust::EngineBuilder::advertise);
        let engine = Arc::new(Local::new(py.detach(|| builder.build()).or_raise()?));
        let mut all = ALL.lock();
        all.retain(|engine| engine.strong_count() > 0);
        all.push(Arc::downgrade(&engine));
        Ok(Self(engine))
    }

    /// Where it listens, as "host:port", or None.
    #[getter]
    fn address(&self) -> Option<String> {
        self.0.even_if_inherited().local_addr().map(|address| address.to_string())
    }

    /// Registers a tensor on every port. That is slow, so register a large one once, and index it.
    ///
    /// It takes anything with DLPack or the buffer protocol, on the host or a GPU and of any dtype,
    /// and keeps that alive. A read-only one can only be a source. Do not resize it meanwhile.
    ///
    /// Whoever has a ticket for a part of it gets keys to all of it, and is trusted.
    #[pyo3(signature = (tensor, /))]
    fn register(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Memory> {
        self.0.get()?;
        let Tensor { shape, memory } = Tensor::of(tensor)?;
        Memory::register(tensor.py(), &self.0, memory, shape)
    }

    /// Starts to copy `source` into the lease of `ticket`. Both must have the same number of bytes.
    ///
    /// No transfer waits for a GPU's kernels, so first synchronize with those that use its bytes.
    fn write(&self, source: &Bound<'_, PyAny>, ticket: &Ticket) -> PyResult<Transfer> {
        self.start(source, ticket, rust::Engine::write)
    }

    /// Starts to copy the lease of `ticket` into `target`. Both must have the same number of bytes.
    fn read(&self, target: &Bound<'_, PyAny>, ticket: &Ticket) -> PyResult<Transfer> {
        self.start(target, ticket, rust::Engine::read)
    }

    /// Starts to send up to 4,096 bytes to `Lease.notice`. Those with one ticket arrive in order, and
    /// do not wait for transfers.
    fn notify(&self, ticket: &Ticket, notice: &Bound<'_, PyAny>) -> PyResult<Transfer> {
        let bytes = PyMemoryView::from(notice)?.call_method0("tobytes")?.cast_into::<PyBytes>()?;
        let transfer = self.0.get()?.notify(&ticket.ticket, bytes.as_bytes());
        Transfer::new(notice.py(), transfer, &self.0, None)
    }

    /// Starts to try every pair of ports with the ticket's engine. The first transfer does that by
    /// itself, so this is for warming up.
    fn connect(&self, py: Python<'_>, ticket: &Ticket) -> PyResult<Transfer> {
        Transfer::new(py, self.0.get()?.connect(&ticket.ticket), &self.0, None)
    }

    /// Describes its ports and peers, with which rails work and why the others do not.
    fn explain(&self, py: Python<'_>) -> PyResult<String> {
        let engine = self.0.get()?;
        Ok(py.detach(|| engine.explain().to_string()))
    }

    /// Revokes all its leases, fails all its transfers and ends its threads. It waits for no peer.
    /// In a forked child it does nothing.
    fn close(&self, py: Python<'_>) {
        if let Ok(engine) = self.0.get() {
            py.detach(|| engine.close());
        }
        transfer::reap_all(py);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        let at = self.address().map(|address| format!(" at {address}"));
        format!("<anyverbs.Engine{}>", at.unwrap_or_default())
    }
}

impl Engine {
    fn start(
        &self,
        local: &Bound<'_, PyAny>,
        Ticket { ticket, .. }: &Ticket,
        verb: fn(&rust::Engine, rust::View, &rust::Ticket) -> rust::Transfer,
    ) -> PyResult<Transfer> {
        let Ok(memory) = local.cast::<Memory>().map(Bound::get) else {
            return Err(PyTypeError::new_err(format!(
                "this {} is not registered: pass what `Engine.register` returns, or a part of that",
                local.get_type().fully_qualified_name()?
            )));
        };
        let (py, engine, view) = (local.py(), self.0.get()?, memory.view()?);
        let transfer = match ticket.len() {
            ..=SHORT => verb(engine, view, ticket),
            _ => py.detach(|| verb(engine, view, ticket)),
        };
        Transfer::new(py, transfer, &self.0, Some(memory.registered.clone()))
    }
}

fn device_names(devices: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    match devices.extract::<Vec<String>>() {
        Ok(names) if names.is_empty() => {
            Err(invalid("devices is empty; give None for all of them"))
        }
        Ok(names) => Ok(names),
        Err(_) => Err(PyTypeError::new_err(format!(
            "devices is {devices:?}, but must be a list of names"
        ))),
    }
}

/// For the interpreter's exit, so that no thread is still copying when a GPU's runtime ends.
#[pyfunction]
pub(crate) fn close_engines(py: Python<'_>) {
    let all = Vec::from_iter(ALL.lock().iter().filter_map(Weak::upgrade));
    all.into_iter().for_each(|engine| Engine(engine).close(py));
}
