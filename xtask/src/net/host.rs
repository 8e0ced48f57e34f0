//! A network namespace, which stands for one host.

use std::fs;
use std::path::PathBuf;
use std::process::{self, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use anyverbs_support::program::{self, Program};
use rustix::process::geteuid;

use super::route::lists_listener;
use super::{ADMIN_PATH, Family, Lack, ListenPort, Machine, NETDEV, ROCE_PORT};

/// For a command that sets the network up.
pub(super) const LIMIT: Duration = Duration::from_secs(60);
pub(super) const LIFETIME: Duration = Duration::from_secs(4 * 3600);

/// Has only loopback at first. It goes away when dropped, with its interfaces and rules.
pub(crate) struct Host {
    _holder: Program,
    pid: u32,
}

impl Host {
    /// Anyone but root gets a user namespace as well, and is root in that.
    pub(crate) fn new() -> Result<Self> {
        let user = if geteuid().is_root() { "" } else { "--map-root-user" };
        Self::hold(&holder(&format!("unshare --net {user}")))
    }

    /// Another host, to which this one can pass an interface.
    pub(super) fn neighbour(&self) -> Result<Self> {
        Self::hold(&self.enter(&holder("unshare --net")))
    }

    fn hold(command: &Command) -> Result<Self> {
        let mut holder = Program::spawn(command, LIFETIME)?;
        let _ = holder.await_ready("made a namespace", |output| output.ends_with('\n'));
        let output = holder.output()?;
        let pid = output.trim().parse().map_err(|_| Lack::of("network namespaces", &output))?;
        let host = Self { _holder: holder, pid };
        host.need("iproute2", "ip link set lo up")?;
        Ok(host)
    }

    pub(super) fn pid(&self) -> u32 {
        self.pid
    }

    /// The file that stands for the namespace.
    pub(crate) fn namespace(&self) -> PathBuf {
        format!("/proc/{}/ns/net", self.pid).into()
    }

    /// Runs a command that must succeed, and returns what it prints.
    pub(crate) fn run(&self, line: &str) -> Result<String> {
        self.administer(line)?.check(|output| Ok(output.to_owned()))
    }

    /// Runs a command that fails where the machine lacks `what`.
    pub(crate) fn need(&self, what: &str, line: &str) -> Result<()> {
        let finished = self.administer(line)?;
        ensure!(finished.code() == Some(0), Lack::of(what, &finished.output));
        Ok(())
    }

    fn administer(&self, line: &str) -> Result<program::Finished> {
        let mut command = self.enter(&program::command(line));
        program::run(command.env("PATH", ADMIN_PATH), LIMIT)
    }

    /// Gives the interface the address of one end of a link, and brings it up.
    pub(crate) fn take_address(&self, family: Family, end: usize) -> Result<()> {
        let address = family.address(end);
        match family {
            Family::V4 => drop(self.run(&format!("ip address replace {address}/24 dev {NETDEV}"))?),
            Family::V6 => {
                self.need("IPv6", &format!("ip address replace {address}/64 dev {NETDEV} nodad"))?;
            }
        }
        self.run(&format!("ip link set {NETDEV} up")).map(drop)
    }

    pub(crate) fn await_carrier(&self) -> Result<()> {
        self.await_carrier_of(NETDEV)
    }

    pub(crate) fn await_carrier_of(&self, netdev: &str) -> Result<()> {
        self.await_output(&format!("ip link show {netdev}"), "state UP")
    }

    /// Runs `line` until it prints `text`.
    pub(crate) fn await_output(&self, line: &str, text: &str) -> Result<()> {
        let deadline = Instant::now() + LIMIT;
        while !self.run(line)?.contains(text) {
            ensure!(Instant::now() < deadline, "`{line}` never printed {text:?}");
        }
        Ok(())
    }

    /// Applies nft's `rules` to the RoCE packets at the `input` or `output` hook, which needs
    /// `what`.
    pub(crate) fn filter(&self, what: &str, hook: &str, rules: &[String]) -> Result<()> {
        let mut script = format!("nft add table inet on_{hook} ; ");
        script +=
            &format!("add chain inet on_{hook} roce {{ type filter hook {hook} priority 0 ; }}");
        for rule in rules {
            script += &format!(" ; add rule inet on_{hook} roce udp dport {ROCE_PORT} {rule}");
        }
        self.need(what, &script)
    }

    /// How many UDP datagrams the kernel has dropped for their checksums, over IPv4.
    pub(crate) fn bad_checksums(&self) -> Result<u64> {
        let snmp = self.table("snmp");
        let mut rows = snmp.lines().filter(|line| line.starts_with("Udp:")).map(|it| it.split(' '));
        let mut columns = rows.next().zip(rows.next()).into_iter().flat_map(|(a, b)| a.zip(b));
        Ok(columns
            .find(|(name, _)| *name == "InCsumErrors")
            .context("no UDP counters")?
            .1
            .parse()?)
    }

    fn table(&self, name: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/net/{name}", self.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Machine for Host {
    fn enter(&self, command: &Command) -> Command {
        let user = if geteuid().is_root() { "" } else { "--user --preserve-credentials" };
        let nsenter = format!("nsenter --target {} --net {user} --", self.pid);
        program::under(nsenter.split_whitespace(), command)
    }

    fn is_listening(&self, listen_port: ListenPort) -> bool {
        match listen_port {
            ListenPort::Tcp(port) => {
                lists_listener(&(self.table("tcp") + &self.table("tcp6")), port)
            }
            // soft0 listens on an abstract socket that is named after the port.
            ListenPort::Cm(port) => {
                let marks = [" 00010000 ", "/cm/", &format!("/{port}/")];
                self.table("unix").lines().any(|line| marks.iter().all(|mark| line.contains(mark)))
            }
        }
    }
}

/// A process that prints its id once `unshare` is done, and then lasts no longer than this task.
fn holder(unshare: &str) -> Command {
    let mut command = program::command(unshare);
    command.args(["sh", "-c", "echo $$ && exec tail --pid=$0 --follow /dev/null"]);
    command.arg(process::id().to_string());
    command
}
