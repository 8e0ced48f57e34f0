//! Running `ucx_perftest` at its best settings, on the two cores that our programs use.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};

use super::rows::Unit;
use crate::workspace;

pub(super) struct Test {
    pub(super) name: &'static str,
    pub(super) size: usize,
    pub(super) iterations: usize,
    pub(super) unit: Unit,
}

pub(super) struct Ucx {
    new: PathBuf,
    old: PathBuf,
    /// The server's and the client's.
    cores: [usize; 2],
    port: u16,
}

impl Ucx {
    pub(super) fn find(new: Option<&Path>, old: &Path) -> Result<Self> {
        let new = match new {
            Some(new) => new.to_owned(),
            None => workspace::conda_package("ucx=1.22")?.join("bin/ucx_perftest"),
        };
        check_version(&new, "1.22").context("give UCX 1.22's ucx_perftest with --ucx-1-22")?;
        check_version(old, "1.13").context("give UCX 1.13's ucx_perftest with --ucx-1-13")?;
        let allowed = sched_getaffinity(None)?;
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let cores = cores.next().zip(cores.next()).context("comparing needs two cores")?.into();
        Ok(Self { new, old: old.to_owned(), cores, port: 20000 })
    }

    pub(super) fn newer(&mut self, test: &Test) -> Result<f64> {
        self.run(&self.new.clone(), test)
    }

    /// For tests in which more is better.
    pub(super) fn faster(&mut self, test: &Test) -> Result<f64> {
        Ok(self.newer(test)?.max(self.run(&self.old.clone(), test)?))
    }

    fn run(&mut self, perftest: &Path, test: &Test) -> Result<f64> {
        // The last run's port may linger. These lie below the ephemeral ones.
        self.port = 20000 + (self.port + 1) % 10000;
        // One-sided tests go without cma, which 1.22 prefers although it is slower.
        let transports = if test.name.starts_with("tag") { "sm,self" } else { "sysv,posix,self" };
        let [mut server, mut client] = self.cores.map(|core| {
            let mut command = Command::new("timeout");
            command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo");
            command.args(["--foreground", "60"]).arg(perftest).args(["-t", test.name]);
            for (flag, value) in [
                ("-p", self.port.into()),
                ("-c", core),
                ("-s", test.size),
                ("-n", test.iterations),
                ("-w", test.iterations / 10),
            ] {
                command.arg(flag).arg(value.to_string());
            }
            command
        });
        let mut server = Server(server.stdout(Stdio::null()).spawn()?);
        server.await_listening(self.port)?;
        let csv = workspace::quiet_output(client.args(["-f", "-v", "127.0.0.1"]))?;
        server.0.wait()?;
        parse(&csv, test.unit).with_context(|| format!("{client:?} printed no result:\n{csv}"))
    }
}

fn check_version(perftest: &Path, version: &str) -> Result<()> {
    let info = workspace::output(Command::new(perftest.with_file_name("ucx_info")).arg("-v"))?;
    let found = info.lines().next().unwrap_or_default();
    ensure!(found.contains(&format!(" {version}.")), "{} has {found:?}", perftest.display());
    Ok(())
}

/// Reads the mean over the whole run. UCX prints microseconds, MiB/s and messages a second.
fn parse(csv: &str, unit: Unit) -> Option<f64> {
    let (column, scale) = match unit {
        Unit::Latency => ("overall_lat", 1e3),
        Unit::Rate => ("overall_mr", 1e-6),
        Unit::Bandwidth => ("overall_bw", f64::from(1 << 20) / 1e9),
    };
    let mut lines = csv.lines().skip_while(|line| !line.contains(column));
    let index = lines.next()?.split(',').position(|name| name == column)?;
    lines.find_map(|line| Some(line.split(',').nth(index)?.trim().parse::<f64>().ok()? * scale))
}

/// Is ended when dropped.
struct Server(Child);

impl Server {
    /// Looks the port up, as the server would take a trial connection for its client.
    fn await_listening(&mut self, port: u16) -> Result<()> {
        let listening = format!(":{port:04X} 00000000:0000 0A");
        while !fs::read_to_string("/proc/net/tcp")?.contains(&listening) {
            if let Some(status) = self.0.try_wait()? {
                bail!("ucx_perftest's server ended with {status}");
            }
            thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Ok(None) = self.0.try_wait() {
            // Not SIGKILL, which `timeout` could not pass on.
            let _ = kill_process(Pid::from_child(&self.0), Signal::TERM);
            let _ = self.0.wait();
        }
    }
}
