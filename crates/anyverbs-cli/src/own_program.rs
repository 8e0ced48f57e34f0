//! Starting this command again, as a second process.

use std::ffi::OsString;
use std::process::Command;
use std::sync::OnceLock;
use std::{env, io};

static WORDS: OnceLock<Vec<OsString>> = OnceLock::new();

pub(crate) fn set(words: Vec<OsString>) {
    let _ = WORDS.set(words);
}

pub(crate) fn command() -> io::Result<Command> {
    let Some([program, words @ ..]) = WORDS.get().map(Vec::as_slice) else {
        return env::current_exe().map(Command::new);
    };
    let mut command = Command::new(program);
    command.args(words);
    Ok(command)
}
