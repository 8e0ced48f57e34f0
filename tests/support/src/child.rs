//! Children that run this executable again, in a role.

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::{env, io, thread};

use anyhow::Result;
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::{Process, TIMEOUT, udp};

/// The variable that holds a child's role.
pub const ROLE: &str = "TEST_ROLE";

/// This process's role, if it is a child.
pub fn role() -> Option<String> {
    env::var(ROLE).ok()
}

/// A command that runs the current test again, in a process whose [`role`] is `role`.
pub fn rerun(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().expect("/proc is mounted"));
    command.args(["--exact", thread::current().name().expect("a test's thread"), "--nocapture"]);
    command.env(ROLE, role).envs(udp::variable());
    command
}

/// In a [`Child`], the other end of its socket. From now on the child dies with its parent.
pub fn connect_to_parent() -> Result<UnixStream> {
    // A parent that is killed must not leave a stopped child behind.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// A [`Process`] whose stdin is a socket to this one.
pub struct Child {
    process: Process,
    /// Reads from it time out.
    pub socket: UnixStream,
}

impl Child {
    /// Starts `command`, which errors call `name`.
    pub fn spawn(name: &str, mut command: Command) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // Longer than the child's own timeouts, whose errors say more.
        socket.set_read_timeout(Some(2 * TIMEOUT))?;
        let process = Process::spawn(name, command.stdin(OwnedFd::from(theirs)), false)?;
        Ok(Self { process, socket })
    }

    /// Runs the current test again in `role`, with these `variables` and without its stdout.
    pub fn rerun(role: &str, variables: &[(&str, &str)]) -> Result<Self> {
        let mut command = rerun(role);
        command.envs(variables.iter().copied()).stdout(Stdio::null());
        Self::spawn(role, command)
    }

    /// Checks that it exits with success within [`TIMEOUT`].
    pub fn join(mut self) -> Result<()> {
        self.process.join_within(TIMEOUT)
    }
}

impl Deref for Child {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Child {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}
