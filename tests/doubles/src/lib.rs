//! Stand-ins for `libamdhip64` and `libcuda`, as one shared library that is loaded like them.
//!
//! They keep to the vendors' documents, and to HIP's source where that is public, and take the
//! strictest reading:
//!
//! - Device pointers fault when the CPU touches them. The bytes lie in memfds, so exported
//!   descriptors really share them between processes.
//! - A queued copy happens only when its stream is waited for, or asked about twice.
//! - A call that breaks a documented rule fails. One whose effect is undefined aborts the process.
//!
//! Each vendor has two GPUs of 4 GiB. The first can do everything, and on CUDA needs a flush. The
//! second exports no stream-ordered pool, and on CUDA has no dma-buf and needs no flush.
//! Neither has caches, so they do not show what a running kernel would read.
//!
//! | Variable | Effect |
//! |---|---|
//! | `DOUBLE_GPUS` | The GPUs that a process sees, in order: `0,1` by default |
//! | `DOUBLE_HIP` | HIP's version as a number: `60342134` by default |
//! | `DOUBLE_PEERS` | With `0`, the GPUs cannot reach each other's memory |
//! | `DOUBLE_BUG` | `FUNCTION=abort`, `=hang`, or `=ignore` to succeed without effect |
//!
//! For tests, `fail_call` makes one call run out of memory, `live_objects` shows what has leaked,
//! and `run_kernel` keeps a kernel running, which reveals a call that would wait for it.
#![allow(unsafe_code)]

mod bugs;
mod control;
mod copies;
mod devices;
mod exports;
mod files;
mod kernels;
mod pools;
mod ranges;
mod state;
mod virtual_memory;

pub use control::*;

/// Whose runtime is stood in for.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u8)]
pub enum Vendor {
    /// AMD's.
    Hip,
    /// NVIDIA's.
    Cuda,
}
