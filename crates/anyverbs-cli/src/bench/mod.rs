//! `anyverbs bench`: this process leads, and a second one follows, here or on another host.
//!
//! Each case runs in rounds of a number of messages that both sides know. The first rounds warm up
//! and find how many fill the time; the last is reported. Bytes are checked after every round.

mod case;
mod control;
mod latency;
mod pages;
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
use anyverbs_engine::{Engine, EngineBuilder};
use case::{Case, Measure, Memory, Op};
use control::{Control, Follower};
use indicatif::{ProgressBar, ProgressStyle};
use pages::Pages;
use remote::Remote;
use report::Row;
use rig::{Rig, Role, Timing};

use crate::network::Network;

#[derive(clap::Args)]
#[command(after_long_help = include_str!("help.txt"))]
pub(crate) struct Args {
    /// The operations [default: all but pages]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    op: Vec<Op>,
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    measure: Vec<Measure>,
    /// The message sizes, with an optional K, M or G [default: 8; 1M for bandwidth, and 32K for a page]
    #[arg(long, value_delimiter = ',', value_name = "BYTES", value_parser = case::parse_size)]
    size: Vec<usize>,
    /// How many pages each transfer of --op pages has
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = clap::value_parser!(u32).range(1..=case::MAX_PAGES as i64))]
    pages: u32,
    /// Whose memory the data is in [default: library and private]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    memory: Vec<Memory>,
    /// How many queue pairs take turns
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=case::MAX_QPS as i64))]
    qps: u8,
    /// How many completion queues: with 2, receives complete on their own
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    cqs: u8,
    /// The device [default: an active card, else soft0; for pages, every card]
    #[arg(long, value_name = "NAME")]
    device: Option<String>,
    /// How long each row is measured for
    #[arg(long, value_name = "MS", default_value_t = 250, value_parser = clap::value_parser!(u64).range(1..=60_000))]
    millis: u64,
    /// Serve one client's measurements at this IP address and port, then exit
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["op", "measure", "size", "pages", "memory", "qps", "cqs", "millis", "connect", "json"])]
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

/// What one side measures on.
struct Setup {
    device: Device,
    forces_udp: bool,
    engine: EngineBuilder,
}

impl Setup {
    fn new(options: DeviceOptions, name: Option<&str>, forces_udp: bool) -> Result<Self> {
        let device = name.into_iter().fold(options.clone(), DeviceOptions::name).open()?;
        let engine = match name {
            None => Engine::builder().device_options(options),
            Some(_) if device.is_soft() => {
                Engine::builder().device_options(options.hide_cards(true))
            }
            Some(_) => Engine::builder().devices([device.clone()]),
        };
        Ok(Self { device, forces_udp, engine })
    }

    fn listening(self, address: &str) -> Self {
        Self { engine: self.engine.listen(address), ..self }
    }

    /// Gets ready for a case, and gives what runs a round of it.
    fn prepare(&self, control: &mut Control, case: Case, role: Role) -> Result<Round> {
        if case.op == Op::Pages {
            let mut pages = Pages::new(&self.engine, case, role)?;
            return Ok(Box::new(move |control, count| pages.round(control, count)));
        }
        rig::pin(role);
        let mut rig = Rig::new(&self.device, control, case, role, self.forces_udp)?;
        Ok(Box::new(move |control, count| rig.round(control, count)))
    }
}

type Round = Box<dyn FnMut(&mut Control, u64) -> Result<Timing>>;

/// An engine that listens here keeps `soft0` to loopback too.
const LOOPBACK: &str = "127.0.0.1:0";

pub(crate) fn run(args: &Args) -> Result<String> {
    let cases = case::select(args)?;
    let setup =
        Setup::new(args.network.options(), args.device.as_deref(), args.network.forces_udp())?;
    eprintln!("device: {}", setup.device);
    if let Some(address) = &args.listen {
        let control = Control::Remote(Box::new(Remote::listen(&setup.device, address)?));
        return follow(&setup.listening(address), control).map(|()| String::new());
    }
    let (_follower, mut control, setup) = match &args.connect {
        Some(address) => {
            let remote = Remote::dial(&setup.device, address)?;
            let setup = if remote.is_on_loopback() { setup.listening(LOOPBACK) } else { setup };
            (None, Control::Remote(Box::new(remote)), setup)
        }
        None => {
            let (follower, mut control) = Follower::spawn(&args.network)?;
            control.send(&(&args.device, setup.forces_udp))?;
            (Some(follower), control, setup.listening(LOOPBACK))
        }
    };

    let style = ProgressStyle::with_template("{bar:30} {pos}/{len} {msg}")?;
    let progress = ProgressBar::new(cases.len() as u64).with_style(style);
    let mut rows = Vec::new();
    for case in cases.iter().copied() {
        progress.set_message(case.to_string());
        if !std::io::stderr().is_terminal() {
            eprintln!("{}/{} {case}", rows.len() + 1, cases.len());
        }
        let time = Duration::from_millis(args.millis);
        let timing = lead(&setup, &mut control, case, time);
        rows.push(Row::new(case, timing.with_context(|| format!("cannot measure {case}"))?));
        progress.inc(1);
    }
    progress.finish_and_clear();
    control.send(&None::<Case>)?;
    Ok(if args.json { serde_json::to_string_pretty(&rows)? + "\n" } else { report::table(&rows) })
}

fn lead(setup: &Setup, control: &mut Control, case: Case, time: Duration) -> Result<Timing> {
    control.send(&Some(case))?;
    let mut run = setup.prepare(control, case, Role::Leader)?;
    let mut round = |count: u64| {
        control.send(&Some(count))?;
        run(control, count)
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
    let (name, forces_udp): (Option<String>, bool) = control.receive()?;
    let setup = Setup::new(DeviceOptions::new(), name.as_deref(), forces_udp)?;
    follow(&setup.listening(LOOPBACK), control)
}

fn follow(setup: &Setup, mut control: Control) -> Result<()> {
    while let Some(case) = control.receive::<Option<Case>>()? {
        let mut round = setup.prepare(&mut control, case.checked()?, Role::Follower)?;
        while let Some(count) = control.receive()? {
            round(&mut control, count)?;
        }
    }
    Ok(())
}
