//! The address behind a `memoryview`.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

/// `PyBUF_STRIDES`, which memory with suboffsets refuses.
const STRIDES: c_int = 0x18;

/// `Py_buffer`, of which only the first field is read.
#[repr(C)]
struct Buffer {
    address: *mut c_void,
    rest: [usize; 9],
}

// These joined the stable ABI in 3.11, unchanged from 3.10. PyO3 therefore leaves them out.
unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, buffer: *mut Buffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut Buffer);
}

/// Of its first item. It is valid until the view is released.
pub(crate) fn address(view: &Bound<'_, PyMemoryView>) -> PyResult<usize> {
    let mut buffer = Buffer { address: std::ptr::null_mut(), rest: [0; 9] };
    // SAFETY: the thread has the GIL, and the buffer has `Py_buffer`'s 80 bytes.
    if unsafe { PyObject_GetBuffer(view.as_ptr(), &raw mut buffer, STRIDES) } != 0 {
        return Err(PyErr::fetch(view.py()));
    }
    let address = buffer.address.expose_provenance();
    // SAFETY: the buffer has just been filled, and has not moved.
    unsafe { PyBuffer_Release(&raw mut buffer) };
    Ok(address)
}
