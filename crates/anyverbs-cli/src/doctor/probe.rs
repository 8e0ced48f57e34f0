//! The parts of checks that run in a second process.

use std::io::{self, IoSliceMut};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use anyverbs::pools::Handle;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::thorough;
use crate::network::Network;

/// What the second process is to find.
pub(super) static WORD: [u8; 8] = *b"anyverbs";

#[derive(clap::Subcommand)]
pub(crate) enum ProbeCommand {
    /// Find the word in a process's memory
    Read { pid: i32, address: usize },
    /// Import the handle that waits on stdin, and reverse its bytes
    Reverse,
    /// Run the steps of `doctor --thorough` that come on stdin
    Steps(Network),
}

impl ProbeCommand {
    pub(crate) fn run(self) -> Result<()> {
        // If a driver hangs, this process must not outlive the one that gave up on it.
        let _ = set_parent_process_death_signal(Some(Signal::KILL));
        let socket = || io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
        match self {
            Self::Read { pid, address } => {
                let (mut word, remote) = ([0; 8], [RemoteIoVec { base: address, len: 8 }]);
                process_vm_readv(Pid::from_raw(pid), &mut [IoSliceMut::new(&mut word)], &remote)
                    .map_err(io::Error::from)
                    .context("process_vm_readv is refused")?;
                ensure!(word == WORD, "process_vm_readv reads other bytes");
            }
            Self::Reverse => {
                let memory = Handle::recv(&socket()?)?.import()?;
                memory.write_at(0, &Vec::from_iter(memory.to_vec()?.into_iter().rev()))?;
            }
            Self::Steps(network) => thorough::serve(&socket()?, &network)?,
        }
        Ok(())
    }
}

/// A second process for the [`ProbeCommand`] with these arguments.
pub(super) fn command(arguments: &[&str]) -> Result<Command> {
    let mut command = crate::own_program::command()?;
    command.arg("doctor-peer").args(arguments);
    Ok(command)
}

/// Runs a [`ProbeCommand`] in a second process, and fails with its error message.
pub(super) fn run_in_child(arguments: &[&str], stdin: Stdio) -> Result<()> {
    let output = command(arguments)?.stdin(stdin).output();
    let output = output.context("a second process cannot be started")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    match stderr.lines().find_map(|line| line.strip_prefix("anyverbs: ")) {
        _ if output.status.success() => Ok(()),
        Some(message) => bail!("{message}"),
        None => bail!("a second process ended with {}", output.status),
    }
}
