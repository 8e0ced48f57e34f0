//! Shows that `soft0` and the transfer engine survive bad peers, great numbers and shortages.
//! `cargo xtask stress` runs it.
//!
//! Each row is a process of its own under `ulimit -n 1024`, so that a crash or a hang is a finding.

mod crowd;
mod engine;
mod growth;
mod halt;
mod handshakes;
mod namespace;
mod pauses;
mod role;
mod scribble;
mod shortage;
mod side;
mod signals;
mod stranger;
mod usage;
mod writers;

use std::process::{self, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use anyverbs_support::{SocketExt, connect_to_parent};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use role::Role;
use rustix::process::Resource;

/// What a row is asked for.
#[derive(Clone, Copy)]
struct Plan {
    is_quick: bool,
    seed: u64,
    /// Whether the row has a network namespace to itself.
    is_isolated: bool,
}

/// Returns its figures.
type Row = fn(Plan) -> Result<String>;

const ROWS: [(&str, Row); 13] = [
    ("signals", signals::run),
    ("pauses", pauses::run),
    ("writers", writers::run),
    ("handshakes", handshakes::run),
    ("scribble", scribble::run),
    ("growth", growth::run),
    ("crowd", crowd::run),
    ("descriptors", shortage::of_descriptors),
    ("memory", shortage::of_memory),
    ("stranger", stranger::run),
    ("aborts", engine::aborts::run),
    ("restarts", engine::restarts::run),
    ("mesh", engine::mesh::run),
];

const ROLES: [Role; 17] = [
    ROW,
    role::IDLER,
    signals::ECHO,
    signals::STREAMER,
    pauses::SLEEPER,
    writers::WRITER,
    handshakes::CALLER,
    scribble::TARGET,
    scribble::SCRIBBLER,
    growth::GROWER,
    crowd::MEMBER,
    stranger::CLIENT,
    stranger::PROBER,
    stranger::SQUATTER,
    engine::aborts::SENDER,
    engine::restarts::PEER,
    engine::mesh::MEMBER,
];

const ROW: Role = Role("row", |socket| {
    let [index, is_quick, seed] = socket.recv_array()?;
    let (name, row) = ROWS[index as usize];
    usage::limit(Resource::Nofile, Some(1024))?;
    let plan = Plan { is_quick: is_quick == 1, seed, is_isolated: namespace::isolate()? };
    let start = Instant::now();
    let figures = row(plan)?;
    println!("{name}: {figures} ({:.1?})", start.elapsed());
    Ok(())
});

/// Shows that soft0 survives bad peers, great numbers and shortages
#[derive(Parser)]
struct Options {
    /// Fewer trials, and no verdict on times
    #[arg(long)]
    quick: bool,
    /// Decides the moments, sizes and scribbles
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Run only this row
    #[arg(long, value_name = "NAME", value_parser = PossibleValuesParser::new(ROWS.map(|row| row.0)))]
    only: Option<String>,
}

fn play(name: &str) -> Result<()> {
    // A panic that the library catches, or that ends its thread, is a failure too.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::exit(101);
    }));
    let role = ROLES.iter().find(|role| role.0 == name).context("no such role")?;
    role.1(&connect_to_parent()?)
}

fn supervise(index: usize, options: &Options) -> Result<()> {
    let mut row = ROW.spawn(&[index as u64, options.quick.into(), options.seed])?;
    row.join_within(Duration::from_secs(if options.quick { 300 } else { 1800 }))
}

fn main() -> ExitCode {
    if let Some(role) = &anyverbs_support::role() {
        let outcome = play(role).inspect_err(|error| eprintln!("{role}: {error:#}"));
        return u8::from(outcome.is_err()).into();
    }
    let options = Options::parse();
    let mut has_failed = false;
    for (index, (name, _)) in ROWS.iter().enumerate() {
        if options.only.as_ref().is_none_or(|only| only == name)
            && let Err(error) = supervise(index, &options)
        {
            println!("{name}: FAILED with seed {}: {error:#}", options.seed);
            has_failed = true;
        }
    }
    u8::from(has_failed).into()
}
