//! Whether a program's processes are on one host or on two, and what must have crossed `soft0`.

use std::ffi::OsStr;
use std::process::Command;

use anyhow::{Result, ensure};
use anyverbs_support::program::Finished;

use super::stage::{Stage, Way};
use crate::net::{NETDEV, Route, Veth};

#[derive(Clone, Copy)]
pub(super) enum Span {
    OneHost,
    TwoHosts,
}

impl Span {
    pub(super) const BOTH: [Self; 2] = [Self::OneHost, Self::TwoHosts];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::OneHost => "on one host",
            Self::TwoHosts => "between two hosts",
        }
    }

    /// One host has a link too, since libfabric passes over loopback.
    pub(super) fn route(self, veth: &Veth) -> Route<'_> {
        match self {
            Self::OneHost => Route { machines: [&veth.hosts[0]; 2], ..Route::across(veth) },
            Self::TwoHosts => Route::across(veth),
        }
    }

    pub(super) fn transport(self) -> &'static str {
        match self {
            Self::OneHost => "shm",
            Self::TwoHosts => "udp",
        }
    }

    /// Both sides must succeed, and [`check_carried`] must hold for the two together.
    pub(super) fn check_sides(self, sides: &[Finished; 2], least: u64) -> Result<()> {
        let server = sides[0].check(|output| Ok(output.to_owned()))?;
        sides[1].check(|client| check_carried(&(server + client), self.transport(), least))
    }
}

/// `program` on a host's link, with its counters printed.
pub(super) fn counted(stage: &Stage, way: Way, program: impl AsRef<OsStr>) -> Command {
    let mut command = stage.command(Way { netdev: Some(NETDEV), ..way }, program);
    command.env("ANYVERBS_STATS", "1");
    command
}

/// The bytes that the rows of `--stats` among `lines` have sent over `transport`.
pub(super) fn sent_bytes<'a>(lines: impl Iterator<Item = &'a str>, transport: &str) -> u64 {
    let sent = |line: &str| -> Option<u64> {
        line.split_whitespace().skip_while(|word| *word != transport).nth(2)?.parse().ok()
    };
    lines.filter_map(sent).sum()
}

/// Checks by `soft0`'s counters in `output` that `least` bytes took `transport`, and that it has
/// reported no failure.
pub(super) fn check_carried(output: &str, transport: &str, least: u64) -> Result<()> {
    let carried = sent_bytes(output.lines(), transport);
    ensure!(carried >= least, "soft0 sent {carried} bytes over {transport}, not {least}");
    let is_failure =
        |line: &&str| line.starts_with("anyverbs: cannot") || line.contains("UCX  WARN");
    let failure = output.lines().find(is_failure);
    ensure!(
        failure.is_none(),
        "a run that succeeded has printed {:?}",
        failure.unwrap_or_default()
    );
    Ok(())
}
