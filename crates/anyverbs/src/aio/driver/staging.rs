//! Registered buffers, into which a connection copies bytes that are not registered.

use crate::memory::{Held, allocate};
use crate::{Buffer, ProtectionDomain, Result};

const SMALLEST: usize = 256;
/// The longest buffer that is kept for the next use.
pub(in crate::aio) const LONGEST_STAGED: usize = 1 << 20;
const CLASSES: usize = (LONGEST_STAGED / SMALLEST).ilog2() as usize + 1;

pub(in crate::aio) struct Staging {
    pub(in crate::aio) pd: ProtectionDomain,
    /// For each power of two, the free buffers. The last was used most recently.
    spare: [Vec<Buffer>; CLASSES],
}

fn class_of(len: usize) -> usize {
    len.div_ceil(SMALLEST).next_power_of_two().ilog2() as usize
}

impl Staging {
    pub(super) fn new(pd: ProtectionDomain) -> Self {
        Self { pd, spare: Default::default() }
    }

    /// An empty, aligned buffer that holds `len` bytes, which are at most [`LONGEST_STAGED`].
    pub(in crate::aio) fn take(&mut self, len: usize) -> Result<Buffer> {
        let class = class_of(len);
        loop {
            if let Some(mut buffer) = self.spare[class].pop() {
                buffer.clear();
                return Ok(buffer);
            }
            // One registration serves several, since each is slow.
            let size = SMALLEST << class;
            let memory = allocate(&self.pd, (16 * size).min(LONGEST_STAGED), true)?;
            self.spare[class] = memory.into_chunks(size);
        }
    }

    /// Takes back a staging buffer, or returns what it does not keep.
    pub(super) fn give_back(&mut self, held: Held) -> Held {
        match held {
            Held::Buffer(buffer) if buffer.capacity() <= LONGEST_STAGED => {
                self.spare[class_of(buffer.capacity())].push(buffer);
                Held::Nothing
            }
            other => other,
        }
    }

    pub(super) fn take_all(&mut self) -> Held {
        Held::Buffers(Box::new(self.spare.iter_mut().flat_map(std::mem::take).collect()))
    }
}
