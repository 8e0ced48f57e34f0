//! The names of the allocations that were freed last, so that peers can unmap them.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::FromBytes;

const LEN: u64 = 4096;

#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct FreeLog {
    /// How many names were ever added.
    count: AtomicU64,
    names: [AtomicU64; LEN as usize],
}

impl FreeLog {
    /// One thread calls this at a time.
    pub(super) fn push(&self, name: u64) {
        let count = self.count.load(Relaxed);
        // A reader that sees the new name must also see that the log has wrapped around to it.
        fence(Release);
        self.names[(count % LEN) as usize].store(name, Relaxed);
        self.count.store(count.wrapping_add(1), Release);
    }

    /// Gives `each` the names from `cursor` on, and advances that. Returns false if some were
    /// overwritten first.
    pub(crate) fn read(&self, cursor: &mut u64, mut each: impl FnMut(u64)) -> bool {
        let end = self.count.load(Acquire);
        let start = std::mem::replace(cursor, end);
        for step in 0..end.wrapping_sub(start).min(LEN) {
            each(self.names[(start.wrapping_add(step) % LEN) as usize].load(Relaxed));
        }
        fence(Acquire);
        self.count.load(Relaxed).wrapping_sub(start) < LEN
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_reader_gets_each_name_once_or_learns_that_it_missed_some() {
        let (log, mut cursor) = (FreeLog::new_box_zeroed().unwrap(), 0);
        for count in [0, 3, LEN - 1, LEN, 2 * LEN + 1, 5] {
            (0..count).for_each(|name| log.push(name));
            let mut names = Vec::new();
            assert_eq!(log.read(&mut cursor, |name| names.push(name)), count < LEN);
            assert!(count >= LEN || names.into_iter().eq(0..count));
        }
    }
}
