//! Work requests, and the memory that they take.

use crate::memory::{Held, Loan};
use crate::raw::{Poster, Work};
use crate::sys::*;
use crate::{Buffer, ExposedRange, Operation, RemoteMemory, SharedBuffer};

/// The bytes that a request sends.
///
/// | From | Is |
/// |---|---|
/// | `&[u8]`, `&[u8; N]`, or `[u8; N]` up to 32 bytes | Inline: copied when posted, up to the queue pair's `max_inline_data` |
/// | [`Buffer`] or `Vec<Buffer>` | Moved, and returned by the completion |
/// | [`SharedBuffer`], `Vec<SharedBuffer>` or [`ExposedRange`] | Held until the completion is dropped |
#[derive(Debug)]
pub struct Source<'a> {
    payload: Payload<'a>,
    held: Held,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Payload<'a> {
    Borrowed(&'a [u8]),
    Small([u8; Poster::SMALL], u8),
    /// The held memory, and the part of it that is on loan if it is.
    Held(Part),
}

/// The start and the end of a part of a buffer.
pub(super) type Part = (usize, usize);

/// The memory that a request fills: a [`Buffer`], a `Vec<Buffer>` or an [`ExposedRange`].
#[derive(Debug)]
pub struct Target {
    part: Part,
    held: Held,
}

impl Target {
    #[inline(always)]
    fn whole(held: Held) -> Self {
        Self { part: (0, 0), held }
    }

    #[inline(always)]
    fn loaned(Loan { buffer, range }: Loan) -> Self {
        Self { part: (range.start, range.end), held: Held::Loan(buffer) }
    }

    #[inline(always)]
    fn into_source<'a>(self) -> Source<'a> {
        Source { payload: Payload::Held(self.part), held: self.held }
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { payload: Payload::Borrowed(bytes), held: Held::Nothing }
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8; N]) -> Self {
        bytes.as_slice().into()
    }
}

impl<const N: usize> From<[u8; N]> for Source<'_> {
    #[inline]
    fn from(bytes: [u8; N]) -> Self {
        const { assert!(N <= Poster::SMALL, "pass a longer array by reference") };
        let mut small = [0; Poster::SMALL];
        small[..N].copy_from_slice(&bytes);
        Self { payload: Payload::Small(small, N as u8), held: Held::Nothing }
    }
}

macro_rules! conversions {
    ($($into:ty: |$value:ident: $from:ty| $make:expr;)*) => {$(
        impl From<$from> for $into {
            #[inline]
            fn from($value: $from) -> Self {
                $make
            }
        }
    )*};
}

conversions! {
    Target: |buffer: Buffer| Target::whole(Held::Buffer(buffer));
    Target: |buffers: Vec<Buffer>| Target::whole(Held::Buffers(buffers.into()));
    Target: |range: ExposedRange| Target::loaned(range.0);
    Source<'_>: |buffer: Buffer| Target::from(buffer).into_source();
    Source<'_>: |buffers: Vec<Buffer>| Target::from(buffers).into_source();
    Source<'_>: |range: ExposedRange| Target::from(range).into_source();
    Source<'_>: |shared: SharedBuffer| Target::loaned(shared.0).into_source();
    Source<'_>: |shared: Vec<SharedBuffer>| {
        let loans = shared.into_iter().map(|shared| shared.0).collect::<Vec<_>>();
        Target::whole(Held::Loans(loans.into())).into_source()
    };
}

/// A request for the send queue.
///
/// A one-sided request works on the start of its [`RemoteMemory`], which must be long enough.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias = "ibv_send_wr")]
pub struct SendRequest<'a> {
    pub(super) work: Work,
    pub(super) operation: Operation,
    pub(super) remote_len: u64,
    pub(super) payload: Payload<'a>,
    pub(super) held: Held,
    pub(super) tag: u64,
    pub(super) is_quiet: bool,
}

impl<'a> SendRequest<'a> {
    #[inline(always)]
    fn new(
        operation: Operation,
        opcode: ibv_wr_opcode,
        Source { payload, held }: Source<'a>,
        remote: RemoteMemory,
    ) -> Self {
        let (remote_addr, rkey) = (remote.addr(), remote.rkey());
        let work = Work { opcode, flags: 0, imm: 0, rkey, remote_addr, compare_add: 0, swap: 0 };
        Self { work, operation, remote_len: remote.len(), payload, held, tag: 0, is_quiet: false }
    }

    #[inline(always)]
    fn with(mut self, change: impl FnOnce(&mut Work)) -> Self {
        change(&mut self.work);
        self
    }

    /// Sends a message into the peer's next receive.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND", "ibv_wr_send"))]
    pub fn send(source: impl Into<Source<'a>>) -> Self {
        Self::new(Operation::Send, IBV_WR_SEND, source.into(), RemoteMemory::new(0, u64::MAX, 0))
    }

    /// Sends a message, and a number that arrives in its completion.
    #[inline(always)]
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
    pub fn write_with_imm(source: impl Into<Source<'a>>, remote: RemoteMemory, imm: u32) -> Self {
        Self::write(source, remote)
            .with(|work| (work.opcode, work.imm) = (IBV_WR_RDMA_WRITE_WITH_IMM, imm))
    }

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

    /// Sets a number for the completion to carry.
    #[inline(always)]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }

    /// Has the device report this request as soon as it is done. Otherwise one that is not the last
    /// of its [batch](crate::QueuePair::post_sends) completes along with a later one.
    #[inline(always)]
    pub fn signaled(self) -> Self {
        self.with(|work| work.flags |= IBV_SEND_SIGNALED)
    }

    /// Asks for no completion unless the request fails, which makes a small request much cheaper.
    /// This has no effect unless its data is [inline](Source).
    ///
    /// Its place in the queue comes back when a later request's completion is polled. So that
    /// polling always makes room in the end, the device is still asked to signal once half of the
    /// queue is taken.
    #[inline(always)]
    #[doc(alias = "unsignaled")]
    pub fn quiet(self, quiet: bool) -> Self {
        Self { is_quiet: quiet, ..self }
    }

    /// Holds this request back until the reads and atomics before it have completed.
    #[inline(always)]
    pub fn fenced(self) -> Self {
        self.with(|work| work.flags |= IBV_SEND_FENCE)
    }

    /// Wakes a peer that [waits for solicited](crate::CompletionQueue::arm_solicited) messages.
    #[inline(always)]
    pub fn solicited(self) -> Self {
        self.with(|work| work.flags |= IBV_SEND_SOLICITED)
    }
}

/// A request for the receive queue. A bare [`Buffer`] converts into one.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
#[doc(alias = "ibv_recv_wr")]
pub struct RecvRequest {
    pub(super) part: Part,
    pub(super) held: Held,
    pub(super) tag: u64,
}

impl RecvRequest {
    /// Receives a message into `target`, whose buffers offer their whole capacities.
    #[inline(always)]
    pub fn new(target: impl Into<Target>) -> Self {
        let Target { part, held } = target.into();
        Self { part, held, tag: 0 }
    }

    /// Receives only an immediate: that of a WRITE, or of an empty SEND.
    #[inline]
    pub fn empty() -> Self {
        Self { part: (0, 0), held: Held::Nothing, tag: 0 }
    }

    /// Sets a number for the completion to carry.
    #[inline(always)]
    pub fn tag(self, tag: u64) -> Self {
        Self { tag, ..self }
    }
}

impl<T: Into<Target>> From<T> for RecvRequest {
    #[inline(always)]
    fn from(target: T) -> Self {
        Self::new(target)
    }
}
