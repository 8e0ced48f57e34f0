//! The class `Memory`.

use std::sync::Arc;

use anyverbs_engine::{self as rust, Access, Layout};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::error::{OrRaise, invalid};
use crate::fork::Local;
use crate::lease::Lease;
use crate::shape::Shape;
use crate::{engine, pools};

/// The registration ends before its memory is let go.
pub(crate) type Registered = Arc<Local<(rust::Memory, pools::Found)>>;

/// A registered tensor, or a part of one.
///
/// Index it as you would the tensor, with integers, slices, `...` and one list or array of integers,
/// as in `cache[:, block_ids, 2:4]`. That copies nothing, and gives another Memory. The axes keep
/// their order, and a transfer takes the items with the last axis varying fastest.
///
/// The registration ends with the last Memory, lease and transfer that come from it.
#[pyclass(frozen, module = "anyverbs")]
pub(crate) struct Memory {
    pub(crate) registered: Registered,
    engine: engine::Shared,
    shape: Shape,
    layout: Layout,
}

impl Memory {
    pub(crate) fn register(
        py: Python<'_>,
        engine: &engine::Shared,
        found: pools::Found,
        shape: Shape,
    ) -> PyResult<Self> {
        let registering = engine.get()?;
        let memory = py.detach(|| registering.register(&found.allocation)).or_raise()?;
        let (registered, layout) = (Arc::new(Local::new((memory, found))), shape.layout());
        Ok(Self { registered, engine: engine.clone(), shape, layout })
    }

    pub(crate) fn view(&self) -> PyResult<rust::View> {
        Ok(self.registered.get()?.0.view(self.layout.clone()))
    }

    fn allocation(&self) -> &anyverbs::pools::Allocation {
        self.registered.even_if_inherited().0.allocation()
    }

    fn lend(
        &self,
        py: Python<'_>,
        mode: &str,
        verb: fn(&rust::Memory, Layout, Access) -> rust::Result<rust::Lease>,
    ) -> PyResult<Lease> {
        let access = match &*mode.trim().to_ascii_lowercase() {
            "" => Access::empty(),
            "r" => Access::READ,
            "w" => Access::WRITE,
            "rw" | "wr" => Access::READ | Access::WRITE,
            _ => {
                let modes = r#""r", "w", "rw", or "" for notices alone"#;
                return Err(invalid(format_args!("the mode is {mode:?}, but must be {modes}")));
            }
        };
        let (memory, _) = self.registered.get()?;
        let lease = py.detach(|| verb(memory, self.layout.clone(), access)).or_raise()?;
        Ok(Lease::new(lease, self.shape.counts(), &self.registered, &self.engine))
    }
}

#[pymethods]
impl Memory {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.shape.counts())
    }

    /// The bytes in one item.
    #[getter]
    fn itemsize(&self) -> usize {
        self.shape.itemsize
    }

    /// The bytes in all its items.
    #[getter]
    pub(crate) fn nbytes(&self) -> usize {
        self.layout.len()
    }

    /// Where it lies, as in "host", "cuda:0" or "hip:0".
    #[getter]
    fn location(&self) -> String {
        self.allocation().location().to_string()
    }

    /// Whether it can only be a source.
    #[getter]
    fn readonly(&self) -> bool {
        self.allocation().is_read_only()
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let shape = self.shape.index(key)?;
        let (registered, engine) = (self.registered.clone(), self.engine.clone());
        Ok(Self { registered, engine, layout: shape.layout(), shape })
    }

    /// Lends it to whoever gets the lease's ticket, to write ("w"), to read ("r") or for both ("rw").
    /// With "" it takes only notices. The engine must listen.
    fn lease(&self, py: Python<'_>, mode: &str) -> PyResult<Lease> {
        self.lend(py, mode, rust::Memory::lease)
    }

    /// Like `lease`, for many small transfers with one ticket. They are not reported, which saves
    /// each a round trip over TCP, so the lease's `filled` and `fetched` fail.
    fn share(&self, py: Python<'_>, mode: &str) -> PyResult<Lease> {
        self.lend(py, mode, rust::Memory::share)
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let (shape, nbytes, location) = (self.shape(py)?, self.nbytes(), self.location());
        Ok(format!("<anyverbs.Memory of shape {shape}, {nbytes} bytes on {location}>"))
    }
}
