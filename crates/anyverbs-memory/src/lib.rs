//! Memory pools on the host and on HIP and CUDA GPUs, which other processes can import.
//!
//! A [`Pool`] takes its memory once, and hands out [`Allocation`]s of it. A pool or an allocation
//! is exported as a [`Handle`], which travels over a Unix socket.
//!
//! ```
//! use std::os::unix::net::UnixStream;
//!
//! use anyverbs_memory::{Handle, HandleType, Location, Pool};
//!
//! // Or `Location::Hip(0)`, or `Location::Cuda(0)`.
//! let pool = Pool::new(Location::Host, 1 << 20, HandleType::PosixFileDescriptor)?;
//! let ours = pool.alloc(4096)?;
//! let (here, there) = UnixStream::pair()?;
//! ours.export()?.send(&here)?;
//!
//! // In another process:
//! let theirs = Handle::recv(&there)?.import()?;
//! theirs.write_at(0, b"hello")?;
//!
//! assert_eq!(ours.slice(..5)?.to_vec()?, b"hello");
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! # Features
//!
//! `hip` and `cuda` let the crate load that vendor's runtime, when a GPU is first asked for.
//! Building needs no SDK. Both back ends are checked against the vendors' headers, and tested on
//! stand-ins for their libraries. CUDA has also run on an H100 and an H200.
//! **HIP has not run on a GPU yet.**
//!
//! # Environment
//!
//! | Variable | The library to load, by name or path, instead of |
//! |---|---|
//! | `ANYVERBS_LIBAMDHIP64` | `libamdhip64.so.7` or `.6` |
//! | `ANYVERBS_LIBCUDA` | `libcuda.so.1` |
//!
//! A library that the program has already loaded comes first. For HIP, `libamdhip64.so` and
//! `/opt/rocm/lib/libamdhip64.so` are tried last.
//!
//! `ANYVERBS_DMA_BUF_PCIE=1` has CUDA map dma-bufs through PCIe, on a GPU that also has a coherent
//! link to the CPU.

mod allocation;
mod backing;
mod error;
mod extents;
mod gpu;
mod handle;
mod handle_type;
mod host;
#[doc(hidden)]
pub mod internal;
mod location;
mod pool;
mod retry;
mod stream;

pub use allocation::Allocation;
pub use error::{Error, ErrorKind, Result};
pub use handle::Handle;
pub use handle_type::*;
pub use location::{DeviceInfo, Location};
pub use pool::{Allocator, Pool, PoolBuilder};

/// No lock guards anything that a panic could leave half done.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
