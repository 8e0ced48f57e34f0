//! `anyverbs bench`: this process leads, and a second one follows, here or on another host.
//!
//! Each case runs in rounds of a number of messages that both sides know. The first rounds warm up
//! and find how many fill the time; the last is reported. Bytes are checked after every round.

mod case;
mod control;
mod latency;
mod place;
mod poll;
mod remote;
mod report;
mod rig;
mod spin;
mod stream;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Context, Result};
use anyverbs::{Device, DeviceOptions};
use case::{Case, Measure, Memory, Op};
use control::{Control, Follower};
use indicatif::{ProgressBar, ProgressStyle};
use remote::Remote;
use report::Row;
use rig::{Rig, Role, Timing};

use crate::network::Network;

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
    /// Whose memory the data is in [default: library and private]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    memory: Vec<Memory>,
    /// How many queue pairs take turns
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=case::MAX_QPS as i64))]
    qps: u8,
    /// How many completion queues: with 2, receives complete on their own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    cqs: u8,
    /// The device [default: an active card, else soft0]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How long each row is measured for
    #[arg(long, value_name = "MS", default_value_t = 250, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    millis: u64,
    /// Serve one client's measurements at this IP address and port, then exit
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["op", "measure", "size", "memory", "qps", "cqs", "millis", "connect", "json"])]
    listen: Option<String>,
    /// Measure against the host that listens at this address, and not a second process here
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    network: Network,
}

pub(crate) fn run(args: &Args) -> Result<String> {
    let cases = case::select(args)?;
    let device = args.device.iter().fold(args.network.options(), DeviceOptions::name).open()?;
    eprintln!("device: {device}");
    let forces_udp = args.network.forces_udp();
    if let Some(address) = &args.listen {
        let control = Control::Remote(Box::new(Remote::listen(&device, address)?));
        return follow(&device, control, forces_udp).map(|()| String::new());
    }
    let (_follower, mut control) = match &args.connect {
        Some(address) => (None, Control::Remote(Box::new(Remote::dial(&device, address)?))),
        None => {
            let (follower, mut control) = Follower::spawn(&args.network)?;
            control.send(&(device.name(), forces_udp))?;
            (Some(follower), control)
        }
    };
    rig::pin(Role::Leader);

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(style);
    let mut rows = Vec::new();
    for case in cases.iter().copied() {
        progress.set_message(case.to_string());
        if !std::io::stderr().is_terminal() {
            eprintln!("{}/{} {case}", rows.len() + 1, cases.len());
        }
        let time = Duration::from_millis(args.millis);
        let timing = lead(&device, &mut control, case, time, forces_udp);
        rows.push(Row::new(case, timing.with_context(|| format!("cannot measure {case}"))?));
        progress.inc(1);
    }
    progress.finish_and_clear();
    control.send(&None::<Case>)?;
    Ok(if args.json { serde_json::to_string_pretty(&rows)? + "\n" } else { report::table(&rows) })
}

fn lead(
    device: &Device,
    control: &mut Control,
    case: Case,
    time: Duration,
    forces_udp: bool,
) -> Result<Timing> {
    control.send(&Some(case))?;
    let mut rig = Rig::new(device, control, case, Role::Leader, forces_udp)?;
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

/// The whole life of the second process.
pub(crate) fn serve() -> Result<()> {
    let mut control = Control::from_stdin()?;
    let (name, forces_udp): (String, bool) = control.receive()?;
    follow(&Device::open(&name)?, control, forces_udp)
}

fn follow(device: &Device, mut control: Control, forces_udp: bool) -> Result<()> {
    rig::pin(Role::Follower);
    while let Some(case) = control.receive::<Option<Case>>()? {
        let mut rig = Rig::new(device, &mut control, case.checked()?, Role::Follower, forces_udp)?;
        while let Some(count) = control.receive()? {
            rig.round(&mut control, count)?;
        }
    }
    Ok(())
}
