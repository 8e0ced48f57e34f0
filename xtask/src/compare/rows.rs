//! What is compared with what, and the ratio to reach.

use super::ucx::Test;

const KIB_64: usize = 1 << 16;
const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Latency,
    Rate,
    Bandwidth,
}

impl Unit {
    pub(super) fn format(self, value: f64) -> String {
        match self {
            Self::Latency => format!("{value:.0} ns"),
            Self::Rate => format!("{value:.1} M/s"),
            Self::Bandwidth => format!("{value:.1} GB/s"),
        }
    }

    fn measure(self) -> &'static str {
        match self {
            Self::Latency => "latency",
            Self::Rate => "rate",
            Self::Bandwidth => "bandwidth",
        }
    }
}

/// Where a figure comes from.
pub(super) enum Side {
    /// `anyverbs bench`.
    Bench { op: &'static str, measure: &'static str, size: usize, memory: &'static str },
    /// The `baselines` bench target.
    Baseline(String),
    /// UCX 1.22.
    Ucx(Test),
    /// The better of UCX 1.22 and 1.13.
    FasterUcx(Test),
}

pub(super) struct Row {
    pub(super) name: String,
    pub(super) unit: Unit,
    pub(super) ours: Side,
    pub(super) peer: Side,
    pub(super) peer_name: String,
    /// The bound on ours over the peer's: from above for latency, else from below.
    pub(super) target: f64,
}

pub(super) fn all() -> Vec<Row> {
    let mut rows = Vec::new();
    for (op, unit, test, iterations, target) in [
        ("send", Unit::Latency, "tag_lat", 150_000, 1.0),
        ("send", Unit::Rate, "tag_bw", 1_000_000, 1.1),
        ("write", Unit::Latency, "ucp_put_lat", 150_000, 1.0),
        ("write", Unit::Rate, "ucp_put_bw", 1_000_000, 1.0),
    ] {
        let peer = Side::Ucx(Test { name: test, size: 8, iterations, unit });
        rows.push(bench((op, unit, 8, "library"), peer, format!("UCX 1.22 `{test}`"), target));
    }

    let faster_ucx = |op, size, memory, name, bytes: usize, target| {
        let unit = Unit::Bandwidth;
        let peer = Side::FasterUcx(Test { name, size, iterations: bytes / size, unit });
        bench((op, unit, size, memory), peer, format!("faster UCX `{name}`"), target)
    };
    for (op, test) in [("write", "ucp_put_bw"), ("read", "ucp_get")] {
        rows.extend(
            [KIB_64, MIB].map(|size| faster_ucx(op, size, "library", test, 1200 * MIB, 0.95)),
        );
    }
    for op in ["write", "read"] {
        rows.extend([KIB_64, MIB].map(|size| {
            let (peer, name) = (Side::Baseline(format!("bare-{size}")), "bare `process_vm_writev`");
            bench((op, Unit::Bandwidth, size, "private"), peer, name.to_owned(), 0.9)
        }));
    }
    // The kernel reads more slowly than it writes, so this shows how much of a miss is ours.
    let (peer, name) = (Side::Baseline("bare-read".to_owned()), "bare `process_vm_readv`");
    rows.push(bench(("read", Unit::Bandwidth, MIB, "private"), peer, name.to_owned(), 0.9));
    for memory in ["library", "private"] {
        rows.push(faster_ucx("send", MIB, memory, "tag_bw", 600 * MIB, 1.0));
    }

    rows.extend(["send", "write"].map(|op| Row {
        name: format!("8 B {} rate, safe API", op.to_uppercase()),
        unit: Unit::Rate,
        ours: Side::Baseline(format!("safe-{op}")),
        peer: Side::Baseline(format!("raw-{op}")),
        peer_name: "raw `anyverbs-sys`".to_owned(),
        target: 0.85,
    }));
    rows
}

fn bench(
    (op, unit, size, memory): (&'static str, Unit, usize, &'static str),
    peer: Side,
    peer_name: String,
    target: f64,
) -> Row {
    let bytes = match size {
        MIB.. => format!("{} MiB", size >> 20),
        1024.. => format!("{} KiB", size >> 10),
        _ => format!("{size} B"),
    };
    let measure = unit.measure();
    let name = format!("{bytes} {} {measure}, {memory} memory", op.to_uppercase());
    Row { name, unit, ours: Side::Bench { op, measure, size, memory }, peer, peer_name, target }
}
