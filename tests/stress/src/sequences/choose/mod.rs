//! Choosing a sequence: mostly sound steps, some invalid ones, and none whose outcome the
//! specification leaves to timing.

mod sends;

use std::ops::Range;

use anyverbs_sys::*;
use fastrand::Rng;

use super::model::Model;
use super::step::*;
use crate::qp::{ALL, REMOTE};

/// Lengths on both sides of where `soft0` changes its way of moving a message, and how many of a
/// hundred sequences go up to each.
const SCALES: [(usize, u32); 4] = [(72, 35), (5000, 58), (40_000, 6), (300_000, 1)];
const LONGEST_CHAIN: usize = 4;
/// The regions that allow everything, that cover only part of the memory, and that may go away.
const MAIN: usize = 0;
const NARROW: usize = 1;
const SPARE: usize = 2;
/// `soft0` lets a longer run of unreliable messages wait for a receive.
const MOST_RECEIVES: usize = 31;

/// A side's memory: a window for each pair's one-sided requests, bytes to send, and room for what
/// is received or fetched. No byte of that room is used twice.
pub(super) struct Layout {
    window: usize,
    sources: Range<usize>,
    pub(super) len: usize,
}

impl Layout {
    pub(super) const LARGEST: Self = Self::new(SCALES[SCALES.len() - 1].0);

    pub(super) const fn new(longest: usize) -> Self {
        let sources = 4 * longest..5 * longest + 8192;
        Self { window: 2 * longest, len: sources.end + 24 * (longest + 128), sources }
    }
}

pub(super) fn setup(rng: &mut Rng) -> Setup {
    let qp_type = [IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD][rng.usize(..5)];
    let mut scales = SCALES.iter().flat_map(|&(len, share)| (0..share).map(move |_| len));
    let longest = scales.nth(rng.usize(..100)).expect("the shares make a hundred");
    // A socket's buffer may drop more than this.
    let longest = longest.min(match qp_type {
        IBV_QPT_RC => usize::MAX,
        IBV_QPT_UC => 40_000,
        _ => 4096,
    });
    let Layout { sources, len, .. } = Layout::new(longest);
    let whole = Region { bytes: 0..len, access: ALL, domain: 0, is_registered: true };
    let narrow = rng.usize(..sources.start)..rng.usize(sources.start..=sources.end);
    let access = match rng.u32(..) & ALL {
        access if access & IBV_ACCESS_LOCAL_WRITE == 0 => access & IBV_ACCESS_REMOTE_READ,
        access => access,
    };
    Setup {
        qp_type,
        has_srq: qp_type != IBV_QPT_UC && rng.u8(..3) == 0,
        has_one_cq: rng.bool(),
        is_lazy: rng.u8(..8) == 0,
        depth: [1, 3, 7, 7][rng.usize(..4)],
        longest,
        regions: [
            whole.clone(),
            Region { bytes: narrow, ..whole },
            whole.clone(),
            Region { access, ..whole.clone() },
            Region { domain: 1, ..whole.clone() },
            Region { is_registered: false, ..whole },
        ],
    }
}

pub(super) struct Chooser {
    rng: Rng,
    layout: Layout,
    longest: usize,
    /// Where each side's unused room begins.
    unused: [usize; 2],
    receives: [usize; 2],
    steps: usize,
    last_id: u64,
}

impl Chooser {
    pub(super) fn new(rng: Rng, setup: &Setup) -> Self {
        let (longest, layout) = (setup.longest, Layout::new(setup.longest));
        let unused = [layout.sources.end; 2];
        Self { rng, layout, longest, unused, receives: [0; 2], steps: 0, last_id: 0 }
    }

    /// The next step, unless the sequence is over.
    pub(super) fn step(&mut self, model: &mut Model) -> Option<Step> {
        let needed = LONGEST_CHAIN * (self.longest + 128);
        let is_spent = self.unused.iter().any(|at| at + needed > self.layout.len)
            || self.receives.iter().any(|count| count + LONGEST_CHAIN > MOST_RECEIVES);
        self.steps += 1;
        if self.steps <= 2 {
            return Some(self.connect(model, self.steps - 1));
        } else if self.steps > 32 || is_spent {
            return None;
        }
        let end = if self.one_in(4) { self.rng.usize(..ENDS) } else { self.rng.usize(..2) };
        let (state, peer) = (model.ends[end].state, model.ends[end ^ 1].state);
        let is_broken = [state, peer].iter().any(|it| matches!(*it, IBV_QPS_RESET | IBV_QPS_ERR));
        let is_idle = model.ends.iter().all(|end| end.sends.is_empty());
        Some(match self.rng.u8(..100) {
            0..30 if is_broken => self.connect(model, end / 2),
            0..40 if state != IBV_QPS_RTS => self.modify(model, end, true),
            40..46 => self.modify(model, end, false),
            46 if is_idle => Step::Deregister { side: end % 2, region: SPARE },
            47..65 => self.receive(model, end),
            0..28 if model.receives(end ^ 1).is_empty() => self.receive(model, end ^ 1),
            _ => self.send(model, end),
        })
    }

