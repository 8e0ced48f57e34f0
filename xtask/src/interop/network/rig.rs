//! Runs the programs in `tests/c/network` on a fresh pair of hosts.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use anyverbs_support::program::Program;

use crate::interop::cases::Case;
use crate::interop::exchanges::{Device, End, Ends};
use crate::interop::stage::{DEVICE, Release, Stage, Way};
use crate::interop::vm;
use crate::net::{Family, Machine, Pair, Route, Veth};

pub(super) const MIB: u64 = 1 << 20;
/// The cases of `streams.c`.
pub(super) const STREAMS: [&str; 3] = ["writes", "reads", "sends"];
/// For the longest stream, in a debug build on a loaded machine.
pub(super) const LIMIT: Duration = Duration::from_secs(300);

pub(super) struct Rig<'a> {
    pub(super) stage: &'a Stage,
    pub(super) veth: Veth,
}

impl<'a> Rig<'a> {
    pub(super) fn new(stage: &'a Stage, family: Family) -> Result<Self> {
        let rig = Self { stage, veth: Veth::new(family)? };
        fs::write(rig.gate(), "")?;
        Ok(rig)
    }

    pub(super) fn address(&self, end: usize) -> IpAddr {
        self.veth.family.address(end)
    }

    /// For programs other than those in `tests/c/network`.
    pub(super) fn ends(&self) -> Ends<'_> {
        let device = Device::Soft0(self.stage, Way::ON_LINK);
        let ends = self.veth.hosts.each_ref().map(|machine| End { machine, device, gid_index: 0 });
        Ends { ends, address: self.address(0) }
    }

    /// A case of a program, for `address`. It has yet to enter a host.
    pub(super) fn case(
        &self,
        way: Way,
        address: IpAddr,
        program: &str,
        arguments: &[&str],
    ) -> Result<Command> {
        let program = Case::for_network(program).build(Release::System, self.stage.folder())?;
        let mut command = self.stage.command(way, program);
        command.args(arguments).env("CASE_DEVICE", DEVICE).env("CASE_ADDRESS", address.to_string());
        Ok(command)
    }

    /// The example `connect`, on the host at one end.
    pub(super) fn connect(
        &self,
        (end, way): (usize, Way),
        verb: &str,
        address: (IpAddr, u16),
    ) -> Result<Command> {
        let mut command = self.stage.native(way, &vm::example("connect")?)?;
        command.args([verb, &SocketAddr::from(address).to_string()]);
        Ok(self.veth.hosts[end].enter(&command))
    }

    /// Starts a case on both hosts.
    pub(super) fn start(&self, program: &str, arguments: &[&str]) -> Result<Pair> {
        let side = |end| self.case(Way::ON_LINK, self.address(end), program, arguments);
        Route::across(&self.veth).start_on_tcp([side(0)?, side(1)?], LIMIT)
    }

    /// One side of a stream that runs slowly until [`Self::release`], and then moves `bytes`.
    pub(super) fn stream_side(
        &self,
        way: Way,
        address: IpAddr,
        kind: &str,
        bytes: u64,
    ) -> Result<Command> {
        let mut command = self.case(way, address, "streams", &[kind, "RC"])?;
        command.env("CASE_GATE", self.gate()).env("CASE_BYTES", bytes.to_string());
        Ok(command)
    }

    pub(super) fn start_stream(&self, kind: &str, bytes: u64) -> Result<Pair> {
        let side = |end| self.stream_side(Way::ON_LINK, self.address(end), kind, bytes);
        Route::across(&self.veth).start_on_tcp([side(0)?, side(1)?], LIMIT)
    }

    pub(super) fn release(&self) -> Result<()> {
        Ok(fs::remove_file(self.gate())?)
    }

    /// Runs a stream from start to end.
    pub(super) fn stream(&self, kind: &str, bytes: u64) -> Result<()> {
        self.release()?;
        check_intact(self.start_stream(kind, bytes)?, bytes)
    }

    fn gate(&self) -> PathBuf {
        self.stage.folder().join("gate")
    }
}

/// Waits until data flows, and returns the rest of the line in which the program says so.
pub(super) fn await_flow(side: &mut Program) -> Result<String> {
    let rest =
        |output: &str| Some(output.split_once("streaming")?.1.split_once('\n')?.0.to_owned());
    side.await_ready("moved any data", |output| rest(output).is_some())?;
    Ok(rest(&side.output()?).unwrap_or_default())
}

pub(super) fn check_intact(stream: Pair, bytes: u64) -> Result<()> {
    stream.expect(&format!("\n{bytes} bytes are intact"))
}
