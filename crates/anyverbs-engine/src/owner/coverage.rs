//! Which of a lease's bytes have been moved. A count would take a repeated part for a missing one.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each range, by its start. No two touch.
#[derive(Default)]
pub(super) struct Coverage(BTreeMap<usize, usize>);

impl Coverage {
    pub(super) fn add(&mut self, Range { mut start, mut end }: Range<usize>) {
        while let Some((&its_start, &its_end)) = self.0.range(..=end).next_back()
            && its_end >= start
        {
            self.0.remove(&its_start);
            (start, end) = (start.min(its_start), end.max(its_end));
        }
        self.0.insert(start, end);
    }

    pub(super) fn covers(&self, len: usize) -> bool {
        len == 0 || self.0.get(&0).is_some_and(|&end| end >= len)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_covers_a_length_once_every_byte_has_been_added() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut coverage, mut bytes) = (Coverage::default(), [false; 30]);
            while bytes.contains(&false) {
                let start = random.usize(..30);
                let range = start..30.min(start + random.usize(1..6));
                bytes[range.clone()].fill(true);
                coverage.add(range);
                assert!((0..=30).all(|len| coverage.covers(len) != bytes[..len].contains(&false)));
            }
            assert_eq!(coverage.0.len(), 1);
        }
    }
}
