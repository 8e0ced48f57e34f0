//! The `anyverbs` command.
#![forbid(unsafe_code)]

mod bench;
mod info;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;

/// RDMA verbs on any machine: real cards, or the software device soft0
#[derive(Parser)]
#[command(name = "anyverbs", version)]
enum Command {
    /// List the devices with their ports, GIDs and limits
    Info(info::Args),
    /// Move checked data between two processes, and print how fast it went
    Bench(bench::Args),
    /// The second process of `bench`
    #[command(hide = true)]
    BenchPeer,
}

fn main() -> ExitCode {
    let report = match Command::parse() {
        Command::Info(args) => info::run(&args),
        Command::Bench(args) => bench::run(&args),
        Command::BenchPeer => bench::serve().map(|()| String::new()),
    };
    let printed = report.and_then(|report| match io::stdout().write_all(report.as_bytes()) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("anyverbs: {error:#}");
            ExitCode::FAILURE
        }
    }
}
