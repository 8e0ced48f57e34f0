//! Running `ucx_perftest` at its best settings, on the two cores that our programs use.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::rows::{Test, Unit};
use super::{LIMIT, cores};
use crate::net::Route;
use crate::workspace;

pub(super) struct Ucx {
    new: PathBuf,
    old: PathBuf,
}

impl Ucx {
    pub(super) fn find(new: Option<&Path>, old: &Path) -> Result<Self> {
        let new = match new {
            Some(new) => new.to_owned(),
            None => workspace::conda_package("ucx=1.22")?.join("bin/ucx_perftest"),
        };
        check_version(&new, "1.22").context("give UCX 1.22's ucx_perftest with --ucx-1-22")?;
        check_version(old, "1.13").context("give UCX 1.13's ucx_perftest with --ucx-1-13")?;
        Ok(Self { new, old: old.to_owned() })
    }

    /// Where UCX 1.22 is installed.
    pub(super) fn prefix(&self) -> Result<&Path> {
        self.new.ancestors().nth(2).context("ucx_perftest does not lie in a `bin` folder")
    }

    pub(super) fn newer(&self, test: &Test, route: Route) -> Result<f64> {
        run(&self.new, test, shared_memory(test), route)
    }

    pub(super) fn faster(&self, test: &Test, route: Route) -> Result<f64> {
        Ok(test
            .unit
            .better(self.newer(test, route)?, run(&self.old, test, shared_memory(test), route)?))
    }

    pub(super) fn over_tcp(&self, test: &Test, route: Route) -> Result<f64> {
        run(&self.new, test, "tcp", route)
    }
}

/// One-sided tests go without cma, which 1.22 prefers although it is slower.
fn shared_memory(test: &Test) -> &'static str {
    if test.name.starts_with("tag") { "sm,self" } else { "sysv,posix,self" }
}

fn run(perftest: &Path, test: &Test, transports: &str, route: Route) -> Result<f64> {
    let [server, mut client] = cores::find()?.map(|core| {
        let mut command = Command::new(perftest);
        command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo").args(["-t", test.name]);
        for (flag, value) in
            [("-c", core), ("-s", test.size), ("-n", test.iterations), ("-w", test.iterations / 10)]
        {
            command.arg(flag).arg(value.to_string());
        }
        command
    });
    client.args(["-f", "-v"]);
    let [_, client] = route.serve_and_call([server, client], LIMIT)?;
    client.check(|csv| parse(csv, test.unit).context("it printed no result"))
}

fn check_version(perftest: &Path, version: &str) -> Result<()> {
    let info = workspace::output(Command::new(perftest.with_file_name("ucx_info")).arg("-v"))?;
    let found = info.lines().next().unwrap_or_default();
    ensure!(found.contains(&format!(" {version}.")), "{} has {found:?}", perftest.display());
    Ok(())
}

/// Reads the mean over the whole run. UCX prints microseconds, MiB/s and messages a second.
fn parse(csv: &str, unit: Unit) -> Option<f64> {
    let (column, scale) = match unit {
        Unit::Latency => ("overall_lat", 1e3),
        Unit::Rate => ("overall_mr", 1e-6),
        Unit::RoundTrips => ("overall_mr", 1e-3),
        Unit::Bandwidth => ("overall_bw", Unit::GB_PER_MIB),
        _ => return None,
    };
    let mut lines = csv.lines().skip_while(|line| !line.contains(column));
    let index = lines.next()?.split(',').position(|name| name == column)?;
    lines.find_map(|line| Some(line.split(',').nth(index)?.trim().parse::<f64>().ok()? * scale))
}
