//! What is compared with what, and the ratio to reach.

use super::engines::{Pages, PythonApi};
use super::links::Link;
use super::rows::{BARE_LINE, MIB, Row, Side, Test, Unit, Variant, bytes};
use crate::flow::Flow;
use crate::instructions::Mode;
use crate::net::Impairment;

const KIB_64: usize = 1 << 16;

pub(super) fn all() -> Vec<Row> {
    let mut rows = small_rows();
    rows.extend(general_rows());
    rows.extend(instruction_rows());
    rows.extend(large_rows());
    rows.extend(hand_over_rows());
    rows.extend(api_rows());
    rows.extend(stream_rows());
    rows.extend(perftest_rows());
    rows.extend(loopback_rows());
    rows.extend(veth_rows());
    rows.extend(nixl_rows());
    rows.extend(engine_rows());
    rows.extend(python_rows());
    rows.extend(routed_rows());
    rows
}

/// Small messages beside UCX, with the target for the operation.
fn beside_ucx(op: &'static str, unit: Unit, size: usize, variant: Variant) -> Row {
    use Unit::{Latency, Rate};
    let (name, takes_faster, target) = match (op, unit) {
        ("send", Latency) => ("tag_lat", false, 0.9),
        ("send", _) => ("tag_bw", false, 2.0),
        ("write", Latency) => ("ucp_put_lat", false, 0.9),
        ("write", _) => ("ucp_put_bw", true, 1.5),
        _ => ("ucp_fadd", true, 1.3),
    };
    let iterations = if unit == Rate { 1_000_000 } else { 150_000 };
    let test = Test { name, size, iterations, unit };
    let (peer, peer_name) = match takes_faster {
        true => (Side::FasterUcx(test), format!("faster UCX `{name}`")),
        false => (Side::Ucx(test), format!("UCX 1.22 `{name}`")),
    };
    let ours = Side::Bench { op, measure: unit.measure(), size, memory: "library", variant };
    let name = format!("{}, {}", title(op, unit, size), variant.title());
    Row { name, unit, ours, peer, peer_name, target }
}

fn small_rows() -> Vec<Row> {
    use Unit::{Latency, Rate};
    let ucx = |op, unit| beside_ucx(op, unit, 8, Variant::Plain);
    let bare = |(op, unit, memory), name: &str, peer_name: &str, target| {
        bench((op, unit, 8, memory), Side::Baseline(name.into()), peer_name.into(), target)
    };
    vec![
        ucx("send", Latency),
        bare(("send", Latency, "library"), BARE_LINE, "a bare cache line", 1.3),
        ucx("send", Rate),
        ucx("write", Latency),
        ucx("write", Rate),
        bare(("write", Rate, "private"), "bare-list", "batched bare `process_vm_writev`", 0.75),
        ucx("atomic", Latency),
    ]
}

/// The same targets, away from the simplest case.
fn general_rows() -> Vec<Row> {
    use Unit::{Latency, Rate};
    let mut rows = Vec::new();
    for (op, unit) in [("send", Latency), ("send", Rate), ("write", Latency), ("write", Rate)] {
        let variants = match op {
            "send" => &[Variant::TwoCqs, Variant::Extended, Variant::EightQps][..],
            _ => &[Variant::EightQps],
        };
        rows.extend([64, 512].map(|size| beside_ucx(op, unit, size, Variant::Plain)));
        rows.extend(variants.iter().map(|&variant| beside_ucx(op, unit, 8, variant)));
    }
    rows
}

fn instruction_rows() -> [Row; 4] {
    Mode::ALL.map(|mode| Row {
        name: format!("{}, {}", title("send", Unit::Instructions, 8), mode.title()),
        unit: Unit::Instructions,
        ours: Side::Instructions(Some(mode)),
        peer: Side::Instructions(None),
        peer_name: "UCX 1.22 tag message".into(),
        target: if mode == Mode::Ud { 1.75 } else { 1.25 },
    })
}

fn large_rows() -> Vec<Row> {
    let mut rows = Vec::new();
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
    for (memory, target) in [("library", 1.0), ("private", 1.5)] {
        rows.push(faster_ucx("send", MIB, memory, "tag_bw", 600 * MIB, target));
    }
    rows
}

