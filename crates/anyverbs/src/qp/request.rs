//! Requests for the send queue, and which transports have each.

use std::marker::PhantomData;

use super::marker::{PointToPoint, RawPacket, Rc, Ud, XrcSend};
use super::payload::Payload;
use super::{Source, Target};
use crate::memory::Held;
use crate::raw::Work;
use crate::sys::*;
use crate::{AddressHandle, Operation, RemoteMemory};

/// Where a request goes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Destination<'a> {
    Peer,
    Datagram(&'a AddressHandle),
    Srq(u32),
}

/// A request for the send queue of the [transport](crate::marker) `T`, which is inferred from the
/// queue pair. One that the transport lacks does not compile.
///
/// A one-sided request works on the start of its [`RemoteMemory`], which must be long enough.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias = "ibv_send_wr")]
pub struct SendRequest<'a, T = Rc> {
    pub(super) work: Work,
    pub(super) operation: Operation,
    pub(super) remote_len: u64,
    pub(super) payload: Payload<'a>,
    pub(super) held: Held,
    pub(super) user_data: u64,
    pub(super) is_quiet: bool,
    pub(super) destination: Destination<'a>,
    transport: PhantomData<T>,
}

/// A one-sided request's length is checked against its remote memory; others have no such limit.
#[inline(always)]
fn nowhere() -> RemoteMemory {
    RemoteMemory::new(0, u64::MAX, 0)
}

impl<'a, T> SendRequest<'a, T> {
    #[inline(always)]
    fn new(
        operation: Operation,
        opcode: ibv_wr_opcode,
        Source { payload, held }: Source<'a>,
        remote: RemoteMemory,
    ) -> Self {
        let (remote_addr, rkey) = (remote.addr(), remote.rkey());
        let work = Work { opcode, flags: 0, imm: 0, rkey, remote_addr, compare_add: 0, swap: 0 };
        Self {
            work,
            operation,
            remote_len: remote.len(),
            payload,
            held,
            user_data: 0,
            is_quiet: false,
            destination: Destination::Peer,
            transport: PhantomData,
        }
    }

    #[inline(always)]
    fn with(mut self, change: impl FnOnce(&mut Work)) -> Self {
        change(&mut self.work);
        self
    }

    #[inline(always)]
    fn with_flag(self, flag: ibv_send_flags, is_set: bool) -> Self {
        self.with(|work| work.flags = if is_set { work.flags | flag } else { work.flags & !flag })
    }

    #[inline(always)]
    fn to<U>(self, destination: Destination<'a>) -> SendRequest<'a, U> {
        SendRequest {
            work: self.work,
            operation: self.operation,
            remote_len: self.remote_len,
            payload: self.payload,
            held: self.held,
            user_data: self.user_data,
            is_quiet: self.is_quiet,
            destination,
            transport: PhantomData,
        }
    }
}

impl<'a, T: PointToPoint> SendRequest<'a, T> {
    /// Sends a message into the peer's next receive.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND", "ibv_wr_send"))]
    pub fn send(source: impl Into<Source<'a>>) -> Self {
        Self::new(Operation::Send, IBV_WR_SEND, source.into(), nowhere())
    }

    /// Sends a message, and a number that arrives in its completion.
    #[inline(always)]
    #[doc(alias = "ibv_wr_send_imm")]
    pub fn send_with_imm(source: impl Into<Source<'a>>, imm: u32) -> Self {
        Self::send(source).with(|work| (work.opcode, work.imm) = (IBV_WR_SEND_WITH_IMM, imm))
    }

    /// Writes to the peer's memory, without its program knowing.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_WRITE", "ibv_wr_rdma_write"))]
    pub fn write(source: impl Into<Source<'a>>, remote: RemoteMemory) -> Self {
        Self::new(Operation::Write, IBV_WR_RDMA_WRITE, source.into(), remote)
    }

    /// Writes to the peer's memory, and then completes its next receive with `imm`.
    #[inline(always)]
    #[doc(alias = "ibv_wr_rdma_write_imm")]
    pub fn write_with_imm(source: impl Into<Source<'a>>, remote: RemoteMemory, imm: u32) -> Self {
        Self::write(source, remote)
            .with(|work| (work.opcode, work.imm) = (IBV_WR_RDMA_WRITE_WITH_IMM, imm))
    }

    /// Invalidates our own [window](crate::WindowType::Type2) with the key `rkey`.
    #[inline(always)]
    #[doc(alias("IBV_WR_LOCAL_INV", "ibv_wr_local_inv"))]
    pub fn invalidate(rkey: u32) -> Self {
        let nothing = Target::whole(Held::Nothing).into_source();
        Self::new(Operation::Invalidate, IBV_WR_LOCAL_INV, nothing, nowhere())
            .with(|work| work.imm = rkey)
    }
}

impl<'a> SendRequest<'a, Rc> {
    /// Fills `target`'s length from the peer's memory.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_READ", "ibv_wr_rdma_read"))]
    pub fn read(target: impl Into<Target>, remote: RemoteMemory) -> Self {
        Self::new(Operation::Read, IBV_WR_RDMA_READ, target.into().into_source(), remote)
    }

    /// Replaces the peer's aligned word with `new` if it equals `expected`. The 8 bytes of `target`
    /// get the word's earlier value.
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP", "ibv_wr_atomic_cmp_swp"))]
    pub fn compare_swap(
        target: impl Into<Target>,
        remote: RemoteMemory,
        expected: u64,
        new: u64,
    ) -> Self {
        Self::new(
            Operation::CompareSwap,
            IBV_WR_ATOMIC_CMP_AND_SWP,
            target.into().into_source(),
            remote,
        )
        .with(|work| (work.compare_add, work.swap) = (expected, new))
    }

