//! Connections in shared memory, and the parts that datagrams and XRC use too.

mod backlog;
mod conn;
mod direct;
mod kernel_batch;
mod link;
mod long_sends;
mod post;
mod rendezvous;
mod requester;
mod responder;
mod rnr;
mod rx;
mod senders;
mod uc;

pub(super) use backlog::Backlog;
pub(crate) use conn::ShmConn;
pub(super) use link::Link;
pub(crate) use link::Peering;
pub(super) use post::eager_send;
pub(super) use responder::{BUDGET, SLOT_COST};
pub(super) use rnr::RnrWait;
pub(crate) use rx::RxProbe;
pub(super) use rx::{Consumed, Rx};
pub(super) use senders::SenderChannel;
pub(crate) use senders::Senders;
pub(crate) use uc::UcConn;
