//! The second process, and the connection on which the two agree what to do.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};

use anyhow::{Context, Result};
use anyverbs::QueuePair;
use anyverbs::marker::{Pending, Rc};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::remote::Remote;
use crate::network::Network;

const GONE: &str = "the other process has ended";

/// Is ended when dropped.
pub(super) struct Follower(Child);

impl Follower {
    pub(super) fn spawn(network: &Network) -> Result<(Self, Control)> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = crate::own_program::command()?;
        command.arg("bench-peer").stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        command.envs(network.variables());
        Ok((
            Self(command.spawn().context("cannot start the second process")?),
            Control::Local(ours),
        ))
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Carries values as JSON.
pub(super) enum Control {
    /// Each value comes after its length.
    Local(UnixStream),
    Remote(Box<Remote>),
}

impl Control {
    pub(super) fn from_stdin() -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self::Local(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    /// Connects `qp` to one that the other side connects now.
    pub(super) fn connect(&self, qp: QueuePair<Rc, Pending>) -> Result<QueuePair> {
        match self {
            Self::Local(stream) => Ok(qp.connect_via(stream)?),
            Self::Remote(remote) => remote.connect(qp),
        }
    }

    pub(super) fn send(&mut self, value: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(value)?;
        let len = u16::try_from(json.len())?.to_le_bytes();
        match self {
            Self::Local(stream) => stream.write_all(&[&len[..], &json].concat()).context(GONE),
            Self::Remote(remote) => remote.send(&json).context(GONE),
        }
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let json = match self {
            Self::Local(stream) => read_message(stream).context(GONE)?,
            Self::Remote(remote) => remote.receive().context(GONE)?,
        };
        Ok(serde_json::from_slice(&json)?)
    }

    /// Sends ASCII of any length, as parts of which the last is empty.
    pub(super) fn send_text(&mut self, text: &str) -> Result<()> {
        let mut parts = text.as_bytes().chunks(1000).chain([&[][..]]);
        parts.try_for_each(|part| self.send(&str::from_utf8(part)?))
    }

    pub(super) fn receive_text(&mut self) -> Result<String> {
        let parts = std::iter::repeat_with(|| self.receive::<String>());
        parts.take_while(|part| !part.as_ref().is_ok_and(String::is_empty)).collect()
    }

    /// Returns once the other side has got here too.
    pub(super) fn meet(&mut self) -> Result<()> {
        self.send(&())?;
        self.receive()
    }
}

fn read_message(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut len = [0; 2];
    stream.read_exact(&mut len)?;
    let mut json = vec![0; u16::from_le_bytes(len).into()];
    stream.read_exact(&mut json).map(|()| json)
}
