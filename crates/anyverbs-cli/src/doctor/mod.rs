//! `anyverbs doctor`: tries what RDMA needs on this machine, and gives the fix for each problem.

mod devices;
mod gpus;
mod machine;
mod probe;
mod thorough;

use std::fmt::{Display, Write};
use std::time::Duration;

use anyhow::Result;
pub(crate) use probe::ProbeCommand;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::network::Network;

#[derive(clap::Args)]
#[command(after_long_help = include_str!("help.txt"))]
pub(crate) struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Also try every operation on each device and GPU, and start with the versions that a bug
    /// report needs
    #[arg(long)]
    thorough: bool,
    /// How long --thorough may take, and four times what one of its checks may
    #[arg(long, value_name = "SECONDS", default_value_t = 55, requires = "thorough")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    time_limit: u16,
    #[command(flatten)]
    network: Network,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
enum Status {
    Ok,
    /// It was not tried, for a reason that is no fault.
    Skipped,
    /// Something optional is not there.
    Absent,
    /// Programs run, but more slowly or not everywhere.
    Warning,
    /// Something is there and does not work.
    Problem,
}

#[derive(Deserialize, Serialize)]
struct Check {
    name: String,
    status: Status,
    finding: String,
    fix: Option<String>,
}

impl Check {
    fn ok(name: impl Display, finding: impl Display) -> Self {
        Self { name: name.to_string(), status: Status::Ok, finding: finding.to_string(), fix: None }
    }

    fn skipped(name: impl Display, reason: impl Display) -> Self {
        Self { status: Status::Skipped, ..Self::ok(name, reason) }
    }

    fn new(name: impl Display, status: Status, finding: impl Display, fix: impl Display) -> Self {
        Self { status, fix: Some(fix.to_string()), ..Self::ok(name, finding) }
    }

    /// Many errors end in advice, after a semicolon. `fix` is for the others.
    fn failed(name: impl Display, status: Status, error: impl Display, fix: &str) -> Self {
        let sentence = error.to_string();
        let (finding, fix) = sentence.rsplit_once("; ").unwrap_or((&sentence, fix));
        Self::new(name, status, finding, fix)
    }

    fn status(&self) -> String {
        format!("{:?}", self.status).to_lowercase()
    }

    fn to_json(&self) -> Value {
        let Self { name, finding, fix, .. } = self;
        json!({ "name": name, "status": self.status(), "finding": finding, "fix": fix })
    }
}

fn check(network: &Network) -> Vec<Check> {
    let list = network.options().list();
    let has_card = list.why_no_card.is_none();
    let mut checks = devices::check(&list, network);
    checks.extend(machine::check(network, has_card));
    checks.extend(gpus::check(&list.names, has_card));
    checks
}

/// Returns the report, and the exit code: a failure if there is a problem.
pub(crate) fn run(args: &Args) -> Result<(String, u8)> {
    let checks = match args.thorough {
        true => thorough::check(&args.network, Duration::from_secs(args.time_limit.into())),
        false => check(&args.network),
    };
    let problems = checks.iter().filter(|check| check.status == Status::Problem).count();
    let code = u8::from(problems > 0);
    if args.json {
        let checks: Vec<_> = checks.iter().map(Check::to_json).collect();
        let report = json!({ "problems": problems, "checks": checks });
        return Ok((format!("{report:#}\n"), code));
    }
    let width = checks.iter().map(|check| check.name.len()).max().unwrap_or(0);
    let mut text = String::new();
    for check in &checks {
        writeln!(text, "{:7}  {:width$}  {}", check.status(), check.name, check.finding)?;
        if let Some(fix) = &check.fix {
            writeln!(text, "{:7}  {:width$}  fix: {fix}", "", "")?;
        }
    }
    Ok((text, code))
}
