//! A row of the comparison: its unit, and where each side's figure comes from.

use super::engines::{Pages, PythonApi};
use super::links::Link;
use crate::flow::Flow;
use crate::instructions::Mode;
use crate::net::Impairment;

pub(super) const MIB: usize = 1 << 20;

/// The baseline that passes one cache line back and forth.
pub(super) const BARE_LINE: &str = "bare-line";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Latency,
    Rate,
    Bandwidth,
    RoundTrips,
    Instructions,
    /// Bandwidth on a slow link.
    Throughput,
    Memory,
    CpuTime,
}

impl Unit {
    pub(super) const GB_PER_MIB: f64 = MIB as f64 / 1e9;

    pub(super) fn format(self, value: f64) -> String {
        match self {
            Self::Latency => format!("{value:.0} ns"),
            Self::Rate => format!("{value:.1} M/s"),
            Self::Bandwidth => format!("{value:.2} GB/s"),
            Self::RoundTrips => format!("{value:.1} k/s"),
            Self::Instructions => format!("{value:.0}"),
            Self::Throughput => format!("{value:.0} Mbit/s"),
            Self::Memory => format!("{value:.0} KiB"),
            Self::CpuTime => format!("{value:.0} µs"),
        }
    }

    pub(super) fn is_cost(self) -> bool {
        !matches!(self, Self::Rate | Self::Bandwidth | Self::RoundTrips | Self::Throughput)
    }

    pub(super) fn better(self, a: f64, b: f64) -> f64 {
        if self.is_cost() { a.min(b) } else { a.max(b) }
    }

    pub(super) fn measure(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Rate => "rate",
            Self::Bandwidth => "bandwidth",
            Self::RoundTrips => "round trips",
            Self::Instructions => "instructions",
            Self::Throughput => "throughput",
            Self::Memory => "memory",
            Self::CpuTime => "CPU time",
        }
    }
}

/// A run of `ucx_perftest`, or of one of perftest's programs.
#[derive(PartialEq)]
pub(super) struct Test {
    pub(super) name: &'static str,
    pub(super) size: usize,
    pub(super) iterations: usize,
    pub(super) unit: Unit,
}

/// How `anyverbs bench` is set up.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variant {
    Plain,
    Udp,
    TwoCqs,
    Extended,
    EightQps,
}

impl Variant {
    /// Its `ANYVERBS_TRANSPORT` and `ANYVERBS_API`, and its flags.
    pub(super) fn settings(self) -> (&'static str, &'static str, &'static [&'static str]) {
        match self {
            Self::Plain => ("auto", "auto", &[]),
            Self::Udp => ("udp", "auto", &[]),
            Self::TwoCqs => ("auto", "auto", &["--cqs", "2"]),
            Self::Extended => ("auto", "extended", &[]),
            Self::EightQps => ("auto", "auto", &["--qps", "8"]),
        }
    }

    pub(super) fn title(self) -> &'static str {
        match self {
            Self::Plain => "library memory",
            Self::Udp => "UDP on loopback",
            Self::TwoCqs => "two completion queues",
            Self::Extended => "`ibv_start_poll` and `ibv_wr_*`",
            Self::EightQps => "8 busy queue pairs",
        }
    }
}