    /// Adds to the peer's aligned word, wrapping. The 8 bytes of `target` get its earlier value.
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD", "ibv_wr_atomic_fetch_add"))]
    pub fn fetch_add(target: impl Into<Target>, remote: RemoteMemory, add: u64) -> Self {
        Self::new(
            Operation::FetchAdd,
            IBV_WR_ATOMIC_FETCH_AND_ADD,
            target.into().into_source(),
            remote,
        )
        .with(|work| work.compare_add = add)
    }

    /// Sends a message that also invalidates the peer's [window](crate::WindowType::Type2) with the
    /// key `rkey`. The peer's completion [says so](crate::Transfer::invalidated).
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND_WITH_INV", "ibv_wr_send_inv"))]
    pub fn send_with_invalidate(source: impl Into<Source<'a>>, rkey: u32) -> Self {
        Self::send(source).with(|work| (work.opcode, work.imm) = (IBV_WR_SEND_WITH_INV, rkey))
    }

    /// Makes this a request for XRC, to the peer's shared receive queue of this
    /// [number](crate::SharedReceiveQueue::srq_num). A message takes its receive from there, and a
    /// one-sided request works in that queue's protection domain. A local invalidation ignores it.
    #[inline(always)]
    #[doc(alias("remote_srqn", "ibv_wr_set_xrc_srqn"))]
    pub fn via_srq(self, number: u32) -> SendRequest<'a, XrcSend> {
        self.to(Destination::Srq(number))
    }
}

impl<'a> SendRequest<'a, Ud> {
    /// Sends a datagram, of at most the port's MTU.
    #[inline(always)]
    #[doc(alias = "ibv_wr_set_ud_addr")]
    pub fn send_to(source: impl Into<Source<'a>>, to: &'a AddressHandle) -> Self {
        SendRequest::<Rc>::send(source).to(Destination::Datagram(to))
    }

    /// Sends a datagram, and a number that arrives in its completion.
    #[inline(always)]
    pub fn send_to_with_imm(
        source: impl Into<Source<'a>>,
        to: &'a AddressHandle,
        imm: u32,
    ) -> Self {
        SendRequest::<Rc>::send_with_imm(source, imm).to(Destination::Datagram(to))
    }
}

impl<'a> SendRequest<'a, RawPacket> {
    /// Sends an Ethernet frame, from its destination address on. The device adds the checksum at
    /// its end.
    #[inline(always)]
    pub fn frame(source: impl Into<Source<'a>>) -> Self {
        Self::new(Operation::Send, IBV_WR_SEND, source.into(), nowhere())
    }
}

impl<T> SendRequest<'_, T> {
    /// The same data, with other work.
    #[inline(always)]
    pub(super) fn doing(self, operation: Operation, work: Work) -> Self {
        Self { operation, work, ..self }
    }

    /// Only a request that holds no memory can go without a completion.
    #[inline(always)]
    pub(super) fn is_quiet(&self) -> bool {
        self.is_quiet && matches!(self.held, Held::Nothing)
    }

    #[cfg(feature = "tokio")]
    pub(crate) fn into_held(self) -> Held {
        self.held
    }

    /// The same work, with other data.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub(crate) fn carrying<'b>(self, source: impl Into<Source<'b>>) -> SendRequest<'b> {
        let request = SendRequest::send(source);
        SendRequest { remote_len: self.remote_len, ..request.doing(self.operation, self.work) }
    }

    /// The length of its data.
    #[cfg(feature = "tokio")]
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match (self.payload, &self.held) {
            (Payload::Borrowed(bytes), _) => bytes.len(),
            (Payload::Small(_, len), _) => len.into(),
            (Payload::Held((start, end)), Held::Loan(_)) => end - start,
            (_, Held::Buffer(buffer)) => buffer.piece().len,
            (_, Held::Buffers(buffers)) => buffers.iter().map(|it| it.piece().len).sum(),
            (_, Held::Loans(loans)) => loans.iter().map(|it| it.range.len()).sum(),
            _ => 0,
        }
    }

    /// Sets a number for the completion to carry.
    #[inline(always)]
    #[doc(alias = "wr_id")]
    pub fn user_data(self, user_data: u64) -> Self {
        Self { user_data, ..self }
    }

    /// Has the device report this request as soon as it is done. Otherwise one that is not the last
    /// of its [batch](crate::QueuePair::post_sends) completes along with a later one.
    #[inline(always)]
    pub fn signaled(self, signaled: bool) -> Self {
        self.with_flag(IBV_SEND_SIGNALED, signaled)
    }

    /// Asks for no completion unless the request fails, which makes a small request much cheaper.
    /// This has no effect unless its data is [inline](Source).
    ///
    /// Polling still brings back all of the queue's [room](crate::QueuePair::send_room). For that,
    /// up to half of `max_send_wr` quiet requests, and at most 64, can be in flight beyond it.
    #[inline(always)]
    #[doc(alias = "unsignaled")]
    pub fn quiet(self, quiet: bool) -> Self {
        // The library learns from an invalidation's completion that the window is closed.
        Self { is_quiet: quiet && self.operation != Operation::Invalidate, ..self }
    }

    /// Holds this request back until the reads and atomics before it have completed.
    #[inline(always)]
    pub fn fenced(self, fenced: bool) -> Self {
        self.with_flag(IBV_SEND_FENCE, fenced)
    }

    /// Wakes a peer that [waits for solicited](crate::CompletionQueue::arm_solicited) messages.
    #[inline(always)]
    pub fn solicited(self, solicited: bool) -> Self {
        self.with_flag(IBV_SEND_SOLICITED, solicited)
    }
}
