//! The second process, and the socket on which the two agree what to do.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

const GONE: &str = "the other process has ended";

/// Is ended when dropped.
pub(super) struct Follower(Child);

impl Follower {
    pub(super) fn spawn() -> Result<(Self, Control)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        command.arg("bench-peer").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        Ok((Self(command.spawn().context("cannot start the second process")?), Control(ours)))
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Carries values as JSON, each after its length.
pub(super) struct Control(pub(super) UnixStream);

impl Control {
    pub(super) fn from_stdin() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub(super) fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(value)?;
        let len = u16::try_from(json.len())?.to_le_bytes();
        self.0.write_all(&[&len[..], &json].concat()).context(GONE)
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut len = [0; 2];
        self.0.read_exact(&mut len).context(GONE)?;
        let mut json = vec![0; u16::from_le_bytes(len).into()];
        self.0.read_exact(&mut json).context(GONE)?;
        Ok(serde_json::from_slice(&json)?)
    }

    /// Returns once the other side has got here too.
    pub(super) fn meet(&mut self) -> Result<()> {
        self.send(&())?;
        self.receive()
    }
}
