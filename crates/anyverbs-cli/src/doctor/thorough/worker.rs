//! A second process that runs steps, so that a driver's crash or hang costs only one of them.
//!
//! Steps and outcomes are lines of JSON on a socket, since drivers may print to stdout.

use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use rustix::fs::{MemfdFlags, memfd_create};

use super::step::{Outcome, REPORT, Step};
use crate::doctor::{Check, Status, probe};
use crate::network::Network;

/// Runs the steps that come on `socket`, until it closes.
pub(in crate::doctor) fn serve(socket: &UnixStream, network: &Network) -> Result<()> {
    for line in BufReader::new(socket).lines() {
        let step: Step = serde_json::from_str(&line?)?;
        send(socket, &step.run(network)?)?;
    }
    Ok(())
}

fn send(mut socket: &UnixStream, message: &impl serde::Serialize) -> Result<()> {
    Ok(socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())?)
}

pub(super) struct Worker<'a> {
    network: &'a Network,
    deadline: Instant,
    step_limit: Duration,
    /// Started for the first step, and again after one that it has not survived.
    process: Option<Process>,
}

impl<'a> Worker<'a> {
    pub(super) fn new(network: &'a Network, deadline: Instant, step_limit: Duration) -> Self {
        Self { network, deadline, step_limit, process: None }
    }

    pub(super) fn run(&mut self, step: &Step) -> Outcome {
        let limit = self.step_limit.min(self.deadline.saturating_duration_since(Instant::now()));
        let outcome = if limit.is_zero() { Ok(None) } else { self.ask(step, limit) };
        let check = match outcome {
            Ok(Some(outcome)) => return outcome,
            Ok(None) if limit < self.step_limit => {
                let finding = "the time ran out before it was tried in full";
                Check::new(step, Status::Warning, finding, "raise --time-limit")
            }
            Ok(None) => {
                let finding = format!("its process did not answer in {limit:.1?}, and was killed");
                let fix = format!("raise --time-limit on a busy machine, or {REPORT}");
                Check::new(step, Status::Problem, finding, fix)
            }
            Err(error) => Check::new(step, Status::Problem, crate::sentence(&error), REPORT),
        };
        self.process = None;
        check.into()
    }

    /// Returns nothing if the limit passes.
    fn ask(&mut self, step: &Step, limit: Duration) -> Result<Option<Outcome>> {
        let process = self.process.take().map_or_else(|| Process::start(self.network), Ok);
        let process = self.process.insert(process.context("a second process cannot be started")?);
        process.socket.set_read_timeout(Some(limit))?;
        let mut line = String::new();
        let sent = send(&process.socket, step);
        match BufReader::new(&process.socket).read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Ok(_) if sent.is_ok() && line.ends_with('\n') => Ok(Some(serde_json::from_str(&line)?)),
            _ => bail!("{}", process.describe_end()?),
        }
    }
}

struct Process {
    child: Child,
    socket: UnixStream,
    stderr: File,
}

impl Process {
    fn start(network: &Network) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC)?);
        let mut command = probe::command(&["steps"])?;
        command.envs(network.variables()).env("RUST_BACKTRACE", "0");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        Ok(Self { child: command.spawn()?, socket, stderr })
    }

    /// A process that is stuck in a driver cannot even be killed, so this gives up after a second.
    fn await_exit(&mut self) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if start.elapsed() < Duration::from_secs(1) => {
                    thread::sleep(Duration::from_millis(2));
                }
                status => return status.ok().flatten(),
            }
        }
    }

    /// How it has ended, with the last lines that it printed.
    fn describe_end(&mut self) -> Result<String> {
        let status = self.await_exit().ok_or_else(|| anyhow!("its process stopped answering"))?;
        let mut printed = Vec::new();
        self.stderr.rewind()?;
        self.stderr.read_to_end(&mut printed)?;
        let printed = String::from_utf8_lossy(&printed);
        let is_news = |line: &&str| !line.is_empty() && !line.starts_with("note: ");
        let lines: Vec<_> = printed.lines().map(str::trim).filter(is_news).collect();
        Ok(match lines[lines.len().saturating_sub(3)..].join(" ") {
            last if last.is_empty() => format!("its process ended with {status}"),
            last => format!("its process ended with {status}, after printing: {last}"),
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.await_exit();
    }
}
