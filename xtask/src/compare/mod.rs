//! `cargo xtask compare`: measures soft0 and its peers in turns.
//!
//! The latency between two cores can change fourfold within seconds, so only figures taken back to
//! back compare. Each round makes one such pair for every row, and the median ratio counts.
//! Where that latency is most of a figure, near and far cores get a median each.

mod cores;
mod engines;
mod kernel;
mod links;
mod perftest;
mod plots;
mod report;
mod rows;
mod targets;
mod tcp;
mod ucx;

use std::collections::hash_map::{Entry, HashMap};
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cores::Distance;
use engines::{Pages, Peers};
use links::{Link, Network};
use report::Sample;
use rows::{BARE_LINE, Row, Side, Unit};
use ucx::Ucx;

use crate::flow::Flow;
use crate::net::NETDEV;
use crate::{instructions, workspace};

/// About as long as one of UCX's runs.
const MILLIS: u64 = 60;
/// Long enough to tell near cores from far ones.
const DISTANCE_MILLIS: u64 = 3;
/// Of a stream through a router: long enough that slow start is a small part.
const STREAM_TIME: Duration = Duration::from_secs(4);
/// Bounds a server or a client that hangs.
const LIMIT: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many pairs of runs each row gets. Those that take seconds get at most 3, or from Python 7
    #[arg(long, value_name = "N", default_value_t = 11, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure only the rows whose names contain this, in either case: for example perftest,
    /// aio::Stream, Engine, UDP, veth, routed or NIXL
    #[arg(long, value_name = "SUBSTRING", default_value = "", hide_default_value = true)]
    only: String,
    /// Draw latency and bandwidth by size in this folder, in place of the table
    #[arg(long, value_name = "FOLDER", conflicts_with = "only")]
    plots: Option<PathBuf>,
    /// UCX 1.22's ucx_perftest [default: install it from conda-forge]
    #[arg(long = "ucx-1-22", value_name = "PATH")]
    new_ucx: Option<PathBuf>,
    /// UCX 1.13's ucx_perftest, which Debian 12 has in ucx-utils
    #[arg(long = "ucx-1-13", value_name = "PATH", default_value = "/usr/bin/ucx_perftest")]
    old_ucx: PathBuf,
    /// Given by this task to itself: `anyverbs`, `baselines` and `costs`, once they are built
    #[arg(long, hide = true, num_args = 3)]
    built: Vec<PathBuf>,
    /// Likewise: be the process that a bare copy goes to
    #[arg(long, hide = true)]
    target: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    if args.target {
        return kernel::be_target();
    }
    let mut rows = targets::all();
    rows.retain(|row| row.name.to_lowercase().contains(&args.only.to_lowercase()));
    ensure!(!rows.is_empty(), "no row's name contains {:?}", args.only);
    let is_from_python = |row: &Row| matches!(row.ours, Side::Python(..));
    rows.retain(|row| args.plots.is_none() || !row.is_slow() || is_from_python(row));
    let needs_python = rows.iter().any(|row| row.peer.is_python());
    let peers = needs_python.then(Peers::install).transpose()?;
    let needs_ucx = rows.iter().any(|row| row.peer.is_ucx());
    let ucx = needs_ucx.then(|| Ucx::find(args.new_ucx.as_deref(), &args.old_ucx)).transpose()?;
    let [anyverbs, baselines, costs] = &args.built[..] else {
        if let Some(peers) = peers.filter(|_| rows.iter().any(is_from_python)) {
            peers.add_ours()?;
        }
        return build_and_isolate();
    };

    workspace::run(Command::new("ip").args(["link", "set", "lo", "up"]))?;
    let mut networks = HashMap::new();
    for link in rows.iter().flat_map(|row| [row.ours.link(), row.peer.link()]) {
        if let Entry::Vacant(entry) = networks.entry(link) {
            entry.insert(link.build()?);
        }
    }
    let programs = Programs { anyverbs, baselines, costs, ucx, peers, networks };
    if let Some(folder) = &args.plots {
        return plots::draw(folder, args.rounds, |side| programs.measure(side));
    }
    let mut samples = vec![Vec::new(); rows.len()];
    for round in 1..=args.rounds {
        let mut previous: Option<(&Row, Sample)> = None;
        for (row, samples) in rows.iter().zip(&mut samples) {
            if round > row.most_rounds() {
                continue;
            }
            let shared = previous.filter(|(previous, sample)| {
                row.shares_peer_with(previous) && sample.distance != Distance::Changed
            });
            let sample = programs
                .sample(row, shared.map(|(_, sample)| sample))
                .with_context(|| format!("cannot measure {}", row.name))?;
            previous = Some((row, sample));
            eprintln!("{round}/{} {}: {}", args.rounds, row.name, sample.describe(row.unit));
            samples.push(sample);
        }
    }
    print!("{}", report::table(&rows, &samples));
    Ok(())
}

/// Starts over in a network namespace that has only loopback, with the right to enter others.
fn build_and_isolate() -> Result<()> {
    let anyverbs = workspace::executable(&["build", "--release", "--bin", "anyverbs"])?;
    let baselines = workspace::executable(&["build", "--release", "--bench", "baselines"])?;
    let costs = workspace::executable(&["build", "--release", "--bench", "costs"])?;
    let mut unshare = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        unshare.arg("--map-root-user");
    }
    unshare.arg("--net").arg(env::current_exe()?).args(env::args_os().skip(1));
    workspace::run(unshare.arg("--built").args([anyverbs, baselines, costs]))
}

