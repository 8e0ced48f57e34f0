//! Two processes on a core each, which run rounds of a length that both know.

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Result;

/// The first argument of the second process.
pub(crate) const FOLLOW: &str = "--follow";

/// One side's part in a round. Only `run` is timed.
pub(crate) trait Round {
    /// Every round's count is a multiple of this.
    const STEP: u64;

    /// Gets ready to move bytes made of `word`, which no earlier round has used.
    fn prepare(&mut self, word: u64) -> Result<()>;
    fn run(&mut self, count: u64) -> Result<()>;
    /// Whether what this side was to receive is made of `word`.
    fn has_received(&self, word: u64) -> bool;
}

pub(crate) struct Pair {
    pub(crate) socket: UnixStream,
    /// In the leader, the other process and how long to measure for.
    lead: Option<(Child, Duration)>,
}

impl Pair {
    pub(crate) fn lead(name: &str, time: Duration) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = Command::new(env::current_exe()?);
        let follower = command.args([FOLLOW, name]).stdin(OwnedFd::from(theirs)).spawn()?;
        Ok(Self { socket, lead: Some((follower, time)) })
    }

    pub(crate) fn follow() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self { socket: io::stdin().as_fd().try_clone_to_owned()?.into(), lead: None })
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.lead.is_some()
    }

    /// Trades a number with the other side, and so waits for it.
    pub(crate) fn swap(&self, ours: u64) -> Result<u64> {
        let mut theirs = [0; 8];
        (&self.socket).write_all(&ours.to_ne_bytes())?;
        (&self.socket).read_exact(&mut theirs)?;
        Ok(u64::from_ne_bytes(theirs))
    }

    /// The leader's messages a second. Only the measuring thread is pinned, so that the device's
    /// thread stays free to move, as in `anyverbs bench`.
    pub(crate) fn pace<R: Round>(&self, round: &mut R) -> Result<f64> {
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let mut own = CpuSet::new();
        own.set(cores.nth(self.is_leader().into()).ok_or("measuring needs two cores")?);
        sched_setaffinity(None, &own)?;
        let pace = self.rounds(round);
        sched_setaffinity(None, &allowed)?;
        pace
    }

    /// The first rounds warm up and find the count that fills the time. A count of 0 ends them.
    fn rounds<R: Round>(&self, round: &mut R) -> Result<f64> {
        let Some((_, time)) = self.lead else {
            while let count @ 1.. = self.swap(0)? {
                self.round(round, count)?;
            }
            return Ok(0.0);
        };
        let mut lead = |count| self.swap(count).and_then(|_| self.round(round, count));
        let mut count = R::STEP;
        let mut elapsed = lead(count)?;
        // The first round pays for page faults, so it says little about the pace.
        while count == R::STEP || elapsed < time / 16 {
            count *= 4;
            elapsed = lead(count)?;
        }
        count =
            ((count as f64 * time.div_duration_f64(elapsed)) as u64 + 1).next_multiple_of(R::STEP);
        elapsed = lead(count)?;
        self.swap(0)?;
        Ok(count as f64 / elapsed.as_secs_f64())
    }

    fn round(&self, round: &mut impl Round, count: u64) -> Result<Duration> {
        // Both sides propose a word, and the leader's counts.
        let ours = RandomState::new().hash_one(count);
        let theirs = self.swap(ours)?;
        let word = if self.is_leader() { ours } else { theirs };
        round.prepare(word)?;
        self.swap(0)?;
        let start = Instant::now();
        round.run(count)?;
        let elapsed = start.elapsed();
        self.swap(0)?;
        if !self.is_leader() && !round.has_received(word) {
            return Err("the data arrived changed".into());
        }
        self.swap(0)?;
        Ok(elapsed)
    }
}

impl Drop for Pair {
    fn drop(&mut self) {
        if let Some((follower, _)) = &mut self.lead {
            let _ = follower.kill();
            let _ = follower.wait();
        }
    }
}
