//! Timing transfer engines on scattered pages: ours from Rust, and all through `tests/python`.
//!
//! Python, and NIXL and Mooncake from PyPI, are installed into the cache folder.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use anyverbs_support::program;

use super::LIMIT;
use crate::net::{Family, ListenPort, NETDEV, Route, next_port};
use crate::{python, workspace};

/// Several transfers, even of the slowest kind.
const MILLIS: &str = "300";

/// What one transfer moves.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Pages {
    pub(super) count: usize,
    pub(super) size: usize,
}

impl Pages {
    pub(super) const LARGE: Self = Self { count: 1000, size: 32 << 10 };
    pub(super) const SMALL: Self = Self { count: 100_000, size: 256 };
    pub(super) const ONE: Self = Self { count: 1, size: 4096 };

    fn flags(self) -> [String; 2] {
        [format!("--pages={}", self.count), format!("--size={}", self.size)]
    }

    /// Turns milliseconds for a transfer into GB/s.
    pub(super) fn bandwidth(self, millis: f64) -> f64 {
        (self.count * self.size) as f64 / 1e6 / millis
    }

    /// GB/s of `anyverbs bench`.
    pub(super) fn through_ours(self, anyverbs: &Path, memory: &str, route: Route) -> Result<f64> {
        let address = SocketAddr::new(route.address, next_port());
        let mut sides = ["--listen", "--connect"].map(|role| {
            let mut command = Command::new(anyverbs);
            command.args(["bench", "--hide-cards", role, &address.to_string()]);
            command
        });
        sides[1]
            .args(["--op=pages", "--json", "--memory", memory, "--millis", MILLIS])
            .args(self.flags());
        let [server, client] =
            route.start(ListenPort::Cm(address.port()), sides, LIMIT)?.finish()?;
        server.check(|_| Ok(()))?;
        client.check(|output| {
            let rows: serde_json::Value =
                serde_json::from_str(&output[output.find('[').unwrap_or(0)..])?;
            rows[0]["value"].as_f64().context("it printed no value")
        })
    }
}

/// An engine as Python sees it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PythonApi {
    Ours,
    OursAsMooncake,
    /// Ours, with arrays that are views of a pool.
    OursInPool,
    Nixl,
}

impl PythonApi {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ours => "anyverbs",
            Self::OursAsMooncake => "anyverbs.mooncake",
            Self::OursInPool => "anyverbs, pool memory",
            Self::Nixl => "NIXL",
        }
    }
}

/// Each method gives the milliseconds for one transfer.
pub(super) struct Peers {
    python: PathBuf,
}

impl Peers {
    pub(super) fn install() -> Result<Self> {
        Ok(Self { python: workspace::python_with_engines()? })
    }

    /// Builds our wheel, and unpacks it for [`on_numpy`](Self::on_numpy).
    pub(super) fn add_ours(&self) -> Result<()> {
        let mut unzip = Command::new(&self.python);
        workspace::run(
            unzip.args(["-m", "zipfile", "-e"]).arg(python::build_wheel("release")?).arg(site()?),
        )
    }

    /// On one host.
    pub(super) fn on_numpy(
        &self,
        api: PythonApi,
        verb: &str,
        pages: Pages,
        route: Route,
    ) -> Result<f64> {
        let (script, own): (_, &[&str]) = match api {
            PythonApi::Ours => ("anyverbs_pages.py", &[verb]),
            PythonApi::OursInPool => ("anyverbs_pages.py", &[verb, "--memory=pool"]),
            PythonApi::OursAsMooncake => {
                ("mooncake_pages.py", &["--module=anyverbs.mooncake", "--time", verb])
            }
            PythonApi::Nixl => ("nixl_pages.py", &[verb]),
        };
        let transfers = if pages.count == 1 { "--transfers=20000" } else { "--transfers=50" };
        let (mut python, [count, size]) = (Command::new(&self.python), pages.flags());
        python.env("PYTHONPATH", site()?).env("ANYVERBS_HIDE_CARDS", "1");
        // NumPy's threads would otherwise spin for a while after its import.
        python.env("OPENBLAS_NUM_THREADS", "1");
        run(&python, script, &[&["--memory=numpy", &count, &size, transfers], own].concat(), route)
    }

    pub(super) fn nixl_over_soft0(&self, anyverbs: &Path, verb: &str, route: Route) -> Result<f64> {
        let mut python = Command::new(anyverbs);
        python.args(["run", "--netdev", NETDEV, "--"]).arg(&self.python);
        // RC connections are made through UD.
        python.env("UCX_TLS", "rc_verbs,ud_verbs:aux").env("UCX_NET_DEVICES", "soft0:1");
        run(&python, "nixl_pages.py", &[verb], route)
    }

    /// Between two hosts over TCP, and on one in whatever way UCX chooses.
    pub(super) fn nixl(&self, verb: &str, pages: Pages, route: Route) -> Result<f64> {
        let (mut python, [count, size]) = (Command::new(&self.python), pages.flags());
        if !route.address.is_loopback() {
            python.env("UCX_TLS", "tcp").env("UCX_NET_DEVICES", NETDEV);
        }
        let transfers = if pages == Pages::SMALL { "--transfers=5" } else { "--transfers=30" };
        run(&python, "nixl_pages.py", &[verb, &count, &size, transfers], route)
    }

    /// On a veth.
    pub(super) fn mooncake_over_tcp(&self, route: Route) -> Result<f64> {
        run(
            &Command::new(&self.python),
            "mooncake_pages.py",
            &["--time=write", "--protocol=tcp"],
            route,
        )
    }
}

fn site() -> Result<PathBuf> {
    Ok(workspace::scratch()?.join("site-packages"))
}

fn run(python: &Command, script: &str, arguments: &[&str], route: Route) -> Result<f64> {
    // UCX looks for interfaces in /sys, which shows those of the namespace that mounted it.
    let own_sysfs =
        ["unshare", "--mount", "sh", "-c", "mount -t sysfs none /sys && exec \"$@\"", "-"];
    let port = next_port();
    let sides = [("target", 0), ("initiator", 1)].map(|(role, end)| {
        let mut command = program::under(own_sysfs, python);
        command.env("PYTHONDONTWRITEBYTECODE", "1");
        command.arg(workspace::root().join("tests/python").join(script)).arg(role).args(arguments);
        command.args([route.address.to_string(), port.to_string()]);
        let own = if route.address.is_loopback() { route.address } else { Family::V4.address(end) };
        command.arg(format!("--own={own}"));
        command
    });
    let [target, initiator] = route.start(ListenPort::Tcp(port), sides, LIMIT)?.finish()?;
    target.check(|_| Ok(()))?;
    initiator.check(|output| {
        let figure = |line: &str| line.strip_suffix(" ms a transfer")?.parse().ok();
        output.lines().find_map(figure).context("it printed no time")
    })
}
