//! The engine's ports: each is an open device, with a protection domain.

mod discovery;
mod topology;

use anyverbs::{Access, Device, ExposedBuffer, ExposedRange, ProtectionDomain, RemoteMemory};
pub(crate) use discovery::{Found, discover, local_addresses};
pub(crate) use topology::{Distance, Place};

use crate::Result;

pub(crate) const MAX_PORTS: usize = 32;

/// A whole packet at the largest MTU, so that a path which drops those is not taken for a rail.
const PROBE: usize = 4096;

pub(crate) struct Port {
    /// As in `mlx5_0:1`.
    pub(crate) name: String,
    pub(crate) pd: ProtectionDomain,
    pub(crate) place: Place,
    /// Zeros for probes to send, and then a half that takes bytes which nobody reads.
    scratch: ExposedBuffer,
}

impl Port {
    pub(crate) fn new(device: &Device, name: String) -> Result<Self> {
        let pd = device.alloc_pd()?;
        let scratch = pd.alloc(2 * PROBE)?.expose(Access::WRITE)?;
        Ok(Self { name, pd, place: Place::of_device(device), scratch })
    }

    pub(crate) fn device(&self) -> &Device {
        self.pd.device()
    }

    pub(crate) fn probe_source(&self) -> ExposedRange {
        self.scratch.range(..PROBE)
    }

    pub(crate) fn probe_target(&self) -> RemoteMemory {
        self.scratch.remote().slice(PROBE..).expect("the scratch buffer has two halves")
    }

    /// For a READ whose byte is not needed.
    pub(crate) fn sink(&self) -> ExposedRange {
        self.scratch.range(PROBE..=PROBE)
    }
}
