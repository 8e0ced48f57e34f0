//! soft0 behind a router, and on hosts with small socket buffers and busy cores.
//!
//! Connections must survive and bytes must be intact. Speed is left to `compare`.

use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::Result;
use anyverbs_support::program::Program;

use super::perftest;
use super::stage::{DEVICE, LIMIT, Stage, Way};
use super::tally::Tally;
use crate::flow::Flow;
use crate::net::{Family, Impairment, Route, Router, Veth};
use crate::workspace;

const BOTTLENECK: Impairment = Impairment::Bottleneck { mbits: 100 };
const SWAPPING: Impairment = Impairment::Delay { millis: 5, swaps_per_mille: 10 };
const DISTANT: Impairment = Impairment::Delay { millis: 20, swaps_per_mille: 0 };
const VERBS: [&str; 3] = ["write", "read", "send"];
/// As on a host with the usual `net.core.rmem_max` and `wmem_max`.
const SMALL_BUFFERS: (&str, &str) = ("ANYVERBS_SOCKET_BUFFER", "212992");

pub(super) fn check(stage: &Stage, quick: bool, tally: &mut Tally) {
    let time = Duration::from_secs(if quick { 1 } else { 3 });
    let mut flows = vec![(Flow::crowd("write", 256), BOTTLENECK)];
    flows.extend(VERBS.map(|verb| (Flow::stream(verb), SWAPPING)));
    if !quick {
        flows.extend(VERBS.map(|verb| (Flow::stream(verb), DISTANT)));
        flows.extend(VERBS.map(|verb| (Flow::crowd(verb, 64), BOTTLENECK)));
    }
    for (flow, impairment) in flows {
        tally.check(&format!("{flow}, routed {impairment}"), || {
            let router = Router::new(impairment)?;
            flow.run(flow_sides(stage)?, Route::through(&router), time).map(drop)
        });
    }
    if !quick {
        tally.check(&format!("256 aio connections, routed {BOTTLENECK}"), || aio(stage, 256));
    }

    let (flow, strain) = (Flow::crowd("write", 256), "with small socket buffers and busy cores");
    tally.check(&format!("{flow}, {strain}"), || {
        strained(flow_sides(stage)?, |sides, route| flow.run(sides, route, time).map(drop))
    });
    // The largest datagram at this MTU, and perftest's default size.
    for (transport, size, iterations) in [("UD", 1024, 20_000), ("UC", 65536, 2000)] {
        tally.check(&format!("ib_send_bw -c {transport}, {strain}"), || {
            send_bw(stage, transport, size, iterations)
        });
    }
}

fn flow_sides(stage: &Stage) -> Result<[Command; 2]> {
    let program = Flow::build(stage.folder())?;
    Ok([(); 2].map(|()| stage.command(Way::ON_LINK, &program)))
}

fn aio(stage: &Stage, connections: u32) -> Result<()> {
    let program = workspace::executable(&["build", "--package", "xtask", "--example", "aio_flow"])?;
    let (router, expected) = (Router::new(BOTTLENECK)?, "connections are intact");
    stage.serve_and_dial(&program, Route::through(&router), (connections.into(), expected), LIMIT)
}

/// The server waits for every message, so it never ends if one is lost.
fn send_bw(stage: &Stage, transport: &str, size: u64, iterations: u64) -> Result<()> {
    let sides = [(); 2].map(|()| {
        let mut command = stage.command(Way::ON_LINK, "/usr/bin/ib_send_bw");
        let options = format!("-d {DEVICE} -x 0 -F -c {transport} -s {size} -n {iterations}");
        command.args(options.split(' '));
        command
    });
    let [server, client] = strained(sides, |sides, route| route.serve_and_call(sides, LIMIT))?;
    server.check(|_| Ok(()))?;
    client.check(|output| perftest::expect_rows(output, &[size], iterations))
}

/// Has `run` start the sides on a veth with small socket buffers, beside a spinning process for
/// each core.
fn strained<T>(
    mut sides: [Command; 2],
    run: impl FnOnce([Command; 2], Route) -> Result<T>,
) -> Result<T> {
    let veth = Veth::new(Family::V4)?;
    for side in &mut sides {
        side.envs([SMALL_BUFFERS]);
    }
    let spin = |_| Program::spawn(Command::new("sh").args(["-c", "while :; do :; done"]), LIMIT);
    let cores = thread::available_parallelism()?.get().max(2);
    let _spinners = (0..cores).map(spin).collect::<Result<Vec<_>>>()?;
    run(sides, Route::across(&veth))
}
