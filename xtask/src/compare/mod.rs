//! `cargo xtask compare`: measures soft0 and its peers in turns.
//!
//! The latency between two cores can change fourfold within seconds, so only figures taken back to
//! back compare. Each round makes one such pair for every row, and the median ratio counts.

mod report;
mod rows;
mod ucx;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use report::Sample;
use rows::{Row, Side};
use ucx::Ucx;

use crate::workspace;

/// About as long as one of UCX's runs.
const MILLIS: &str = "60";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many pairs of runs each row gets
    #[arg(long, value_name = "N", default_value_t = 11, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure only the rows whose names contain this, in either case
    #[arg(long, value_name = "SUBSTRING", default_value = "", hide_default_value = true)]
    only: String,
    /// UCX 1.22's ucx_perftest [default: install it from conda-forge]
    #[arg(long = "ucx-1-22", value_name = "PATH")]
    new_ucx: Option<PathBuf>,
    /// UCX 1.13's ucx_perftest, which Debian 12 has in ucx-utils
    #[arg(long = "ucx-1-13", value_name = "PATH", default_value = "/usr/bin/ucx_perftest")]
    old_ucx: PathBuf,
    /// Given by this task to itself: `anyverbs` and `baselines`, once they are built
    #[arg(long, hide = true, num_args = 2)]
    built: Vec<PathBuf>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut rows = rows::all();
    rows.retain(|row| row.name.to_lowercase().contains(&args.only.to_lowercase()));
    ensure!(!rows.is_empty(), "no row's name contains {:?}", args.only);
    let needs_ucx = rows.iter().any(|row| matches!(row.peer, Side::Ucx(_) | Side::FasterUcx(_)));
    let ucx = needs_ucx.then(|| Ucx::find(args.new_ucx.as_deref(), &args.old_ucx)).transpose()?;
    let [anyverbs, baselines] = &args.built[..] else { return build_and_isolate() };

    workspace::run(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    let mut programs = Programs { anyverbs, baselines, ucx };
    let mut samples = vec![Vec::new(); rows.len()];
    for round in 1..=args.rounds {
        for (row, samples) in rows.iter().zip(&mut samples) {
            let sample =
                programs.sample(row).with_context(|| format!("cannot measure {}", row.name))?;
            eprintln!("{round}/{} {}: {}", args.rounds, row.name, sample.describe(row.unit));
            samples.push(sample);
        }
    }
    print!("{}", report::table(&rows, &samples));
    Ok(())
}

/// Starts over in a network namespace that has only loopback, as UCX listens on every interface.
fn build_and_isolate() -> Result<()> {
    let anyverbs = workspace::executable(&["build", "--release", "--bin", "anyverbs"])?;
    let baselines = workspace::executable(&["build", "--release", "--bench", "baselines"])?;
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare.arg("--net").arg(env::current_exe()?).args(env::args_os().skip(1));
    workspace::run(unshare.arg("--built").args([anyverbs, baselines]))
}

struct Programs<'a> {
    anyverbs: &'a Path,
    baselines: &'a Path,
    ucx: Option<Ucx>,
}

impl Programs<'_> {
    /// The peer goes first: UCX is slow to start, and that way the timed parts are adjacent.
    fn sample(&mut self, row: &Row) -> Result<Sample> {
        let peer = self.measure(&row.peer)?;
        Ok(Sample { ours: self.measure(&row.ours)?, peer })
    }

    fn measure(&mut self, side: &Side) -> Result<f64> {
        let ucx = self.ucx.as_mut().context("UCX was not looked for");
        match side {
            Side::Bench { op, measure, size, memory } => first_value(
                Command::new(self.anyverbs)
                    .args(["bench", "--device", "soft0", "--json", "--op", op])
                    .args(["--measure", measure, "--size", &size.to_string(), "--memory", memory]),
            ),
            Side::Baseline(name) => {
                first_value(Command::new(self.baselines).args(["--bench", name]))
            }
            Side::Ucx(test) => ucx?.newer(test),
            Side::FasterUcx(test) => ucx?.faster(test),
        }
    }
}

/// Runs one of our programs, which print a JSON array of rows.
fn first_value(command: &mut Command) -> Result<f64> {
    let json = workspace::quiet_output(command.args(["--millis", MILLIS]))?;
    let rows: serde_json::Value = serde_json::from_str(&json)?;
    rows[0]["value"].as_f64().with_context(|| format!("{command:?} printed no value"))
}
