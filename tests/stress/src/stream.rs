//! RC messages under packet faults, of which none may be lost, doubled, reordered or changed.
//!
//! Each message is a function of its number, so both ends know what must come next. Its bytes are
//! a stretch of noise that both sides hold.

use anyhow::{Result, anyhow, ensure};
use anyverbs_soft::extensions::Options;
use anyverbs_sys::*;
use fastrand::Rng;

use crate::deadline::Deadline;
use crate::qp::{self, ALL, Qp};
use crate::verbs::{Host, Memory, Object, Region};

const FAULTS: &str = "loss=1%;duplicate=1%;reorder=1%;corrupt=1%";
/// Enough that some always have work while others wait for a retry.
const CONNECTIONS: usize = 16;
/// How many messages of a flow may be unchecked. Each has a slot at both ends.
const WINDOW: u64 = 64;
const LONGEST: usize = 8192;
const NOISE: usize = 1 << 20;
/// A flow's part of each side's memory: its slots, and the word that its atomics add to.
const AREA: usize = WINDOW as usize * LONGEST + 8;

struct Message {
    opcode: ibv_wr_opcode,
    /// Where its bytes are in the noise.
    at: usize,
    len: usize,
}

impl Message {
    fn new(seed: u64, number: u64) -> Self {
        let mut rng = Rng::with_seed(seed ^ number);
        let (opcode, longest) = match rng.u8(..32) {
            0..10 => (IBV_WR_SEND, LONGEST),
            10..18 => (IBV_WR_SEND_WITH_IMM, LONGEST),
            18..28 => (IBV_WR_RDMA_WRITE_WITH_IMM, LONGEST),
            28..31 => (IBV_WR_RDMA_READ, LONGEST),
            _ => (IBV_WR_ATOMIC_FETCH_AND_ADD, 8),
        };
        let longest = if rng.u8(..16) == 0 { longest } else { longest.min(256) };
        Self { opcode, at: rng.usize(..NOISE - LONGEST), len: rng.usize(8..=longest) }
    }

    fn takes_receive(&self) -> bool {
        !matches!(self.opcode, IBV_WR_RDMA_READ | IBV_WR_ATOMIC_FETCH_AND_ADD)
    }
}

/// The fields are in the order of their destruction.
struct Side<'h> {
    qps: Vec<Qp<'h>>,
    cq: Object<ibv_cq>,
    region: Region,
    memory: Memory,
}

impl<'h> Side<'h> {
    fn new(host: &'h Host, noise: &[u8]) -> Result<Self> {
        let memory = host.allocate(NOISE + 2 * CONNECTIONS * AREA, false)?;
        memory.write(0, noise);
        let cq = host.create_cq(2 * WINDOW as i32 * CONNECTIONS as i32)?;
        let qps = (0..CONNECTIONS).map(|_| Qp::reliable(host, &cq, WINDOW as u32));
        Ok(Self {
            qps: qps.collect::<Result<_>>()?,
            region: host.register(0, memory, ALL)?,
            cq,
            memory,
        })
    }

    fn slot(&self, flow: usize, number: u64, len: usize) -> Memory {
        self.memory.part(NOISE + flow * AREA + (number % WINDOW) as usize * LONGEST, len)
    }

    fn word(&self, flow: usize) -> Memory {
        self.memory.part(NOISE + (flow + 1) * AREA - 8, 8)
    }
}

/// One direction of a connection. The flow `index` starts on side `index % 2`.
#[derive(Default)]
struct Flow {
    index: usize,
    seed: u64,
    posted: u64,
    /// How many messages have been checked at the initiator, and at the target.
    completed: u64,
    received: u64,
    added: u64,
}

impl Flow {
    fn id(&self, number: u64) -> u64 {
        number << 8 | self.index as u64
    }

    /// Fills the window, with no more than `left` messages.
    fn post(&mut self, sides: &[Side; 2], left: &mut u64) -> Result<()> {
        self.skip_fetches();
        let room = self.completed.min(self.received) + WINDOW - self.posted;
        let (here, there) = (&sides[self.index % 2], &sides[1 - self.index % 2]);
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for number in (self.posted..).take(room.min(*left) as usize) {
            let (message, id) = (Message::new(self.seed, number), self.id(number));
            let slot = |side: &Side| side.slot(self.index, number, message.len);
            let noise = |side: &Side| side.memory.part(message.at, message.len);
            let (local, remote, operand) = match message.opcode {
                IBV_WR_RDMA_READ => (slot(here), noise(there), 0),
                IBV_WR_ATOMIC_FETCH_AND_ADD => (slot(here), there.word(self.index), 1),
                _ => (noise(here), slot(there), number),
            };
            let target = (remote.address(), there.region.rkey);
            let request = qp::request(id, message.opcode, target, [operand, 0]);
            sends.push((request, [local.sge(here.region.lkey)]));
            if message.takes_receive() {
                receives
                    .push((id, [there.slot(self.index, number, LONGEST).sge(there.region.lkey)]));
            }
        }
        (self.posted, *left) = (self.posted + sends.len() as u64, *left - sends.len() as u64);
        let [here, there] = [here, there].map(|side| &side.qps[self.index / 2]);
        there
            .post_receives(None, receives.iter().map(|(id, list)| (*id, &list[..])))
            .and_then(|()| here.post_sends(sends.iter().map(|(wr, list)| (*wr, &list[..]))))
            .map_err(|refusal| anyhow!("{refusal:?}"))
    }

