//! One direction of a network that delays, loses, doubles and reorders encoded packets.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyverbs_proto::packet::Header;

use crate::work::Random;

/// How long a packet takes to leave.
const PACKET_TIME: Duration = Duration::from_micros(1);

/// Chances are in percent.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Faults {
    pub(crate) loss: u32,
    pub(crate) doubling: u32,
    pub(crate) reordering: u32,
}

type Rule = Box<dyn FnMut(&Header, usize) -> bool>;

pub(crate) struct Link {
    pub(crate) now: Duration,
    pub(crate) faults: Faults,
    pub(crate) delay: Duration,
    /// The chance, in thousandths, that a packet is overtaken by the next.
    pub(crate) swaps: u32,
    /// The receiver looks at its socket this often, in microseconds.
    pub(crate) poll: u64,
    /// How many packets may wait to leave.
    pub(crate) buffer: u32,
    /// Says which packets to lose, by their header and the length of their payload.
    pub(crate) drops: Rule,
    /// All that was sent, and when.
    pub(crate) log: Vec<(Duration, Header)>,
    pub(crate) rng: Random,
    pub(crate) packet_time: Duration,
    /// The links of several connections may be one.
    pub(crate) busy_until: Rc<Cell<Duration>>,
    in_flight: BTreeMap<(Duration, usize, u32), Vec<u8>>,
}

impl Link {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            now: Duration::ZERO,
            faults: Faults::default(),
            delay: Duration::from_micros(25),
            swaps: 0,
            poll: 4,
            buffer: u32::MAX,
            drops: Box::new(|_, _| false),
            log: Vec::new(),
            rng: Random::new(seed),
            packet_time: PACKET_TIME,
            busy_until: Rc::default(),
            in_flight: BTreeMap::new(),
        }
    }

    pub(crate) fn send(&mut self, header: &Header, payload: &[u8]) {
        self.log.push((self.now, *header));
        if self.busy_until.get() > self.now + self.packet_time * self.buffer {
            return;
        }
        let is_short = payload.is_empty() && self.packet_time > PACKET_TIME;
        let time = self.packet_time / if is_short { 10 } else { 1 };
        self.busy_until.set(self.busy_until.get().max(self.now) + time);
        if (self.drops)(header, payload.len()) || self.rng.percent(self.faults.loss) {
            return;
        }
        let mut packet = vec![0; header.packet_len(payload.len())];
        header.encode(payload.len(), &mut packet).copy_from_slice(payload);
        for copy in 0..=self.rng.percent(self.faults.doubling).into() {
            let mut arrival = (self.busy_until.get() + self.delay).as_micros() as u64;
            if self.rng.percent(self.faults.reordering) {
                let longest = self.rng.pick(&[8, 8, 100, 3000]);
                arrival += u64::from(self.rng.below(longest));
            }
            if self.swaps > 0 && self.rng.below(1000) < self.swaps {
                arrival += self.packet_time.as_micros() as u64 * 3 / 2;
            }
            let arrival = Duration::from_micros(arrival.next_multiple_of(self.poll));
            self.in_flight.insert((arrival, self.log.len(), copy), packet.clone());
        }
    }

    pub(crate) fn next_arrival(&self) -> Option<Duration> {
        self.in_flight.keys().next().map(|(arrival, ..)| *arrival)
    }

    pub(crate) fn receive(&mut self) -> Option<(Header, Vec<u8>)> {
        let packet = self.in_flight.first_entry().filter(|next| next.key().0 <= self.now)?.remove();
        let (header, payload) = Header::decode(&packet).expect("only whole packets are sent");
        Some((header, packet[payload].to_vec()))
    }
}

/// Loses the first packet that `is_it`, and no other.
pub(crate) fn once(is_it: impl Fn(&Header) -> bool + 'static) -> Rule {
    let mut is_armed = true;
    Box::new(move |header, _| is_it(header) && std::mem::take(&mut is_armed))
}
