//! Scribbling without knowing the layout: near whatever looks alive, with values that look right.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use fastrand::Rng;
use rustix::fs::{SeekFrom, seek};

use super::{Guarded, PAYLOAD};
use crate::usage;

const PAGE: usize = 4096;
const LINE: usize = 64;

pub(super) struct Scribbler {
    rng: Rng,
    arenas: Vec<File>,
    /// The pages that hold more than payload, by arena and offset.
    pages: Vec<(usize, u64)>,
    /// Words that were seen: keys, offsets, addresses and the like.
    words: Vec<u64>,
    pub(super) writes: u64,
}

fn is_alive(line: &[u8]) -> bool {
    line != [0; LINE] && line[..4] != [PAYLOAD; 4] && line[..4] != [1; 4]
}

impl Scribbler {
    pub(super) fn new(rng: Rng) -> Result<Self> {
        let open = |path| File::options().read(true).write(true).open(path);
        let arenas = usage::arenas()?.into_iter().map(open).collect::<Result<Vec<_>, _>>()?;
        ensure!(arenas.len() > 1, "the target's arena is not among the descriptors");
        Ok(Self { rng, arenas, pages: Vec::new(), words: vec![0], writes: 0 })
    }

    fn survey(&mut self) -> Result<()> {
        self.pages.clear();
        for (index, arena) in self.arenas.iter().enumerate() {
            let (mut next, mut page) = (0, [0; PAGE]);
            while let Ok(offset) = seek(arena, SeekFrom::Data(next)) {
                arena.read_exact_at(&mut page, offset)?;
                if page != [PAYLOAD; PAGE] && page.chunks(LINE).any(is_alive) {
                    ensure!(!page.chunks(LINE).any(Guarded::shows_in), "a guard was read");
                    self.pages.push((index, offset));
                }
                next = offset + PAGE as u64;
            }
        }
        Ok(())
    }

    fn mutate(&mut self, word: u64) -> u64 {
        let rng = &mut self.rng;
        let half = 32 * rng.u32(..2);
        let with_half = |value: u32| word & !(0xffff_ffff << half) | u64::from(value) << half;
        match rng.u8(..8) {
            0 => rng.u64(..),
            1 => word ^ 1 << rng.u32(..64),
            2 => word.wrapping_add_signed(rng.i64(-3..=3) << half),
            3 => word.wrapping_add_signed(rng.i64(-8192..8192) << half),
            4 => with_half([0, 1, i32::MAX as u32, u32::MAX - 1, u32::MAX][rng.usize(..5)]),
            5 => [0, u64::MAX][rng.usize(..2)],
            6 => word & !0xffff | rng.u64(..16) | rng.u64(..4) << 8,
            _ => self.words[rng.usize(..self.words.len())],
        }
    }

    pub(super) fn scribble_over_arenas(&mut self, count: usize) -> Result<()> {
        if self.pages.is_empty() || self.rng.u8(..8) == 0 {
            self.survey()?;
        }
        for _ in 0..count {
            let ((arena, start), mut page) =
                (self.pages[self.rng.usize(..self.pages.len())], [0; PAGE]);
            self.arenas[arena].read_exact_at(&mut page, start)?;
            let alive: Vec<_> =
                (0..PAGE).step_by(LINE).filter(|&at| is_alive(&page[at..][..LINE])).collect();
            let (Some(&last), Some(&any)) = (alive.last(), self.rng.choice(&alive)) else {
                continue;
            };
            let mut line: [u64; 8] =
                std::array::from_fn(|index| u64::from_ne_bytes(page[any..].as_chunks().0[index]));
            let index = self.rng.usize(..line.len());
            self.words.push(line[index]);
            line[index] = self.mutate(line[index]);
            let (at, words) = match self.rng.u8(..4) {
                // In a ring this forges the next slot, from an earlier one.
                0 => {
                    line[0] = u64::from_ne_bytes(page[last..].as_chunks().0[0]).wrapping_add(1);
                    (last + LINE, &line[..])
                }
                1 => (self.rng.usize(..PAGE / 8) * 8, &line[index..=index]),
                _ => (any + 8 * index, &line[index..=index]),
            };
            let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
            self.arenas[arena].write_all_at(&bytes, start + at as u64)?;
            self.writes += 1;
        }
        Ok(())
    }

    /// They are mapped, but have no descriptor. The access slots come first, and then the list of
    /// RX segments.
    pub(super) fn scribble_over_access_slots(&mut self) -> Result<()> {
        let memory = File::options().read(true).write(true).open("/proc/self/mem")?;
        let (areas, mut used) = (usage::mappings("memfd:anyverbs-lanes")?, [0; 2 * PAGE]);
        ensure!(!areas.is_empty(), "no mapping holds access slots");
        for Range { start, .. } in areas {
            // The peer may have left meanwhile.
            if memory.read_exact_at(&mut used, start).is_err() {
                continue;
            }
            let words: Vec<_> =
                used.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
            let alive: Vec<_> = (0..words.len()).filter(|&index| words[index] != 0).collect();
            for _ in 0..64 {
                let near = self.rng.choice(&alive).copied().filter(|_| self.rng.bool());
                let index = near.unwrap_or_else(|| self.rng.usize(..words.len()));
                let (word, at) = (self.mutate(words[index]), start + 8 * index as u64);
                self.writes += u64::from(memory.write_at(&word.to_ne_bytes(), at).is_ok());
            }
        }
        Ok(())
    }
}
