//! Protection domains: where memory is registered and queue pairs are made.

use std::fmt;
use std::sync::Arc;

use crate::qp::marker::{Pending, Rc, Sends};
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
        memory::allocate(self, len, false)
    }

    /// Registers memory of the program's own, such as a `Vec<u8>`, a `Vec<f32>` or
    /// [other plain data](OwnedMemory).
    ///
    /// [`Buffer::into_memory`] gives it back.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register<M: OwnedMemory>(&self, memory: M) -> Result<Buffer, Refused<M>> {
        memory::register(self, memory, false)
    }

    /// Like [`register`](Self::register), without pinning: the device takes each page when it first
    /// needs it, so the memory can be sparse, and exceed `ulimit -l`. Exposing it pins nothing
    /// either.
    ///
    /// ```
    /// # let device = anyverbs::Device::open_best()?;
    /// # let pd = device.alloc_pd()?;
    /// let sparse = vec![0_u8; 1 << 20];
    /// let buffer = match device.limits().on_demand {
    ///     true => pd.register_on_demand(sparse)?,
    ///     false => pd.register(sparse)?,
    /// };
    /// assert_eq!(buffer.len(), 1 << 20);
    /// # Ok::<(), anyverbs::Error>(())
    /// ```
    #[doc(alias("IBV_ACCESS_ON_DEMAND", "odp"))]
    pub fn register_on_demand<M: OwnedMemory>(&self, memory: M) -> Result<Buffer, Refused<M>> {
        memory::register(self, memory, true)
    }

    /// Creates a reliable connection's queue pair with the default sizes, completing on `cq`.
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp(&self, cq: &CompletionQueue) -> Result<QueuePair<Rc, Pending>> {
        self.qp_builder(cq).build()
    }

    /// Describes a reliable connection's queue pair that completes on `cq`.
    pub fn qp_builder<'a>(&'a self, cq: &'a CompletionQueue) -> QpBuilder<'a> {
        self.qp_builder_for(cq)
    }

    /// Describes a queue pair of the [transport](crate::marker) `T` that completes on `cq`.
    pub fn qp_builder_for<'a, T: Sends>(&'a self, cq: &'a CompletionQueue) -> QpBuilder<'a, T> {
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