struct Programs<'a> {
    anyverbs: &'a Path,
    baselines: &'a Path,
    costs: &'a Path,
    ucx: Option<Ucx>,
    peers: Option<Peers>,
    networks: HashMap<Link, Network>,
}

impl Programs<'_> {
    /// The peer goes first: UCX is slow to start, and that way the timed parts are adjacent.
    /// `shared` is the sample just before, if its run of the peer serves this row too.
    fn sample(&self, row: &Row, shared: Option<Sample>) -> Result<Sample> {
        let (before, peer, between) = match shared {
            Some(sample) => (sample.distance, sample.peer, sample.distance),
            None => (self.distance(row)?, self.measure(&row.peer)?, self.distance(row)?),
        };
        let ours = match self.measure(&row.ours) {
            // A connection that dies on a bad link is a result, and the other rows still count.
            Err(error) if matches!(row.ours, Side::Flow(..)) => {
                eprintln!("{}: {error:#}", row.name);
                report::FAILED
            }
            ours => ours?,
        };
        let after = self.distance(row)?;
        let distance = if [before, between] == [after; 2] { after } else { Distance::Changed };
        Ok(Sample { ours, peer, distance })
    }

    fn distance(&self, row: &Row) -> Result<Distance> {
        if !row.depends_on_distance() {
            return Ok(Distance::Unmeasured);
        }
        Ok(Distance::of_cache_line(self.baseline(BARE_LINE, DISTANCE_MILLIS)?))
    }

    fn baseline(&self, name: &str, millis: u64) -> Result<f64> {
        first_value(Command::new(self.baselines).args(["--bench", name]), millis)
    }

    fn measure(&self, side: &Side) -> Result<f64> {
        let ucx = self.ucx.as_ref().context("UCX was not looked for");
        let peers = self.peers.as_ref().context("NIXL and Mooncake were not installed");
        let network = &self.networks[&side.link()];
        let route = network.route();
        match side {
            Side::Bench { op, measure, size, memory, variant } => {
                let (transport, api, flags) = variant.settings();
                first_value(
                    Command::new(self.anyverbs)
                        .envs([("ANYVERBS_TRANSPORT", transport), ("ANYVERBS_API", api)])
                        .args(["bench", "--device", "soft0", "--json", "--op", op])
                        .args(["--measure", measure, "--size", &size.to_string()])
                        .args(["--memory", memory])
                        .args(flags),
                    MILLIS,
                )
            }
            Side::Baseline(name) => self.baseline(name, MILLIS),
            Side::Perftest { test, flags, served, link } => {
                let netdev = (*link != Link::Loopback).then_some(("ANYVERBS_NETDEV", NETDEV));
                let mut launcher = Command::new(self.anyverbs);
                launcher.env_remove("ANYVERBS_SERVED").envs(netdev);
                perftest::measure(
                    launcher.arg("run").args(served.then_some("--served")),
                    test,
                    flags,
                    route,
                )
            }
            Side::BareWrite => kernel::write_latency(),
            Side::Tcp(size, _) => tcp::bandwidth(network.connect()?, *size),
            Side::SpinningTcp => tcp::latency(network.connect()?),
            Side::Ucx(test) => ucx?.newer(test, route),
            Side::FasterUcx(test) => ucx?.faster(test, route),
            Side::UcxOverTcp(test) => ucx?.over_tcp(test, route),
            Side::Instructions(Some(mode)) => Ok(instructions::count(self.anyverbs, *mode)? as f64),
            Side::Instructions(None) => Ok(instructions::count_ucx(ucx?.prefix()?)? as f64),
            Side::Flow(flow, _) => {
                let program = Flow::build(&workspace::scratch()?)?;
                let sides = [(); 2].map(|()| {
                    let mut command = Command::new(self.anyverbs);
                    command.args(["run", "--netdev", NETDEV, "--"]).arg(&program);
                    command
                });
                flow.run(sides, route, STREAM_TIME)
            }
            Side::RoutedTcp(_) => tcp::throughput(network.connect()?, STREAM_TIME),
            Side::Bound(figure) => Ok(f64::from(*figure)),
            Side::Engine(pages, memory, _) => pages.through_ours(self.anyverbs, memory, route),
            Side::EngineCost(name) => first_value(Command::new(self.costs).arg(name), MILLIS),
            Side::NixlOverSoft0(verb) => {
                Ok(Pages::LARGE.bandwidth(peers?.nixl_over_soft0(self.anyverbs, verb, route)?))
            }
            Side::Nixl(verb, pages, _) => Ok(pages.bandwidth(peers?.nixl(verb, *pages, route)?)),
            &Side::Python(api, verb, pages, unit) => {
                let millis = peers?.on_numpy(api, verb, pages, route)?;
                Ok(if unit == Unit::Latency { millis * 1e6 } else { pages.bandwidth(millis) })
            }
            Side::MooncakeOverTcp => Ok(Pages::LARGE.bandwidth(peers?.mooncake_over_tcp(route)?)),
        }
    }
}

/// Runs one of our programs, which print a JSON array of rows.
fn first_value(command: &mut Command, millis: u64) -> Result<f64> {
    let json = workspace::quiet_output(command.args(["--millis", &millis.to_string()]))?;
    let rows: serde_json::Value = serde_json::from_str(&json)?;
    rows[0]["value"].as_f64().with_context(|| format!("{command:?} printed no value"))
}
