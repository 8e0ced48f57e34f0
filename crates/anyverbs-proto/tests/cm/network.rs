//! Two managers under virtual time, with a seeded network that mistreats their messages.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyverbs_proto::cm::*;

pub(crate) const CLIENT: usize = 0;
pub(crate) const SERVER: usize = 1;

pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn next(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 32) as u32
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.next() % 100 < percent
    }
}

pub(crate) fn manager(seed: u64) -> Manager<usize> {
    let mut random = Random(seed);
    Manager::new(move || random.next())
}

/// A route is the index of the other side.
pub(crate) struct Network {
    pub(crate) now: Instant,
    pub(crate) sides: [Manager<usize>; 2],
    pub(crate) admission: Admission,
    /// The server's new exchanges, with their requests.
    pub(crate) arrivals: Vec<(u32, Mad)>,
    /// Percentages of messages that are lost, and that come twice.
    pub(crate) loss: u32,
    pub(crate) duplication: u32,
    /// A message takes up to this many milliseconds, so later ones overtake it.
    pub(crate) jitter: u32,
    random: Random,
    in_flight: BTreeMap<(Instant, u64), (usize, Mad)>,
    sent: u64,
}

impl Network {
    pub(crate) fn new(seed: u64) -> Self {
        Self {
            now: Instant::now(),
            sides: [manager(seed + 1000), manager(seed + 2000)],
            admission: Admission::Admit,
            arrivals: Vec::new(),
            loss: 0,
            duplication: 0,
            jitter: 1,
            random: Random(seed),
            in_flight: BTreeMap::new(),
            sent: 0,
        }
    }

    pub(crate) fn connect(&mut self, qp_num: u32) -> u32 {
        self.sides[CLIENT].connect(self.now, SERVER, Request { qp_num, ..<_>::default() }, 0)
    }

    pub(crate) fn accept(&mut self, id: u32, qp_num: u32) -> Result<(), WrongState> {
        self.sides[SERVER].accept(self.now, id, Reply { qp_num, ..<_>::default() }, 0)
    }

    pub(crate) fn events(&mut self, side: usize) -> Vec<Event> {
        std::iter::from_fn(|| self.sides[side].next_event()).map(|(_, event)| event).collect()
    }

    pub(crate) fn run(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        loop {
            self.launch();
            let arrival = self.in_flight.keys().next().map(|(at, _)| *at);
            let deadlines = self.sides.iter().filter_map(Manager::next_deadline);
            match deadlines.chain(arrival).min().filter(|next| *next <= end) {
                Some(next) => self.now = next,
                None => return self.now = end,
            }
            if arrival == Some(self.now) {
                let (_, (to, mad)) = self.in_flight.pop_first().unwrap();
                let id = self.sides[to].receive(self.now, 1 - to, &mad, || self.admission);
                self.arrivals.extend(id.map(|id| (id, mad)));
            }
            self.sides.iter_mut().for_each(|side| side.expire(self.now));
        }
    }

    fn launch(&mut self) {
        while let Some((to, mad)) = self.sides.iter_mut().find_map(Manager::next_message) {
            let mad = Mad::decode(&mad.encode()).unwrap();
            for _ in 0..=u32::from(self.random.chance(self.duplication)) {
                let delay = Duration::from_millis((self.random.next() % self.jitter).into());
                self.sent += 1;
                if !self.random.chance(self.loss) {
                    self.in_flight.insert((self.now + delay, self.sent), (to, mad));
                }
            }
        }
    }
}
