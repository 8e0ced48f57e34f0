//! A GPU, and making it the calling thread's current one for the length of a call.

use std::ffi::{c_int, c_uint};
use std::marker::PhantomData;
use std::ptr;
use std::sync::OnceLock;

use super::abi::*;
use super::{Queue, Vendor, out, runtime};
use crate::{DeviceInfo, Error, ErrorKind, Location, Result};

pub(crate) struct Gpu {
    pub(crate) location: Location,
    pub(crate) info: DeviceInfo,
    pub(super) api: &'static Api,
    pub(super) index: c_int,
    pub(super) device: Device,
    pub(super) uuid: Uuid,
    pub(super) can_flush: bool,
    /// Whether virtual memory takes the flag without which no card can reach it.
    pub(super) rdma_flag: bool,
    /// The address of CUDA's primary context, which its runtime API and the frameworks use too.
    pub(super) context: OnceLock<usize>,
    pub(super) queue: OnceLock<Queue>,
}

/// While this lives, the GPU is the thread's current one.
#[must_use]
pub(super) struct Entered {
    api: &'static Api,
    undo: Undo,
    _thread: PhantomData<*const ()>,
}

enum Undo {
    Nothing,
    SetDevice(c_int),
    PopContext,
}

/// The GPUs of a location's vendor, and the location's index.
fn siblings(location: Location) -> Result<(&'static [Gpu], usize)> {
    match location {
        Location::Hip(index) => Ok((runtime::gpus(Vendor::Hip)?, index as usize)),
        Location::Cuda(index) => Ok((runtime::gpus(Vendor::Cuda)?, index as usize)),
        Location::Host => Err(Error::invalid("it is not a GPU")),
    }
}

impl Gpu {
    /// How many GPUs the location's vendor has.
    pub(crate) fn count(location: Location) -> Result<u32> {
        Ok(siblings(location)?.0.len() as u32)
    }

    pub(crate) fn open(location: Location) -> Result<&'static Self> {
        let (gpus, index) = siblings(location)?;
        gpus.get(index).ok_or_else(|| {
            let (vendor, last) = (gpus[0].api.vendor, gpus.len() - 1);
            let reason = format!("the index is {index}, but the last {vendor} GPU has {last}");
            Error::new(ErrorKind::NotFound, reason)
        })
    }

    /// Finds another process's GPU. The index decides among GPUs that report one UUID.
    pub(super) fn find(location: Location, uuid: Uuid) -> Result<&'static Self> {
        let (gpus, index) = siblings(location)?;
        gpus.get(index).into_iter().chain(gpus).find(|gpu| gpu.uuid == uuid).ok_or_else(|| {
            let variable = gpus[0].api.vendor.pick("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES");
            let reason = format!("this process does not see the exporter's GPU; check {variable}");
            Error::new(ErrorKind::NotFound, reason)
        })
    }

    /// Which of this vendor's GPUs has memory at `address`, if any has. It needs no context.
    pub(crate) fn index_at(&self, address: Address) -> Option<c_uint> {
        let attribute = |attribute| {
            // SAFETY: both attributes are of four bytes, and any address may be asked about.
            out::<c_uint>(|it| unsafe { self.api.pointer_attribute(it.cast(), attribute, address) })
        };
        attribute(MEMORY_TYPE).ok().filter(|&it| it == DEVICE_MEMORY)?;
        attribute(DEVICE_ORDINAL).ok()
    }

    pub(super) fn enter(&self) -> Result<Entered> {
        let api = self.api;
        // SAFETY: the pointers are writable, and the context is never released.
        let undo = unsafe {
            match api.vendor {
                Vendor::Hip => match out(|index| api.get_device(index))? {
                    current if current == self.index => Undo::Nothing,
                    current => api.set_device(self.index).map(|()| Undo::SetDevice(current))?,
                },
                Vendor::Cuda => {
                    let retain = || out(|context| api.retain_context(context, self.device));
                    let context = get_or_try(&self.context, || Ok(retain()?.expose_provenance()))?;
                    api.push_context(ptr::with_exposed_provenance_mut(*context))?;
                    Undo::PopContext
                }
            }
        };
        Ok(Entered { api, undo, _thread: PhantomData })
    }

    /// The queue for blocking work. The runtime's own blocking copies would wait for the program's
    /// kernels, and return from pageable memory before the bytes have landed.
    pub(super) fn queue(&'static self) -> Result<&'static Queue> {
        get_or_try(&self.queue, || Queue::new(self))
    }

    pub(super) fn mem_location(&self) -> MemLocation {
        MemLocation { kind: ON_DEVICE, id: self.index }
    }

    pub(super) fn full_access(&self) -> AccessDesc {
        AccessDesc { location: self.mem_location(), flags: READ_WRITE }
    }

    pub(crate) fn flush(&self) -> Result<()> {
        if !self.info.needs_flush {
            return Ok(());
        }
        if !self.can_flush {
            let lacking = self.api.vendor.pick("HIP", "its driver");
            return Err(Error::unsupported(format_args!(
                "{lacking} has no flush for running kernels; launch kernels after the completion"
            )));
        }
        let _entered = self.enter()?;
        // SAFETY: a context is current.
        Ok(unsafe { self.api.flush(CURRENT_CONTEXT, TO_OWNER) }?)
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes what `enter` did on this thread.
        let _ = unsafe {
            match self.undo {
                Undo::Nothing => Ok(()),
                Undo::SetDevice(index) => self.api.set_device(index),
                Undo::PopContext => out(|context| self.api.pop_context(context)).map(drop),
            }
        };
    }
}

/// Fills a cell unless `make` fails. Of two threads that race, one's value is dropped.
pub(crate) fn get_or_try<T>(cell: &OnceLock<T>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    match cell.get() {
        Some(value) => Ok(value),
        None => make().map(|value| cell.get_or_init(|| value)),
    }
}
