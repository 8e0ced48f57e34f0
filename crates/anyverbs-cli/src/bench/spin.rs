//! Busy waiting.

use std::time::Instant;

use anyhow::{Result, ensure};

/// Keeps a spinning loop from hogging a shared core, or from outliving its peer.
#[derive(Default)]
pub(super) struct Spin {
    spins: u32,
    since: Option<Instant>,
}

impl Spin {
    #[inline(always)]
    pub(super) fn again(&mut self) -> Result<()> {
        self.spins = self.spins.wrapping_add(1);
        if self.spins.is_multiple_of(1024) { self.pause() } else { Ok(()) }
    }

    #[cold]
    fn pause(&mut self) -> Result<()> {
        std::thread::yield_now();
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited.as_secs() < 10, "the other process has not answered for 10 s");
        Ok(())
    }
}
