//! Child processes, which run this program again in a role.

use std::fmt::Debug;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

/// How long anything that must happen may take.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

/// A name, and what a child of that name does.
pub(crate) struct Role(pub(crate) &'static str, pub(crate) fn(&Line) -> Result<()>);

/// Does nothing until it is killed.
pub(crate) const IDLER: Role = Role("idler", |line| line.hear().map(drop));

/// The socket between a parent and its child.
pub(crate) struct Line(pub(crate) UnixStream);

impl Line {
    pub(crate) fn to_parent() -> Result<Self> {
        // A parent that is killed must not leave a stopped child behind.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> Result<()> {
        (&self.0).write_all(bytes).context("the other process has ended")
    }

    pub(crate) fn say(&self, number: u64) -> Result<()> {
        self.send(&number.to_be_bytes())
    }

    pub(crate) fn hear(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        (&self.0).read_exact(&mut bytes).context("the other process has ended or hangs")?;
        Ok(u64::from_be_bytes(bytes))
    }

    pub(crate) fn hear_all<const N: usize>(&self) -> Result<[u64; N]> {
        let mut numbers = [0; N];
        for number in &mut numbers {
            *number = self.hear()?;
        }
        Ok(numbers)
    }

    /// Returns once the other process has come here too.
    pub(crate) fn meet(&self) -> Result<()> {
        self.say(0)?;
        self.hear().map(drop)
    }
}

/// A child process, which is killed when this is dropped.
pub(crate) struct Child {
    name: &'static str,
    process: process::Child,
    pub(crate) line: Line,
}

impl Child {
    /// The child hears `arguments` first.
    pub(crate) fn spawn(role: Role, arguments: &[u64]) -> Result<Self> {
        Self::spawn_as(None, role, arguments)
    }

    pub(crate) fn spawn_as(user: Option<u32>, role: Role, arguments: &[u64]) -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(2 * PATIENCE))?;
        // Another user may be unable to follow the program's own path.
        let mut command = Command::new("/proc/self/exe");
        command.args(["--role", role.0]).stdin(OwnedFd::from(theirs));
        user.map(|user| command.uid(user).gid(user));
        let child = Self { name: role.0, process: command.spawn()?, line: Line(ours) };
        arguments.iter().try_for_each(|&argument| child.line.say(argument))?;
        Ok(child)
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }

    /// Returns once all its threads have stopped.
    pub(crate) fn stop(&self) -> Result<()> {
        self.signal(Signal::STOP)?;
        let waited = waitpid(Some(Pid::from_child(&self.process)), WaitOptions::UNTRACED)?;
        ensure!(waited.is_some_and(|(_, status)| status.stopped()), "the {} has ended", self.name);
        Ok(())
    }

    /// Fails if it has ended badly.
    pub(crate) fn has_ended(&mut self) -> Result<bool> {
        let Some(status) = self.process.try_wait()? else { return Ok(false) };
        ensure!(status.success(), "the {} ended with {status}", self.name);
        Ok(true)
    }

    pub(crate) fn join_within(&mut self, limit: Duration) -> Result<()> {
        let start = Instant::now();
        while !self.has_ended()? {
            ensure!(start.elapsed() < limit, "the {} hangs", self.name);
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(50)));
        }
        Ok(())
    }

    pub(crate) fn join(&mut self) -> Result<()> {
        self.join_within(PATIENCE)
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Measures until the measurement is good, and returns it.
pub(crate) fn wait_until<T: Debug>(
    mut measure: impl FnMut() -> Result<T>,
    is_good: impl Fn(&T) -> bool,
) -> Result<T> {
    let start = Instant::now();
    loop {
        let value = measure()?;
        if is_good(&value) {
            return Ok(value);
        }
        ensure!(start.elapsed() < PATIENCE / 2, "it is still {value:?}");
        thread::sleep(Duration::from_millis(5));
    }
}
