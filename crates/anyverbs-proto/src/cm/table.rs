//! The exchanges, found by our ID, by the peer's ID or queue pair, and by their deadlines.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::Hash;
use std::ops::{Index, IndexMut};
use std::time::{Duration, Instant};

use super::exchange::Exchange;

/// How many closed exchanges are kept to answer duplicates.
const MAX_CLOSED: usize = 4096;
/// Longer than any peer retries.
const CLOSED_LIFETIME: Duration = Duration::from_secs(120);

/// The peer's ID or QP number for an exchange.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Id(u32),
    Qp(u32),
}

pub(super) struct Table<R> {
    exchanges: HashMap<u32, Exchange<R>>,
    names: HashMap<(R, Name), u32>,
    deadlines: HashMap<u32, Instant>,
    schedule: BTreeSet<(Instant, u32)>,
    /// The closed ones, oldest first. They are removed as others are added, so they need no timer.
    closed: VecDeque<(Instant, u32)>,
}

impl<R: Clone + Eq + Hash> Table<R> {
    pub(super) fn new() -> Self {
        Self {
            exchanges: HashMap::new(),
            names: HashMap::new(),
            deadlines: HashMap::new(),
            schedule: BTreeSet::new(),
            closed: VecDeque::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.exchanges.len()
    }

    pub(super) fn get(&self, id: u32) -> Option<&Exchange<R>> {
        self.exchanges.get(&id)
    }

    pub(super) fn insert(&mut self, id: u32, exchange: Exchange<R>) {
        self.exchanges.insert(id, exchange);
    }

    pub(super) fn find(&self, route: &R, name: Name) -> Option<u32> {
        self.names.get(&(route.clone(), name)).copied()
    }

    pub(super) fn name(&mut self, id: u32, name: Name) {
        self.names.insert((self[id].route.clone(), name), id);
    }

    pub(super) fn unname(&mut self, id: u32, name: Name) {
        let key = (self[id].route.clone(), name);
        if self.names.get(&key) == Some(&id) {
            self.names.remove(&key);
        }
    }

    pub(super) fn set_deadline(&mut self, id: u32, deadline: Option<Instant>) {
        if let Some(old) = self.deadlines.remove(&id) {
            self.schedule.remove(&(old, id));
        }
        if let Some(new) = deadline {
            self.deadlines.insert(id, new);
            self.schedule.insert((new, id));
        }
    }

    pub(super) fn next_deadline(&self) -> Option<(Instant, u32)> {
        self.schedule.first().copied()
    }

    pub(super) fn overdue(&self, now: Instant) -> Vec<(Instant, u32)> {
        self.schedule.range(..=(now, u32::MAX)).copied().collect()
    }

    /// Keeps a closed exchange for a while, at the expense of the oldest.
    pub(super) fn keep_closed(&mut self, now: Instant, id: u32) {
        self.closed.push_back((now + CLOSED_LIFETIME, id));
        self.sweep(now);
    }

    pub(super) fn sweep(&mut self, now: Instant) {
        while let Some(&(until, id)) = self.closed.front()
            && (until <= now || self.closed.len() > MAX_CLOSED)
        {
            self.closed.pop_front();
            self.set_deadline(id, None);
            self.unname(id, Name::Id(self[id].remote_id));
            self.exchanges.remove(&id);
        }
    }
}

impl<R> Index<u32> for Table<R> {
    type Output = Exchange<R>;

    fn index(&self, id: u32) -> &Exchange<R> {
        &self.exchanges[&id]
    }
}

impl<R> IndexMut<u32> for Table<R> {
    fn index_mut(&mut self, id: u32) -> &mut Exchange<R> {
        self.exchanges.get_mut(&id).expect("the ID was looked up before")
    }
}
