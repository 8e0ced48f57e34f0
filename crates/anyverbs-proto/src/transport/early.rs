//! Packets that have come before their turn, and are kept until it comes.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Congestion;
use crate::packet::Header;

/// What all the connections to one peer may keep. Further packets are dropped, and come again.
const MAX_BYTES: usize = 32 << 20;

pub(super) type Kept = (Header, Box<[u8]>);

pub(super) struct Early {
    /// Packets of consecutive positions, by the position after the last.
    runs: BTreeMap<u64, VecDeque<Kept>>,
    congestion: Arc<Congestion>,
}

fn cost(payload: &[u8]) -> usize {
    size_of::<Kept>() + payload.len()
}

impl Early {
    pub(super) fn new(congestion: &Arc<Congestion>) -> Self {
        Self { runs: BTreeMap::new(), congestion: Arc::clone(congestion) }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    /// Returns false if it has the packet already, or no room.
    pub(super) fn keep(&mut self, position: u64, header: &Header, payload: &[u8]) -> bool {
        let next = self.runs.range(position + 1..).next();
        let used = &self.congestion.early_bytes;
        if next.is_some_and(|(end, run)| end - run.len() as u64 <= position)
            || used.load(Relaxed) + cost(payload) > MAX_BYTES
        {
            return false;
        }
        used.fetch_add(cost(payload), Relaxed);
        let mut run = self.runs.remove(&position).unwrap_or_default();
        run.push_back((*header, payload.into()));
        self.runs.insert(position + 1, run);
        true
    }

    /// The packet at `position`. Those before it are dropped.
    pub(super) fn take(&mut self, position: u64) -> Option<Kept> {
        loop {
            let mut run = self.runs.first_entry()?;
            let start = run.key() - run.get().len() as u64;
            if start > position {
                return None;
            }
            let packet = run.get_mut().pop_front()?;
            if run.get().is_empty() {
                run.remove();
            }
            self.congestion.early_bytes.fetch_sub(cost(&packet.1), Relaxed);
            if start == position {
                return Some(packet);
            }
        }
    }

    pub(super) fn clear(&mut self) {
        self.take(u64::MAX);
    }

    /// The positions that it has, in order. Ranges may touch.
    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.runs.iter().map(|(&end, run)| end - run.len() as u64..end)
    }
}

impl Drop for Early {
    fn drop(&mut self) {
        self.clear();
    }
}
