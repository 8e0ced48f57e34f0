//! Protection domains: where memory is registered and queue pairs are made.

use std::fmt;
use std::sync::Arc;

use crate::qp::marker::{Pending, Rc};
use crate::{
    Buffer, CompletionQueue, Device, OwnedMemory, QpBuilder, QueuePair, Refused, Result, memory,
    raw, sys,
};

/// A scope for keys: a queue pair can use only the memory of its own domain.
#[derive(Clone)]
#[doc(alias = "ibv_pd")]
pub struct ProtectionDomain {
    pub(crate) device: Device,
    pub(crate) raw: Arc<raw::Pd>,
}

impl ProtectionDomain {
    /// Allocates and registers `len` zero bytes of *library memory*, aligned to a page.
    ///
    /// On `soft0` peers map this memory, so it is the fastest kind. Registration is slow on any
    /// device: allocate a large buffer once, and [split](Buffer::into_chunks) it.
    #[doc(alias = "ibv_alloc_buf")]
    pub fn alloc(&self, len: usize) -> Result<Buffer> {
        memory::allocate(self, len)
    }

    /// Registers memory of the program's own, such as a `Vec<u8>`.
    ///
    /// [`Buffer::into_memory`] gives it back.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M: OwnedMemory>(&self, memory: M) -> Result<Buffer, Refused<M>> {
        memory::register(self, memory)
    }

    /// Creates a reliable connection's queue pair with the default sizes, completing on `cq`.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp(&self, cq: &CompletionQueue) -> Result<QueuePair<Rc, Pending>> {
        self.qp_builder(cq).build()
    }

    /// Describes a queue pair that completes on `cq`.
    pub fn qp_builder<'a>(&'a self, cq: &'a CompletionQueue) -> QpBuilder<'a> {
        QpBuilder::new(self, cq)
    }

    /// The device that the domain is on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The C object, which is valid while this handle or a child lives.
    pub fn as_raw(&self) -> *mut sys::ibv_pd {
        self.raw.handle.get()
    }
}

impl fmt::Debug for ProtectionDomain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProtectionDomain")
            .field("device", &self.device.name())
            .finish_non_exhaustive()
    }
}
