//! The transfer engine between two hosts with four links, each of which reaches only its other end.

use std::cell::LazyCell;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use anyverbs_support::program::Program;

use super::stage::{LIMIT, Stage, Way};
use super::tally::{Outcome, Tally};
use crate::net::{Machine, Pair, Rails};
use crate::workspace;

/// Of the links' rates, in a full run.
const LEAST_SHARE: f64 = 0.9;
/// Of one transfer of `engine_flow`.
const MBITS: u32 = 65;

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    let profile = if quick { "--profile=dev" } else { "--release" };
    let built = LazyCell::new(|| {
        workspace::executable(&["build", profile, "--package", "xtask", "--example", "engine_flow"])
    });
    let program = || built.as_ref().map_err(|error| anyhow!("{error:#}"));
    let (rate, seconds) = if quick { (100, 1) } else { (1000, 5) };
    for (name, rates) in [
        ("four equal rails", [rate; 4]),
        ("four rails of which one has a tenth of the rate", [rate, rate / 10, rate, rate]),
    ] {
        tally.check(&format!("the engine on {name}"), || {
            stripe(stage, program()?, rates, seconds, quick)
        });
    }
    for (name, has_control) in
        [("one of its rails", false), ("the link of its control connection", true)]
    {
        tally.check(&format!("the engine loses {name}"), || {
            cut(stage, program()?, rate, has_control)
        });
    }
}

fn start(stage: &Stage, program: &Path, rails: &Rails, count: u32) -> Result<Pair> {
    let spawn = |end: usize, arguments: &[&str]| {
        let mut command = stage.native(Way::UNPRIVILEGED, program)?;
        Program::spawn(&rails.hosts[end].enter(command.args(arguments)), LIMIT)
    };
    let mut server = spawn(0, &["receive"])?;
    server.await_ready("printed a ticket", |output| output.ends_with('\n'))?;
    let client = spawn(1, &["send", &server.output()?, &count.to_string()])?;
    Ok(Pair { server, client })
}

/// Returns the sender's output.
fn finish(pair: Pair) -> Result<String> {
    let [server, client] = pair.finish()?;
    server
        .check(|output| output.find(" transfers are intact").context("it has checked nothing"))?;
    client.check(|output| {
        for rail in output.lines().filter(|line| line.contains(" -> ") && line.starts_with(' ')) {
            let is_opposite =
                (0..4).any(|it| rail.contains(&format!("{0} -> soft0:{0}", Rails::netdev(it))));
            ensure!(
                is_opposite != rail.contains(": 0 bytes"),
                "this rail is wrongly used or unused: {rail}"
            );
        }
        Ok(output.to_owned())
    })
}

fn stripe(
    stage: &Stage,
    program: &Path,
    rates: [u32; 4],
    seconds: u32,
    quick: bool,
) -> Result<Outcome> {
    let (rails, sum) = (Rails::new(&rates)?, rates.iter().sum::<u32>());
    let output = finish(start(stage, program, &rails, seconds * sum / MBITS)?)?;
    let rate = |line: &str| line.strip_suffix(" Mbit/s")?.parse::<f64>().ok();
    let share = output.lines().find_map(rate).context("it printed no rate")? / f64::from(sum);
    let remark = format!("{:.1}% of {sum} Mbit/s", 100.0 * share);
    ensure!(quick || share >= LEAST_SHARE, "it carried {remark}:\n{output}");
    Ok(Outcome::Passed(remark))
}

fn cut(stage: &Stage, program: &Path, rate: u32, has_control: bool) -> Result<()> {
    let rails = Rails::new(&[rate; 4])?;
    let mut pair = start(stage, program, &rails, 0)?;
    let control = |output: &str| {
        output.split_once("flowing to ")?.1.split_once('\n')?.0.parse::<Ipv4Addr>().ok()
    };
    pair.client.await_ready("moved any data", |output| control(output).is_some())?;
    let control = control(&pair.client.output()?);
    let link = (0..4).find(|&link| (Some(Rails::address(link, 0)) == control) == has_control);
    let netdev = Rails::netdev(link.context("the control connection is on no link")?);
    rails.hosts[0].run(&format!("ip link set {netdev} down"))?;
    pair.client
        .await_ready("lost a rail", |output| output.contains(&format!("lost soft0:{netdev}")))?;
    rails.hosts[0].run(&format!("ip link set {netdev} up"))?;
    finish(pair).map(drop)
}
