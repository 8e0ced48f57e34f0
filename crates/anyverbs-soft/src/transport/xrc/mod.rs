//! XRC in shared memory: one send QP reaching the SRQs of many processes.
//!
//! The sender has a channel to each SRQ, so no message passes through the process that made the
//! receive QP, its *target*. The target only publishes its attributes, which the sender applies.

mod sender;
mod srq;
mod target;

pub(crate) use sender::XrcSender;
pub(crate) use srq::XrcSrq;
pub(super) use srq::add_counters;
pub(crate) use target::XrcTarget;
