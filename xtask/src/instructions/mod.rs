//! `cargo xtask instructions`: counts the instructions of one small message, which do not depend on
//! the machine's load, and fails if they have risen.

mod callgrind;
mod record;

use std::process::Command;

use anyhow::{Result, ensure};
pub(crate) use callgrind::{count, count_ucx};
use record::Record;

use crate::workspace;

/// How far a count may rise above the recorded one.
const TOLERANCE_PERCENT: u64 = 3;

/// A way to send and receive, as `tests/instructions/verbs.c` knows it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Mode {
    Classic,
    Wr,
    Srq,
    Ud,
}

impl Mode {
    pub(crate) const ALL: [Self; 4] = [Self::Classic, Self::Wr, Self::Srq, Self::Ud];

    fn key(self) -> &'static str {
        match self {
            Self::Classic => "classic",
            Self::Wr => "wr",
            Self::Srq => "srq",
            Self::Ud => "ud",
        }
    }

    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Classic => "`ibv_post_send`",
            Self::Wr => "`ibv_wr_*`",
            Self::Srq => "SRQ",
            Self::Ud => "UD",
        }
    }
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Record these counts as the ones to keep to
    #[arg(long)]
    record: bool,
    /// Leave out UCX 1.22, which is otherwise installed from conda-forge
    #[arg(long)]
    no_ucx: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    workspace::quiet_output(Command::new("valgrind").arg("--version"))?;
    let anyverbs = workspace::executable(&["build", "--release", "--bin", "anyverbs"])?;
    let ucx = (!args.no_ucx).then(|| count_ucx(&workspace::conda_package("ucx=1.22")?));
    let (ucx, mut record, mut risen) = (ucx.transpose()?, Record::load()?, Vec::new());

    let cell = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    println!("| Case | Instructions | Recorded | Ratio to UCX |\n|---|--:|--:|--:|");
    for mode in Mode::ALL {
        let (count, recorded) = (count(&anyverbs, mode)?, record.get(mode));
        let ratio = cell(ucx.map(|ucx| format!("{:.2}", count as f64 / ucx as f64)));
        println!(
            "| {} | {count} | {} | {ratio} |",
            mode.title(),
            cell(recorded.map(|it| it.to_string()))
        );
        if recorded.is_some_and(|recorded| has_risen(count, recorded)) {
            risen.push(mode.title());
        }
        record.set(mode, count);
    }
    if let Some(ucx) = ucx {
        println!("| UCX 1.22 tag message | {ucx} | - | 1.00 |");
    }
    if args.record {
        return record.save();
    }
    ensure!(
        risen.is_empty(),
        "the count for {} is more than {TOLERANCE_PERCENT}% above the one in {}; if that is \
         intended, run `cargo xtask instructions --record`",
        risen.join(", "),
        record::FILE
    );
    Ok(())
}

fn has_risen(count: u64, recorded: u64) -> bool {
    count * 100 > recorded * (100 + TOLERANCE_PERCENT)
}
