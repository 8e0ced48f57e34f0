//! The parts of checks that run in a second process.

use std::io::{self, IoSliceMut};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use anyverbs::pools::Handle;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

/// What the second process is to find.
pub(super) static WORD: [u8; 8] = *b"anyverbs";

#[derive(clap::Subcommand)]
pub(crate) enum ProbeCommand {
    /// Find the word in a process's memory
    Read { pid: i32, address: usize },
    /// Import the handle that waits on stdin, and reverse its bytes
    Reverse,
}

impl ProbeCommand {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Read { pid, address } => {
                let (mut word, remote) = ([0; 8], [RemoteIoVec { base: address, len: 8 }]);
                process_vm_readv(Pid::from_raw(pid), &mut [IoSliceMut::new(&mut word)], &remote)
                    .map_err(io::Error::from)
                    .context("process_vm_readv is refused")?;
                ensure!(word == WORD, "process_vm_readv reads other bytes");
            }
            Self::Reverse => {
                let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
                let memory = Handle::recv(&socket)?.import()?;
                memory.write_at(0, &Vec::from_iter(memory.to_vec()?.into_iter().rev()))?;
            }
        }
        Ok(())
    }
}

/// Runs a [`ProbeCommand`] in a second process, and fails with its error message.
pub(super) fn run_in_child(arguments: &[&str], stdin: Stdio) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    let output = command.arg("doctor-peer").args(arguments).stdin(stdin).output();
    let output = output.context("a second process cannot be started")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    match stderr.lines().find_map(|line| line.strip_prefix("anyverbs: ")) {
        _ if output.status.success() => Ok(()),
        Some(message) => bail!("{message}"),
        None => bail!("a second process ended with {}", output.status),
    }
}
