//! The rules of RDMA verbs, without I/O or a clock.
//!
//! `soft0` enforces these rules, and the safe API applies them before it calls a card, so both
//! refuse a bad value in the same words.
//!
//! **This crate is a part of [`anyverbs`](https://docs.rs/anyverbs), and has no stable API.** Use
//! that crate instead.
#![cfg_attr(docsrs, doc(hidden))]
#![forbid(unsafe_code)]

mod cause;
#[doc(hidden)]
pub mod cm;
pub mod completion;
pub mod device;
pub mod fault;
pub mod flow;
pub mod frame;
mod grh;
pub mod limits;
pub mod migration;
mod pacer;
pub mod packet;
mod psn;
mod switch;
pub mod timer;
pub mod transition;
pub mod transport;

pub use cause::Cause;
pub use grh::Grh;
pub use pacer::Pacer;
pub use psn::Psn;
pub use switch::parse_switch;
