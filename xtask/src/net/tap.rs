//! A host, and a VM with the kernel's Soft-RoCE, on the two ends of a tap.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use anyverbs_support::program::{self, Program};

use super::route::lists_listener;
use super::{Family, Host, ListenPort, Machine, NETDEV, remote};
use crate::workspace;

pub(crate) const HOST_END: usize = 0;
pub(crate) const GUEST_END: usize = 1;

const LIFETIME: Duration = Duration::from_secs(1200);
const LIMIT: Duration = Duration::from_secs(60);

/// As a [`Machine`], it is the VM.
pub(crate) struct Tap {
    _vm: Program,
    pub(crate) host: Host,
    xtask: PathBuf,
}

impl Tap {
    /// `xtask` is a copy of this task, and `scratch` a folder for the VM's files.
    pub(crate) fn boot(xtask: &Path, scratch: &Path) -> Result<Self> {
        let host = Host::new()?;
        host.need("tap interfaces", &format!("ip tuntap add {NETDEV} mode tap"))?;
        host.take_address(Family::V4, HOST_END)?;
        let script = workspace::root().join("xtask/vm/rxe-vm");
        // Our host has no way to a package mirror.
        workspace::run(Command::new(&script).arg("--fetch"))?;
        let mut vm = Command::new(script);
        // Being killed, the script cannot clean up after itself.
        vm.current_dir(workspace::root()).env("TMPDIR", scratch);
        vm.args(["--tap", NETDEV, "--addr", &format!("{}/24", Family::V4.address(GUEST_END))]);
        vm.args(["--timeout", &LIFETIME.as_secs().to_string(), "--"]).arg(xtask).arg("agent");
        let mut vm = Program::spawn(&host.enter(&vm), LIFETIME)?;
        vm.await_ready("booted", |output| output.contains(remote::READY))?;
        host.await_carrier()?;
        Ok(Self { _vm: vm, host, xtask: xtask.to_owned() })
    }

    /// Gives each end an IPv6 address too, and waits for the VM's new GID.
    pub(crate) fn add_ipv6(&self) -> Result<()> {
        self.host.take_address(Family::V6, HOST_END)?;
        let address = Family::V6.address(GUEST_END);
        self.run(&format!("ip address replace {address}/64 dev eth0 nodad"))?;
        let mut wait = Command::new("sh");
        wait.args([
            "-c",
            "until grep -q ^2001 /sys/class/infiniband/rxe0/ports/1/gids/2; do :; done",
        ]);
        program::run(&self.enter(&wait), LIMIT)?.check(|_| Ok(()))
    }

    fn run(&self, line: &str) -> Result<String> {
        let mut command = program::command(line);
        command.env("PATH", super::ADMIN_PATH);
        program::run(&self.enter(&command), LIMIT)?.check(|output| Ok(output.to_owned()))
    }
}

impl Machine for Tap {
    fn enter(&self, command: &Command) -> Command {
        let mut ask = Command::new(&self.xtask);
        ask.args(["ask-agent", "--", "env"]);
        for (name, value) in command.get_envs() {
            ask.args(value.map(|value| [name, value].join("=".as_ref())));
        }
        self.host.enter(ask.arg(command.get_program()).args(command.get_args()))
    }

    fn is_listening(&self, listen_port: ListenPort) -> bool {
        match listen_port {
            ListenPort::Tcp(port) => self
                .run("cat /proc/net/tcp /proc/net/tcp6")
                .is_ok_and(|it| lists_listener(&it, port)),
            ListenPort::Cm(port) => {
                let ids = self.run(&format!("rdma resource show cm_id src-port {port}"));
                ids.is_ok_and(|ids| ids.contains("state LISTEN"))
            }
        }
    }
}
