//! Memory pools on the host and on HIP and CUDA GPUs, and their registration.
//!
//! ```
//! use anyverbs::pools::{HandleType, Location, Pool};
//! use anyverbs::{Access, Device};
//!
//! let pd = Device::open_best()?.alloc_pd()?;
//! // Or `Location::Hip(0)`, or `Location::Cuda(0)`, with the feature of that name.
//! let pool = Pool::new(Location::Host, 1 << 20, HandleType::PosixFileDescriptor)?;
//! let cache = pd.register_allocation(&pool.alloc(65536)?, Access::WRITE)?;
//! let for_the_peer = cache.remote().to_bytes();
//! // ... the peer writes, and says that it is done ...
//! assert_eq!(cache.allocation().to_vec()?.len(), 65536);
//! # Ok::<(), anyverbs::Error>(())
//! ```
//!
//! To register a pool once and go on allocating from it, see [`RegisteredPool`].
//!
//! A [`Registration`] is the source or the target of any request, or of a
//! [paged transfer](crate::PagedRequest). The rest of this module is the crate [`anyverbs_memory`],
//! which describes exporting and importing. **No GPU has been registered with a real card yet.**

mod card;
mod copier;
mod host_buffer;
mod registered;
mod routes;

pub use anyverbs_memory::{
    Allocation, Allocator, DeviceInfo, Error, ErrorKind, Handle, HandleType, Location, Pool,
    PoolBuilder, Result, hipMemAllocationHandleType, hipMemHandleTypeNone,
    hipMemHandleTypePosixFileDescriptor, hipMemHandleTypeWin32, hipMemHandleTypeWin32Kmt,
};

pub use host_buffer::HostBuffer;
pub use registered::{RegisteredAllocation, RegisteredPool};

pub use crate::memory::Registration;

impl From<Error> for crate::Error {
    fn from(error: Error) -> Self {
        use crate::ErrorKind as Kind;
        let kind = match error.kind() {
            ErrorKind::InvalidInput => Kind::InvalidInput,
            ErrorKind::Unsupported => Kind::Unsupported,
            ErrorKind::NotFound => Kind::NotFound,
            ErrorKind::OutOfResources => Kind::OutOfResources,
            ErrorKind::TimedOut => Kind::TimedOut,
            ErrorKind::Disconnected => Kind::Disconnected,
            _ => Kind::Other,
        };
        let (action, reason) = anyverbs_memory::internal::error_parts(&error);
        Self::new(kind, action.unwrap_or("use a pool"), reason).with_source(error)
    }
}
