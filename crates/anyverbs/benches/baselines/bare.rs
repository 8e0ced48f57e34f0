//! The kernel's own pace: `process_vm_writev` and `process_vm_readv` between page-aligned private
//! memories.

use std::io;

use crate::Result;
use crate::pair::{Pair, Round};

const PAGE: usize = 4096;

struct Bare<'a> {
    words: &'a mut [u64],
    /// In the leader, the follower's process and the address of its words.
    target: Option<(libc::pid_t, usize)>,
    reads: bool,
}

/// Gigabytes a second, in copies of `size` bytes.
pub(crate) fn measure(pair: &Pair, size: usize, reads: bool) -> Result<f64> {
    let mut memory = vec![0u64; (size + PAGE) / 8];
    let start = memory.as_ptr().align_offset(PAGE);
    let words = &mut memory[start..][..size / 8];
    let pid = pair.swap(std::process::id().into())?.try_into()?;
    let address = pair.swap(words.as_mut_ptr().expose_provenance() as u64)?.try_into()?;
    let mut bare = Bare { words, reads, target: pair.is_leader().then_some((pid, address)) };
    Ok(pair.pace(&mut bare)? * size as f64 / 1e9)
}

impl Round for Bare<'_> {
    const STEP: u64 = 1;

    fn prepare(&mut self, word: u64) -> Result<()> {
        self.words.fill(if self.target.is_some() != self.reads { word } else { 0 });
        Ok(())
    }

    fn run(&mut self, count: u64) -> Result<()> {
        let Some((pid, address)) = self.target else { return Ok(()) };
        let iov_len = size_of_val(self.words);
        let local = libc::iovec { iov_base: self.words.as_mut_ptr().cast(), iov_len };
        let remote = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len };
        let copy = if self.reads { libc::process_vm_readv } else { libc::process_vm_writev };
        for _ in 0..count {
            // SAFETY: `local` is ours, and the follower leaves its words alone during a round.
            if unsafe { copy(pid, &local, 1, &remote, 1, 0) } < 0 {
                return Err(format!(
                    "cannot copy between processes: {}",
                    io::Error::last_os_error()
                )
                .into());
            }
        }
        Ok(())
    }

    fn has_received(&self, word: u64) -> bool {
        // SAFETY: the reference is valid. The read is volatile, as another process wrote there.
        self.words.iter().all(|landed| unsafe { std::ptr::read_volatile(landed) } == word)
    }
}
