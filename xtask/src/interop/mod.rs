//! `cargo xtask interop`: runs the safe API on the kernel's Soft-RoCE, in a throw-away VM.

mod guest;

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;

use crate::workspace;

/// The programs that the guest runs: cargo's arguments, which end with the program's name.
const PROGRAMS: [&[&str]; 4] = [
    &["test", "--no-run", "--package", "anyverbs", "--test", "api"],
    &["build", "--package", "anyverbs", "--example", "hello"],
    &["build", "--package", "anyverbs", "--example", "copy_file"],
    &["build", "--package", "anyverbs-cli", "--bin", "anyverbs"],
];

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Use only the system's rdma-core, and not also rdma-core 65 from conda-forge
    #[arg(long)]
    quick: bool,
    /// Given by this task to itself in the VM: the folder of programs
    #[arg(long, hide = true)]
    guest: Option<PathBuf>,
    /// Likewise: a second libibverbs to test with
    #[arg(long, hide = true, requires = "guest")]
    libibverbs: Option<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if let Some(programs) = &args.guest {
        return guest::run(programs, args.libibverbs.as_deref());
    }

    // The guest's /tmp hides all but the working directory, and cargo may build elsewhere.
    let programs = workspace::scratch()?.join("interop");
    fs::create_dir_all(&programs)?;
    fs::copy(env::current_exe()?, programs.join("xtask"))?;
    for arguments in PROGRAMS {
        let name = arguments[arguments.len() - 1];
        fs::copy(workspace::executable(arguments)?, programs.join(name))?;
    }

    let mut vm = Command::new(workspace::root().join("xtask/vm/rxe-vm"));
    vm.current_dir(workspace::root()).args(["--timeout", "1200", "--"]);
    vm.arg(programs.join("xtask")).args(["interop", "--guest"]).arg(&programs);
    if !args.quick {
        let prefix = workspace::conda_package("rdma-core=65")?;
        vm.arg("--libibverbs").arg(prefix.join("lib/libibverbs.so.1"));
    }
    eprintln!("booting the VM");
    workspace::run(&mut vm)
}
