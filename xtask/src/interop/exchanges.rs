//! Programs that come as a server and a client, run between any two devices.

use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_support::program::Program;

use super::stage::{self, LIMIT, Stage, Way};
use super::tools::{WARNINGS, expect};
use super::{guest, perftest, vm};
use crate::net::{LOOPBACK, ListenPort, Machine, Pair, Route, next_port};

/// One side's device.
#[derive(Clone, Copy)]
pub(super) enum Device<'a> {
    Soft0(&'a Stage, Way),
    Rxe0,
}

#[derive(Clone, Copy)]
pub(super) struct End<'a> {
    pub(super) machine: &'a dyn Machine,
    pub(super) device: Device<'a>,
    pub(super) gid_index: u8,
}

/// A server and a client, which knows the server by `address`.
#[derive(Clone, Copy)]
pub(super) struct Ends<'a> {
    pub(super) ends: [End<'a>; 2],
    pub(super) address: IpAddr,
}

impl End<'_> {
    fn command(&self, line: &str) -> Command {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let program = Path::new("/usr/bin").join(program);
        let mut command = match self.device {
            Device::Soft0(stage, way) => stage.command(way, program),
            Device::Rxe0 => Command::new(program),
        };
        command.args(arguments.split_whitespace());
        command
    }

    fn native(&self, program: &Path) -> Result<Command> {
        if let Device::Soft0(stage, way) = self.device {
            return stage.native(way, program);
        }
        let mut command = Command::new(program);
        command.env("ANYVERBS_DEVICE", guest::DEVICE);
        Ok(command)
    }

    fn device_name(&self) -> &'static str {
        match self.device {
            Device::Soft0(..) => stage::DEVICE,
            Device::Rxe0 => guest::DEVICE,
        }
    }
}

impl Ends<'_> {
    fn route(&self) -> Route<'_> {
        Route { machines: self.ends.map(|end| end.machine), address: self.address }
    }

    /// Each message takes several packets, but for UD. The server checks the bytes.
    pub(super) fn pingpong(&self, transport: &str) -> Result<()> {
        let size = if transport == "ud" { 1000 } else { 5000 };
        let sides = self.ends.map(|end| {
            let (device, gid) = (end.device_name(), end.gid_index);
            end.command(&format!(
                "ibv_{transport}_pingpong -d {device} -g {gid} -c -n 20 -s {size}"
            ))
        });
        for side in self.route().serve_and_call(sides, LIMIT)? {
            side.check(|output| expect(output, &["\n20 iters in"], &WARNINGS))?;
        }
        Ok(())
    }

    /// `ib_VERB_bw`, connected by hand or with `-R` by the connection manager.
    pub(super) fn bandwidth(&self, verb: &str, uses_cm: bool) -> Result<()> {
        const ITERATIONS: u64 = 50;
        let (port, size) = (next_port(), if verb == "atomic" { 8 } else { 16384 });
        let mut sides = self.ends.map(|end| {
            // `-u` gives each try a second, as a VM on a loaded machine may stand still for long.
            let mut command =
                end.command(&format!("ib_{verb}_bw -F -u 18 -n {ITERATIONS} -p {port}"));
            command.args(["-d", end.device_name(), "-x", &end.gid_index.to_string()]);
            command.args((verb != "atomic").then(|| format!("--size={size}")));
            command.args(uses_cm.then_some("-R"));
            command
        });
        sides[1].arg(self.address.to_string());
        let listen_port = if uses_cm { ListenPort::Cm(port) } else { ListenPort::Tcp(port) };
        let [server, client] = self.route().start(listen_port, sides, LIMIT)?.finish()?;
        server.check(|_| Ok(()))?;
        client.check(|output| perftest::expect_rows(output, &[size], ITERATIONS))
    }

    /// The example `connect`, which checks its bytes.
    pub(super) fn connect(&self) -> Result<()> {
        self.start_native(&vm::example("connect")?, ["listen", "dial"])?.expect("checked a ")
    }

    /// The same with a server on the loopback address, which only its own host may reach.
    pub(super) fn connect_on_loopback(&self) -> Result<()> {
        let (example, port) = (vm::example("connect")?, next_port());
        let side = |side: usize, verb: &str, address| {
            let mut command = self.ends[side].native(&example)?;
            command.args([verb, &SocketAddr::new(address, port).to_string()]);
            anyhow::Ok(command)
        };
        let sides = [side(0, "listen", LOOPBACK)?, side(1, "dial", self.address)?];
        let mut pair = self.route().start(ListenPort::Cm(port), sides, LIMIT)?;
        let outsider = pair.client.finish()?;
        ensure!(outsider.code() == Some(1), outsider.error("the other host was not refused"));
        let local = self.ends[0].machine.enter(&side(0, "dial", LOOPBACK)?);
        pair.client = Program::spawn(&local, LIMIT)?;
        pair.expect("checked a ")
    }

    /// `anyverbs bench`, which checks its bytes.
    pub(super) fn bench(&self, anyverbs: &Path) -> Result<()> {
        let client = "bench --op send,write,read,pages --pages 50 --measure bandwidth --size 64K \
                      --memory library --millis 5 --connect";
        let [server, client] = self.start_native(anyverbs, ["bench --listen", client])?.finish()?;
        server.check(|_| Ok(()))?;
        client.check(|output| {
            expect(output, &["\nsend ", "\nwrite ", "\nread ", "\npages ", "GB/s"], &[])
        })
    }

    /// Starts one of our programs on each side, whose `arguments` the server's address completes.
    fn start_native(&self, program: &Path, arguments: [&str; 2]) -> Result<Pair> {
        let address = SocketAddr::new(self.address, next_port());
        let side = |side: usize| {
            let mut command = self.ends[side].native(program)?;
            command.args(arguments[side].split(' ')).arg(address.to_string());
            anyhow::Ok(command)
        };
        self.route().start(ListenPort::Cm(address.port()), [side(0)?, side(1)?], LIMIT)
    }

    /// One of librdmacm's programs.
    pub(super) fn converse(&self, program: &CmProgram) -> Result<()> {
        let sides = [0, 1].map(|side| {
            self.ends[side].command(&format!("{} {}", program.lines[side], self.address))
        });
        self.route().start(ListenPort::Cm(program.port), sides, LIMIT)?.expect(program.success)
    }
}

pub(super) struct CmProgram {
    pub(super) name: &'static str,
    /// The server's and the client's, which the server's address completes.
    lines: [&'static str; 2],
    /// The program's own choice, as not all can be given one.
    port: u16,
    /// What both print if all went well.
    success: &'static str,
}

pub(super) const RPING: CmProgram = CmProgram {
    name: "rping -V",
    lines: ["rping -s -V -v -C 5 -S 3000 -a", "rping -c -V -v -C 5 -S 3000 -a"],
    port: 7174,
    success: "ping data: rdma-ping-4:",
};

pub(super) const CM_PROGRAMS: [CmProgram; 4] = [
    RPING,
    CmProgram {
        name: "ucmatose",
        lines: ["ucmatose -c 4 -b", "ucmatose -c 4 -s"],
        port: 7471,
        success: "return status 0",
    },
    CmProgram {
        name: "udaddy",
        lines: ["udaddy -b", "udaddy -s"],
        port: 7174,
        success: "return status 0",
    },
    CmProgram {
        name: "rdma_server",
        lines: ["rdma_server -s", "rdma_client -s"],
        port: 7471,
        success: ": end 0",
    },
];
