//! The keys of regions and windows: hard to guess, and not repeated within a million.
//!
//! A window chooses the last 8 bits of its key at each binding, so what must not repeat is the
//! *prefix*, the other 24. Each index of the table has 60 prefixes, which it takes in a secret
//! order, and a freed index waits in a queue. There are more indices than regions, so that the
//! queue is long enough even when a process has all the regions that it may.

use std::collections::VecDeque;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex, RwLock};

use super::Region;
use crate::error::{Error, Result};
use crate::limits::{KEY_INDICES, KEY_PREFIXES as PREFIXES, MAX_MR, key_index};
use crate::os::fork::PerProcess;
use crate::os::{self, unpoisoned};

/// The bits of a window's key that each binding chooses.
pub(super) const CHOSEN: u32 = 0xff;

/// How many keys are made, at least, between two that have the same index.
const QUARANTINE: usize = 16_960;
/// An index is drawn from this many that have waited so long.
const CANDIDATES: usize = 512;

const _: () = assert!(QUARANTINE * (PREFIXES as usize - 1) >= 1_000_000);
const _: () = assert!(MAX_MR + QUARANTINE + CANDIDATES <= KEY_INDICES - 2);

struct Keys {
    secret: [u64; 2],
    made: u64,
    /// For each index from 1, the place of its next prefix in its order.
    places: Vec<u8>,
    free: VecDeque<u32>,
}

/// It outlasts the contexts, so that opening the device again brings back no key.
static KEYS: PerProcess<Mutex<Keys>> = PerProcess::new();

impl Default for Keys {
    fn default() -> Self {
        let secret = [os::random(), os::random()];
        Self { secret, made: 0, places: Vec::new(), free: VecDeque::new() }
    }
}

impl Keys {
    fn take(&mut self) -> Option<u32> {
        if self.places.len() - self.free.len() == MAX_MR {
            return None;
        }
        self.made += 1;
        let random = self.hash([0, self.made]);
        let index = if self.free.len() >= QUARANTINE + CANDIDATES {
            self.free.swap_remove_front((random >> 8) as usize % CANDIDATES)?
        } else {
            self.places.push(0);
            self.places.len() as u32
        };
        let next = &mut self.places[index as usize - 1];
        let place = std::mem::replace(next, (*next + 1) % PREFIXES as u8);
        let prefix = index * PREFIXES + self.shuffle(index, place.into());
        Some(prefix * (CHOSEN + 1) + (random as u32 & CHOSEN))
    }

    fn give_back(&mut self, key: u32) {
        self.free.push_back(key_index(key) as u32);
    }

    /// A permutation of `0..PREFIXES` for each index: a Feistel network on 6 × 10 values.
    fn shuffle(&self, index: u32, place: u32) -> u32 {
        const { assert!(PREFIXES == 6 * 10) };
        let (mut row, mut column) = (u64::from(place / 10), u64::from(place % 10));
        for round in 0..2 {
            row = (row + self.hash([index.into(), round << 8 | column]) % 6) % 6;
            column = (column + self.hash([index.into(), round << 8 | 0x80 | row]) % 10) % 10;
        }
        (row * 10 + column) as u32
    }

    fn hash(&self, words: [u64; 2]) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one((self.secret, words))
    }
}

/// Regions and windows by the index of their key.
#[derive(Default)]
pub(super) struct KeyTable(RwLock<Vec<Option<Arc<Region>>>>);

impl KeyTable {
    /// A key that is the caller's until it has [put](Self::put) a region there and removed it.
    pub(super) fn new_key(&self) -> Result<u32> {
        let key = unpoisoned(KEYS.get().lock()).take();
        key.ok_or_else(|| Error::exhausted("memory regions", MAX_MR))
    }

    /// Returns what had the region's index.
    pub(super) fn put(&self, region: Arc<Region>) -> Option<Arc<Region>> {
        let (index, mut entries) = (key_index(region.key), unpoisoned(self.0.write()));
        if entries.len() <= index {
            entries.resize(index + 1, None);
        }
        entries[index].replace(region)
    }

    /// What has the prefix of `key`.
    pub(super) fn get(&self, key: u32) -> Option<Arc<Region>> {
        let entries = unpoisoned(self.0.read());
        entries.get(key_index(key))?.as_ref().filter(|region| region.key ^ key <= CHOSEN).cloned()
    }

    pub(super) fn remove(&self, key: u32) -> Option<Arc<Region>> {
        let has_prefix = |region: &mut Arc<Region>| region.key ^ key <= CHOSEN;
        let region = unpoisoned(self.0.write()).get_mut(key_index(key))?.take_if(has_prefix)?;
        unpoisoned(KEYS.get().lock()).give_back(key);
        Some(region)
    }

    pub(super) fn matching(&self, wanted: impl Fn(&Region) -> bool) -> Vec<Arc<Region>> {
        let entries = unpoisoned(self.0.read());
        entries.iter().flatten().filter(|region| wanted(region)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn no_prefix_recurs_within_a_million_keys_when_the_table_is_full() {
        let mut keys = Keys::default();
        let held: Vec<u32> = std::iter::from_fn(|| keys.take()).collect();
        assert_eq!(held.len(), MAX_MR);
        // When each prefix was last revoked.
        let (mut revoked, mut key, mut recurrences) = (vec![0_u32; 1 << 24], held[0], 0);
        for count in 1..1_100_000 {
            keys.give_back(key);
            revoked[key as usize >> 8] = count;
            key = keys.take().unwrap();
            assert!(key > CHOSEN && key_index(key) < KEY_INDICES);
            if let before @ 1.. = revoked[key as usize >> 8] {
                assert!(count - before > 1_000_000, "{key:#x} recurs after {}", count - before);
                recurrences += 1;
            }
        }
        assert!(recurrences > 0 && keys.take().is_none());
    }

    #[test]
    fn key_tells_little_of_the_next() {
        let mut keys = Keys::default();
        let mut cycle = |count| -> Vec<u32> {
            (0..count).map(|_| keys.take().inspect(|&key| keys.give_back(key)).unwrap()).collect()
        };
        // Fresh indices, and then reused ones. A counter has one step.
        for made in [cycle(1000), cycle(20_000).split_off(19_000)] {
            let steps: HashSet<_> = made.windows(2).map(|it| it[1].wrapping_sub(it[0])).collect();
            assert!(steps.len() > 900, "{}", steps.len());
        }
        let step = |index| (PREFIXES + keys.shuffle(index, 1) - keys.shuffle(index, 0)) % PREFIXES;
        assert_eq!((1..5000).map(step).collect::<HashSet<_>>().len() as u32, PREFIXES - 1);
    }
}
