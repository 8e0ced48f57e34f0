//! A list that a process keeps for others to read: of its multicast attachments, or of its flows.

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU32, AtomicU64, fence};

use zerocopy::FromBytes;

/// Room for `N` entries of `WORDS` each.
#[derive(FromBytes)]
#[repr(C)]
pub(crate) struct SharedTable<const WORDS: usize, const N: usize> {
    /// How many places have ever been used.
    len: AtomicU32,
    places: [Place<WORDS>; N],
}

#[derive(FromBytes)]
#[repr(C)]
struct Place<const WORDS: usize> {
    /// Counts the changes, and is odd while there is an entry.
    version: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize, const N: usize> SharedTable<WORDS, N> {
    pub(crate) fn publish(&self, index: usize, entry: [u64; WORDS]) {
        let place = &self.places[index];
        // Whoever reads the new entry must also see that the old one is gone.
        fence(Release);
        place.words.iter().zip(entry).for_each(|(word, value)| word.store(value, Relaxed));
        place.version.fetch_or(1, Release);
        self.len.fetch_max(index as u32 + 1, Release);
    }

    pub(crate) fn withdraw(&self, index: usize) {
        let version = &self.places[index].version;
        version.store((version.load(Relaxed) | 1).wrapping_add(1), Release);
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = [u64; WORDS]> {
        self.places.iter().take(self.len.load(Acquire) as usize).filter_map(|place| {
            let version = Some(place.version.load(Acquire)).filter(|version| version & 1 != 0)?;
            let entry = place.words.each_ref().map(|word| word.load(Relaxed));
            fence(Acquire);
            (place.version.load(Relaxed) == version).then_some(entry)
        })
    }
}
