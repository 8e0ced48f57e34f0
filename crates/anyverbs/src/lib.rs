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
//! # Many small messages
//!
//! [`CompletionQueue::poll_batch`] reads completions in place, [`QueuePair::repost_recvs`] posts
//! their receives again, and a [`SendList`] is built once and posted many times.
//!
//! # Between hosts
//!
//! [`Device::listen`] and [`QueuePair::connect_to`] connect by IP address, as sockets do.
//!
//! # Beyond reliable connections
//!
//! | For | Start at | The device has it if |
//! |---|---|---|
//! | Unreliable connections | [`marker::Uc`] | [`Device::supports`] |
//! | Datagrams | [`marker::Ud`] | [`Device::supports`] |
//! | Multicast | [`QueuePair::attach_multicast`] | [`Limits::max_mcast_grp`] |
//! | Shared receive queues | [`SharedReceiveQueue`] | [`Limits::max_srq`] |
//! | Extended reliable connections | [`XrcDomain`] | [`Limits::xrc`] |
//! | Memory windows | [`MemoryWindow`] | [`Limits::type1_windows`], [`Limits::type2_windows`] |
//! | On-demand paging | [`ProtectionDomain::register_on_demand`] | [`Limits::on_demand`] |
//! | Every attribute of a queue pair | [`QueuePair::query`], [`QueuePair::modify`] | |
//! | Path migration | [`AltPath`] | [`Limits::path_migration`] |
//! | Rate limits | [`QueuePair::limit_rate`] | [`Limits::max_rate_limit`] |
//! | Ethernet frames | [`marker::RawPacket`] | [`Device::supports`], [`Limits::flow_steering`] |
//! | Tag matching | [`SrqBuilder::tag_matching`] | [`Limits::max_tags`] |
//! | Memory pools, and GPU memory | [`pools`] | |
//! | Lists of pages | [`PagedRequest`] | |
//! | Faults on demand, and counters | [`Fault`], [`QueuePair::counters`] | [`Device::is_soft`] |
//!
//! # Why it is safe
//!
//! - **Buffers move.** Posting takes a [`Buffer`], and its [`Completion`] gives it back. Every
//!   request completes exactly once, in the order of its queue, unless it asks to be quiet.
//! - **Memory that a peer can write gives no slices.** An [`ExposedBuffer`] has copying and atomic
//!   accessors, and is a `Buffer` again once it is revoked.
//! - **Handles are owned**, and children keep their parents alive, so drop them in any order. If
//!   the device refuses to destroy one, its memory is held back until a later try succeeds.
//!
//! # Environment
//!
//! | Variable | Option | Effect |
//! |---|---|---|
//! | `ANYVERBS_DEVICE` | [`DeviceOptions::name`] | The device that counts as best |
//! | `ANYVERBS_DEVICES` | [`DeviceOptions::devices`] | How many software devices there are |
//! | `ANYVERBS_HIDE_CARDS` | [`DeviceOptions::hide_cards`] | `1` leaves the real cards out |
//! | `ANYVERBS_GID_INDEX` | [`DeviceOptions::gid_index`] | The GID that queue pairs use |
//! | `ANYVERBS_API` | [`DeviceOptions::api`] | `classic` or `extended` posting and polling |
//! | `ANYVERBS_TRAFFIC_CLASS` | [`DeviceOptions::traffic_class`] | The routes' traffic class, which is four times the DSCP |
//! | `ANYVERBS_SERVICE_LEVEL` | [`DeviceOptions::service_level`] | Their service level |
//! | `ANYVERBS_SOURCE` | [`DeviceOptions::source`] | The IP address that connections by address start from |
//! | `ANYVERBS_RELAXED_ORDERING` | [`DeviceOptions::relaxed_ordering`] | `1` for all memory, or `0` for none |
//! | `ANYVERBS_SERVED` | [`DeviceOptions::served`] | `1` has `soft0` leave every copy to the memory's owner |
//! | `ANYVERBS_TRANSPORT` | [`DeviceOptions::transport`] | `udp` has `soft0` use UDP even within one host |
//! | `ANYVERBS_NETDEV` | [`DeviceOptions::netdev`] | The network interface whose addresses are `soft0`'s first GIDs |
//! | `ANYVERBS_UDP_PORT` | [`DeviceOptions::udp_port`] | `soft0`'s UDP port, instead of 4791 |
//! | `ANYVERBS_SEGMENTATION` | | `off` has `soft0` send each UDP packet by itself |
//! | `ANYVERBS_SOCKET_BUFFER` | | The bytes that `soft0` asks for each of its socket buffers, instead of 4 MiB |
//! | `ANYVERBS_LINK` | [`DeviceOptions::link`] | `soft0`'s link layer: `ethernet` or `infiniband` |
//! | `ANYVERBS_PORTS` | [`DeviceOptions::ports`] | How many ports `soft0` has |
//! | `ANYVERBS_PKEYS` | [`DeviceOptions::pkeys`] | `soft0`'s partition keys, as in `0xffff,0x8001` |
//! | `ANYVERBS_FAULT` | [`DeviceOptions::faults`] | `soft0`'s faults, as in `loss=1%;delay=5ms` |
//! | `ANYVERBS_SEED` | [`DeviceOptions::seed`] | Which packets meet them |
//! | `ANYVERBS_STRICT` | [`DeviceOptions::strict`] | `1` makes `soft0` unforgiving |
//! | `ANYVERBS_PCAP` | [`DeviceOptions::pcap`] | The file for `soft0`'s packets |
//! | `ANYVERBS_STATS` | [`DeviceOptions::stats`] | `1` prints the queue pairs' counters at the end |
//! | `ANYVERBS_LOG` | [`DeviceOptions::log`] | `debug` prints each of `soft0`'s verbs |
//! | `ANYVERBS_LIBIBVERBS` | | The libibverbs to load, by name or path |
//! | `ANYVERBS_LIBRDMACM` | | The librdmacm to load for a card, by name or path |
//! | `ANYVERBS_LIBMLX5` | | The libmlx5 to load for a ConnectX card and a GPU, by name or path |
//!
//! The first opening reports on stderr any variable that looks like one of these and is not.
//!
//! # Features
//!
//! - `tokio` adds the module `aio`: byte streams, connections whose operations are futures, and a
//!   completion queue to await.
//! - `bytes`, which `tokio` includes, lets a `BytesMut` be registered.
//! - `tracing` reports connections, retries and failures as [events](#events).
//! - `hip` and `cuda` let [`pools`] load that vendor's runtime.
//! - `serde` implements `Serialize` and `Deserialize` for [`Endpoint`], [`Address`] and
//!   [`RemoteMemory`].
//!
//! # Events
//!
//! With the feature `tracing`, these have the target `anyverbs`. Without it they are not compiled.
//!
//! | Level | Message | When |
//! |---|---|---|
//! | `WARN` | `connection failed` | An async connection or stream has ended with an error |
//! | `DEBUG` | `listening`, `connected`, `rejecting`, `could not connect`, `could not accept` | A handshake by address, blocking or not. Each of a name's addresses that fails has an event |
//! | `DEBUG` | `disconnected` | An async connection or stream has ended without an error |
//! | `DEBUG` | `retried` | `soft0` has counted retransmissions or RNRs on one, at most every 100 ms |
//! | `TRACE` | `probing a silent peer` | The keepalive |

