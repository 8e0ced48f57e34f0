//! One side's connection and memory for a case, and the checking of the bytes.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use anyverbs::{Access, Buffer, CompletionQueue, Device, ExposedRange, QueuePair, RemoteMemory};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::case::{Case, Measure, Op};
use super::control::Control;
use super::latency::Stopwatch;
use super::place::{self, Place};

/// How many send requests are in flight at most, if few queue pairs share them.
const SEND_DEPTH: usize = 128;
/// Messages of host memory up to this size are sent inline, if the device allows.
const INLINE: usize = 512;
/// Those up to this size are received into buffers of their own.
const SMALL: usize = 64;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Leader,
    Follower,
}

/// Gives this thread a core of its own, if there are two. The device's thread stays free to move.
pub(super) fn pin(role: Role) {
    let Ok(allowed) = sched_getaffinity(None) else { return };
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    if let (Some(first), Some(second)) = (cores.next(), cores.next()) {
        let mut own = CpuSet::new();
        own.set(if role == Role::Leader { second } else { first });
        let _ = sched_setaffinity(None, &own);
    }
}

pub(super) struct Timing {
    pub(super) count: u64,
    pub(super) elapsed: Duration,
    /// For latency: the time of each trip, and how many messages one is made of.
    pub(super) trips: Vec<Duration>,
    pub(super) legs: u32,
}

pub(super) struct Rig {
    pub(super) case: Case,
    pub(super) role: Role,
    pub(super) qps: Vec<QueuePair>,
    /// That of each queue pair.
    pub(super) send_depth: usize,
    pub(super) cq: CompletionQueue,
    /// Present if receives complete on a queue of their own.
    pub(super) recv_cq: Option<CompletionQueue>,
    /// How many of a round's last messages are checked as they are polled: one for each buffer.
    pub(super) checked_messages: u64,
    /// This round's message, which both sides know.
    pub(super) message: Vec<u8>,
    pub(super) is_inline: bool,
    /// Whether packets carry the data, which arrive soonest if the waiting thread polls for them.
    pub(super) is_networked: bool,
    /// Where large messages are sent from.
    pub(super) source: Place,
    /// Where messages land, from `start` on, so that a WRITE ends with an aligned word.
    pub(super) landing: Place,
    pub(super) start: usize,
    pub(super) remote: RemoteMemory,
    /// Buffers for atomics' results.
    pub(super) results: Vec<Buffer>,
    seed: u64,
}

impl Rig {
    pub(super) fn new(
        device: &Device,
        control: &mut Control,
        case: Case,
        role: Role,
        forces_udp: bool,
    ) -> Result<Self> {
        let pd = device.alloc_pd()?;
        let send_depth = (SEND_DEPTH / case.qps).next_power_of_two().max(32);
        let recv_depth = 4 * send_depth;
        let create_cq = || device.create_cq((case.qps * (send_depth + recv_depth)) as u32);
        let (cq, recv_cq) = (create_cq()?, (case.cqs > 1).then(create_cq).transpose()?);
        let is_host = case.memory.gpu().is_none();
        let builder = || {
            let builder = pd.qp_builder(&cq).recv_cq(recv_cq.as_ref().unwrap_or(&cq));
            builder.max_send_wr(send_depth as u32).max_recv_wr(recv_depth as u32)
        };
        let build = || match is_host && (SMALL + 1..=INLINE).contains(&case.size) {
            true => {
                builder().max_inline_data(case.size as u32).build().or_else(|_| builder().build())
            }
            false => builder().build(),
        };
        let qps = (0..case.qps).map(|_| control.connect(build()?));
        let mut qps = qps.collect::<Result<Vec<_>>>()?;

        let access =
            if case.op == Op::Atomic { Access::ATOMIC } else { Access::READ | Access::WRITE };
        let landing = Place::new(&pd, case.memory, case.size.next_multiple_of(8), access)?;
        let start = landing.len() - case.size;
        control.send(&landing.remote().slice(start..)?)?;
        let small_buffers = |count: usize| -> Result<_> {
            let mut buffers = place::allocate(&pd, case.memory, count * SMALL)?.into_chunks(SMALL);
            buffers.truncate(count);
            Ok(buffers)
        };
        let has_own_buffers = case.op == Op::Send && is_host && case.size <= SMALL;
        for qp in qps.iter_mut().filter(|_| case.op == Op::Send) {
            if has_own_buffers {
                qp.post_recvs(small_buffers(recv_depth)?)?;
            } else {
                qp.post_recvs(std::iter::repeat_n(landing.range(start..), recv_depth))?;
            }
        }
        Ok(Self {
            case,
            role,
            is_inline: is_host
                && case.size <= INLINE.min(qps[0].capacity().max_inline_data as usize),
            is_networked: matches!(control, Control::Remote(_)) || forces_udp,
            qps,
            send_depth,
            cq,
            recv_cq,
            checked_messages: if has_own_buffers { (case.qps * recv_depth) as u64 } else { 0 },
            message: vec![0; case.size],
            source: Place::new(&pd, case.memory, case.size, Access::empty())?,
            landing,
            start,
            remote: control.receive()?,
            results: if case.op == Op::Atomic {
                small_buffers(case.qps * send_depth)?
            } else {
                Vec::new()
            },
            seed: 0,
        })
    }