/// The first size in whole words that takes another route, beside the last that does not.
fn hand_over_rows() -> [Row; 7] {
    [
        ("send", Unit::Latency, 56, "library", 1.5),
        ("send", Unit::Latency, 120, "library", 1.5),
        ("send", Unit::Latency, 2 << 10, "library", 1.25),
        ("send", Unit::Bandwidth, 2 << 10, "library", 0.8),
        ("send", Unit::Bandwidth, 256 << 10, "private", 0.8),
        ("write", Unit::Bandwidth, (128 << 10) + 8, "private", 0.8),
        ("write", Unit::Bandwidth, 2 * MIB + 8, "library", 0.8),
    ]
    .map(|(op, unit, size, memory, target)| {
        let peer = Side::bench(op, unit, size - 8, memory);
        bench((op, unit, size, memory), peer, "itself, 8 B shorter".into(), target)
    })
}

fn api_rows() -> [Row; 7] {
    let row = |name: &str, unit, [ours, peer]: [&str; 2], peer_name: &str, target| Row {
        name: name.into(),
        unit,
        ours: Side::Baseline(ours.into()),
        peer: Side::Baseline(peer.into()),
        peer_name: peer_name.into(),
        target,
    };
    let (raw, memcpy) = ("raw `anyverbs-sys`", "bare `memcpy` of the same pages");
    let (pages, echo) = ("1,000 scattered 32 KiB pages, host pool", "64 KiB async round trips");
    let events = "8 B SEND latency, event-driven";
    [
        row("8 B SEND rate, safe API", Unit::Rate, ["safe-send", "raw-send"], raw, 0.85),
        row("8 B WRITE rate, safe API", Unit::Rate, ["safe-write", "raw-write"], raw, 0.85),
        row("8 B SEND rate, `post_sends`", Unit::Rate, ["fresh-send", "raw-send"], raw, 0.7),
        row("8 B WRITE rate, `post_sends`", Unit::Rate, ["fresh-write", "raw-write"], raw, 0.7),
        row(events, Unit::Latency, ["safe-events", "bare-eventfd"], "a bare eventfd", 1.3),
        row(echo, Unit::RoundTrips, ["async-rdma", "async-tcp"], "tokio's `TcpStream`", 2.0),
        row(pages, Unit::Bandwidth, ["safe-pages", "bare-pages"], memcpy, 0.9),
    ]
}

fn stream_rows() -> [Row; 5] {
    let row = |name: &str, unit, case: &str, (peer, peer_name): (_, &str), target| Row {
        name: format!("`aio::Stream`, {name}"),
        unit,
        ours: Side::Baseline(format!("stream-{case}")),
        peer,
        peer_name: peer_name.into(),
        target,
    };
    let beside_unix = |name, unit, case, target| {
        row(
            name,
            unit,
            case,
            (Side::Baseline(format!("unix-{case}")), "tokio's `UnixStream`"),
            target,
        )
    };
    let idle =
        |name, unit, case, bound| row(name, unit, case, (Side::Bound(bound), "a bound"), 1.0);
    [
        beside_unix("64 B round trips", Unit::RoundTrips, "64", 3.0),
        beside_unix("64 KiB round trips", Unit::RoundTrips, "65536", 3.0),
        beside_unix("bulk", Unit::Bandwidth, "bulk", 2.0),
        idle("resident memory of an idle one", Unit::Memory, "idle-memory", 128),
        idle("CPU time of 65 idle ones in a second", Unit::CpuTime, "idle-cpu", 1),
    ]
}

