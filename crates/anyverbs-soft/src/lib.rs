//! `soft0`: an RDMA device in software that needs no root, module or daemon.
//!
//! **This crate is a part of [`anyverbs`](https://docs.rs/anyverbs), and has no stable API.** Use
//! that crate instead.
//!
//! The device is reached only through the libibverbs ABI: `VERBS` stands where rdma-core's table
//! would. The modules are layers. Each uses only those above it in this table:
//!
//! | Module | Job |
//! |---|---|
//! | `limits` | The sizes that the device allows |
//! | `extensions` | What it offers beyond the C ABI |
//! | `os` | System calls, mappings, copies and locks |
//! | `error` | Errnos with their reasons |
//! | `variables` | The names of the environment variables |
//! | `types` | Small values that several layers share |
//! | `shm` | The structures that processes share, and their ordering rules |
//! | `host` | This process among others: its arena, its peers and its service thread |
//! | `mr` | Memory regions, windows and library memory |
//! | `udp` | Sockets, packet batches and packet faults |
//! | `nic` | One context's settings, ports, addresses and events |
//! | `cq` | Completion queues |
//! | `wq` | Send, receive and shared receive queues |
//! | `qp` | What a QP is on every transport |
//! | `transport` | Shared memory, RoCEv2, datagrams and XRC |
//! | `engine` | Locking, polling, timers and changes of state |
//! | `cm` | The connection manager |
//! | `device` | What owns all of these, and contexts |
//! | `abi` | The C entry points |

mod abi;
mod cm;
mod cq;
mod device;
mod engine;
mod error;
#[doc(hidden)]
pub mod extensions;
mod host;
mod limits;
mod mr;
mod nic;
mod os;
mod qp;
mod shm;
mod transport;
mod types;
mod udp;
#[doc(hidden)]
pub mod variables;
mod wq;

#[doc(hidden)]
pub use abi::{EXTENSIONS, VERBS};
#[doc(hidden)]
pub use device::{
    describe_devices, expect_stats, finish_before_exit, leave_stats_to_another, read_port_counter,
};
pub use error::locked_memory_reason;
#[doc(hidden)]
pub use mr::{check_unmap_events, yield_to_userfaultfd};
#[doc(hidden)]
pub use nic::{counters::keep_port_counters, find_card_on_udp_port};
#[doc(hidden)]
pub use os::last_report::catch_if_default;

/// The name of the first device, by which sentences call them all.
#[doc(hidden)]
pub const DEVICE_NAME: &str = "soft0";
