//! `soft0`: an RDMA device in software that needs no root, module or daemon.
//!
//! **This crate is a part of [`anyverbs`](https://docs.rs/anyverbs), and has no stable API.** Use
//! that crate instead.
//!
//! The device is reached only through the libibverbs ABI: `VERBS` stands where rdma-core's table
//! would. From the outside in, the modules are:
//!
//! | Module | Job |
//! |---|---|
//! | `abi` | The C entry points |
//! | `cm` | The connection manager |
//! | `device` | Contexts, completion queues and events |
//! | `qp` | Queue pairs: the requester and the responder |
//! | `memory` | Registered regions and library memory |
//! | `node` | What a process has once: its peers and its service thread |
//! | `net` | UDP sockets, and who reads them |
//! | `shm` | The structures that processes share |
//! | `os` | Mappings, copies and locks |

mod abi;
mod cm;
mod debug;
mod device;
mod error;
#[doc(hidden)]
pub mod extensions;
mod limits;
mod memory;
mod net;
mod node;
mod os;
mod qp;
mod shm;

#[doc(hidden)]
pub use abi::{EXTENSIONS, VERBS};
pub use error::locked_memory_reason;
#[doc(hidden)]
pub use memory::{check_unmap_events, yield_to_userfaultfd};

/// The name under which the device is listed.
#[doc(hidden)]
pub const DEVICE_NAME: &str = "soft0";