    fn one_in(&mut self, count: u32) -> bool {
        self.rng.u32(..count) == 0
    }

    fn connect(&mut self, model: &Model, pair: usize) -> Step {
        let mut steps = [3, 3];
        if self.one_in(6) {
            steps[self.rng.usize(..2)] = self.rng.usize(1..3);
        }
        // Nothing says which of two waiting senders gets a shared receive.
        let may_wait = !(model.setup.has_srq && pair == 1 || self.one_in(4));
        let attrs = ConnAttrs {
            access: if self.one_in(10) { self.rng.u32(..) & REMOTE } else { REMOTE },
            mtu: self.rng.u32(IBV_MTU_256.0..=IBV_MTU_1024.0),
            // Half of the connections count past the last number.
            psn: 0xff_ffff
                - if self.rng.bool() { self.rng.u32(..20) } else { self.rng.u32(..1 << 24) },
            fetches: [1, 2, 16][self.rng.usize(..3)],
            rnr_retry: if may_wait { 7 } else { self.one_in(4).into() },
            times_out: steps.contains(&1) && self.one_in(8),
        };
        Step::Connect { pair, attrs, steps }
    }

    fn modify(&mut self, model: &Model, end: usize, onwards: bool) -> Step {
        const STATES: [ibv_qp_state; 6] =
            [IBV_QPS_RESET, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQD, IBV_QPS_ERR];
        let own = &model.ends[end];
        let to = match own.state {
            IBV_QPS_INIT if onwards => IBV_QPS_RTR,
            _ if onwards => IBV_QPS_RTS,
            _ => STATES[self.rng.usize(..STATES.len())],
        };
        let to = match (own.state, to) {
            // Ends start anew only together, or their PSNs would disagree.
            (IBV_QPS_RESET, IBV_QPS_INIT) => IBV_QPS_RTR,
            (IBV_QPS_INIT, IBV_QPS_RTR) if own.attrs.times_out => IBV_QPS_RTS,
            _ => to,
        };
        Step::Modify { end, to }
    }

    fn region(&mut self) -> usize {
        match self.rng.u8(..40) {
            0 | 1 => self.rng.usize(..6),
            2 => NARROW,
            3..8 => SPARE,
            _ => MAIN,
        }
    }

    fn length(&mut self) -> usize {
        const EDGES: [usize; 10] = [1, 8, 48, 64, 256, 1024, 2048, 4096, 32 << 10, 256 << 10];
        let len = match self.rng.u8(..4) {
            0 => EDGES[self.rng.usize(..EDGES.len())] + self.rng.usize(..3) - 1,
            1 => self.rng.usize(..=64),
            _ => self.rng.usize(..=self.longest),
        };
        len.min(self.longest)
    }

    /// Up to `entries` pieces of `len` bytes in all. Those that the device will write are unused.
    fn list(
        &mut self,
        side: Option<usize>,
        region: usize,
        len: usize,
        entries: usize,
    ) -> Vec<Piece> {
        let (mut list, mut left) = (Vec::new(), len);
        while left > 0 {
            let len = if list.len() + 1 == entries { left } else { self.rng.usize(1..=left) };
            let at = match side {
                Some(side) => {
                    let at = self.unused[side] + self.rng.usize(..16);
                    self.unused[side] = at + len;
                    at
                }
                None => self.rng.usize(self.layout.sources.start..=self.layout.sources.end - len),
            };
            list.push(Piece { region, at, len });
            left -= len;
        }
        list
    }

    fn entries(&mut self) -> usize {
        if self.one_in(3) { self.rng.usize(1..=MAX_SGE as usize) } else { 1 }
    }

    fn receive(&mut self, model: &Model, end: usize) -> Step {
        let count = self.rng.usize(1..=LONGEST_CHAIN.min(model.cap.max_recv_wr as usize));
        if model.setup.qp_type != IBV_QPT_RC {
            self.receives[end % 2] += count;
        }
        let chain = (0..count).map(|_| {
            let len = if self.one_in(12) { self.length() } else { self.longest + GRH };
            // A device need not check the part of a receive that a message leaves unused.
            let region = Some(self.region()).filter(|&region| region != NARROW).unwrap_or(MAIN);
            let entries = self.entries();
            self.last_id += 1;
            Receive { id: self.last_id, list: self.list(Some(end % 2), region, len, entries) }
        });
        Step::Receive { end, chain: chain.collect() }
    }
}
