//! Objects by small index.

use std::collections::VecDeque;
use std::sync::{Arc, RwLock};

use crate::error::{Error, Result};
use crate::os::unpoisoned;

/// How many freed indices wait before one is used again, so that a stale number misses.
const QUARANTINE: usize = 1024;

pub(crate) struct Table<T> {
    things: &'static str,
    limit: usize,
    slots: RwLock<Slots<T>>,
}

struct Slots<T> {
    entries: Vec<Option<Arc<T>>>,
    free: VecDeque<usize>,
}

impl<T> Table<T> {
    pub(crate) fn new(things: &'static str, limit: usize) -> Self {
        let slots = RwLock::new(Slots { entries: Vec::new(), free: VecDeque::new() });
        Self { things, limit, slots }
    }

    /// Adds what `make` builds for a free index.
    pub(crate) fn insert(&self, make: impl FnOnce(usize) -> Result<T>) -> Result<Arc<T>> {
        let slots = &mut *unpoisoned(self.slots.write());
        if slots.free.len() <= QUARANTINE && slots.entries.len() < self.limit {
            slots.free.push_front(slots.entries.len());
            slots.entries.push(None);
        }
        let index = *slots.free.front().ok_or_else(|| Error::exhausted(self.things, self.limit))?;
        let entry = Arc::new(make(index)?);
        slots.free.pop_front();
        slots.entries[index] = Some(Arc::clone(&entry));
        Ok(entry)
    }

    pub(crate) fn get(&self, index: usize) -> Option<Arc<T>> {
        unpoisoned(self.slots.read()).entries.get(index)?.clone()
    }

    pub(crate) fn remove(&self, index: usize) -> Option<Arc<T>> {
        let slots = &mut *unpoisoned(self.slots.write());
        let entry = slots.entries.get_mut(index)?.take()?;
        slots.free.push_back(index);
        Some(entry)
    }

    pub(crate) fn matching(&self, wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let slots = unpoisoned(self.slots.read());
        slots.entries.iter().flatten().filter(|entry| wanted(entry)).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_table_names_its_limit_and_recovers() {
        let table = Table::new("things", 3);
        assert!(table.insert(|_| Err(Error::invalid("no"))).is_err());
        let mut indices: Vec<usize> = (0..3).map(|_| *table.insert(Ok).unwrap()).collect();
        indices.sort_unstable();
        assert_eq!(indices, [0, 1, 2]);
        let reason = table.insert(Ok).unwrap_err().0.reason;
        assert_eq!(&*reason, "soft0 allows a process at most 3 things");
        table.remove(1);
        assert_eq!(*table.insert(Ok).unwrap(), 1);
    }
}
