//! Send requests as a program posts them. Both posting APIs implement these traits, so a transport
//! can start a request without first copying it to the send queue.

use anyverbs_sys::{ibv_send_flags, ibv_wr_opcode};

use super::SendQueue;
use crate::error::Result;
use crate::nic::Address;
use crate::os::Span;
use crate::types::Sge;

/// A request's local data, when it is in one piece.
#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    Inline(Span<'a>),
    Registered(Sge),
}

/// Where a datagram goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub(crate) address: Address,
    pub(crate) qp_num: u32,
    pub(crate) qkey: u32,
}

/// A field that the opcode does not use may hold anything.
pub(crate) trait SendRequest {
    fn wr_id(&self) -> u64;
    fn opcode(&self) -> ibv_wr_opcode;
    fn flags(&self) -> ibv_send_flags;
    fn imm_data(&self) -> u32;

    /// The address and the key of a WRITE, a READ or an atomic.
    fn remote(&self) -> (u64, u32);

    /// What an atomic compares with or adds, and what it swaps in.
    fn operands(&self) -> [u64; 2];

    /// Gives nothing unless the data is in one piece and the flags are valid.
    fn data(&self) -> Option<Data<'_>>;

    /// Gives nothing unless a datagram's address is valid.
    fn destination(&self) -> Option<Destination>;
}

/// The requests of one post that have yet to be taken.
pub(crate) trait SendList {
    fn front(&mut self) -> Option<impl SendRequest>;

    /// Drops the front request, which has been started.
    fn advance(&mut self);

    /// Whether requests may be taken one by one. A list that is posted whole or not at all must
    /// have room for all of them.
    fn may_begin(&self, queue: &SendQueue) -> bool;

    /// Checks the remaining requests and adds them to `queue`.
    fn enqueue(&mut self, queue: &mut SendQueue) -> Result<()>;
}
