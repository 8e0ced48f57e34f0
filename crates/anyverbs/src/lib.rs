//! RDMA verbs for Rust, on any machine.
//!
//! One safe API drives real cards, through rdma-core, and `soft0`, a software device that needs no
//! root, module or daemon. [`Device::open_best`] picks a card if one is active, else `soft0`.
//!
//! ```
//! use anyverbs::{Device, SendRequest};
//!
//! let device = Device::open_best()?;
//! let pd = device.alloc_pd()?;
//! let (mut our_cq, mut their_cq) = (device.create_cq(16)?, device.create_cq(16)?);
//! let (ours, theirs) = (pd.create_qp(&our_cq)?, pd.create_qp(&their_cq)?);
//!
//! // Two processes would swap their endpoints over a socket: see `QueuePair::connect_via`.
//! let (our_endpoint, their_endpoint) = (ours.endpoint(), theirs.endpoint());
//! let mut ours = ours.connect(&their_endpoint)?;
//! let mut theirs = theirs.connect(&our_endpoint)?;
//!
//! theirs.post_recv(pd.alloc(4096)?)?;
//! ours.post_send(SendRequest::send(b"hello"))?;
//! assert_eq!(&their_cq.wait()?.into_buffer()?[..], b"hello");
//! our_cq.wait()?.result()?;
//! # Ok::<(), anyverbs::Error>(())
//! ```
//!
//! # Why it is safe
//!
//! - **Buffers move.** Posting takes a [`Buffer`], and its [`Completion`] gives it back. Every
//!   request completes exactly once, in the order of its queue, unless it asks to be quiet.
//! - **Memory that a peer can write gives no slices.** An [`ExposedBuffer`] has copying and atomic
//!   accessors, and is a `Buffer` again once it is revoked.
//! - **Handles are owned**, and children keep their parents alive, so drop them in any order.
//!
//! # Environment
//!
//! | Variable | Option | Effect |
//! |---|---|---|
//! | `ANYVERBS_DEVICE` | [`DeviceOptions::name`] | The device that counts as best |
//! | `ANYVERBS_GID_INDEX` | [`DeviceOptions::gid_index`] | The GID that queue pairs use |
//! | `ANYVERBS_API` | [`DeviceOptions::api`] | `classic` or `extended` posting and polling |
//! | `ANYVERBS_SERVED` | [`DeviceOptions::served`] | `1` has `soft0` leave every copy to the memory's owner |
//! | `ANYVERBS_LIBIBVERBS` | | The libibverbs to load, by name or path |
//!
//! # Features
//!
//! `serde` implements `Serialize` and `Deserialize` for [`Endpoint`] and [`RemoteMemory`].

mod cq;
mod device;
mod encoding;
mod error;
mod memory;
mod pd;
mod qp;
mod raw;
mod slots;

/// The libibverbs ABI, for use with the `as_raw` methods.
pub use anyverbs_sys as sys;
pub use cq::{
    Completion, CompletionChannel, CompletionQueue, CqBuilder, CqId, Operation, Status, Transfer,
};
pub use device::{
    Api, Device, DeviceList, DeviceOptions, Event, EventKind, Gid, GidEntry, GidKind, Limits,
    LinkLayer, Mtu, Port, PortState,
};
pub use error::{Error, ErrorKind, Refused, Result};
pub use memory::{
    Access, Buffer, ExposedBuffer, ExposedRange, OwnedMemory, ReadableBuffer, RemoteMemory,
    SharedBuffer,
};
pub use pd::ProtectionDomain;
pub use qp::{
    Capacity, ConnectOptions, Endpoint, QpBuilder, QpState, QueuePair, RecvRequest, SendRequest,
    Source, Target, marker,
};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
struct Readme;
