//! Limits on things that need no index.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::error::{Error, Result};

pub(crate) struct Quota {
    things: &'static str,
    limit: usize,
    used: Arc<AtomicUsize>,
}

/// A share of a quota, which goes back when it is dropped.
pub(crate) struct Share {
    amount: usize,
    used: Arc<AtomicUsize>,
}

impl Quota {
    pub(crate) fn new(things: &'static str, limit: usize) -> Self {
        Self { things, limit, used: Arc::default() }
    }

    pub(crate) fn take(&self, amount: usize) -> Result<Share> {
        let more = |used: usize| used.checked_add(amount).filter(|&used| used <= self.limit);
        self.used
            .fetch_update(Relaxed, Relaxed, more)
            .map_err(|_| Error::exhausted(self.things, self.limit))?;
        Ok(Share { amount, used: Arc::clone(&self.used) })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.used.fetch_sub(self.amount, Relaxed);
    }
}
