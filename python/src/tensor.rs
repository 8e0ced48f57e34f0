//! The memory of another library's tensor, found through NumPy's interface, DLPack or a buffer.

use anyverbs::pools::Location;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView};

use crate::dlpack::{self, Description};
use crate::error::invalid;
use crate::shape::Shape;
use crate::{buffer, pools};

const HOLDS_OBJECTS: &str = "its items are references to Python objects";

pub(crate) struct Tensor {
    pub(crate) shape: Shape,
    pub(crate) memory: pools::Found,
}

impl Tensor {
    pub(crate) fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, name) = (object.py(), object.get_type().fully_qualified_name()?);
        let refuse =
            |reason: String| invalid(format_args!("cannot register this {name}: {reason}"));
        let (description, export) = match describe(object) {
            Ok(Some(Ok(described))) => described,
            Ok(Some(Err(reason))) => return Err(refuse(reason)),
            Ok(None) => {
                return Err(PyTypeError::new_err(format!(
                    "cannot register this {name}: it has neither DLPack nor the buffer protocol"
                )));
            }
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                let refusal = refuse(error.value(py).to_string());
                refusal.set_cause(py, Some(error));
                return Err(refusal);
            }
            Err(interruption) => return Err(interruption),
        };
        let Description { location, address, itemsize, counts, strides, is_read_only } =
            description;
        let shape = Shape::new(itemsize, &counts, strides.as_deref()).map_err(refuse)?;
        let (len, owner) = (shape.span(), [object.clone().unbind(), export.unbind()]);
        if len == 0 {
            return Err(refuse("it is empty".into()));
        }
        #[allow(unsafe_code)]
        // SAFETY: the object has vouched for the range, which its export keeps valid. Rust makes no
        // reference to it.
        let memory = unsafe { pools::find(py, (location, address, len), is_read_only, owner) }?;
        Ok(Self { shape, memory })
    }
}

/// With the object that keeps the memory in place, or else why it cannot be used.
type Described<'py> = Result<(Description, Bound<'py, PyAny>), String>;

fn describe<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Described<'py>>> {
    // Neither library is imported for this.
    let modules = object.py().import("sys")?.getattr("modules")?;
    let class_of = |module: &str, name: &str| {
        let class = modules.get_item(module).and_then(|module| module.getattr(name)).ok()?;
        object.is_instance(&class).ok()?.then_some(class)
    };
    if let Some(ndarray) = class_of("numpy", "ndarray") {
        // A plain view, so that no subclass answers for it.
        from_numpy(ndarray.call_method1("view", (object, &ndarray))?).map(Some)
    } else if class_of("torch", "Tensor").is_some() {
        from_torch(&modules.get_item("torch")?, object).map(Some)
    } else if object.hasattr("__dlpack__")? {
        from_dlpack(object).map(Some)
    } else {
        match PyMemoryView::from(object) {
            Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => Ok(None),
            view => from_buffer(view?).map(Some),
        }
    }
}

/// NumPy gives bfloat16, fp8 and dates through neither of the other two.
fn from_numpy(array: Bound<'_, PyAny>) -> PyResult<Described<'_>> {
    if array.getattr("dtype")?.getattr("hasobject")?.is_truthy()? {
        return Ok(Err(HOLDS_OBJECTS.into()));
    }
    let data = array.getattr("__array_interface__")?.get_item("data")?;
    let (address, is_read_only) = data.extract()?;
    Ok(Ok((on_host(&array, address, is_read_only)?, array)))
}

/// PyTorch exports no parameter, and before 2.10 no fp8. A view as integers has neither trouble.
fn from_torch<'py>(
    torch: &Bound<'py, PyAny>,
    tensor: &Bound<'py, PyAny>,
) -> PyResult<Described<'py>> {
    let mut view = tensor.call_method0("detach")?;
    if view.call_method0("is_floating_point")?.is_truthy()? {
        let bits = 8 * view.call_method0("element_size")?.extract::<usize>()?;
        view = view.call_method1("view", (torch.getattr(format!("int{bits}"))?,))?;
    }
    // On the host this makes `resize_` raise, where it would free the memory. DLPack does not.
    let _ = view.call_method0("numpy");
    from_dlpack(&view)
}

fn from_dlpack<'py>(object: &Bound<'py, PyAny>) -> PyResult<Described<'py>> {
    let keywords = PyDict::new(object.py());
    keywords.set_item("max_version", (1, 1))?;
    keywords.set_item("copy", false)?;
    let capsule = match object.call_method("__dlpack__", (), Some(&keywords)) {
        // A producer from before version 1 has neither keyword.
        Err(error) if error.is_instance_of::<PyTypeError>(object.py()) => {
            object.call_method0("__dlpack__")?
        }
        capsule => capsule?,
    };
    Ok(dlpack::describe(&capsule).map(|description| (description, capsule)))
}

fn from_buffer(view: Bound<'_, PyMemoryView>) -> PyResult<Described<'_>> {
    // The names of a structure's fields stand between colons.
    let format: String = view.getattr("format")?.extract()?;
    if format.split(':').step_by(2).any(|codes| codes.contains('O')) {
        return Ok(Err(HOLDS_OBJECTS.into()));
    }
    let (address, is_read_only) = (buffer::address(&view)?, view.getattr("readonly")?.extract()?);
    Ok(Ok((on_host(&view, address, is_read_only)?, view.into_any())))
}

/// An array and a `memoryview` have the same names for these.
fn on_host(object: &Bound<'_, PyAny>, address: usize, is_read_only: bool) -> PyResult<Description> {
    Ok(Description {
        location: Location::Host,
        address,
        itemsize: object.getattr("itemsize")?.extract()?,
        counts: object.getattr("shape")?.extract()?,
        strides: Some(object.getattr("strides")?.extract()?),
        is_read_only,
    })
}
