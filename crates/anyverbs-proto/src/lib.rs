//! The rules of RDMA verbs, without I/O or a clock.
//!
//! `soft0` enforces these rules, and the safe API applies them before it calls a card, so both
//! refuse a bad value in the same words. This crate serves `anyverbs` and `anyverbs-soft`.
#![forbid(unsafe_code)]

mod cause;
pub mod limits;
mod psn;
pub mod timer;
pub mod transition;

pub use cause::Cause;
pub use psn::Psn;
