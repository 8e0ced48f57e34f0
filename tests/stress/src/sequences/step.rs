//! What a sequence is made of.
//!
//! There are two sides, each with its own context and memory, and two pairs of queue pairs between
//! them. The four are called ends. An end's side is `end % 2`, and its peer is `end ^ 1`.

use std::fmt;
use std::ops::Range;

use anyverbs_sys::*;

pub(super) const ENDS: usize = 4;
pub(super) const MAX_SGE: u32 = 3;
/// What comes before a datagram's payload in a receive.
pub(super) const GRH: usize = 40;

/// What stays the same for a whole sequence.
#[derive(Debug)]
pub(super) struct Setup {
    pub(super) qp_type: ibv_qp_type,
    /// Whether each side's two ends share a receive queue.
    pub(super) has_srq: bool,
    /// Whether sends and receives complete on one queue.
    pub(super) has_one_cq: bool,
    /// Whether a target is polled only once the initiator has its completions.
    pub(super) is_lazy: bool,
    pub(super) depth: u32,
    /// The length of the longest ordinary message.
    pub(super) longest: usize,
    /// The same on both sides.
    pub(super) regions: [Region; 6],
}

#[derive(Clone, Debug)]
pub(super) struct Region {
    pub(super) bytes: Range<usize>,
    pub(super) access: u32,
    /// The queue pairs are in domain 0.
    pub(super) domain: usize,
    pub(super) is_registered: bool,
}

/// Bytes of a side's memory, and the region whose key they are named with.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) region: usize,
    pub(super) at: usize,
    pub(super) len: usize,
}

impl Piece {
    pub(super) fn bytes(self) -> Range<usize> {
        self.at..self.at + self.len
    }
}

impl fmt::Debug for Piece {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}+{} in {}", self.at, self.len, self.region)
    }
}

pub(super) fn total(list: &[Piece]) -> usize {
    list.iter().map(|piece| piece.len).sum()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verb {
    Send,
    SendWithImm,
    Write,
    WriteWithImm,
    Read,
    FetchAdd,
    CompareSwap,
}

impl Verb {
    pub(super) fn opcodes(self) -> (ibv_wr_opcode, ibv_wc_opcode) {
        match self {
            Self::Send => (IBV_WR_SEND, IBV_WC_SEND),
            Self::SendWithImm => (IBV_WR_SEND_WITH_IMM, IBV_WC_SEND),
            Self::Write => (IBV_WR_RDMA_WRITE, IBV_WC_RDMA_WRITE),
            Self::WriteWithImm => (IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WC_RDMA_WRITE),
            Self::Read => (IBV_WR_RDMA_READ, IBV_WC_RDMA_READ),
            Self::FetchAdd => (IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WC_FETCH_ADD),
            Self::CompareSwap => (IBV_WR_ATOMIC_CMP_AND_SWP, IBV_WC_COMP_SWAP),
        }
    }

    /// What it needs of the peer's queue pair and region.
    pub(super) fn access(self) -> u32 {
        match self {
            Self::Send | Self::SendWithImm => 0,
            Self::Write | Self::WriteWithImm => IBV_ACCESS_REMOTE_WRITE,
            Self::Read => IBV_ACCESS_REMOTE_READ,
            Self::FetchAdd | Self::CompareSwap => IBV_ACCESS_REMOTE_ATOMIC,
        }
    }

    pub(super) fn is_atomic(self) -> bool {
        self.access() == IBV_ACCESS_REMOTE_ATOMIC
    }

    pub(super) fn fetches(self) -> bool {
        self == Self::Read || self.is_atomic()
    }

    pub(super) fn takes_receive(self) -> bool {
        matches!(self, Self::Send | Self::SendWithImm | Self::WriteWithImm)
    }

    pub(super) fn suits(self, qp_type: ibv_qp_type) -> bool {
        match qp_type {
            IBV_QPT_UD => self.access() == 0,
            IBV_QPT_UC => !self.fetches(),
            _ => true,
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Request {
    pub(super) id: u64,
    pub(super) verb: Verb,
    pub(super) flags: ibv_send_flags,
    pub(super) list: Vec<Piece>,
    /// The end that it goes to.
    pub(super) to: usize,
    pub(super) target: Piece,
    /// An atomic's. The first is also the immediate data.
    pub(super) operands: [u64; 2],
    pub(super) qkey: u32,
}

#[derive(Clone, Debug)]
pub(super) struct Receive {
    pub(super) id: u64,
    pub(super) list: Vec<Piece>,
}

/// The attributes of a connection, which are the same at both ends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ConnAttrs {
    pub(super) access: u32,
    pub(super) mtu: u32,
    pub(super) psn: u32,
    pub(super) fetches: u8,
    pub(super) rnr_retry: u8,
    /// Whether its timeout is short. One end of such a pair never gets beyond Init.
    pub(super) times_out: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    /// Resets both ends of a pair, and takes each so many states up from there.
    Connect {
        pair: usize,
        attrs: ConnAttrs,
        steps: [usize; 2],
    },
    Modify {
        end: usize,
        to: ibv_qp_state,
    },
    Send {
        end: usize,
        chain: Vec<Request>,
    },
    Receive {
        end: usize,
        chain: Vec<Receive>,
    },
    Deregister {
        side: usize,
        region: usize,
    },
}
