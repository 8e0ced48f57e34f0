//! Packet faults, which lie between a context's queue pairs and their sockets.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyverbs_proto::fault::PacketFault;

use super::Dice;
use crate::net::{Path, Port};
use crate::node::Node;
use crate::os::unpoisoned;

/// How long a packet waits to be overtaken.
const PATIENCE: Duration = Duration::from_millis(5);
/// How many packets can be on their way. More are lost.
const LINE: usize = 1 << 16;
/// A bit flipped in these bytes, which switches may change, would do no harm.
const HARMLESS: usize = 4;

pub(crate) struct Weather {
    node: Arc<Node>,
    is_bad: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By [`PacketFault`].
    shares: [f64; 4],
    delay: Duration,
    /// The packets on their way, and when each is due.
    line: VecDeque<(Instant, Packet)>,
    /// For each queue pair, one that waits for its next.
    overtaken: HashMap<u32, (Instant, Packet)>,
    alarm: Option<Instant>,
}

#[derive(Clone)]
struct Packet {
    port: Arc<Port>,
    path: Path,
    bytes: Vec<u8>,
}

impl State {
    fn launch(&mut self, packet: Packet, now: Instant) {
        if self.line.len() < LINE {
            self.line.push_back((now + self.delay, packet));
        }
    }

    /// Sends what is due, and returns when more will be.
    fn advance(&mut self, now: Instant) -> Option<Instant> {
        let tired: Vec<_> = self.overtaken.extract_if(|_, (until, _)| *until <= now).collect();
        tired.into_iter().for_each(|(_, (_, packet))| self.launch(packet, now));
        while let Some((_, packet)) = self.line.pop_front_if(|(due, _)| *due <= now) {
            let _ = packet.port.send(packet.path, &packet.bytes, packet.bytes.len());
        }
        self.line.front().into_iter().chain(self.overtaken.values()).map(|(at, _)| *at).min()
    }
}

impl Weather {
    pub(crate) fn new(node: &Arc<Node>) -> Arc<Self> {
        Arc::new(Self { node: Arc::clone(node), is_bad: false.into(), state: Mutex::default() })
    }

    /// Whether there has ever been a packet fault.
    #[inline]
    pub(crate) fn is_bad(&self) -> bool {
        self.is_bad.load(Relaxed)
    }

    pub(super) fn set_share(&self, mishap: PacketFault, share: f64) {
        unpoisoned(self.state.lock()).shares[mishap as usize] = share;
        self.is_bad.store(true, Relaxed);
    }

    pub(super) fn set_delay(&self, delay: Duration) {
        unpoisoned(self.state.lock()).delay = delay;
        self.is_bad.store(true, Relaxed);
    }

    /// How many copies arrive of a message that is no packet: a corrupt one would be dropped.
    pub(crate) fn copies(&self, dice: &Dice) -> usize {
        let [loss, duplicate, _, corrupt] = unpoisoned(self.state.lock()).shares;
        if dice.hits(loss) || dice.hits(corrupt) {
            0
        } else {
            1 + usize::from(dice.hits(duplicate))
        }
    }

    /// Sends a packet of the queue pair `qp_num`, as `dice` has it.
    pub(crate) fn pass(
        self: &Arc<Self>,
        (qp_num, dice): (u32, &Dice),
        (port, path): (&Arc<Port>, Path),
        bytes: &[u8],
    ) {
        let (state, now) = (&mut *unpoisoned(self.state.lock()), Instant::now());
        let [loss, duplicate, reorder, corrupt] = state.shares;
        if dice.hits(loss) {
            return;
        }
        let mut packet = Packet { port: Arc::clone(port), path, bytes: bytes.to_vec() };
        if dice.hits(corrupt) {
            let roll = dice.roll() as usize;
            let at = Some(roll / 8 % bytes.len()).filter(|&at| at != HARMLESS).unwrap_or(0);
            packet.bytes[at] ^= 1 << (roll % 8);
        }
        if dice.hits(duplicate) {
            state.launch(packet.clone(), now);
        }
        match (dice.hits(reorder), state.overtaken.remove(&qp_num)) {
            (true, None) => drop(state.overtaken.insert(qp_num, (now + PATIENCE, packet))),
            (_, earlier) => {
                state.launch(packet, now);
                earlier.into_iter().for_each(|(_, earlier)| state.launch(earlier, now));
            }
        }
        self.advance(state, now);
    }

    fn advance(self: &Arc<Self>, state: &mut State, now: Instant) {
        let Some(due) = state.advance(now) else { return };
        if state.alarm.is_none_or(|alarm| due < alarm) {
            state.alarm = Some(due);
            let this = Arc::downgrade(self);
            self.node.service.set_alarm(due - now, move || {
                if let Some(this) = this.upgrade() {
                    let (state, now) = (&mut *unpoisoned(this.state.lock()), Instant::now());
                    state.alarm.take_if(|alarm| *alarm <= now);
                    this.advance(state, now);
                }
            });
        }
    }

    /// Waits for the packets that are on their way, which would outlive their sender on a network.
    pub(super) fn drain(&self) {
        let state = &mut *unpoisoned(self.state.lock());
        while let Some(due) = state.advance(Instant::now()) {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
        }
    }
}
