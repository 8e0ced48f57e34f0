//! Boots a throw-away VM with the kernel's Soft-RoCE, and has this task carry on inside it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use super::stage::Release;
use crate::workspace;

/// The programs that the guest runs: cargo's arguments, which end with the program's name.
const PROGRAMS: [&[&str]; 6] = [
    &["test", "--no-run", "--package", "anyverbs-engine", "--test", "engine"],
    &["test", "--no-run", "--package", "anyverbs", "--test", "pools"],
    &["test", "--no-run", "--package", "anyverbs", "--test", "api"],
    &["build", "--package", "anyverbs", "--example", "hello"],
    &["build", "--package", "anyverbs", "--example", "copy_file"],
    &["build", "--package", "anyverbs-cli", "--bin", "anyverbs"],
];

pub(super) fn check_api(quick: bool) -> Result<()> {
    for arguments in PROGRAMS {
        build(arguments)?;
    }
    if quick {
        return boot(&["--quick".as_ref()]);
    }
    let latest = Release::Latest.prefix()?.join("lib/libibverbs.so.1");
    boot(&["--libibverbs".as_ref(), latest.as_ref()])
}

/// Builds an example, and puts it where the guest can run it.
pub(super) fn example(name: &str) -> Result<PathBuf> {
    build(&["build", "--package", "anyverbs", "--example", name])
}

fn build(arguments: &[&str]) -> Result<PathBuf> {
    let copy = programs()?.join(arguments[arguments.len() - 1]);
    fs::copy(workspace::executable(arguments)?, &copy)?;
    Ok(copy)
}

/// The folder for what the guest runs. Its /tmp hides all but the working directory, and cargo may
/// build elsewhere.
pub(super) fn programs() -> Result<PathBuf> {
    let programs = workspace::scratch()?.join("interop");
    fs::create_dir_all(&programs)?;
    Ok(programs)
}

/// Puts this task where the guest can run it.
pub(super) fn copy_task() -> Result<PathBuf> {
    let copy = programs()?.join("xtask");
    fs::copy(env::current_exe()?, &copy)?;
    Ok(copy)
}

/// Runs `cargo xtask interop --guest` in the VM, with more arguments.
pub(super) fn boot(arguments: &[&OsStr]) -> Result<()> {
    let programs = programs()?;
    let mut vm = Command::new(workspace::root().join("xtask/vm/rxe-vm"));
    vm.current_dir(workspace::root()).args(["--timeout", "1200", "--"]);
    vm.arg(copy_task()?).args(["interop", "--guest"]).arg(&programs).args(arguments);
    eprintln!("booting the VM");
    workspace::run(&mut vm)
}
