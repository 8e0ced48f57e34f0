//! Pools, whose bytes are not handed out again while another process has them.
//!
//! Each such process gets the writing end of a pipe, which closes when it drops the allocation or
//! ends. Until then the pool keeps a clone of the allocation.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::{mem, ptr};

use anyverbs::pools::{Allocation, Handle, Location, Pool, hipMemAllocationHandleType};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::dlpack::{self, Export};
use crate::error::{OrRaise, invalid};
use crate::fork::{self, Local};

/// Every allocation that Python or a tensor has, by its address and a serial number.
static LIVE: Mutex<BTreeMap<(usize, u64), Weak<Held>>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// For the child of the fork that this thread is making.
    static FORK_PIPE: Cell<Option<PipeWriter>> = const { Cell::new(None) };
}

struct Lender {
    pool: Pool,
    lent: Mutex<Vec<(Arc<PipeReader>, Allocation)>>,
}

impl Lender {
    /// Takes back what other processes have let go of.
    fn sweep(&self) -> &Pool {
        let mut lent = self.lent.lock();
        // The allocations of one fork lie together, and share a pipe.
        let mut last = (ptr::null(), false);
        lent.retain(|(pipe, _)| {
            if last.0 != Arc::as_ptr(pipe) {
                let mut fds = [PollFd::new(pipe, PollFlags::empty())];
                last = (Arc::as_ptr(pipe), poll(&mut fds, Some(&Timespec::default())) != Ok(1));
            }
            last.1
        });
        &self.pool
    }
}

pub(crate) struct Held {
    key: (usize, u64),
    local: Local<(Allocation, Origin)>,
}

enum Origin {
    Pool(Arc<Lender>),
    Import { _pipe: OwnedFd },
}

impl Held {
    fn new(allocation: Allocation, origin: Origin) -> Arc<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let key = (allocation.as_ptr().addr(), NEXT.fetch_add(1, Ordering::Relaxed));
        let held = Arc::new(Self { key, local: Local::new((allocation, origin)) });
        LIVE.lock().insert(key, Arc::downgrade(&held));
        held
    }

    /// A forked child shares host memory with its parent, but has none of a GPU's.
    fn allocation(&self) -> PyResult<&Allocation> {
        match self.local.even_if_inherited() {
            (allocation, _) if allocation.location() == Location::Host => Ok(allocation),
            _ => Ok(&self.local.get()?.0),
        }
    }

    fn all() -> Vec<Arc<Self>> {
        LIVE.lock().values().filter_map(Weak::upgrade).collect()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        LIVE.lock().remove(&self.key);
    }
}

/// Memory to register, with what else must live as long as it is registered.
pub(crate) struct Found {
    pub(crate) allocation: Allocation,
    _keep: Option<Box<dyn Send + Sync>>,
}

/// The memory at an address. A pool's is recognized, since peers can map that and need no system call.
///
/// # Safety
/// As for [`Allocation::from_raw`].
#[allow(unsafe_code)]
pub(crate) unsafe fn find(
    py: Python<'_>,
    (location, address, len): (Location, usize, usize),
    is_read_only: bool,
    owner: impl Send + Sync + 'static,
) -> PyResult<Found> {
    let part_of = |held: &Arc<Held>| {
        let (whole, start) = (held.allocation().ok()?, address.checked_sub(held.key.0)?);
        let end = start.checked_add(len).filter(|&end| end <= whole.len())?;
        Some((whole.slice(start..end).ok().filter(|it| it.location() == location)?, held.clone()))
    };
    let (allocation, keep) = match Held::all().iter().find_map(part_of) {
        Some((part, held)) => (part, Some(Box::new((held, owner)) as _)),
        None => {
            // SAFETY: the caller vouches for the range. A read-only one is marked as such below.
            let wrap = || unsafe {
                Allocation::from_raw(
                    location,
                    ptr::with_exposed_provenance_mut(address),
                    len,
                    owner,
                )
            };
            (py.detach(wrap).or_raise()?, None)
        }
    };
    let allocation = if is_read_only { allocation.into_read_only() } else { allocation };
    Ok(Found { allocation, _keep: keep })
}

#[pyfunction]
pub(crate) fn before_fork() -> PyResult<()> {
    let mut pipe = None;
    for held in Held::all() {
        if let Ok((allocation, Origin::Pool(lender))) = held.local.get()
            && allocation.location() == Location::Host
        {
            let reader = match &pipe {
                Some(reader) => reader,
                None => {
                    let (reader, writer) = io::pipe()?;
                    FORK_PIPE.set(Some(writer));
                    pipe.insert(Arc::new(reader))
                }
            };
            // Once for each pool, so that one which never allocates again gathers no pipes.
            if !lender.lent.lock().last().is_some_and(|(last, _)| Arc::ptr_eq(last, reader)) {
                lender.sweep();
            }
            lender.lent.lock().push((reader.clone(), allocation.clone()));
        }
    }
    Ok(())
}

