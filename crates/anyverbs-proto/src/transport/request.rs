//! A send queue and its requests, as a [`Requester`](super::Requester) sees them.

use std::time::Duration;

use super::TransportParams;
use super::scoreboard::Run;
use crate::packet::{Extra, Header, Operation};
use crate::{Cause, Psn};

/// What the protocol needs to know of a request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Request {
    /// Nothing for a request that concerns only this side.
    pub operation: Option<Operation>,
    /// Its length in bytes.
    pub len: u32,
    /// Whether it waits for earlier reads and atomics.
    pub is_fenced: bool,
    /// As in [`Header`].
    pub solicited: bool,
    /// As in [`Header`].
    pub srq_num: u32,
    /// As in [`Header`].
    pub remote_addr: u64,
    /// As in [`Header`].
    pub rkey: u32,
    /// As in [`Header`].
    pub word: u64,
    /// As in [`Header`].
    pub compare: u64,
    /// As in [`Header`].
    pub extra: Extra,
}

/// A packet of a request.
pub(super) struct Packet {
    pub(super) header: Header,
    /// Where its payload is in the request.
    pub(super) offset: u32,
    pub(super) len: u32,
    /// The position after it, or after the responses that it asks for.
    pub(super) end: u64,
}

impl Request {
    /// The packets that carry `run`, or the one that asks for it, where position 0 has the PSN
    /// `origin`. `asks` says by the position after a packet whether it asks for an ACK.
    #[inline]
    pub(super) fn packets(
        &self,
        params: &TransportParams,
        (origin, run): (Psn, Run),
        asks: impl Fn(u64) -> bool,
        is_peer_extended: bool,
    ) -> impl Iterator<Item = Packet> {
        let (operation, total) = (self.operation.unwrap_or_default(), params.packets(self.len));
        let (step, count) = if run.is_fetch { (run.len(), 1) } else { (1, run.len()) };
        let takes_receive = operation == Operation::Send || self.extra != Extra::None;
        let is_uniform = is_peer_extended && operation == Operation::Write;
        let Self { srq_num, rkey, word, compare, .. } = *self;
        (run.start..run.start + count).map(move |start| {
            let (nth, end) = (start - run.first, start + step);
            let (offset, is_last) = (nth as u32 * params.mtu, nth + step == total);
            let len = (self.len - offset).min(step as u32 * params.mtu);
            let header = Header {
                is_first: run.is_fetch || nth == 0,
                is_last: run.is_fetch || is_last,
                solicited: is_last && self.solicited && takes_receive,
                ack_request: asks(end),
                detail: params.detail(is_uniform, nth, total),
                remote_addr: self.remote_addr.wrapping_add(offset.into()),
                len: if run.is_fetch { len } else { self.len },
                extra: if is_last { self.extra } else { Extra::None },
                srq_num,
                rkey,
                word,
                compare,
                ..params.header(operation, origin.plus(start))
            };
            Packet { header, offset, len: if run.is_fetch { 0 } else { len }, end }
        })
    }
}

/// The requests that have not completed, counted from the oldest, and the way to the peer.
pub trait SendQueue {
    /// The time. A clock is slow beside a short message, so this is asked only when it is needed.
    fn now(&mut self) -> Duration;
    /// The request at `index`.
    fn request(&mut self, index: u32) -> Option<Request>;
    /// Checks a request before its first packet. Returns false if it may not start yet. One that
    /// concerns only this side is the oldest by now, and is carried out here.
    fn start(&mut self, index: u32) -> Result<bool, Cause>;
    /// Notes that the packet just sent had been sent before.
    fn note_retry(&mut self) {}
    /// Takes rate-limit tokens for a new packet of `len` bytes in all. Returns false if it must
    /// wait, and then arranges for [`send`](super::Requester::send) to be called again.
    fn take_tokens(&mut self, _len: usize) -> bool {
        true
    }
    /// Sends `header` with the `len` bytes at `offset` in the request at `index`.
    fn transmit(&mut self, header: &Header, index: u32, offset: u32, len: u32)
    -> Result<(), Cause>;
    /// Lets the packets leave that it has gathered. The turn's bookkeeping follows.
    fn flush(&mut self) {}
    /// Puts the bytes that a response has fetched at `offset` in the oldest request.
    fn place(&mut self, bytes: &mut [u8], offset: u32) -> Result<(), Cause>;
    /// Completes the oldest request, which has succeeded.
    fn retire(&mut self);
}