fn perftest_rows() -> Vec<Row> {
    let short = |name, iterations| Test { name, size: 8, iterations, unit: Unit::Latency };
    let long = |name| Test { name, size: MIB, iterations: 600, unit: Unit::Bandwidth };
    let row =
        |test: Test, flags: &'static [&'static str], served, peer, peer_name: &str, target| Row {
            name: format!(
                "perftest `{}`{}",
                [&[test.name, "-s", &test.size.to_string()], flags].concat().join(" "),
                if served { ", served" } else { "" }
            ),
            unit: test.unit,
            ours: Side::Perftest { test, flags, served, link: Link::Loopback },
            peer,
            peer_name: peer_name.to_owned(),
            target,
        };
    let send_lat = |flags, target| {
        let peer = Side::Ucx(short("tag_lat", 150_000));
        row(short("ib_send_lat", 150_000), flags, false, peer, "UCX 1.22 `tag_lat`", target)
    };
    let bare_write = "bare `process_vm_writev`";
    let mut rows = vec![
        send_lat(&[], 1.0),
        send_lat(&["--use-srq"], 1.1),
        send_lat(&["-c", "UD"], 1.5),
        row(short("ib_write_lat", 30_000), &[], false, Side::BareWrite, bare_write, 1.25),
    ];
    let streams = ["ib_write_bw", "ib_read_bw", "ib_send_bw"];
    rows.extend(streams.map(|name| {
        row(long(name), &[], false, Side::FasterUcx(long("tag_bw")), "faster UCX `tag_bw`", 0.95)
    }));
    rows.extend(streams.map(|name| {
        row(long(name), &[], true, Side::Tcp(MIB, Link::Loopback), "one TCP stream", 1.0)
    }));
    rows
}

fn loopback_rows() -> [Row; 5] {
    let row = |op, unit: Unit, size, peer, peer_name: &str, target| Row {
        name: format!("{}, {}", title(op, unit, size), Variant::Udp.title()),
        unit,
        ours: Side::Bench {
            op,
            measure: unit.measure(),
            size,
            memory: "library",
            variant: Variant::Udp,
        },
        peer,
        peer_name: peer_name.to_owned(),
        target,
    };
    let ucx = |op, name| {
        let peer = Side::UcxOverTcp(Test { name, size: 8, iterations: 8_000, unit: Unit::Latency });
        row(op, Unit::Latency, 8, peer, &format!("UCX 1.22 `{name}` over TCP"), 1.0)
    };
    let stream =
        |op| row(op, Unit::Bandwidth, MIB, Side::Tcp(MIB, Link::Loopback), "one TCP stream", 0.7);
    [
        row("send", Unit::Latency, 8, Side::SpinningTcp, "spinning TCP", 1.15),
        ucx("send", "tag_lat"),
        ucx("write", "ucp_put_lat"),
        stream("write"),
        stream("read"),
    ]
}

fn veth_rows() -> [Row; 3] {
    let unit = Unit::Bandwidth;
    let writes = |link, iterations| {
        let test = Test { name: "ib_write_bw", size: MIB, iterations, unit };
        Side::Perftest { test, flags: &[], served: false, link }
    };
    let row = |loss: &str, ours, peer, peer_name: &str, target| Row {
        name: format!("{}, UDP on a veth{loss}", title("write", unit, MIB)),
        unit,
        ours,
        peer,
        peer_name: peer_name.to_owned(),
        target,
    };
    let lossy = |what, splits_batches, iterations| {
        let [ours, peer] = [1, 0]
            .map(|loss_percent| writes(Link::Veth { splits_batches, loss_percent }, iterations));
        row(&format!(" that loses 1% of {what}"), ours, peer, "itself without loss", 0.25)
    };
    [
        row("", writes(Link::VETH, 200), Side::Tcp(MIB, Link::VETH), "one TCP stream", 0.45),
        lossy("batches", false, 200),
        lossy("single packets", true, 40),
    ]
}

fn nixl_rows() -> [Row; 2] {
    ["write", "read"].map(|verb| Row {
        name: format!("NIXL {} of 1,000 scattered 32 KiB pages on a veth", verb.to_uppercase()),
        unit: Unit::Bandwidth,
        ours: Side::NixlOverSoft0(verb),
        peer: Side::Nixl(verb, Pages::LARGE, Link::VETH),
        peer_name: "NIXL over TCP".into(),
        target: 1.0,
    })
}

