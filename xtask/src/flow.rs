//! Running `tests/c/routed/flow.c`: bulk traffic on RC connections, of which every byte is checked.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::cc;
use crate::net::{ListenPort, Route, next_port};

/// Only bounds a hang.
const LIMIT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Flow {
    verb: &'static str,
    connections: u32,
    size: u32,
    /// The queue pairs' `timeout`, if not librdmacm's default.
    timeout: Option<u8>,
}

impl Flow {
    /// One connection, with 4 MiB posted.
    pub(crate) fn stream(verb: &'static str) -> Self {
        Self { verb, connections: 1, size: 256 << 10, timeout: None }
    }

    /// Many connections at the `timeout` that most programs set. The messages are small, so that
    /// each connection completes some within seconds on a slow link.
    pub(crate) fn crowd(verb: &'static str, connections: u32) -> Self {
        Self { verb, connections, size: 8 << 10, timeout: Some(14) }
    }

    pub(crate) fn build(folder: &Path) -> Result<PathBuf> {
        cc::build_routed("flow", &["-libverbs", "-lrdmacm"], folder)
    }

    /// Returns the payload's Mbit/s. Each of `sides` runs the program, and has no arguments yet.
    ///
    /// Fails if a connection dies or makes no progress, or if a byte is wrong.
    pub(crate) fn run(self, mut sides: [Command; 2], route: Route, time: Duration) -> Result<f64> {
        let port = next_port();
        for (side, verb) in sides.iter_mut().zip(["serve", self.verb]) {
            side.args([verb, &route.address.to_string(), &port.to_string()]);
        }
        sides[1].arg(time.as_secs_f64().to_string());
        sides[1].args([self.connections, self.size].map(|it| it.to_string()));
        sides[1].args(self.timeout.map(|it| it.to_string()));
        let [server, client] = route.start(ListenPort::Cm(port), sides, LIMIT)?.finish()?;
        server.check(|_| Ok(()))?;
        client.check(|output| {
            let figure = |line: &str| line.split_once(" Mbit/s")?.0.parse().ok();
            output.lines().find_map(figure).context("it printed no throughput")
        })
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} KiB {}s", self.size >> 10, self.verb.to_uppercase())?;
        if self.connections > 1 {
            write!(f, " on {} connections", self.connections)?;
        }
        self.timeout.map_or(Ok(()), |timeout| write!(f, " at `timeout` {timeout}"))
    }
}
