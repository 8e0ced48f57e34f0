//! Values that belong to the process that made them.

use std::sync::atomic::{AtomicU32, Ordering};

use pyo3::prelude::*;

use crate::error::ClosedError;

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU32 = AtomicU32::new(0);

pub(crate) fn count_fork() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
}

/// A forked child has neither the threads nor the locks behind the value, and shares its sockets with
/// the parent. So it cannot use the value, and does not drop it.
///
/// Its own process drops it without the GIL, since that may wait for a peer or a device.
pub(crate) struct Local<T: Send> {
    value: Option<T>,
    generation: u32,
}

impl<T: Send> Local<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), generation: GENERATION.load(Ordering::Relaxed) }
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.generation != GENERATION.load(Ordering::Relaxed)
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        match self.is_inherited() {
            false => Ok(self.even_if_inherited()),
            true => Err(ClosedError::new_err(
                "it was made before a fork, and belongs to the parent process; make a new one in \
                 the child, or start the child with \"spawn\"",
            )),
        }
    }

    pub(crate) fn even_if_inherited(&self) -> &T {
        self.value.as_ref().expect("only `drop` takes the value")
    }
}

impl<T: Send> Drop for Local<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        match self.is_inherited() {
            true => std::mem::forget(value),
            // Once the interpreter has ended, dropping the closure drops the value.
            false => _ = Python::try_attach(|py| py.detach(|| drop(value))),
        }
    }
}