#[pyfunction]
pub(crate) fn after_fork(is_child: bool) {
    let pipe = FORK_PIPE.take();
    if is_child {
        fork::count_fork();
        mem::forget(pipe);
    }
}

/// Returns "host", and each GPU that can be used, as in "cuda:0" or "hip:0".
#[pyfunction]
pub(crate) fn locations(py: Python<'_>) -> Vec<String> {
    py.detach(Location::list).iter().map(Location::to_string).collect()
}

#[pyclass(frozen, module = "anyverbs._native")]
pub(crate) struct RawPool(Local<Arc<Lender>>);

#[pymethods]
impl RawPool {
    #[new]
    fn new(py: Python<'_>, location: &str, capacity: usize, handle_type: u32) -> PyResult<Self> {
        let handle_type = hipMemAllocationHandleType(handle_type);
        let pool = py.detach(|| Pool::new(location.parse()?, capacity, handle_type.try_into()?));
        Ok(Self(Local::new(Arc::new(Lender { pool: pool.or_raise()?, lent: Mutex::default() }))))
    }

    fn location(&self) -> String {
        self.0.even_if_inherited().pool.location().to_string()
    }

    fn capacity(&self) -> usize {
        self.0.even_if_inherited().pool.capacity()
    }

    fn available(&self) -> PyResult<usize> {
        Ok(self.0.get()?.sweep().available())
    }

    fn alloc(&self, len: usize) -> PyResult<RawAllocation> {
        let lender = self.0.get()?;
        let allocation = lender.sweep().alloc(len).or_raise()?;
        Ok(RawAllocation(Held::new(allocation, Origin::Pool(lender.clone()))))
    }
}

#[pyclass(frozen, module = "anyverbs._native")]
pub(crate) struct RawAllocation(Arc<Held>);

#[pymethods]
impl RawAllocation {
    /// Imports what `export` gave. The descriptors stay the caller's.
    #[new]
    fn new(py: Python<'_>, description: &[u8], fds: (RawFd, RawFd)) -> PyResult<Self> {
        let duplicate = |fd| match fd {
            #[allow(unsafe_code)]
            // SAFETY: it is not -1, and is only duplicated, which fails if it is not open.
            0.. => Ok(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?),
            _ => Err(invalid(format_args!("{fd} is not a descriptor"))),
        };
        let (memory, pipe) = (duplicate(fds.0)?, duplicate(fds.1)?);
        let allocation = py.detach(|| Handle::from_parts(memory, description)?.import());
        Ok(Self(Held::new(allocation.or_raise()?, Origin::Import { _pipe: pipe })))
    }

    /// Returns a description, and two descriptors for the caller to close.
    fn export(&self) -> PyResult<(Vec<u8>, (RawFd, RawFd))> {
        let (allocation, origin) = self.0.local.get()?;
        let (memory, description) = allocation.export().or_raise()?.into_parts();
        let (reader, writer) = io::pipe()?;
        if let Origin::Pool(lender) = origin {
            lender.sweep();
            lender.lent.lock().push((Arc::new(reader), allocation.clone()));
        }
        Ok((description, (memory.into_raw_fd(), writer.into_raw_fd())))
    }

    fn location(&self) -> String {
        self.0.local.even_if_inherited().0.location().to_string()
    }

    fn nbytes(&self) -> usize {
        self.0.local.even_if_inherited().0.len()
    }

    fn address(&self) -> usize {
        self.0.key.0
    }

    fn read<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        let allocation = self.0.allocation()?;
        let read = |bytes: &mut [u8]| py.detach(|| allocation.read_at(0, bytes)).or_raise();
        PyBytes::new_with(py, allocation.len(), read)
    }

    fn write(&self, py: Python<'_>, offset: usize, bytes: &[u8]) -> PyResult<()> {
        let allocation = self.0.allocation()?;
        py.detach(|| allocation.write_at(offset, bytes)).or_raise()
    }

    fn dlpack_device(&self) -> (i32, i32) {
        dlpack::device(self.0.local.even_if_inherited().0.location()).into()
    }

    fn dlpack(
        &self,
        py: Python<'_>,
        shape: Vec<i64>,
        dtype: (u8, u8),
        is_versioned: bool,
    ) -> PyResult<Py<PyAny>> {
        let allocation = self.0.allocation()?;
        let extend = |len: usize, &count: &i64| len.checked_mul(count.try_into().ok()?);
        let (len, itemsize) = (allocation.len(), usize::from(dtype.1 / 8));
        if shape.iter().try_fold(itemsize, extend) != Some(len) {
            return Err(invalid(format_args!("the shape {shape:?} is not one of {len} bytes")));
        }
        let (location, pointer) = (allocation.location(), allocation.as_ptr());
        let export =
            Export { location, pointer, dtype, counts: shape, _owner: Box::new(self.0.clone()) };
        export.into_capsule(py, is_versioned)
    }
}
