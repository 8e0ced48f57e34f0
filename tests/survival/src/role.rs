//! The roles in which this program runs itself again.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::Result;
use anyverbs_support::{Child, ROLE, SocketExt};

/// A name, and what a child of that name does.
pub(crate) struct Role(pub(crate) &'static str, pub(crate) fn(&UnixStream) -> Result<()>);

/// Does nothing until it is killed.
pub(crate) const IDLER: Role = Role("idler", |socket| socket.recv().map(drop));

impl Role {
    /// The child receives `arguments` first.
    pub(crate) fn spawn(self, arguments: &[u64]) -> Result<Child> {
        self.spawn_as(None, arguments)
    }

    pub(crate) fn spawn_as(self, user: Option<u32>, arguments: &[u64]) -> Result<Child> {
        // Another user may be unable to follow the program's own path.
        let mut command = Command::new("/proc/self/exe");
        command.env(ROLE, self.0);
        user.map(|user| command.uid(user).gid(user));
        let child = Child::spawn(self.0, command)?;
        arguments.iter().try_for_each(|&argument| child.socket.send(argument))?;
        Ok(child)
    }
}