    /// Moves `count` messages and checks them. Only the leader's timing means anything.
    pub(super) fn round(&mut self, control: &mut Control, count: u64) -> Result<Timing> {
        self.prepare()?;
        let is_latency = self.case.measure == Measure::Latency;
        let is_ping_pong = is_latency && matches!(self.case.op, Op::Send | Op::Write);
        let mut watch = Stopwatch::new(if is_latency { count } else { 0 });
        control.meet()?;
        let start = Instant::now();
        if is_latency { self.latency(count, &mut watch) } else { self.stream(count) }?;
        let elapsed = start.elapsed();
        self.await_sends()?;
        control.meet()?;
        self.check(count, is_ping_pong)?;
        control.meet()?;
        let trips = if self.role == Role::Leader { watch.into_trips() } else { Vec::new() };
        Ok(Timing { count, elapsed, trips, legs: if is_ping_pong { 2 } else { 1 } })
    }

    /// Makes a new message, and wipes wherever it is to land.
    fn prepare(&mut self) -> Result<()> {
        self.seed += 1;
        for (index, chunk) in (self.seed << 32..).zip(self.message.chunks_mut(8)) {
            let word = (index ^ index >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes();
            chunk.copy_from_slice(&word[..chunk.len()]);
        }
        self.source.write(0, &self.message)?;
        if self.case.op == Op::Read && self.role == Role::Follower {
            self.landing.write(self.start, &self.message)?;
        } else {
            self.landing.write(0, &vec![0; self.landing.len()])?;
        }
        for buffer in &mut self.results {
            buffer.set_len(8);
            buffer.fill(0);
        }
        for qp in &mut self.qps {
            qp.repost_recvs()?;
        }
        Ok(())
    }

    fn check(&mut self, count: u64, is_ping_pong: bool) -> Result<()> {
        let is_target = match self.case.op {
            Op::Send | Op::Write | Op::Pages => self.role == Role::Follower || is_ping_pong,
            Op::Read => self.role == Role::Leader,
            Op::Atomic => self.role == Role::Follower,
        };
        if self.case.op == Op::Atomic {
            let last_seen = self
                .results
                .iter()
                .filter_map(|buffer| Some(u64::from_ne_bytes(*buffer.first_chunk()?)))
                .max();
            let sum = if is_target {
                self.landing.last_word().load()?
            } else {
                last_seen.unwrap_or(0) + 1
            };
            ensure!(sum == count, "{count} additions of 1 made {sum}");
        } else if is_target && self.checked_messages == 0 {
            let mut landed = vec![0; self.case.size];
            self.landing.read(self.start, &mut landed)?;
            ensure!(landed == self.message, "the data arrived changed");
        }
        Ok(())
    }

    /// Large messages all land in one place, as in other RDMA benchmarks.
    pub(super) fn landing_range(&self) -> ExposedRange {
        self.landing.range(self.start..)
    }
}
