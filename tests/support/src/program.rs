//! Programs that run under a time limit, with their output kept and nothing left behind.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::Signal;

use crate::Process;

/// A running program. It is killed when dropped, along with its own children.
pub struct Program {
    process: Process,
    /// Takes stdout and stderr. Unlike a pipe it never fills, so nobody need read it meanwhile.
    log: File,
    deadline: Instant,
}

/// The output and the status of a program that has ended.
pub struct Finished {
    /// Its stdout and stderr.
    pub output: String,
    /// None if it ran out of time.
    status: Option<ExitStatus>,
    command: String,
}

/// Runs a command to its end, whatever its status.
pub fn run(command: &Command, limit: Duration) -> Result<Finished> {
    Program::spawn(command, limit)?.finish()
}

/// `command` as the last arguments of `wrapper`, which is a program and its first ones.
pub fn under(wrapper: impl IntoIterator<Item: AsRef<OsStr>>, command: &Command) -> Command {
    let mut words = wrapper.into_iter();
    let mut outer = Command::new(words.next().expect("a wrapper names its program"));
    outer.args(words).arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    if let Some(folder) = command.get_current_dir() {
        outer.current_dir(folder);
    }
    outer
}

/// A command from words that have no spaces in them.
pub fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

impl Program {
    /// Starts `command`, which is killed after `limit`.
    pub fn spawn(command: &Command, limit: Duration) -> Result<Self> {
        // `timeout` ends the group even if this task is interrupted first.
        let mut limited =
            under(["timeout", "--signal=KILL", &limit.as_secs().to_string()], command);
        let log = File::from(memfd_create("log", MemfdFlags::CLOEXEC)?);
        rustix::fs::fcntl_setfl(&log, rustix::fs::OFlags::APPEND)?;
        limited.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        let (command, deadline) = (format!("{command:?}"), Instant::now() + limit);
        let process = Process::spawn(&command, &mut limited, true)?;
        Ok(Self { process, log, deadline })
    }

    /// Waits until `is_ready`, which is given the output so far. The program must outlast that.
    pub fn await_ready(
        &mut self,
        what: &str,
        mut is_ready: impl FnMut(&str) -> bool,
    ) -> Result<()> {
        while !is_ready(&self.output()?) {
            if !self.is_running()? {
                bail!(self.kill()?.error(&format!("it ended before it {what}")));
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    /// Waits for it to exit.
    pub fn finish(&mut self) -> Result<Finished> {
        self.process.wait()?;
        self.kill()
    }

    /// Whether it has yet to exit.
    pub fn is_running(&self) -> Result<bool> {
        self.process.is_running()
    }

    /// Sends `SIGSTOP` to the program and its children.
    pub fn suspend(&self) -> Result<()> {
        self.process.signal(Signal::STOP)
    }

    /// Kills whatever still runs.
    pub fn kill(&mut self) -> Result<Finished> {
        let status = self.process.kill()?;
        let is_late = status.code().is_none() && Instant::now() >= self.deadline;
        let status = (!is_late).then_some(status);
        Ok(Finished { output: self.output()?, status, command: self.process.name().into() })
    }

    /// What it has printed so far.
    pub fn output(&self) -> Result<String> {
        let bytes = fs::read(format!("/proc/self/fd/{}", self.log.as_raw_fd()))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

impl Finished {
    /// The exit status, unless a signal or the time limit ended the program.
    pub fn code(&self) -> Option<i32> {
        self.status?.code()
    }

    /// Applies `read` to the output of a program that succeeded.
    pub fn check<T>(&self, read: impl FnOnce(&str) -> Result<T>) -> Result<T> {
        if self.code() != Some(0) {
            bail!(self.error("it failed"));
        }
        read(&self.output).map_err(|error| self.error(&format!("{error:#}")))
    }

    /// An error that shows the command, how it ended and what it printed.
    pub fn error(&self, problem: &str) -> anyhow::Error {
        let end = self.status.map_or("out of time".to_owned(), |status| status.to_string());
        let output: String = self.output.lines().map(|line| format!("\n  | {line}")).collect();
        anyhow!("{problem} ({end})\n  $ {}{output}", self.command)
    }
}
