//! `soft0`: an RDMA device in software that needs no root, module or daemon.
//!
//! The device is reached only through the libibverbs ABI: [`VERBS`] stands where rdma-core's
//! table would. Most programs want the safe API of the `anyverbs` crate instead.
//!
//! From the outside in, the modules are:
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | The C entry points |
//! | `device` | Contexts, completion queues and events |
//! | `qp` | Queue pairs: the requester and the responder |
//! | `memory` | Registered regions and library memory |
//! | `node` | What a process has once: its peers and its service thread |
//! | `shm` | The structures that processes share |
//! | `os` | Mappings, copies and locks |

mod abi;
mod device;
mod error;
mod limits;
mod memory;
mod node;
mod os;
mod qp;
mod shm;

pub use abi::{EXTENSIONS, VERBS};

/// The name under which the device is listed.
pub const DEVICE_NAME: &str = "soft0";
