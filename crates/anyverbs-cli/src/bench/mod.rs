//! `anyverbs bench`: this process leads, and a second one follows.
//!
//! Each case runs in rounds of a number of messages that both sides know. The first rounds warm up
//! and find how many fill the time; the last is reported. Bytes are checked after every round.

mod case;
mod control;
mod latency;
mod report;
mod rig;
mod stream;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result};
use anyverbs::Device;
use case::{Case, Measure, Memory, Op};
use control::{Control, Follower};
use indicatif::{ProgressBar, ProgressStyle};
use report::Row;
use rig::{Rig, Role, Timing};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The operations [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    op: Vec<Op>,
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    measure: Vec<Measure>,
    /// The message sizes, with an optional K, M or G [default: 8, and 1M for bandwidth]
    #[arg(long, value_delimiter = ',', value_name = "BYTES", value_parser = case::parse_size)]
    size: Vec<usize>,
    /// Whose memory the data is in [default: both]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    memory: Vec<Memory>,
    /// The device [default: an active card, else soft0]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How long each row is measured for
    #[arg(long, value_name = "MS", default_value_t = 250, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    millis: u64,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<String> {
    let cases = case::select(args)?;
    let device = args.device.as_deref().map_or_else(Device::open_best, Device::open)?;
    eprintln!("device: {device}");
    let (_follower, mut control) = Follower::spawn()?;
    control.send(&device.name())?;
    rig::pin(Role::Leader);

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(style);
    let mut rows = Vec::new();
    for case in cases.iter().copied() {
        progress.set_message(case.to_string());
        if !std::io::stderr().is_terminal() {
            eprintln!("{}/{} {case}", rows.len() + 1, cases.len());
        }
        let timing = lead(&device, &mut control, case, Duration::from_millis(args.millis));
        rows.push(Row::new(case, timing.with_context(|| format!("cannot measure {case}"))?));
        progress.inc(1);
    }
    progress.finish_and_clear();
    control.send(&None::<Case>)?;
    Ok(if args.json { serde_json::to_string_pretty(&rows)? + "\n" } else { report::table(&rows) })
}

fn lead(device: &Device, control: &mut Control, case: Case, time: Duration) -> Result<Timing> {
    control.send(&Some(case))?;
    let mut rig = Rig::new(device, control, case, Role::Leader)?;
    let mut round = |count: u64| {
        control.send(&Some(count))?;
        rig.round(control, count)
    };
    let mut timing = round(1)?;
    // The first message pays for page faults, so it says little about the pace.
    timing = round(timing.count)?;
    while timing.elapsed < time / 16 {
        timing = round(timing.count * 4)?;
    }
    let count = timing.count as f64 * time.div_duration_f64(timing.elapsed);
    timing = round(count.ceil() as u64)?;
    control.send(&None::<u64>)?;
    Ok(timing)
}

/// The follower's whole life.
pub(crate) fn serve() -> Result<()> {
    let mut control = Control::from_stdin()?;
    let device = Device::open(&control.receive::<String>()?)?;
    rig::pin(Role::Follower);
    while let Some(case) = control.receive()? {
        let mut rig = Rig::new(&device, &mut control, case, Role::Follower)?;
        while let Some(count) = control.receive()? {
            rig.round(&mut control, count)?;
        }
    }
    Ok(())
}
