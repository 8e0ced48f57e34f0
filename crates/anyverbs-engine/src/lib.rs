//! A transfer engine for host and GPU memory, whose cancellation is a guarantee.
//!
//! The owner of some memory lends bytes as a [`Lease`], and sends its [`Ticket`] in any way. Whoever
//! has that can write or read them, over every pair of RDMA ports that works. **Once the lease is
//! revoked no byte lands**, whatever the other side is doing, so its pages can be used again.
//!
//! ```
//! use anyverbs_engine::pools::{HandleType, Location, Pool};
//! use anyverbs_engine::{Access, Engine, Layout};
//!
//! const PAGE: usize = 32 << 10;
//! // Or `Location::Cuda(0)`, or `Location::Hip(0)`, with the feature of that name.
//! let pool = Pool::new(Location::Host, 32 * PAGE, HandleType::PosixFileDescriptor)?;
//!
//! let receiver = Engine::builder().listen("127.0.0.1:0").build()?;
//! let cache = receiver.register(pool.alloc(16 * PAGE)?)?;
//! let lease = cache.lease(Layout::pages(PAGE, [9, 2, 3]), Access::WRITE)?;
//! let ticket = lease.ticket().to_bytes();
//!
//! // In another process, or on another host:
//! let sender = Engine::builder().build()?;
//! let pages = sender.register(pool.alloc(16 * PAGE)?)?;
//! let ticket = anyverbs_engine::Ticket::from_bytes(&ticket)?;
//! sender.write(pages.view(Layout::pages(PAGE, [0, 1, 7])), &ticket).wait()?;
//!
//! lease.filled().wait()?;
//! lease.revoke().wait()?;
//! # Ok::<(), anyverbs_engine::Error>(())
//! ```
//!
//! Whatever has a `wait` can be awaited instead, on any executor.
//!
//! It runs on cards and on `soft0`, and reads [the same variables](anyverbs#environment) as
//! `anyverbs`. Its `tracing` events have targets under `anyverbs_engine`. The features `hip` and
//! `cuda` are those of [`pools`].
#![forbid(unsafe_code)]

mod builder;
mod control;
mod engine;
mod error;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod holder;
mod layout;
mod lease;
mod memory;
mod owner;
mod ports;
mod region;
mod report;
mod ticket;
mod transfer;
mod wait;
mod worker;

pub use anyverbs::{Access, pools};
pub use builder::EngineBuilder;
pub use control::message::{MAX_NOTICE, MAX_UNREAD_NOTICES};
pub use engine::Engine;
pub use error::{Error, ErrorKind, Result};
pub use layout::Layout;
pub use lease::{Lease, Revocation};
pub use memory::{Memory, View};
pub use report::{HolderReport, PeerReport, RailReport, Report};
pub use ticket::Ticket;
pub use transfer::Transfer;
pub use wait::Pending;

/// Bytes that nobody can guess.
fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let fill = || rustix::rand::getrandom(&mut bytes[..], rustix::rand::GetRandomFlags::empty());
    assert_eq!(rustix::io::retry_on_intr(fill), Ok(N), "the kernel gives no random bytes");
    bytes
}

/// Appends postcard's encoding of `value`.
fn encode(value: &impl serde::Serialize, bytes: Vec<u8>) -> Vec<u8> {
    postcard::to_extend(value, bytes).expect("a vector has room, and every sequence has a length")
}

/// Has the tests compile the Rust in the manual.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/engine.md")]
struct Manual;
