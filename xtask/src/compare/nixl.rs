//! Running `tests/python/nixl_pages.py`, with NIXL's UCX kept to soft0 or to TCP.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use anyverbs_support::program;

use super::LIMIT;
use crate::net::{ListenPort, NETDEV, Route, next_port};
use crate::workspace;

pub(super) struct Nixl {
    python: PathBuf,
}

impl Nixl {
    pub(super) fn install() -> Result<Self> {
        Ok(Self { python: workspace::python_with_engines()? })
    }

    /// Milliseconds for one transfer.
    pub(super) fn over_soft0(&self, anyverbs: &Path, verb: &str, route: Route) -> Result<f64> {
        let mut python = Command::new(anyverbs);
        python.args(["run", "--netdev", NETDEV, "--"]).arg(&self.python);
        // RC connections are made through UD.
        python.env("UCX_TLS", "rc_verbs,ud_verbs:aux").env("UCX_NET_DEVICES", "soft0:1");
        run(&python, verb, route)
    }

    /// Likewise.
    pub(super) fn over_tcp(&self, verb: &str, route: Route) -> Result<f64> {
        let mut python = Command::new(&self.python);
        run(python.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", NETDEV), verb, route)
    }
}

fn run(python: &Command, verb: &str, route: Route) -> Result<f64> {
    // UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
    let own_sysfs =
        ["unshare", "--mount", "sh", "-c", "mount -t sysfs none /sys && exec \"$@\"", "-"];
    let port = next_port();
    let sides = ["target", "initiator"].map(|role| {
        let mut command = program::under(own_sysfs, python);
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        command.arg(workspace::root().join("tests/python/nixl_pages.py"));
        command.args([role, verb, &route.address.to_string(), &port.to_string()]);
        command
    });
    let [target, initiator] = route.start(ListenPort::Tcp(port), sides, LIMIT)?.finish()?;
    target.check(|_| Ok(()))?;
    initiator.check(|output| {
        let figure = |line: &str| line.strip_suffix(" ms a transfer")?.parse().ok();
        output.lines().find_map(figure).context("it printed no time")
    })
}
