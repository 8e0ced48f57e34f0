//! A send request as the send queue holds it: a work queue entry (WQE).

use anyverbs_proto::Cause;
use anyverbs_sys::*;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::{Data, Destination, SendRequest};
use crate::cq::Cqe;
use crate::mr::Binding;
use crate::nic::{Address, MULTICAST_QP_NUM};
use crate::os::Span;
use crate::shm::Header;
use crate::types::Sge;

#[derive(Clone, Copy, Default, FromZeros)]
#[repr(C, align(16))]
pub(crate) struct SendWqe {
    pub(crate) wr_id: u64,
    pub(crate) remote_addr: u64,
    /// What an atomic compares with or adds, and what it swaps in.
    pub(crate) operands: [u64; 2],
    pub(crate) rkey: u32,
    /// Or the key to invalidate.
    pub(crate) imm_data: u32,
    /// A datagram's queue pair, or an XRC request's shared receive queue.
    pub(crate) destination: u32,
    pub(crate) len: u32,
    /// The position in the peer's ring just after this request.
    pub(crate) end: u32,
    pub(crate) opcode: u8,
    pub(crate) flags: u8,
    pub(crate) num_sge: u8,
    /// The code of the cause with which an injected fault fails it, or zero.
    pub(crate) injected_error: u8,
    /// Whether it was started by the fast path, so that its flags say only whether it is signaled.
    pub(crate) is_plain_send: bool,
}

/// The fields of a request that a datagram has no other use for.
#[derive(FromBytes, Immutable, IntoBytes)]
#[repr(C, packed)]
struct PackedAddress([u64; 2], u64, u32);

impl SendWqe {
    /// The flags that a request may have.
    pub(crate) const FLAGS: ibv_send_flags =
        IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE;

    /// Four that only the device sets: its duration is measured, strict mode checks it, the rate
    /// limit has admitted it, and the device itself has posted it.
    pub(crate) const TIMED: ibv_send_flags = 1 << 4;
    pub(crate) const STRICT: ibv_send_flags = 1 << 5;
    pub(crate) const ADMITTED: ibv_send_flags = 1 << 6;
    pub(crate) const INTERNAL: ibv_send_flags = 1 << 7;

    /// A request without data. The opcode and the flags have been checked.
    #[inline(always)]
    pub(crate) fn new(wr_id: u64, opcode: ibv_wr_opcode, flags: ibv_send_flags) -> Self {
        Self {
            wr_id,
            opcode: opcode.0 as u8,
            flags: (flags & !IBV_SEND_INLINE) as u8,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(crate) fn opcode(&self) -> ibv_wr_opcode {
        ibv_wr_opcode(self.opcode.into())
    }

    #[inline(always)]
    pub(crate) fn has(&self, flag: ibv_send_flags) -> bool {
        u32::from(self.flags) & flag != 0
    }

    /// Whether the peer answers with data.
    #[inline(always)]
    pub(crate) fn fetches(&self) -> bool {
        (IBV_WR_RDMA_READ.0..=IBV_WR_ATOMIC_FETCH_AND_ADD.0).contains(&self.opcode.into())
    }

    /// Whether it concerns only this side.
    #[inline(always)]
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.opcode(), IBV_WR_BIND_MW | IBV_WR_LOCAL_INV)
    }

    pub(crate) fn set_binding(&mut self, binding: Binding) {
        (self.imm_data, self.rkey, self.remote_addr) = (binding.window, binding.rkey, binding.addr);
        self.operands = [binding.len, u64::from(binding.access) << 32 | u64::from(binding.region)];
    }

    pub(crate) fn binding(&self) -> Binding {
        let Self { imm_data: window, rkey, remote_addr: addr, operands: [len, rest], .. } = *self;
        Binding { window, rkey, region: rest as u32, addr, len, access: (rest >> 32) as u32 }
    }

    /// Copies the address, so that its handle need not outlive the post.
    pub(crate) fn set_destination(&mut self, Destination { address, qp_num, qkey }: Destination) {
        PackedAddress(self.operands, self.remote_addr, self.end) = transmute!(address);
        (self.destination, self.rkey) = (qp_num & MULTICAST_QP_NUM, qkey);
    }

    #[inline(always)]
    pub(crate) fn address(&self) -> Address {
        transmute!(PackedAddress(self.operands, self.remote_addr, self.end))
    }

    pub(crate) fn check_injected_error(&self) -> Result<(), Cause> {
        Cause::from_code(self.injected_error.into()).map_or(Ok(()), Err)
    }

    pub(crate) fn header(&self) -> Header {
        Header::new(self.opcode(), self.has(IBV_SEND_SOLICITED), self.imm_data)
    }

    /// The room of an inline request's bytes, from `offset` on.
    #[inline(always)]
    pub(crate) fn inline_bytes(data: &mut [Sge], offset: u32) -> Span<'_> {
        Span::of_bytes(&mut data.as_mut_bytes()[offset as usize..])
    }

    pub(crate) fn set_atomic_write(&mut self, value: u64) {
        (self.operands[0], self.len) = (value, 8);
    }

    #[inline(always)]
    pub(crate) fn list<'a>(&self, data: &'a [Sge]) -> &'a [Sge] {
        &data[..self.num_sge.into()]
    }

    #[inline(always)]
    pub(crate) fn completion(&self) -> Cqe {
        Self::completion_of(self.wr_id, self.opcode(), self.len)
    }

    #[inline(always)]
    pub(crate) fn completion_of(wr_id: u64, opcode: ibv_wr_opcode, byte_len: u32) -> Cqe {
        let opcode = match opcode {
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => IBV_WC_RDMA_WRITE,
            IBV_WR_RDMA_READ => IBV_WC_RDMA_READ,
            IBV_WR_ATOMIC_CMP_AND_SWP => IBV_WC_COMP_SWAP,
            IBV_WR_ATOMIC_FETCH_AND_ADD => IBV_WC_FETCH_ADD,
            IBV_WR_ATOMIC_WRITE => IBV_WC_ATOMIC_WRITE,
            IBV_WR_BIND_MW => IBV_WC_BIND_MW,
            IBV_WR_LOCAL_INV => IBV_WC_LOCAL_INV,
            _ => IBV_WC_SEND,
        };
        Cqe { wr_id, opcode: opcode.0 as u8, byte_len, ..Cqe::default() }
    }
}

/// A WQE that was built with `ibv_wr_*`, and its data.
pub(super) struct Queued<'a> {
    pub(super) wqe: &'a SendWqe,
    pub(super) data: Option<Data<'a>>,
}

impl SendRequest for Queued<'_> {
    #[inline(always)]
    fn wr_id(&self) -> u64 {
        self.wqe.wr_id
    }

    #[inline(always)]
    fn opcode(&self) -> ibv_wr_opcode {
        self.wqe.opcode()
    }

    #[inline(always)]
    fn flags(&self) -> ibv_send_flags {
        self.wqe.flags.into()
    }

    #[inline(always)]
    fn imm_data(&self) -> u32 {
        self.wqe.imm_data
    }

    #[inline(always)]
    fn remote(&self) -> (u64, u32) {
        (self.wqe.remote_addr, self.wqe.rkey)
    }

    #[inline(always)]
    fn operands(&self) -> [u64; 2] {
        self.wqe.operands
    }

    #[inline(always)]
    fn data(&self) -> Option<Data<'_>> {
        self.data
    }

    #[inline(always)]
    fn destination(&self) -> Option<Destination> {
        let SendWqe { destination: qp_num, rkey: qkey, .. } = *self.wqe;
        Some(Destination { address: self.wqe.address(), qp_num, qkey })
    }
}
