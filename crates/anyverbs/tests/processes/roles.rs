//! A child runs its parent's test again, up to the call of [`role`] that has its name.

use std::os::unix::net::UnixStream;
use std::process;

use anyverbs_support::{Child, Memory, connect_to_parent};

/// In a child that was spawned as `name`, runs `body` and exits. Elsewhere it does nothing.
pub(crate) fn role(name: &str, body: impl FnOnce(Memory, &UnixStream)) {
    let wanted = anyverbs_support::role();
    let is_wanted = |memory: &Memory| wanted == Some(format!("{name} {memory:?}"));
    if let Some(memory) = Memory::ALL.into_iter().find(is_wanted) {
        body(memory, &connect_to_parent().unwrap());
        process::exit(0);
    }
}

pub(crate) fn spawn(role: &str, memory: Memory) -> Child {
    println!("a {role} on {memory:?} memory");
    Child::rerun(&format!("{role} {memory:?}"), &[]).unwrap()
}
