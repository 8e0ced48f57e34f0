//! What this process uses, and may use.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::time::{ClockId, clock_gettime};

pub(crate) const MIB: u64 = 1 << 20;

/// Sets the soft limit, or raises it as far as it goes.
pub(crate) fn limit(resource: Resource, current: Option<u64>) -> Result<()> {
    let maximum = getrlimit(resource).maximum;
    Ok(setrlimit(resource, Rlimit { current: current.or(maximum), maximum })?)
}

/// The CPU time of all threads, which load changes far less than it does the clock's.
pub(crate) fn cpu_nanoseconds() -> u64 {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// The bytes that a field of `/proc/self/status` gives.
pub(crate) fn status(field: &str) -> Result<u64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let row = status.lines().find_map(|row| row.strip_prefix(field)?.strip_suffix("kB"));
    Ok(row.context("no such field")?.trim_matches([':', ' ', '\t']).parse::<u64>()? << 10)
}

/// Paths to the arenas that are open, this process's own first.
pub(crate) fn arenas() -> Result<Vec<PathBuf>> {
    let is_arena = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.as_os_str() == "/memfd:anyverbs (deleted)")
    };
    let paths = fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.path());
    Ok(paths.filter(is_arena).collect())
}

/// The addresses of each mapping whose name has `name` in it.
pub(crate) fn mappings(name: &str) -> Result<Vec<Range<u64>>> {
    let range = |row: &str| {
        let mut ends = row.split(['-', ' ']).map(|end| u64::from_str_radix(end, 16).ok());
        Some(ends.next()??..ends.next()??)
    };
    let maps = fs::read_to_string("/proc/self/maps")?;
    Ok(maps.lines().filter(|row| row.contains(name)).filter_map(range).collect())
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Usage {
    pub(crate) descriptors: usize,
    /// The device's mappings.
    pub(crate) mappings: usize,
    /// The bytes in this process's arena, whoever touched them.
    pub(crate) shared: u64,
    pub(crate) private: u64,
}

impl Usage {
    pub(crate) fn now() -> Result<Self> {
        let arena = arenas()?.first().map(fs::metadata).transpose()?;
        Ok(Self {
            descriptors: fs::read_dir("/proc/self/fd")?.count(),
            private: status("RssAnon")?,
            shared: arena.map_or(0, |arena| 512 * arena.blocks()),
            mappings: mappings("memfd:anyverbs")?.len(),
        })
    }

    /// Without the freed memory that each thread's heap keeps, which varies by megabytes.
    #[allow(unsafe_code)]
    pub(crate) fn trimmed() -> Result<Self> {
        // SAFETY: it only gives free pages back to the system.
        unsafe { libc::malloc_trim(0) };
        Self::now()
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.shared + self.private
    }
}
