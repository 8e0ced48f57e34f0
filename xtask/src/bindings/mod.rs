//! `cargo xtask bindings`: has a C compiler confirm the layouts and constants of `anyverbs-sys`.

#[cfg(feature = "generate")]
mod generate;

use std::fmt::Write;
use std::mem::offset_of;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use anyverbs_sys::*;
use libc::{pthread_cond_t, pthread_mutex_t, timespec};

use crate::workspace;

const INCLUDES: &str = "\
#include <stddef.h>
#include <infiniband/verbs.h>
#include <infiniband/tm_types.h>
";

/// C expressions, and the values that Rust gives them.
const FACTS: &[(&str, i128)] = include!(concat!(env!("OUT_DIR"), "/facts.rs"));

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The folder that holds rdma-core 65's `infiniband/` [default: install it from conda-forge]
    #[arg(long, value_name = "DIR")]
    include: Option<PathBuf>,
    /// Rewrite the bindings from the headers instead of checking them
    #[cfg(feature = "generate")]
    #[arg(long)]
    generate: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let include = match args.include {
        Some(include) => include,
        None => workspace::conda_package("rdma-core=65")?.join("include"),
    };
    #[cfg(feature = "generate")]
    if args.generate {
        let output = workspace::root().join("crates/anyverbs-sys/src/bindings.rs");
        return generate::write(&include, &output);
    }

    let mut source = INCLUDES.to_owned();
    for (expression, value) in FACTS {
        writeln!(
            source,
            "_Static_assert({expression} == {value}, \"{expression} is {value} in Rust\");"
        )?;
    }
    let file = workspace::scratch()?.join("layout.c");
    fs::write(&file, source)?;
    let compiler = env::var_os("CC").unwrap_or_else(|| "cc".into());
    workspace::run(Command::new(compiler).arg("-fsyntax-only").arg("-I").arg(include).arg(file))?;
    println!("{} sizes, offsets and constants agree with the headers", FACTS.len());
    Ok(())
}
