//! Where memory can lie, and what the device there can do.

use std::fmt;
use std::str::FromStr;

use crate::error::Context;
use crate::gpu::Gpu;
use crate::{Allocator, Error, HandleType, Result, host};

/// Where memory lies. As text it is `host`, `hip:0` or `cuda:0`, and `:0` may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Location {
    /// The machine's own memory.
    Host,
    /// The AMD GPU with this index, which needs the feature `hip`.
    Hip(u32),
    /// The NVIDIA GPU with this index, which needs the feature `cuda`.
    Cuda(u32),
}

/// What the device at a [`Location`] is, and what it can do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name, or `host`.
    pub name: String,
    /// A GPU's name under `/sys/bus/pci/devices`, such as `0000:1b:00.0`.
    pub pci_address: Option<String>,
    /// The version of the HIP runtime or the CUDA driver, as major and minor number.
    pub runtime_version: Option<(u32, u32)>,
    /// All of its memory, in bytes.
    pub size: usize,
    /// Whether its runtime offers dma-bufs, which is how a card reaches a GPU's memory.
    pub dma_buf: bool,
    /// Whether a running kernel sees a card's writes only after a
    /// [`flush`](crate::Allocation::flush). On HIP this is true, and there is no flush.
    pub needs_flush: bool,
    pub(crate) virtual_memory: &'static [HandleType],
    pub(crate) stream_ordered: &'static [HandleType],
}

impl DeviceInfo {
    /// The handle types that a pool can have with this allocator: none if the device lacks it.
    pub fn handle_types(&self, allocator: Allocator) -> &[HandleType] {
        match allocator {
            Allocator::VirtualMemory => self.virtual_memory,
            Allocator::StreamOrdered => self.stream_ordered,
        }
    }
}

impl Location {
    /// The host, and every GPU that can be used. [`query`](Self::query) says why another cannot.
    pub fn list() -> Vec<Self> {
        let gpus = |vendor: fn(u32) -> Self| (0..Gpu::count(vendor(0)).unwrap_or(0)).map(vendor);
        [Self::Host].into_iter().chain(gpus(Self::Hip)).chain(gpus(Self::Cuda)).collect()
    }

    /// The GPU that has memory at this address, or else the host. It starts any runtime that there is.
    #[doc(alias("hipPointerGetAttribute", "cuPointerGetAttribute"))]
    pub fn of(pointer: *const u8) -> Self {
        let ask = |vendor: fn(u32) -> Self| {
            Gpu::open(vendor(0)).ok()?.index_at(pointer.addr() as u64).map(vendor)
        };
        ask(Self::Hip).or_else(|| ask(Self::Cuda)).unwrap_or(Self::Host)
    }

    /// Describes the device.
    pub fn query(self) -> Result<DeviceInfo> {
        self.info().context(format_args!("use {self}"))
    }

    pub(crate) fn info(self) -> Result<DeviceInfo> {
        match self {
            Self::Host => Ok(host::info()),
            gpu => Ok(Gpu::open(gpu)?.info.clone()),
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host"),
            Self::Hip(index) => write!(f, "hip:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
        }
    }
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (vendor, index) = lower.split_once(':').unwrap_or((&lower, "0"));
        match (vendor, index.parse()) {
            _ if lower == "host" => Ok(Self::Host),
            ("hip", Ok(index)) => Ok(Self::Hip(index)),
            ("cuda", Ok(index)) => Ok(Self::Cuda(index)),
            _ => Err(Error::invalid(format_args!(
                "{text:?} is not a location: give host, hip, cuda, hip:INDEX or cuda:INDEX"
            ))),
        }
    }
}
