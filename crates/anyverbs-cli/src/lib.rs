//! The `anyverbs` command, for its executable and for the Python package. It has no stable API.
#![forbid(unsafe_code)]

mod bench;
mod doctor;
mod info;
mod launch;
mod manual;
mod network;
mod own_program;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;

/// RDMA verbs on any machine: real cards, or the software device soft0
#[derive(Parser)]
#[command(name = "anyverbs", version)]
enum Command {
    /// List the devices with their ports, GIDs and limits
    Info(info::Args),
    /// Check what RDMA needs on this machine, and say how to fix what is wrong
    Doctor(doctor::Args),
    /// Move checked data between two processes or hosts, and print how fast it went
    Bench(bench::Args),
    /// Run a libibverbs program, which sees soft0 beside any cards
    Run(launch::RunArgs),
    /// Print the variables that `run` sets, for a shell or a CI job
    Env(launch::EnvArgs),
    /// Print a script that completes this command in a shell
    Completions(manual::CompletionsArgs),
    /// Write this command's man pages
    Man(manual::ManArgs),
    /// The second process of `bench`
    #[command(hide = true)]
    BenchPeer,
    /// The second process of `doctor`
    #[command(hide = true, subcommand)]
    DoctorPeer(doctor::ProbeCommand),
}

/// Runs the command with these `arguments`, and returns its exit status.
///
/// `program` is the words that start it again in a second process. With none, that is this executable.
pub fn main(program: Vec<OsString>, arguments: impl IntoIterator<Item = OsString>) -> u8 {
    own_program::set(program);
    let mut code = 0;
    let command = Command::parse_from(["anyverbs".into()].into_iter().chain(arguments));
    anyverbs_preload::variables::report_unknown_variables();
    let report = match command {
        Command::Info(args) => info::run(&args).map(String::into_bytes),
        Command::Doctor(args) => doctor::run(&args).map(|(report, verdict)| {
            code = verdict;
            report.into_bytes()
        }),
        Command::Bench(args) => bench::run(&args).map(String::into_bytes),
        Command::Run(args) => return launch::run(&args),
        Command::Env(args) => launch::env(&args),
        Command::Completions(args) => Ok(manual::completions(&args)),
        Command::Man(args) => manual::write_pages(&args).map(|()| Vec::new()),
        Command::BenchPeer => bench::serve().map(|()| Vec::new()),
        Command::DoctorPeer(probe) => probe.run().map(|()| Vec::new()),
    };
    let printed = report.and_then(|report| match print(&report) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    });
    match printed {
        Ok(()) => code,
        Err(error) => {
            eprintln!("anyverbs: {}", sentence(&error));
            1
        }
    }
}

fn print(report: &[u8]) -> io::Result<()> {
    io::stdout().write_all(report).and_then(|()| io::stdout().flush())
}

/// An error with its context. The library's own sentence already says what its source does.
fn sentence(error: &anyhow::Error) -> String {
    let own = error
        .chain()
        .position(|cause| cause.is::<anyverbs::Error>() || cause.is::<anyverbs_engine::Error>());
    let causes = error.chain().take(own.map_or(usize::MAX, |at| at + 1));
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}
