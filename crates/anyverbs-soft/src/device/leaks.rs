//! The objects that a program has made and not destroyed, for strict mode to report.

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;

use crate::os::unpoisoned;

/// What each is, by its address.
#[derive(Default)]
pub(crate) struct LeakTracker(Mutex<HashMap<usize, &'static str>>);

impl LeakTracker {
    pub(crate) fn add(&self, address: usize, kind: &'static str) {
        unpoisoned(self.0.lock()).insert(address, kind);
    }

    /// Returns what it was.
    pub(crate) fn remove(&self, address: usize) -> Option<&'static str> {
        unpoisoned(self.0.lock()).remove(&address)
    }

    pub(super) fn report(&self, when: &str) {
        let mut counts = BTreeMap::<_, usize>::new();
        for (_, kind) in unpoisoned(self.0.lock()).drain() {
            *counts.entry(kind).or_default() += 1;
        }
        let list: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        if !list.is_empty() {
            crate::error::say(format_args!("strict: still alive as {when}: {}", list.join(", ")));
        }
    }
}