#[cfg(feature = "tokio")]
pub mod aio;
#[cfg(test)]
mod card_tests;
mod cm;
mod cq;
mod datagram;
mod device;
mod encoding;
mod error;
mod fault;
mod flow;
mod id;
mod memory;
mod pages;
mod pd;
pub mod pools;
mod qp;
mod rate;
mod raw;
mod recv_pool;
mod slots;
mod srq;
mod tags;
mod trace;
mod wr_id;
mod xrc;

/// The libibverbs ABI, for use with the `as_raw` methods.
pub use anyverbs_sys as sys;
pub use cm::{ConnectRequest, Listener};
pub use cq::{
    Completion, CompletionBatch, CompletionChannel, CompletionQueue, CompletionRef, CqBuilder,
    DatagramInfo, FrameInfo, Operation, Status, TagInfo, Transfer,
};
pub use datagram::{Address, AddressHandle};
pub use device::{
    Api, Device, DeviceList, DeviceOptions, Event, EventKind, Gid, GidEntry, GidKind, Limits,
    LinkLayer, Mtu, Port, PortState, Route, SoftTransport,
};
pub use error::{Error, ErrorKind, Refused, Result};
pub use fault::Fault;
pub use flow::FlowRule;
pub use id::{CqId, FlowId, SrqId};
pub use memory::{
    Access, BindRequest, Buffer, ExposedBuffer, ExposedRange, MemoryWindow, OwnedMemory, Plain,
    ReadableBuffer, RemoteMemory, SharedBuffer, WindowType,
};
pub use pages::{PagedMemory, PagedRequest};
pub use pd::ProtectionDomain;
pub use qp::{
    AltPath, Capacity, ConnectOptions, Endpoint, MigrationState, QpAttributes, QpBuilder, QpChange,
    QpCounters, QpState, QpType, QueuePair, RecvRequest, SendList, SendRequest, Source, Target,
    marker,
};
pub use rate::Rate;
pub use srq::{SharedReceiveQueue, SrqBuilder};
pub use tags::{TagHandle, TagHeader};
pub use xrc::XrcDomain;

/// No lock guards anything that a panic could leave half done.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Marks the branch that calls it as unlikely.
#[cold]
#[inline(always)]
fn cold_path() {}

/// Has the tests compile and run the Rust in the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../../../README.md")]
    struct Readme;
    #[doc = include_str!("../../../docs/memory.md")]
    struct Memory;
    #[doc = include_str!("../../../docs/testing.md")]
    struct Testing;
    #[doc = include_str!("../../../docs/tutorial.md")]
    struct Tutorial;
}