/// Where a figure comes from.
#[derive(PartialEq)]
pub(super) enum Side {
    /// `anyverbs bench`.
    Bench {
        op: &'static str,
        measure: &'static str,
        size: usize,
        memory: &'static str,
        variant: Variant,
    },
    /// The `baselines` bench target.
    Baseline(String),
    /// perftest under `anyverbs run`.
    Perftest { test: Test, flags: &'static [&'static str], served: bool, link: Link },
    /// One `process_vm_writev` of 8 bytes.
    BareWrite,
    /// One TCP stream, in writes of this size.
    Tcp(usize, Link),
    /// Round trips of 8 bytes on loopback, between threads that never sleep.
    SpinningTcp,
    /// UCX 1.22.
    Ucx(Test),
    /// The better of UCX 1.22 and 1.13.
    FasterUcx(Test),
    /// UCX 1.22, kept to TCP on loopback.
    UcxOverTcp(Test),
    /// A count of `cargo xtask instructions`: ours, or else UCX 1.22's.
    Instructions(Option<Mode>),
    /// `flow.c` under `anyverbs run`, through a router.
    Flow(Flow, Impairment),
    /// One TCP stream through a router, for as long as a flow.
    RoutedTcp(Impairment),
    /// A figure that is not measured, such as the Mbit/s to which a router is limited.
    Bound(u32),
    /// `anyverbs bench --op pages`, in this kind of memory.
    Engine(Pages, &'static str, Link),
    /// The engine's `costs` bench target.
    EngineCost(&'static str),
    /// NIXL's write or read without soft0.
    Nixl(&'static str, Pages, Link),
    /// The same of large pages on a veth, under `anyverbs run`.
    NixlOverSoft0(&'static str),
    /// Its write of large pages on a veth.
    MooncakeOverTcp,
    /// A write or a read between NumPy's arrays on one host.
    Python(PythonApi, &'static str, Pages, Unit),
}

impl Side {
    /// `anyverbs bench` on one host.
    pub(super) fn bench(op: &'static str, unit: Unit, size: usize, memory: &'static str) -> Self {
        Self::Bench { op, measure: unit.measure(), size, memory, variant: Variant::Plain }
    }

    pub(super) fn is_ucx(&self) -> bool {
        matches!(
            self,
            Self::Ucx(_) | Self::FasterUcx(_) | Self::UcxOverTcp(_) | Self::Instructions(None)
        )
    }

    pub(super) fn is_python(&self) -> bool {
        matches!(self, Self::Nixl(..) | Self::MooncakeOverTcp | Self::Python(..))
    }

    pub(super) fn link(&self) -> Link {
        match self {
            Self::Perftest { link, .. } | Self::Tcp(_, link) => *link,
            Self::Flow(_, impairment) | Self::RoutedTcp(impairment) => Link::Routed(*impairment),
            Self::Engine(.., link) | Self::Nixl(.., link) => *link,
            Self::NixlOverSoft0(_) | Self::MooncakeOverTcp => Link::VETH,
            _ => Link::Loopback,
        }
    }
}

pub(super) struct Row {
    pub(super) name: String,
    pub(super) unit: Unit,
    pub(super) ours: Side,
    pub(super) peer: Side,
    pub(super) peer_name: String,
    /// The bound on ours over the peer's: from above for a cost, else from below.
    pub(super) target: f64,
}

impl Row {
    /// Whether each message moves a cache line between the cores. Its target is then for near ones.
    pub(super) fn depends_on_distance(&self) -> bool {
        match &self.peer {
            Side::Ucx(_) => true,
            Side::Baseline(name) => name == BARE_LINE,
            _ => false,
        }
    }

    /// Whether a round takes seconds.
    pub(super) fn is_slow(&self) -> bool {
        matches!(self.ours, Side::Flow(..))
            || self.peer.is_python()
            || matches!(self.peer, Side::Bound(_))
    }

    pub(super) fn most_rounds(&self) -> u32 {
        match self.unit {
            // A count is the same every time.
            Unit::Instructions => 1,
            _ if matches!(self.ours, Side::Python(..)) => 7,
            _ if self.is_slow() => 3,
            _ => u32::MAX,
        }
    }

    /// Whether one run of a slow peer can serve both this row and the one before. Beside UCX,
    /// `anyverbs bench` is quick enough that the runs are still close in time.
    pub(super) fn shares_peer_with(&self, previous: &Self) -> bool {
        let are_quick = [self, previous].iter().all(|row| matches!(row.ours, Side::Bench { .. }));
        let is_routed = matches!(self.peer, Side::RoutedTcp(_));
        (is_routed || (are_quick && self.peer.is_ucx())) && self.peer == previous.peer
    }
}

pub(super) fn bytes(size: usize) -> String {
    match size {
        _ if size.is_multiple_of(MIB) => format!("{} MiB", size >> 20),
        _ if size.is_multiple_of(1024) => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    }
}
