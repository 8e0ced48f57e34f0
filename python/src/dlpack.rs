//! DLPack's capsules, of version 1 and from before there were versions.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::{ptr, slice};

use anyverbs::pools::Location;
use pyo3::ffi;
use pyo3::prelude::*;

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const ROCM: i32 = 10;
const ROCM_HOST: i32 = 11;
const READ_ONLY: u64 = 1;
const IS_COPIED: u64 = 2;

/// `DLTensor`.
#[repr(C)]
struct Header {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// `DLManagedTensor`.
#[repr(C)]
struct Unversioned {
    header: Header,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    header: Header,
}

trait Managed: Sized {
    /// Of its capsule, until a consumer takes it over.
    const NAME: &CStr;

    fn new(header: Header) -> Self;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";

    fn new(header: Header) -> Self {
        Self { header, context: ptr::null_mut(), deleter: Some(delete) }
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";

    fn new(header: Header) -> Self {
        Self { version: [1, 1], context: ptr::null_mut(), deleter: Some(delete), flags: 0, header }
    }
}

/// What a capsule says. Its strides are in bytes.
pub(crate) struct Description {
    pub(crate) location: Location,
    pub(crate) address: usize,
    pub(crate) itemsize: usize,
    pub(crate) counts: Vec<usize>,
    pub(crate) strides: Option<Vec<isize>>,
    pub(crate) is_read_only: bool,
}

/// # Safety
/// `capsule` points to a live object, and the thread has the GIL.
unsafe fn contents<M: Managed>(capsule: *mut ffi::PyObject) -> Option<*mut M> {
    // SAFETY: the first call takes any object, and the second then cannot fail.
    unsafe {
        (ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0)
            .then(|| ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast())
    }
}

/// Leaves the capsule unconsumed, so the memory is valid for as long as the capsule lives.
pub(crate) fn describe(capsule: &Bound<'_, PyAny>) -> Result<Description, String> {
    // SAFETY: a capsule of either name holds that structure, whose version comes first.
    let (header, flags) = unsafe {
        if let Some(managed) = contents::<Versioned>(capsule.as_ptr()) {
            match (*managed).version {
                [1, _] => (&(*managed).header, (*managed).flags),
                [major, _] => return Err(format!("its DLPack version is {major}, but must be 1")),
            }
        } else if let Some(managed) = contents::<Unversioned>(capsule.as_ptr()) {
            (&(*managed).header, 0)
        } else {
            return Err("its __dlpack__ gave no unused DLPack capsule".into());
        }
    };
    let location = match header.device {
        [CPU | CUDA_HOST | ROCM_HOST, _] => Location::Host,
        [CUDA, index] => Location::Cuda(index as u32),
        [ROCM, index] => Location::Hip(index as u32),
        [kind, _] => return Err(format!("its DLPack device type {kind} is not CPU, CUDA or ROCm")),
    };
    let bits = usize::from(header.bits) * usize::from(header.lanes);
    if !bits.is_multiple_of(8) {
        return Err(format!("its items have {bits} bits, not whole bytes; view it as uint8"));
    } else if flags & IS_COPIED != 0 {
        return Err("its __dlpack__ gave a copy".into());
    }
    let (itemsize, ndim) = (bits / 8, usize::try_from(header.ndim).unwrap_or(0));
    // SAFETY: each list that is there has `ndim` entries, and lives as long as the capsule.
    let list = |it: *const i64| (!it.is_null()).then(|| unsafe { slice::from_raw_parts(it, ndim) });
    let in_bytes = |&stride: &i64| (stride as isize).saturating_mul(itemsize as isize);
    Ok(Description {
        location,
        address: header.data.expose_provenance().wrapping_add(header.byte_offset as usize),
        itemsize,
        counts: list(header.shape).unwrap_or_default().iter().map(|&it| it as usize).collect(),
        strides: list(header.strides).map(|strides| strides.iter().map(in_bytes).collect()),
        is_read_only: flags & READ_ONLY != 0,
    })
}

/// DLPack's device type and index.
pub(crate) fn device(location: Location) -> [i32; 2] {
    match location {
        Location::Cuda(index) => [CUDA, index as i32],
        Location::Hip(index) => [ROCM, index as i32],
        _ => [CPU, 0],
    }
}

/// A contiguous tensor for another library.
pub(crate) struct Export {
    pub(crate) location: Location,
    pub(crate) pointer: *mut u8,
    /// DLPack's code and bits.
    pub(crate) dtype: (u8, u8),
    pub(crate) counts: Vec<i64>,
    /// Keeps the memory valid. It is dropped on any thread, with or without the GIL.
    pub(crate) _owner: Box<dyn Send>,
}

#[repr(C)]
struct Exported<M> {
    managed: M,
    _export: Export,
    _strides: Vec<i64>,
}

impl Export {
    pub(crate) fn into_capsule(self, py: Python<'_>, is_versioned: bool) -> PyResult<Py<PyAny>> {
        if is_versioned { self.wrap::<Versioned>(py) } else { self.wrap::<Unversioned>(py) }
    }

    fn wrap<M: Managed>(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let inner = |axis: usize| self.counts[axis + 1..].iter().product();
        let strides = Vec::from_iter((0..self.counts.len()).map(inner));
        let managed = M::new(Header {
            data: self.pointer.cast(),
            device: device(self.location),
            ndim: self.counts.len() as i32,
            code: self.dtype.0,
            bits: self.dtype.1,
            lanes: 1,
            shape: self.counts.as_ptr(),
            strides: strides.as_ptr(),
            byte_offset: 0,
        });
        let whole = Box::into_raw(Box::new(Exported { managed, _export: self, _strides: strides }));
        // SAFETY: the thread has the GIL, the name is static, and the result is a new reference.
        unsafe {
            let capsule = ffi::PyCapsule_New(whole.cast(), M::NAME.as_ptr(), Some(destroy::<M>));
            Bound::from_owned_ptr_or_err(py, capsule).map(Bound::unbind)
        }
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of the box that `wrap` made, and is deleted once.
    drop(unsafe { Box::from_raw(managed.cast::<Exported<M>>()) });
}

unsafe extern "C" fn destroy<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this with the GIL. A consumer renames the capsule, and deletes it itself.
    unsafe { contents::<M>(capsule).into_iter().for_each(|managed| delete(managed)) }
}