    /// Moves `received` past the messages that the target does not see.
    fn skip_fetches(&mut self) {
        while self.received < self.posted && !Message::new(self.seed, self.received).takes_receive()
        {
            self.received += 1;
        }
    }

    fn check(&mut self, wc: &ibv_wc, side: &Side, noise: &[u8]) -> Result<()> {
        let ibv_wc { status, vendor_err, .. } = wc;
        ensure!(*status == IBV_WC_SUCCESS, "it failed with {status:?} (cause {vendor_err})");
        self.skip_fetches();
        let is_receive = wc.opcode.0 & IBV_WC_RECV.0 != 0;
        let next = if is_receive { &mut self.received } else { &mut self.completed };
        let number = std::mem::replace(next, *next + 1);
        ensure!(wc.wr_id == self.id(number), "message {number} was due");
        let Message { opcode, at, len } = Message::new(self.seed, number);
        let slot = side.slot(self.index, number, len);
        if is_receive {
            let immediate = (opcode != IBV_WR_SEND).then_some(number as u32);
            ensure!(qp::immediate(wc) == immediate, "it has another's immediate data");
            ensure!(wc.byte_len as usize == len, "it has {} bytes, not {len}", wc.byte_len);
        }
        if is_receive || opcode == IBV_WR_RDMA_READ {
            ensure!(slot.starts_with(&noise[at..][..len]), "its bytes have changed");
        } else if opcode == IBV_WR_ATOMIC_FETCH_AND_ADD {
            ensure!(slot.starts_with(&self.added.to_ne_bytes()), "an atomic was lost or doubled");
            self.added += 1;
        }
        Ok(())
    }

    fn is_done(&self) -> bool {
        self.completed == self.posted && self.received == self.posted
    }
}

pub(crate) fn under_faults(seed: u64, count: u64) -> Result<String> {
    let mut rng = Rng::with_seed(seed);
    let faults = Some(anyverbs_proto::fault::read_list(FAULTS)?);
    let mut open = || {
        let seed = Some(rng.u32(..).into());
        Host::soft0(&Options { faults: faults.clone(), seed, ..Options::default() })
    };
    let hosts = [open()?, open()?];
    let mut noise = vec![0; NOISE];
    rng.fill(&mut noise);
    let sides = [Side::new(&hosts[0], &noise)?, Side::new(&hosts[1], &noise)?];
    for (a, b) in sides[0].qps.iter().zip(&sides[1].qps) {
        // The numbers wrap early on.
        let psn = 0xff_ffff - rng.u32(..2000);
        a.connect(ibv_qp_attr { sq_psn: psn, rq_psn: psn, ..a.path_to(b) })?;
        b.connect(ibv_qp_attr { sq_psn: psn, rq_psn: psn, ..b.path_to(a) })?;
    }
    let new = |index| Flow { index, seed: rng.u64(..), ..Flow::default() };
    let mut flows: Vec<_> = (0..2 * CONNECTIONS).map(new).collect();

    let (mut left, mut deadline) = (count, Deadline::new(Deadline::LONG));
    let room = &mut [ibv_wc::default(); 256];
    loop {
        flows.iter_mut().try_for_each(|flow| flow.post(&sides, &mut left))?;
        if left == 0 && flows.iter().all(Flow::is_done) {
            break;
        }
        for side in &sides {
            for wc in side.cq.poll(room)? {
                let (number, index) = (wc.wr_id >> 8, wc.wr_id as u8 as usize);
                let checked = flows[index].check(wc, side, &noise);
                checked.map_err(|error| anyhow!("message {number} of flow {index}: {error}"))?;
                deadline = Deadline::new(Deadline::LONG);
            }
        }
        ensure!(deadline.wait(), "nothing completes, with {left} messages yet to post");
    }
    for flow in &flows {
        let word = sides[1 - flow.index % 2].word(flow.index);
        ensure!(word.starts_with(&flow.added.to_ne_bytes()), "a last atomic was doubled");
    }
    let (mut faults, mut retransmissions) = (0, 0);
    for qp in sides.iter().flat_map(|side| &side.qps) {
        let counters = qp.counters()?;
        faults += counters.faults;
        retransmissions += counters.retransmissions;
    }
    // Each message is at least one packet, of which four in a hundred are to suffer.
    ensure!(faults >= count / 50, "only {faults} faults were injected");
    Ok(format!(
        "{count} messages arrived once, in order and unchanged, through {faults} faults and \
         {retransmissions} retransmissions"
    ))
}
