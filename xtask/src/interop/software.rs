//! Published software that finds the device by itself: transfer engines, storage and sysfs tools.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use anyverbs_support::program::{self, Finished, Program};

use super::span::{Span, check_carried, counted, sent_bytes};
use super::stage::{LIMIT, Stage, Way};
use super::tally::Tally;
use crate::net::{Family, ListenPort, Machine, Route, Veth, next_port};
use crate::workspace;

/// A command, and what it must print for each of two devices.
const TOOLS: [(&str, &str); 3] = [
    ("ibstat", "CA 'soft#'"),
    ("ibstatus", "Infiniband device 'soft#' port 1"),
    ("lstopo-no-graphics", "OpenFabrics \"soft#\""),
];

/// Of one transfer of `tests/python/pages.py`.
const TRANSFER_BYTES: u64 = 1000 << 15;
const TRANSFERS: u64 = 3;
const LOGINS: u64 = 200;

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    for (name, line) in TOOLS {
        tally.check(name, || tool(stage, name, line));
    }
    tally.check(&format!("{LOGINS} logins to tgt over iSER"), || iser(stage));
    if quick {
        return;
    }
    for span in Span::BOTH {
        let on = span.name();
        tally.check(&format!("Mooncake {on}"), || mooncake(stage, span));
        tally.check(&format!("Mooncake {on} loses one of 4 devices"), || failover(stage, span));
        tally.check(&format!("Mooncake's Store {on}"), || store(stage, span));
        for verb in ["write", "read"] {
            tally.check(&format!("NIXL's {verb} {on}"), || nixl(stage, span, verb));
        }
    }
}

fn tool(stage: &Stage, name: &str, line: &str) -> Result<()> {
    let mut command = stage.command(Way::UNPRIVILEGED, name);
    command.env("ANYVERBS_DEVICES", "2").env("PATH", "/usr/sbin:/usr/bin:/bin");
    program::run(&command, LIMIT)?.check(|output| {
        for line in ["0", "1"].map(|index| line.replace('#', index)) {
            ensure!(output.contains(&line), "it did not print {line:?}");
        }
        Ok(())
    })
}

fn iser(stage: &Stage) -> Result<()> {
    let script = stage.copy(&workspace::root().join("tests/iser-logins"))?;
    let mut command = stage.command(Way::UNPRIVILEGED, script);
    command.arg(LOGINS.to_string()).env("ANYVERBS_STATS", "1");
    // A login request alone has more than 500 bytes.
    program::run(&stage.host()?.enter(&command), 2 * LIMIT)?
        .check(|output| check_carried(output, "shm", LOGINS * 500))
}

/// One of the scripts in `tests/python`, as an ordinary user.
fn python(stage: &Stage, script: &str, arguments: &[&str]) -> Result<Command> {
    let folder = workspace::root().join("tests/python");
    stage.copy(&folder.join("pages.py"))?;
    let mut command = counted(stage, Way::UNPRIVILEGED, workspace::python_with_engines()?);
    command.arg(stage.copy(&folder.join(script))?).args(arguments);
    Ok(command)
}

/// Gives the server its address and the client both, and then the port at which they meet.
fn meet(span: Span, veth: &Veth, mut sides: [Command; 2]) -> Result<[Finished; 2]> {
    let (route, port) = (span.route(veth), next_port());
    for (side, own) in sides.iter_mut().zip(addresses(span, route, veth)) {
        side.args([route.address.to_string(), port.to_string()]).args(["--own", &own]);
    }
    route.start(ListenPort::Tcp(port), sides, LIMIT)?.finish()
}

fn addresses(span: Span, route: Route, veth: &Veth) -> [String; 2] {
    let client = match span {
        Span::OneHost => route.address,
        Span::TwoHosts => veth.family.address(1),
    };
    [route.address, client].map(|address| address.to_string())
}

fn engine_sides(stage: &Stage, script: &str, arguments: &[&str]) -> Result<[Command; 2]> {
    let transfers = TRANSFERS.to_string();
    let side =
        |role| python(stage, script, &[&["--transfers", &transfers, role], arguments].concat());
    Ok([side("target")?, side("initiator")?])
}

fn nixl(stage: &Stage, span: Span, verb: &str) -> Result<()> {
    let sides =
        meet(span, &Veth::new(Family::V4)?, engine_sides(stage, "nixl_pages.py", &[verb])?)?;
    span.check_sides(&sides, TRANSFERS * TRANSFER_BYTES)
}

fn mooncake(stage: &Stage, span: Span) -> Result<()> {
    let sides =
        meet(span, &Veth::new(Family::V4)?, engine_sides(stage, "mooncake_pages.py", &[])?)?;
    span.check_sides(&sides, 2 * TRANSFERS * TRANSFER_BYTES)
}

/// The initiator goes on until sysfs shows the port down, and then makes its counted transfers.
fn failover(stage: &Stage, span: Span) -> Result<()> {
    let mut sides = engine_sides(stage, "mooncake_pages.py", &["--until-down", "soft2"])?;
    sides.iter_mut().for_each(|side| _ = side.env("ANYVERBS_DEVICES", "4"));
    sides[1].env("ANYVERBS_FAULT", "soft2:port-down=3s");
    let [target, initiator] = meet(span, &Veth::new(Family::V4)?, sides)?;
    target.check(|_| Ok(()))?;
    initiator.check(|output| {
        let made = |line: &str| line.strip_suffix(" transfers each way")?.parse::<u64>().ok();
        let least =
            2 * TRANSFER_BYTES * output.lines().find_map(made).context("it has no count")?;
        let sent = ["soft0", "soft1", "soft2", "soft3"].map(|device| {
            sent_bytes(output.lines().filter(|line| line.contains(device)), span.transport())
        });
        ensure!(!sent.contains(&0) && sent.iter().sum::<u64>() >= least, "they sent {sent:?}");
        Ok(())
    })
}

fn store(stage: &Stage, span: Span) -> Result<()> {
    let (veth, port) = (Veth::new(Family::V4)?, next_port());
    let python = workspace::python_with_engines()?;
    let prefix = python.parent().and_then(Path::parent).context("Python has no prefix")?;
    let master = prefix.join("lib/python3.11/site-packages/mooncake/mooncake_master");
    let mut master = stage.command(Way::UNPRIVILEGED, master);
    master.arg(format!("--rpc_port={port}"));
    let mut master = Program::spawn(&veth.hosts[0].enter(&master), LIMIT)?;
    master.await_ready("listened", |_| veth.hosts[0].is_listening(ListenPort::Tcp(port)))?;
    let sides = engine_sides(stage, "mooncake_store.py", &["--master-port", &port.to_string()])?;
    span.check_sides(&meet(span, &veth, sides)?, 2 * TRANSFERS * TRANSFER_BYTES)
}
