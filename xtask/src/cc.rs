//! Compiling the programs in `tests/c`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::workspace;

/// The compiler's command, to which options and libraries can be added.
pub(crate) fn command(source: &Path, program: &Path) -> Command {
    let mut cc = Command::new(env::var_os("CC").unwrap_or_else(|| "cc".into()));
    cc.args(["-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(program).arg(source);
    cc
}

/// Compiles a program of `tests/c/routed` into `folder`.
pub(crate) fn build_routed(name: &str, libraries: &[&str], folder: &Path) -> Result<PathBuf> {
    let source = workspace::root().join(format!("tests/c/routed/{name}.c"));
    let program = folder.join(name);
    workspace::run(command(&source, &program).arg("-O2").args(libraries))?;
    Ok(program)
}
