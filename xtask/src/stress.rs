//! `cargo xtask stress`: runs the programs in `tests/stress` and `tests/survival`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use anyverbs_support::program::{self, Program};

use crate::net::{Host, Lack, Machine};
use crate::workspace;

const LIMIT: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Do far less, without optimizing, as CI does
    #[arg(long)]
    quick: bool,
    /// Decides every random choice
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u32,
    /// Run only this row: model-shm, model-udp, model-rxe, faults, or one of tests/survival
    #[arg(long, value_name = "NAME")]
    only: Option<String>,
}

/// A row of `tests/stress`.
struct Row {
    name: &'static str,
    /// How many sequences or messages there are in a full run, and in a quick one.
    counts: [u64; 2],
    place: Place,
}

enum Place {
    /// So many processes share the work, as each mostly waits for timers. Each has its own network.
    Namespaces(u64),
    Vm,
}

const ROWS: [Row; 4] = [
    Row { name: "model-shm", counts: [100_000, 1000], place: Place::Namespaces(4) },
    Row { name: "model-udp", counts: [100_000, 1000], place: Place::Namespaces(4) },
    Row { name: "model-rxe", counts: [1000, 100], place: Place::Vm },
    Row { name: "faults", counts: [10_000_000, 100_000], place: Place::Namespaces(1) },
];

pub(crate) fn run(args: &Args) -> Result<()> {
    let only = args.only.as_deref();
    let mut failed = Vec::new();
    for row in &ROWS {
        let runs_unnamed = !(args.quick && matches!(row.place, Place::Vm));
        if only.map_or(runs_unnamed, |only| only == row.name) && !args.report(row)? {
            failed.push(row.name);
        }
    }
    if ROWS.iter().all(|row| only != Some(row.name)) {
        // Its rows make their own networks.
        let mut survival = Command::new(args.build("anyverbs-survival")?);
        survival.args(["--seed", &args.seed.to_string()]).args(args.quick.then_some("--quick"));
        if !survival.args(only.iter().flat_map(|only| ["--only", only])).status()?.success() {
            failed.push("tests/survival");
        }
    }
    ensure!(failed.is_empty(), "these failed with --seed {}: {}", args.seed, failed.join(", "));
    Ok(())
}

impl Args {
    fn build(&self, name: &str) -> Result<PathBuf> {
        let profile = if self.quick { "dev" } else { "release" };
        workspace::executable(&["build", "--profile", profile, "--package", name, "--bin", name])
    }

    /// Runs a row and prints its figures. Returns false if it failed.
    fn report(&self, row: &Row) -> Result<bool> {
        let (program, start) = (self.build("anyverbs-stress")?, Instant::now());
        let count = row.counts[usize::from(self.quick)];
        // Each seed has sequences of its own.
        let first = u64::from(self.seed) << 32;
        let arguments = |skipped: u64, count: u64| {
            [row.name.to_owned(), format!("--seed={}", first + skipped), format!("--count={count}")]
        };
        let outputs = match row.place {
            Place::Namespaces(shares) => in_namespaces((0..shares).map(|share| {
                let mut command = Command::new(&program);
                command.args(arguments(share * count / shares, count / shares));
                command
            })),
            Place::Vm => in_vm(program, &arguments(0, count)).map(|output| vec![output]),
        };
        match &outputs {
            Ok(outputs) => outputs.iter().for_each(|output| {
                println!("{}: {} ({:.1?})", row.name, output.trim_end(), start.elapsed());
            }),
            Err(lack) if lack.is::<Lack>() => println!("{}: skipped: {lack}", row.name),
            Err(error) => println!("{}: FAILED: {error:#}", row.name),
        }
        Ok(outputs.err().is_none_or(|error| error.is::<Lack>()))
    }
}

/// Runs the commands side by side, and returns what each prints.
fn in_namespaces(commands: impl Iterator<Item = Command>) -> Result<Vec<String>> {
    let spawn = |command| {
        let host = Host::new()?;
        Ok((Program::spawn(&host.enter(&command), LIMIT)?, host))
    };
    let mut children: Vec<_> = commands.map(spawn).collect::<Result<_>>()?;
    children.iter_mut().map(|(child, _)| child.finish()?.check(|it| Ok(it.to_owned()))).collect()
}

fn in_vm(program: PathBuf, arguments: &[String]) -> Result<String> {
    // The guest's /tmp hides all but the working directory, and cargo may build elsewhere.
    let copy = workspace::scratch()?.join("anyverbs-stress");
    fs::copy(program, &copy)?;
    let mut vm = Command::new(workspace::root().join("xtask/vm/rxe-vm"));
    vm.current_dir(workspace::root()).args(["--timeout", &LIMIT.as_secs().to_string(), "--"]);
    program::run(vm.arg(copy).args(arguments), LIMIT)?.check(|output| Ok(output.to_owned()))
}
