//! A process that is killed when it is dropped.

use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{
    Pid, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, kill_process_group, waitid,
    waitpid,
};

use crate::TIMEOUT;

/// A process that is killed when it is dropped.
pub struct Process {
    /// What errors call it.
    name: String,
    child: process::Child,
    /// Whether it leads a process group, all of which gets its signals.
    is_group: bool,
    /// Set once it has been reaped.
    status: Option<ExitStatus>,
}

impl Process {
    pub(crate) fn spawn(name: &str, command: &mut Command, is_group: bool) -> Result<Self> {
        if is_group {
            command.process_group(0);
        }
        let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
        Ok(Self { name: name.into(), child, is_group, status: None })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        ensure!(self.status.is_none(), "the {} has ended", self.name);
        let kill = if self.is_group { kill_process_group } else { kill_process };
        Ok(kill(self.pid(), signal)?)
    }

    /// Sends `SIGSTOP`, and returns once all its threads have stopped.
    pub fn stop(&self) -> Result<()> {
        const RETRY_AFTER: Duration = Duration::from_secs(1);
        let start = Instant::now();
        while start.elapsed() < TIMEOUT {
            self.signal(Signal::STOP)?;
            let (sent, options) = (Instant::now(), WaitOptions::UNTRACED | WaitOptions::NOHANG);
            while sent.elapsed() < RETRY_AFTER {
                if let Some((_, status)) = waitpid(Some(self.pid()), options)? {
                    ensure!(status.stopped(), "the {} has ended", self.name);
                    return Ok(());
                }
                thread::sleep(Duration::from_micros(50));
            }
            // A thread in `munmap` waits for soft0's userfaultfd reader. If the reader has stopped
            // first, that thread cannot stop until the process has run again.
            self.signal(Signal::CONT)?;
            thread::sleep(Duration::from_millis(1));
        }
        bail!("the {} does not stop", self.name)
    }

    /// Whether it has yet to exit.
    pub fn is_running(&self) -> Result<bool> {
        Ok(!self.has_exited(WaitIdOptions::NOHANG)?)
    }

    /// Kills whatever still runs, and reaps the process.
    pub fn kill(&mut self) -> Result<ExitStatus> {
        let _ = self.signal(Signal::KILL);
        Ok(*self.status.insert(self.child.wait()?))
    }

    /// Waits for it to exit, with any status.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        self.has_exited(WaitIdOptions::empty())?;
        self.kill()
    }

    /// Whether it has exited with success. Any other exit is an error.
    pub fn try_join(&mut self) -> Result<bool> {
        if self.is_running()? {
            return Ok(false);
        }
        let status = self.wait()?;
        ensure!(status.success(), "the {} ended with {status}", self.name);
        Ok(true)
    }

    /// Checks that it exits with success within `limit`.
    pub fn join_within(&mut self, limit: Duration) -> Result<()> {
        let start = Instant::now();
        while !self.try_join()? {
            ensure!(start.elapsed() < limit, "the {} hangs", self.name);
            thread::sleep((start.elapsed() / 8).min(Duration::from_millis(50)));
        }
        Ok(())
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Does not reap the process, so that its id is not reused before `kill` signals the group.
    fn has_exited(&self, options: WaitIdOptions) -> Result<bool> {
        let options = options | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        Ok(self.status.is_some() || waitid(WaitId::Pid(self.pid()), options)?.is_some())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// How many descriptors this process has. Tests share a process, so only a child can rely on it.
pub fn open_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").expect("/proc is mounted").count()
}
