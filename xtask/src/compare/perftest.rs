//! Running perftest under `anyverbs run`.

use std::process::Command;

use anyhow::{Context, Result, bail};
use anyverbs_support::program;

use super::rows::{Test, Unit};
use super::{LIMIT, cores};
use crate::net::Route;

/// perftest times the processor's clock after each run, and reports nonsense if it is disturbed.
const ATTEMPTS: usize = 3;

/// `launcher` is `anyverbs run` with its options.
pub(super) fn measure(
    launcher: &Command,
    test: &Test,
    flags: &[&str],
    route: Route,
) -> Result<f64> {
    // `--output` gives the mean to six places, where the table has two. It is in microseconds for
    // half a round trip, or in MiB/s.
    let (output, scale) = match test.unit {
        Unit::Latency => ("--output=latency", 1e3),
        Unit::Bandwidth => ("--output=bandwidth", Unit::GB_PER_MIB),
        Unit::Rate => ("--output=message_rate", 1.0),
        Unit::RoundTrips => ("--output=message_rate", 1e3),
        _ => {
            bail!("perftest is not read in this unit")
        }
    };
    let side = |core: usize| {
        let mut command = program::under(["taskset", "--cpu-list", &core.to_string()], launcher);
        command.args(["--", test.name, "-d", "soft0", "-F", output]).args(flags);
        command.args(["-s", &test.size.to_string(), "-n", &test.iterations.to_string()]);
        command
    };
    for _ in 0..ATTEMPTS {
        let [server, client] = route.serve_and_call(cores::find()?.map(side), LIMIT)?;
        server.check(|_| Ok(()))?;
        let figure: f64 = client.check(|output| {
            output.lines().rev().find_map(|line| line.trim().parse().ok()).context("no figure")
        })?;
        if figure.is_normal() {
            return Ok(figure * scale);
        }
    }
    bail!("{} could not time the processor's clock; is the machine idle?", test.name)
}
