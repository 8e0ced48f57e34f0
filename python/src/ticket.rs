//! The class `Ticket`.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyverbs_engine::{self as rust, Access};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyMemoryView, PyString, PyTuple, PyType};

use crate::error::{OrRaise, invalid};
use crate::shape::Shape;

/// All that another engine needs in order to use a lease. Whoever has it can, so keep it out of logs.
///
/// It can be pickled. `bytes(ticket)` and `str(ticket)` are the form that Rust programs and later
/// releases read, and `Ticket(data)` reads either back. That form has no shape, so pass `shape` too
/// if you want to index the result. Its items are of equal size, and together are the lease.
///
/// Indexing gives a ticket for a part, as in `ticket[:, :, 2:4]`. That lets several senders or
/// transfers fill one lease.
#[pyclass(frozen, module = "anyverbs")]
pub(crate) struct Ticket {
    pub(crate) ticket: rust::Ticket,
    /// Its offsets count the bytes of the whole lease.
    shape: Option<Shape>,
}

impl Ticket {
    pub(crate) fn shaped(ticket: rust::Ticket, counts: &[usize]) -> PyResult<Self> {
        let len = ticket.len();
        let items = counts.iter().fold(1_usize, |items, &count| items.saturating_mul(count));
        if ticket.is_part() {
            return Err(invalid("a ticket for a part cannot be given a shape"));
        } else if !len.is_multiple_of(items) {
            return Err(invalid(format_args!(
                "the shape {counts:?} has {items} items, which do not divide the ticket's {len} bytes"
            )));
        }
        let shape = Shape::new(len / items.max(1), counts, None).map_err(invalid)?;
        Ok(Self { ticket, shape: Some(shape) })
    }
}

#[pymethods]
impl Ticket {
    #[new]
    #[pyo3(signature = (data, shape=None))]
    fn new(data: &Bound<'_, PyAny>, shape: Option<Vec<usize>>) -> PyResult<Self> {
        let ticket = match data.cast::<PyString>() {
            Ok(text) => text.to_cow()?.parse(),
            Err(_) => {
                let bytes = PyMemoryView::from(data)?.call_method0("tobytes")?;
                rust::Ticket::from_bytes(bytes.cast::<PyBytes>()?.as_bytes())
            }
        };
        match (ticket.or_raise()?, shape) {
            (ticket, Some(counts)) => Self::shaped(ticket, &counts),
            (ticket, None) => Ok(Self { ticket, shape: None }),
        }
    }

    /// The size of each axis, or None if it has lost its shape.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.shape.as_ref().map(|shape| PyTuple::new(py, shape.counts())).transpose()
    }

    /// The bytes in a transfer with it.
    #[getter]
    fn nbytes(&self) -> usize {
        self.ticket.len()
    }

    /// What it allows: "r", "w", "rw", or "" for notices alone.
    #[getter]
    fn mode(&self) -> String {
        let letters = [(Access::READ, 'r'), (Access::WRITE, 'w')].into_iter();
        letters.filter(|it| self.ticket.access().contains(it.0)).map(|it| it.1).collect()
    }

    /// The first address at which the lease's engine listens.
    #[getter]
    fn address(&self) -> String {
        self.ticket.address().to_string()
    }

    fn __getitem__(&self, key: &Bound<'_, PyAny>) -> PyResult<Self> {
        let shape = self.shape.as_ref().ok_or_else(|| match self.ticket.is_part() {
            true => invalid("a part that has travelled cannot be indexed; send the whole ticket"),
            false => invalid("the ticket has no shape; pickle it, or use `Ticket(data, shape)`"),
        });
        let shape = shape?.index(key)?;
        Ok(Self { ticket: self.ticket.part(shape.layout()).or_raise()?, shape: Some(shape) })
    }

    fn __bytes__(&self) -> Vec<u8> {
        self.ticket.to_bytes()
    }

    fn __str__(&self) -> String {
        self.ticket.to_string()
    }

    #[allow(clippy::type_complexity)]
    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> (Bound<'py, PyType>, (Vec<u8>, Option<Vec<usize>>)) {
        let shape = self.shape.as_ref().filter(|_| !self.ticket.is_part());
        (py.get_type::<Self>(), (self.ticket.to_bytes(), shape.map(Shape::counts)))
    }

    fn __eq__(&self, other: &Self) -> bool {
        self.ticket.to_bytes() == other.ticket.to_bytes()
    }

    fn __hash__(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.ticket.to_bytes().hash(&mut hasher);
        hasher.finish()
    }

    fn __repr__(&self) -> String {
        let (mode, nbytes, address) = (self.mode(), self.nbytes(), self.address());
        format!("<anyverbs.Ticket of mode {mode:?} for {nbytes} bytes at {address}>")
    }
}
