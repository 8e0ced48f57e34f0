//! Requests to post, and what they must do when carried out one by one.

use anyverbs_proto::packet::{Extra, Operation, Service};
use anyverbs_proto::transport::Request;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

/// The responder's memory. Only its first half is ever written.
pub(crate) const MEMORY: u32 = 1 << 17;
/// Memory repeats itself up to this address, so that long requests need no more of it.
pub(crate) const ADDRESSES: u64 = 1 << 30;

pub(crate) struct Random(TestRng);

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        let seed = (seed + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes().repeat(2);
        Self(TestRng::from_seed(RngAlgorithm::XorShift, &seed))
    }

    pub(crate) fn below(&mut self, limit: u32) -> u32 {
        self.0.next_u32() % limit
    }

    pub(crate) fn percent(&mut self, chance: u32) -> bool {
        self.below(100) < chance
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    pub(crate) fn bytes(&mut self, len: u32) -> Vec<u8> {
        // A prime period shows a misplaced packet, and is quicker than random bytes.
        let period: Vec<_> = (0..len.min(1021)).map(|_| self.0.next_u32() as u8).collect();
        let mut bytes = period.repeat(len as usize / 1021 + 1);
        bytes.truncate(len as usize);
        bytes
    }
}

#[derive(Clone)]
pub(crate) struct Work {
    pub(crate) request: Request,
    /// What a SEND or a WRITE carries.
    pub(crate) data: Vec<u8>,
}

impl Work {
    pub(crate) fn new(operation: Operation, len: u32) -> Self {
        let data = Random::new(len.into()).bytes(if operation.fetches() { 0 } else { len });
        Self { request: Request { operation: Some(operation), len, ..Request::default() }, data }
    }
}

/// `count` requests of every kind that `service` has, of lengths around multiples of `mtu`.
pub(crate) fn mixture(rng: &mut Random, service: Service, mtu: u32, count: usize) -> Vec<Work> {
    use Operation::*;
    let all = [Send, Write, Read, CompareSwap, FetchAdd, AtomicWrite].map(Some);
    let all = [&[None], &all[..]].concat();
    let mut needs_fence = false;
    let work = |_| {
        let operation = rng.pick(if service == Service::Uc { &all[..3] } else { &all });
        let any = rng.below(40 * mtu).min(MEMORY / 4);
        let mut request = Request {
            operation,
            len: rng.pick(&[0, 1, 8, mtu - 1, mtu, mtu + 1, 3 * mtu, any]),
            is_fenced: std::mem::take(&mut needs_fence),
            solicited: operation == Some(Send) && rng.percent(50),
            srq_num: if service == Service::Xrc { rng.below(1 << 24) } else { 0 },
            remote_addr: rng.below(64).into(),
            ..Request::default()
        };
        let word = rng.below(u32::MAX);
        match operation {
            None => {}
            Some(Send) if service == Service::Uc => {
                request.extra = rng.pick(&[Extra::None, Extra::Immediate(word)]);
            }
            Some(Send) => {
                request.extra =
                    rng.pick(&[Extra::None, Extra::Immediate(word), Extra::Invalidate(word)]);
            }
            Some(Write) => request.extra = rng.pick(&[Extra::None, Extra::Immediate(word)]),
            // A READ that is repeated sees later writes, unless they are fenced.
            Some(Read) if rng.percent(30) => needs_fence = true,
            Some(Read) => request.remote_addr += u64::from(MEMORY / 2),
            Some(_) => {
                (request.len, request.remote_addr) = (8, request.remote_addr & 8);
                (request.word, request.compare) = (rng.below(3).into(), rng.below(3).into());
            }
        }
        let has_data = matches!(operation, Some(Send | Write));
        Work { request, data: rng.bytes(if has_data { request.len } else { 0 }) }
    };
    (0..count).map(work).collect()
}

/// A request as the responder's side saw it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Effect {
    pub(crate) operation: Operation,
    pub(crate) data: Vec<u8>,
    pub(crate) extra: Extra,
    pub(crate) solicited: bool,
    pub(crate) srq_num: u32,
}

pub(crate) struct Memory(pub(crate) Vec<u8>);

impl Memory {
    pub(crate) fn new() -> Self {
        Self(Random::new(0).bytes(MEMORY))
    }

    pub(crate) fn read(&self, address: u64, len: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        while bytes.len() < len as usize {
            let rest = &self.0[(address as usize + bytes.len()) % self.0.len()..];
            bytes.extend(&rest[..rest.len().min(len as usize - bytes.len())]);
        }
        bytes
    }

    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) {
        if !bytes.is_empty() {
            let at = (address % u64::from(MEMORY)) as usize;
            let (now, later) = bytes.split_at(bytes.len().min(self.0.len() - at));
            self.0[at..][..now.len()].copy_from_slice(now);
            self.write(0, later);
        }
    }

    pub(crate) fn atomic(&mut self, kind: Operation, address: u64, word: u64, compare: u64) -> u64 {
        let before = u64::from_le_bytes(self.read(address, 8).try_into().unwrap());
        let after = match kind {
            Operation::FetchAdd => before.wrapping_add(word),
            Operation::CompareSwap if before != compare => before,
            _ => word,
        };
        self.write(address, &after.to_le_bytes());
        before
    }

    /// Carries out `work` with no network in between. Returns its effect and what it fetches.
    pub(crate) fn apply(&mut self, work: &Work) -> (Option<Effect>, Vec<u8>) {
        let Request { remote_addr, len, word, compare, extra, solicited, srq_num, .. } =
            work.request;
        let Some(operation) = work.request.operation else { return (None, vec![]) };
        let mut fetched = vec![];
        match operation {
            Operation::Send => {}
            Operation::Write => self.write(remote_addr, &work.data),
            Operation::Read => return (None, self.read(remote_addr, len)),
            Operation::AtomicWrite => _ = self.atomic(operation, remote_addr, word, compare),
            _ => fetched.extend(self.atomic(operation, remote_addr, word, compare).to_ne_bytes()),
        }
        (Some(Effect { operation, data: work.data.clone(), extra, solicited, srq_num }), fetched)
    }
}