fn engine_rows() -> [Row; 7] {
    let row = |name: &str, unit, ours, (peer, peer_name): (_, &str), target| Row {
        name: format!("Engine, {name}"),
        unit,
        ours,
        peer,
        peer_name: peer_name.into(),
        target,
    };
    let moving = |name, pages, memory, link, peer, target| {
        row(name, Unit::Bandwidth, Side::Engine(pages, memory, link), peer, target)
    };
    let cost = |name, case, bound| {
        row(name, Unit::CpuTime, Side::EngineCost(case), (Side::Bound(bound), "a bound"), 1.0)
    };
    let (large, small, here, veth) = (Pages::LARGE, Pages::SMALL, Link::Loopback, Link::VETH);
    let memcpy = (Side::Baseline("bare-pages".into()), "bare `memcpy`, on one core");
    let nixl = |pages| (Side::Nixl("write", pages, here), "NIXL");
    let nixl_over_tcp = (Side::Nixl("write", large, veth), "NIXL over TCP");
    let mooncake = (Side::MooncakeOverTcp, "Mooncake over TCP");
    let on_veth = "1,000 scattered 32 KiB pages on a veth";
    [
        moving("1,000 scattered 32 KiB pages, host pool", large, "library", here, memcpy, 0.95),
        moving(
            "1,000 scattered 32 KiB pages, private memory",
            large,
            "private",
            here,
            nixl(large),
            1.4,
        ),
        moving("100,000 pieces of 256 B, private memory", small, "private", here, nixl(small), 3.0),
        moving(on_veth, large, "private", veth, nixl_over_tcp, 1.0),
        moving(on_veth, large, "private", veth, mooncake, 1.8),
        cost("describing and lending 6 million strided blocks", "describe", 1000),
        cost("CPU time of two idle ones in a second", "idle", 1),
    ]
}

fn python_rows() -> Vec<Row> {
    let cases = [
        ("1,000 scattered 32 KiB pages", "write", Pages::LARGE, Unit::Bandwidth, 1.3),
        ("1,000 scattered 32 KiB pages", "read", Pages::LARGE, Unit::Bandwidth, 1.3),
        ("4 KiB", "write", Pages::ONE, Unit::Latency, 1.0 / 2.5),
    ];
    let rows = cases.into_iter().flat_map(|(what, verb, pages, unit, target)| {
        [PythonApi::Ours, PythonApi::OursAsMooncake, PythonApi::OursInPool].map(|api| Row {
            name: format!("Python, {}, {verb} of {what}", api.name()),
            unit,
            ours: Side::Python(api, verb, pages, unit),
            peer: Side::Python(PythonApi::Nixl, verb, pages, unit),
            peer_name: "NIXL".into(),
            target,
        })
    });
    rows.collect()
}

fn routed_rows() -> Vec<Row> {
    let row = |flow, impairment, peer, peer_name: &str, target| Row {
        name: format!("{flow}, routed {impairment}"),
        unit: Unit::Throughput,
        ours: Side::Flow(flow, impairment),
        peer,
        peer_name: peer_name.to_owned(),
        target,
    };
    let mut rows = Vec::from([64, 256].map(|connections| {
        let (flow, mbits) = (Flow::crowd("write", connections), 100);
        row(flow, Impairment::Bottleneck { mbits }, Side::Bound(mbits), "the link's rate", 0.85)
    }));
    for (millis, swaps_per_mille, target) in [(5, 1, 0.7), (5, 10, 0.5), (20, 0, 0.8)] {
        let delay = Impairment::Delay { millis, swaps_per_mille };
        rows.extend(["write", "read"].map(|verb| {
            row(Flow::stream(verb), delay, Side::RoutedTcp(delay), "one TCP stream", target)
        }));
    }
    rows
}

fn bench(
    (op, unit, size, memory): (&'static str, Unit, usize, &'static str),
    peer: Side,
    peer_name: String,
    target: f64,
) -> Row {
    let name = format!("{}, {memory} memory", title(op, unit, size));
    Row { name, unit, ours: Side::bench(op, unit, size, memory), peer, peer_name, target }
}

fn title(op: &str, unit: Unit, size: usize) -> String {
    let op = if op == "atomic" { "fetch-and-add".into() } else { op.to_uppercase() };
    format!("{} {op} {}", bytes(size), unit.measure())
}
