//! The two cores on which every comparison runs.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// How far apart the cores are. In a VM that changes whenever the host moves one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Distance {
    Near,
    Far,
    /// The two sides of a sample may have run at different distances.
    Changed,
    Unmeasured,
}

impl Distance {
    /// A cache line takes 30 to 70 ns between cores that share a cache, and else 230 to 300.
    pub(super) fn of_cache_line(nanos: f64) -> Self {
        if nanos < 150.0 { Self::Near } else { Self::Far }
    }
}

/// The server's and the client's: the first two that are allowed, as in `anyverbs bench`.
pub(super) fn find() -> Result<[usize; 2]> {
    let allowed = sched_getaffinity(None)?;
    let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
    Ok(cores.next().zip(cores.next()).context("comparing needs two cores")?.into())
}

/// Keeps the calling thread on `core`.
pub(super) fn pin(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core);
    Ok(sched_setaffinity(None, &only)?)
}
